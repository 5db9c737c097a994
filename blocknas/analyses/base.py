"""The definition of an analysis, and the helpers that analyses share."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from blocknas.errors import BlocknasError
from blocknas.storage.analysis_directory import AnalysisDirectory, VariantPlan

if TYPE_CHECKING:
    from blocknas.results.statistics.scores import HeldOutScores


@dataclass(frozen=True)
class Analysis:
    """How the variants of one analysis are described and summarized.

    Attributes:
        summary_key: The key of its section in `summary.json`.
        description: What differs in its variants, worded to follow "The whole protocol 3 times".
        summarize: Returns that section, given the analysis's directory, its plan and the run's own scores.
        metric_substitutes: For each run metric that the analysis cannot use, the metric that it uses instead.
    """

    summary_key: str
    description: str
    summarize: Callable[[AnalysisDirectory, VariantPlan, "HeldOutScores"], dict[str, Any]]
    metric_substitutes: Mapping[str, str] = field(default_factory=dict)


def check_variant_count(parameter_name: str, count: int, max_count: int) -> None:
    if not 1 <= count <= max_count:
        raise BlocknasError(f"{parameter_name} must be from 1 to {max_count:,}, not {count}.")


def compute_mean_and_sd(scores: list[float]) -> dict[str, float | None]:
    """Return the keys `mean` and `sd`. A statistic is None if `scores` has too few values for it."""
    return {
        "mean": statistics.fmean(scores) if scores else None,
        "sd": statistics.stdev(scores) if len(scores) > 1 else None,
    }
