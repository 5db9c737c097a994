"""The progress and the expected work of a run. `blocknas status` imports this, so it must not import numpy."""

from collections.abc import Sequence
from dataclasses import dataclass

from blocknas.protocol import DEPLOYMENT_BLOCK_ID, BlockId
from blocknas.storage.records import STUDENT_FAMILY, TrialRecord, filter_candidate_trials
from blocknas.storage.run_directory import BlockDirectory, RunDirectory

# The approximate fraction of a search's maximum training that remains after pruning, on the development data.
UNPRUNED_FRACTION = 0.65


@dataclass(frozen=True)
class BlockStatus:
    block: BlockId
    trial_count: int
    added_by_hand: list[TrialRecord]
    failed_trials: list[TrialRecord]
    best_score: float | None
    parameter_count: int | None
    refit_count: int
    test_subject_count: int


@dataclass(frozen=True)
class RunProgress:
    finished_trial_count: int
    total_trial_count: int
    finished_refit_count: int
    total_refit_count: int
    completed_fraction: float  # of the expected training


def _count_scored_subjects(block: BlockDirectory) -> int:
    return len(block.test_subjects) - len(block.find_unscored_subjects())


def get_block_status(block: BlockDirectory) -> BlockStatus:
    trials = block.read_trials()
    selection = block.read_selection()
    candidates = filter_candidate_trials(trials, block.run.config.size_limit)
    return BlockStatus(
        block=block.id,
        trial_count=sum(not trial.by_hand for trial in trials),
        added_by_hand=[trial for trial in trials if trial.by_hand],
        failed_trials=[trial for trial in trials if trial.state == "failed"],
        best_score=max((trial.scores[-1] for trial in candidates), default=None),
        parameter_count=selection.parameter_count if selection else None,
        refit_count=_count_scored_subjects(block),
        test_subject_count=len(block.test_subjects),
    )


def describe_run(run: RunDirectory) -> str:
    data_info = run.data_info
    config = run.config
    subjects = "simulated subjects" if data_info.is_simulated else "subjects"
    task = "regression" if data_info.is_regression else f"{len(data_info.classes)} classes"
    search = "no search"
    if config.has_search:
        search = f"{len(run.blocks)} blocks × {config.trial_count} trials × {config.protocol.inner_folds} folds"
    description = (
        f"{len(run.subjects)} {subjects}, {data_info.window_count:,} windows of "
        f"{len(data_info.channels)} × {data_info.window}, {task}; {config.recipe} recipe, {search}"
    )
    if config.has_adaptation:
        description += f"; {config.adaptation_description}"
    return description


def compute_max_fit_counts(run: RunDirectory) -> tuple[int, int]:
    """Return upper bounds of the numbers of search fits and of refits that the finished run will report."""
    config = run.config
    search_fit_count = len(run.blocks) * config.trial_count * config.protocol.inner_folds
    member_count = min(config.resolved_recipe.members, config.trial_count) if config.has_search else 1
    # This includes the refits of selections that an extension has replaced, since the run still reports them.
    scored_count = sum(len(list(block.path.glob("refits/*/*.json"))) for block in run.blocks)
    missing_count = sum(len(block.find_unscored_subjects()) for block in run.blocks)
    return search_fit_count, member_count * (scored_count + missing_count * len(config.size_limits))


def _compute_max_distillation_fit_count(run: RunDirectory) -> int:
    """Return an upper bound of the number of teachers and pretrainings, including those that have finished."""
    config = run.config
    if STUDENT_FAMILY not in (name.lower() for name in config.family_names):
        return 0
    teacher_count = 0
    if config.resolved_recipe.teacher_families:
        teacher_count = 1 + config.protocol.inner_folds if config.has_search else 1
    student_count = min(config.resolved_recipe.members * len(config.size_limits), config.trial_count or 1)
    count = 0
    for block in run.blocks:
        count += teacher_count + len(block.read_pretraining_fits())
        if block.find_unscored_subjects():
            count += student_count
    return count


def describe_fit_count(run: RunDirectory) -> str:
    search_fit_count, refit_count = compute_max_fit_counts(run)
    distillation_fit_count = _compute_max_distillation_fit_count(run)
    baseline_note = "The baseline adds one quick linear fit per subject."
    if distillation_fit_count:
        return (
            f"At most {search_fit_count + distillation_fit_count + refit_count:,} fits: {search_fit_count:,} in the "
            f"searches, before pruning, {distillation_fit_count:,} for teachers and pretraining, and {refit_count:,} "
            f"refits, one per subject and member. {baseline_note}"
        )
    if not search_fit_count:
        return f"{refit_count:,} fits, one per subject. {baseline_note}"
    return (
        f"At most {search_fit_count + refit_count:,} fits: {search_fit_count:,} in the searches, before pruning, and "
        f"{refit_count:,} refits, one per subject and member. {baseline_note}"
    )


def estimate_trial_epochs(run: RunDirectory) -> float:
    """Return the expected training of one trial, in epochs over the whole dataset."""
    config = run.config
    return UNPRUNED_FRACTION * (config.protocol.inner_folds - 1) * config.search_epochs * (1 - 1 / len(run.blocks))


def estimate_refit_epochs(run: RunDirectory) -> float:
    """Return the expected epochs per test subject and member, summed over the size limits."""
    return (run.config.refit_epochs or 0.6 * run.config.search_epochs) * len(run.config.size_limits)


def get_progress(run: RunDirectory, blocks: Sequence[BlockDirectory]) -> RunProgress:
    finished_trial_count = sum(min(block.count_finished_trials(), run.config.trial_count) for block in blocks)
    total_trial_count = len(blocks) * run.config.trial_count
    if blocks[0].id == DEPLOYMENT_BLOCK_ID:
        finished_refit_count = 0 if blocks[0].read_deployment_record() is None else 1
        total_refit_count = 1
    else:
        finished_refit_count = sum(_count_scored_subjects(block) for block in blocks)
        total_refit_count = sum(len(block.test_subjects) for block in blocks)
    trial_epochs = estimate_trial_epochs(run)
    refit_epochs = estimate_refit_epochs(run)
    finished_epochs = finished_trial_count * trial_epochs + finished_refit_count * refit_epochs
    total_epochs = total_trial_count * trial_epochs + total_refit_count * refit_epochs
    return RunProgress(
        finished_trial_count, total_trial_count, finished_refit_count, total_refit_count, finished_epochs / total_epochs
    )
