"""The whole protocol with other seeds, which shows how much of a score is due to the seed."""

from typing import TYPE_CHECKING, Any

from blocknas.analyses.base import Analysis, check_variant_count, compute_mean_and_sd
from blocknas.storage.analysis_directory import AnalysisDirectory, Variant, VariantPlan
from blocknas.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from blocknas.results.statistics.scores import HeldOutScores

MAX_SEEDS = 100


def create_seed_variants(run: RunDirectory, seed_count: int) -> list[Variant]:
    """Return one variant for each of the `seed_count` seeds that follow the run's own."""
    check_variant_count("seeds", seed_count, MAX_SEEDS)
    seeds = range(run.config.seed + 1, run.config.seed + 1 + seed_count)
    return [Variant(name=f"seed-{seed}", title=f"seed {seed}", seed=seed) for seed in seeds]


def summarize_seeds(directory: AnalysisDirectory, plan: VariantPlan, scores: "HeldOutScores") -> dict[str, Any]:
    """Return the score of each finished seed, starting with the run's own."""
    score_by_seed = {directory.run.config.seed: plan.observed}
    for variant in plan.variants:
        result = directory.read_result(variant)
        score = result.scores[plan.metric] if result else None
        if score is not None:
            score_by_seed[variant.seed or 0] = score
    seed_scores = list(score_by_seed.values())
    return {
        "seeds": list(score_by_seed),
        "scores": seed_scores,
        **compute_mean_and_sd(seed_scores),
        "complete": len(score_by_seed) > len(plan.variants),
    }


REPEAT = Analysis(summary_key="repeat", description="with other seeds", summarize=summarize_seeds)
