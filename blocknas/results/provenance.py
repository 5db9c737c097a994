"""The data, training and model sections of `summary.json`.

They are derived from the records, because a recipe also holds settings that a given run never used.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from blocknas.config.settings import TrainingSettings
from blocknas.data.options import ImportOptions, parse_sample_count
from blocknas.protocol import BlockId
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import STUDENT_FAMILY, EnsembleMember, EnsembleSpec, FitRecord, TrialRecord
from blocknas.storage.run_directory import RunDirectory


def _get_min_and_max(values: Sequence[int]) -> list[int] | None:
    return [min(values), max(values)] if values else None


def _get_stride(data_info: DataInfo) -> int | None:
    """Return the stride in samples, or None unless the import applied a sliding window to recordings."""
    options = ImportOptions.model_validate(data_info.import_options)
    if not options.window or options.facts.cut == "points":
        return None
    if options.stride:
        return parse_sample_count("stride", options.stride, data_info.rate_hz)
    return data_info.stored_length


def summarize_data(data_info: DataInfo) -> dict[str, Any]:
    return {
        "simulated": data_info.is_simulated,
        "windows": data_info.window_count,
        "stride": _get_stride(data_info),
        **data_info.model_dump(exclude={"subjects"}),
    }


def _summarize_gradient_settings(
    run: RunDirectory, members: Sequence[EnsembleMember], trials: Sequence[TrialRecord]
) -> dict[str, Any]:
    """Return the recipe's training settings. A setting that a custom `search.space` samples is a list of its values."""
    recipe = run.config.resolved_recipe
    settings = {name: getattr(recipe, name) for name in TrainingSettings.model_fields}
    if run.config.search.space:
        sampled_params = [trial.params for trial in trials] + [member.params for member in members]
        for name, default in settings.items():
            if any(name in params for params in sampled_params):
                settings[name] = sorted({params.get(name, default) for params in sampled_params})
    settings["anneal"] = recipe.anneal
    settings["patience"] = recipe.patience if run.config.has_search else None
    return settings


def _count_proposals(run: RunDirectory) -> dict[str, int]:
    """Count the finished trials by the sampler that proposed them, without skipped and enqueued trials."""
    counts = Counter[str]()
    for block in run.blocks:
        for proposal in block.read_proposals():
            if not proposal.skipped and not proposal.by_hand and block.get_trial_file(proposal.trial).exists():
                counts[proposal.sampler or "unrecorded"] += 1
    return dict(counts)


def summarize_distillation(
    run: RunDirectory, members: Sequence[EnsembleMember], fits: Sequence[FitRecord]
) -> dict[str, Any] | None:
    """Return the training of the students, or None if there are none. Steps are `[min, max]` over the fits."""
    student_fits = [fit for fit in fits if fit.family == STUDENT_FAMILY]
    if not student_fits:
        return None
    batch_size = run.config.resolved_recipe.batch_size

    def get_step_range(stage: str, fold: int | None = None) -> list[int] | None:
        stage_fits = [fit for fit in student_fits if (fit.stage, fit.fold) == (stage, fold)]
        return _get_min_and_max([fit.trained_windows // batch_size for fit in stage_fits])

    fold_steps = [get_step_range("search", fold) for fold in range(run.config.protocol.inner_folds)]
    teachers = [fit for fit in fits if fit.stage == "teacher"]
    students = [member for member in members if member.family == STUDENT_FAMILY]
    return {
        "teacher_fits": len(teachers),
        "teacher_families": sorted({name for fit in teachers for name in (fit.family or "").split("+")}),
        "teacher_weights": sorted({member.family_params.get("teacher_weight", 0) for member in students}, key=str),
        "fold_steps": [steps for steps in fold_steps if steps],
        "pretraining_steps": get_step_range("pretrain"),
        "refit_steps": get_step_range("refit"),
    }


def summarize_schedule(
    run: RunDirectory,
    trials: Sequence[TrialRecord],
    members: Sequence[EnsembleMember],
    search_fits: Sequence[FitRecord],
    refits: Sequence[FitRecord],
) -> dict[str, Any]:
    """Return what was fitted. `search_epochs` and `refit_epochs` are `[min, max]` over the gradient fits.

    The epochs omit the fits of students, whose training is counted in steps by `summarize_distillation`.
    """
    config = run.config
    search_epochs = [fit.epochs for fit in search_fits if fit.losses and fit.family != STUDENT_FAMILY]
    refit_epochs = [fit.epochs for fit in refits if fit.losses and fit.family != STUDENT_FAMILY]
    gradient_fit_count = sum(bool(fit.losses) for fit in [*search_fits, *refits])
    proposal_counts = _count_proposals(run)
    families = [trial.family or config.family_names[0] for trial in trials] if config.family_names else []
    schedule = {
        "revision": config.resolved_recipe.revision,
        "trials": dict(Counter(trial.state for trial in trials)),
        "families_tried": list(dict.fromkeys(families)),
        "sampled": None if "unrecorded" in proposal_counts else bool(proposal_counts.keys() - {"reference"}),
        "proposals": proposal_counts,
        "closed_form_fits": len(search_fits) + len(refits) - gradient_fit_count,
        "gradient_fits": gradient_fit_count,
        "search_epochs": _get_min_and_max(search_epochs),
        "refit_epochs": _get_min_and_max(refit_epochs),
    }
    if gradient_fit_count:
        schedule |= _summarize_gradient_settings(run, members, trials)
    return schedule


def summarize_model(run: RunDirectory, selections: Mapping[BlockId, EnsembleSpec]) -> dict[str, Any]:
    """Return each family's relative weight, averaged over the blocks, and the range of the parameter counts."""
    default_family = run.config.family_names[0] if run.config.family_names else "own"
    weights: dict[str, float] = defaultdict(float)
    descriptions = {}
    for selection in selections.values():
        for member in selection.members:
            family = member.family or default_family
            weights[family] += member.share / len(selections)
            descriptions[family] = member.description
    return {
        "channels": run.data_info.channels,
        "fusion": run.config.model.fusion,
        "groups": run.config.model.groups,
        "families": [
            {"family": family, "description": descriptions[family], "share": weights[family]}
            for family in sorted(weights, key=weights.__getitem__, reverse=True)
        ],
        "parameters": _get_min_and_max([selection.parameter_count for selection in selections.values()]),
    }
