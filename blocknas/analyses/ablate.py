"""Channel ablation: the whole protocol without each channel, or without each group of channels."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from blocknas.analyses.base import Analysis
from blocknas.errors import BlocknasError, format_list
from blocknas.storage.analysis_directory import AnalysisDirectory, Variant, VariantPlan
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from blocknas.results.statistics.scores import HeldOutScores

_MAX_INDICES_IN_NAME = 8


def _create_variant(run: RunDirectory, title: str, group: Sequence[str]) -> Variant:
    channels = run.data_info.channels
    lookup = {name.casefold(): name for name in channels} | {name: name for name in channels}
    excluded = [lookup.get(str(name)) or lookup.get(str(name).strip().casefold()) for name in group]
    if not excluded or None in excluded:
        raise BlocknasError(
            f"The group {title!r} must hold channels of the run, which are {format_list(channels, 20)}."
        )
    indices = [index for index, name in enumerate(channels) if name in excluded]
    if len(indices) == len(channels):
        raise BlocknasError(f"Without {title} no channel is left.")
    # The directory is named by index, because a channel name may contain any character.
    if len(indices) <= _MAX_INDICES_IN_NAME:
        suffix = "-".join(map(str, indices))
    else:
        suffix = compute_sha256(json.dumps(indices).encode())[:12]
    return Variant(name=f"without-{suffix}", title=title, without=[channels[index] for index in indices])


def create_ablation_variants(run: RunDirectory, groups: Mapping[str, Sequence[str]] | None) -> list[Variant]:
    """Return the finished variants of earlier calls, and one variant for each group.

    `groups` maps a title to channel names. It defaults to the job's `model.groups`, or else to one group per channel.
    """
    if not groups:
        default_groups = run.config.model.groups or [[name] for name in run.data_info.channels]
        groups = {", ".join(group): group for group in default_groups}
    requested = [_create_variant(run, title, group) for title, group in groups.items()]
    directory = AnalysisDirectory(run, "ablate")
    plan = directory.read_plan()
    finished = [variant for variant in plan.variants if directory.read_result(variant)] if plan else []
    return list({variant.name: variant for variant in finished + requested}.values())


def summarize_ablation(directory: AnalysisDirectory, plan: VariantPlan, scores: "HeldOutScores") -> dict[str, Any]:
    """Return one row per finished variant. Its `difference` is the variant's score minus the run's."""
    from blocknas.results.statistics.intervals import apply_holm_correction
    from blocknas.results.statistics.scores import compute_paired_difference

    subject_scores = scores.get_scores_or_pseudovalues(plan.metric)
    rows: list[dict[str, Any]] = []
    for variant in plan.variants:
        result = directory.read_result(variant)
        if result is None:
            continue
        mean_score = result.scores[plan.metric]
        if subject_scores:
            comparison = compute_paired_difference(result.values, subject_scores, plan.metric, scores.block_by_subject)
        else:  # Without per-subject scores the difference is reported with no significance test.
            comparison = compute_paired_difference({"": mean_score or 0}, {"": plan.observed}, plan.metric)
        rows.append({"name": variant.title, "channels": variant.without, "mean_score": mean_score} | asdict(comparison))
    for row, adjusted_p_value in zip(rows, apply_holm_correction([row["p"] for row in rows]), strict=True):
        row["p_holm"] = adjusted_p_value
    return {"without": rows, "complete": len(rows) == len(plan.variants)}


ABLATE = Analysis(summary_key="ablation", description="with channels left out", summarize=summarize_ablation)
