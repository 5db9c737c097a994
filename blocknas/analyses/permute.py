"""A permutation test: the whole protocol on shuffled labels gives the null distribution of the run's score."""

from typing import TYPE_CHECKING, Any

from blocknas.analyses.base import Analysis, check_variant_count, compute_mean_and_sd
from blocknas.storage.analysis_directory import AnalysisDirectory, Variant, VariantPlan

if TYPE_CHECKING:
    from blocknas.results.statistics.scores import HeldOutScores

MAX_PERMUTATIONS = 10_000


def create_permutation_variants(permutation_count: int) -> list[Variant]:
    check_variant_count("draws", permutation_count, MAX_PERMUTATIONS)
    return [Variant(name=f"draw-{index}", title=f"draw {index}", draw=index) for index in range(permutation_count)]


def summarize_permutations(directory: AnalysisDirectory, plan: VariantPlan, scores: "HeldOutScores") -> dict[str, Any]:
    """Return the p value and the null distribution. The p value is sequential (Besag and Clifford, 1991)."""
    results = directory.read_counted_permutations(plan)
    stopped_early = directory.has_stopped_early(plan)
    exceedance_count = sum(map(plan.is_at_least_as_extreme, results))
    variant_scores = [result.scores[plan.metric] for result in results]
    null_scores = [score for score in variant_scores if score is not None]
    return {
        "p_value": exceedance_count / len(results) if stopped_early else (exceedance_count + 1) / (len(results) + 1),
        "draws": len(results),
        "planned": len(plan.variants),
        "complete": stopped_early or len(results) == len(plan.variants),
        "reached": exceedance_count,
        "shuffled": "between subjects" if scores.has_one_label_per_subject else "within subjects",
        "observed": plan.observed,
        "scores": null_scores,
        **compute_mean_and_sd(null_scores),
    }


PERMUTE = Analysis(
    summary_key="permutation",
    description="on shuffled labels",
    summarize=summarize_permutations,
    # Permuting label segments of unequal length changes the class frequencies, and so these metrics' chance level.
    metric_substitutes={"accuracy": "balanced_accuracy", "macro_f1": "balanced_accuracy"},
)
