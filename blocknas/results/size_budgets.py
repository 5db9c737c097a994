"""The held-out results for the limits of `search.size_budgets`, each from its own selections and refits."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from blocknas.protocol import BlockId
from blocknas.results.statistics.scores import HeldOutScores, compute_paired_difference, get_paired_scores
from blocknas.results.subject_result import SubjectResult, read_subject_results
from blocknas.storage.records import EnsembleSpec
from blocknas.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class BudgetResults:
    max_parameters: int
    selections: dict[BlockId, EnsembleSpec]  # without the blocks that have no complete trial within the limit
    subject_results: dict[str, SubjectResult]


def read_budget_results(run: RunDirectory, selections: Mapping[BlockId, EnsembleSpec]) -> list[BudgetResults]:
    """`selections` holds the selection of each block whose search has finished."""
    results = []
    for max_parameters in run.config.search.size_budgets:
        budget_selections = {
            block_id: selection.size_budgets[max_parameters]
            for block_id, selection in selections.items()
            if max_parameters in selection.size_budgets
        }
        results.append(BudgetResults(max_parameters, budget_selections, read_subject_results(run, budget_selections)))
    return results


def summarize_budget(
    run: RunDirectory, budget: BudgetResults, scores: HeldOutScores, run_scores: HeldOutScores
) -> dict[str, Any]:
    """Return an entry of `size_budgets` in `summary.json`. Its sizes are the largest of any block.

    A score over only some of the subjects is not comparable with the run's, so it is None.
    """
    metric = run.config.resolved_recipe.metric
    selections = budget.selections
    summary: dict[str, Any] = {
        "max_parameters": budget.max_parameters,
        "parameters": max((selection.parameter_count for selection in selections.values()), default=None),
        "macs": max((selection.mac_count or 0 for selection in selections.values()), default=None),
        "mean_score": None,
        "interval": None,
        "comparison": None,
        "blocks": [
            {
                "block": block_id,
                "trials": [member.trial for member in selection.members],
                "parameters": selection.parameter_count,
                "macs": selection.mac_count,
            }
            for block_id, selection in selections.items()
        ],
    }
    if not len(scores.subjects) == len(run_scores.subjects) == len(run.subjects):
        return summary
    summary["mean_score"] = scores.get_overall_score(metric)
    chance = scores.compute_chance_level(metric)
    if chance is not None:
        summary["interval"] = scores.compute_interval(metric, chance)
    budget_values, run_values = get_paired_scores(scores, run_scores, metric)
    if budget_values and run_values:
        difference = compute_paired_difference(budget_values, run_values, metric, scores.block_by_subject)
        summary["comparison"] = asdict(difference)
    return summary
