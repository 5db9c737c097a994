"""The list of analyses, and the operations that apply to any of them."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from blocknas.analyses.ablate import ABLATE
from blocknas.analyses.base import Analysis
from blocknas.analyses.permute import PERMUTE
from blocknas.analyses.repeat import REPEAT
from blocknas.errors import BlocknasError
from blocknas.metrics import get_metric
from blocknas.storage.analysis_directory import AnalysisDirectory, AnalysisKind, Variant, VariantPlan
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import write_record

if TYPE_CHECKING:
    from blocknas.results.statistics.scores import HeldOutScores

# A key is both the worker's subcommand and the name of the analysis's directory within a run.
ANALYSES: dict[AnalysisKind, Analysis] = {"permute": PERMUTE, "repeat": REPEAT, "ablate": ABLATE}


def write_variant_plan(
    directory: AnalysisDirectory, variants: list[Variant], summary: Mapping[str, Any]
) -> VariantPlan:
    """Write and return the plan that compares `variants` with the score in the run's `summary`."""
    if any(block["added_by_hand"] for block in summary["blocks"]):
        raise BlocknasError(f"This run has trials that were added by hand, which `{directory.kind}` cannot repeat.")
    metric = ANALYSES[directory.kind].metric_substitutes.get(summary["metric"], summary["metric"])
    observed = summary["metrics"][metric]["score"]
    if observed is None:
        raise BlocknasError(f"The run's labels do not define its metric, {metric}.")
    plan = VariantPlan(
        variants=variants,
        trials=directory.run.config.trial_count,
        metric=metric,
        observed=observed,
        sign=get_metric(metric).sign,
    )
    write_record(directory.plan_file, plan)
    return plan


def describe_analysis(directory: AnalysisDirectory, plan: VariantPlan) -> str:
    total_count = len(plan.variants)
    pending_count = len(list(directory.iter_pending_variants(plan)))
    unit = "times" if total_count > 1 else "time"
    description = f"The whole protocol {total_count} {unit} {ANALYSES[directory.kind].description}"
    if pending_count < total_count:
        description += f", {pending_count} left"
    return description


def describe_unfinished_analyses(run: RunDirectory) -> list[str]:
    """Return one status line for each analysis that has pending variants."""
    lines = []
    for kind in ANALYSES:
        directory = AnalysisDirectory(run, kind)
        plan = directory.read_plan()
        if plan is None:
            continue
        pending_count = len(list(directory.iter_pending_variants(plan)))
        if pending_count:
            lines.append(f"{kind}: {pending_count} of {len(plan.variants)} runs are left.")
    return lines


def summarize_analyses(run: RunDirectory, scores: "HeldOutScores") -> dict[str, Any]:
    """Return the sections of `summary.json` for the analyses that are planned for `run`."""
    sections = {}
    for kind, analysis in ANALYSES.items():
        directory = AnalysisDirectory(run, kind)
        plan = directory.read_plan()
        # A plan with a different observed score was written for an earlier state of the run.
        if plan and math.isclose(plan.observed, scores.get_overall_score(plan.metric) or 0):
            sections[analysis.summary_key] = {"metric": plan.metric} | analysis.summarize(directory, plan, scores)
    return sections
