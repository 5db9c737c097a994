"""Checks a run for leaks and inconsistencies, using the subjects that each fit recorded as it read data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from blocknas.errors import BlocknasError, format_list
from blocknas.protocol import SizeLimit, compute_selection_score
from blocknas.results.audit.table_checks import check_tables, is_close
from blocknas.results.audit.teacher_checks import check_teachers
from blocknas.results.run_results import RunResults
from blocknas.results.subject_result import SubjectResult
from blocknas.search.out_of_fold import OutOfFoldPredictions
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.records import (
    CanaryRecord,
    EnsembleMember,
    EnsembleSpec,
    FitRecord,
    TrialRecord,
    filter_candidate_trials,
    select_best_trial,
)
from blocknas.storage.run_directory import BlockDirectory, RunDirectory


@dataclass(frozen=True)
class AuditResult:
    violations: list[str]
    scored_subject_count: int
    missing_subject_count: int
    fit_count: int
    canaries: list[CanaryRecord]
    adaptation: str = ""

    @property
    def passed(self) -> bool:
        return not self.violations


# Each `_check_*` function yields one message per violation.


def _check_subjects_read(fit: FitRecord, fit_name: str, test_subjects: set[str]) -> Iterator[str]:
    if not fit.read.get("fit") and "fit" not in fit.unread:
        yield f"The record of {fit_name} lists no training subjects."
    for purpose, leaked_subjects in fit.find_read_subjects(sorted(test_subjects)).items():
        if leaked_subjects:
            yield f"Leak: {fit_name} read test subject {format_list(leaked_subjects)} (to {purpose})."


def _check_search_fit(block: BlockDirectory, fit: FitRecord) -> Iterator[str]:
    fit_name = f"block {block.id}, trial {fit.trial}, fold {fit.fold}"
    yield from _check_subjects_read(fit, fit_name, set(block.test_subjects))
    read_subjects = fit.find_read_subjects(block.run.subjects)
    validation_subjects = read_subjects.pop("validate", [])
    overlap = sorted(set().union(*read_subjects.values()).intersection(validation_subjects))
    if overlap:
        yield f"Leak: {fit_name} was both fitted and validated on subject {format_list(overlap)}."
    if fit.started_from or fit.block != block.id:
        yield f"The fit of {fit_name} started from a checkpoint or belongs to another block."


def _check_trial(block: BlockDirectory, trial: TrialRecord, fold_fits: list[FitRecord]) -> Iterator[str]:
    if len(fold_fits) < len(trial.scores):
        yield f"Block {block.id}, trial {trial.trial}: the record of a fold is missing."
    elif trial.state == "complete":
        subject_scores = {}
        for fit in fold_fits:
            subject_scores.update(fit.by_subject)
        beta = block.run.config.protocol.beta
        if subject_scores != trial.by_subject or not math.isclose(
            compute_selection_score(list(subject_scores.values()), beta), trial.scores[-1]
        ):
            yield f"Block {block.id}, trial {trial.trial}: its score does not match the scores of its folds."


def _is_selection_consistent(
    block: BlockDirectory,
    selection: EnsembleSpec,
    limit: SizeLimit,
    trials: list[TrialRecord],
    search_fits: list[FitRecord],
) -> bool:
    config = block.run.config
    if sum(not trial.by_hand for trial in trials) != config.trial_count:
        return False
    if not limit.admits(selection.parameter_count, selection.mac_count):
        return False
    selected_trials = [(member.trial, member.params) for member in selection.members]
    if config.resolved_recipe.members == 1:
        best_trial = select_best_trial(trials, config, limit)
        if best_trial is None or selected_trials != [(best_trial.trial, best_trial.params)]:
            return False
    if not config.has_ensemble_weights:
        return True

    complete_trials = [(trial.trial, trial.params) for trial in filter_candidate_trials(trials, limit)]
    if any(trial not in complete_trials for trial in selected_trials):
        return False
    if len(selected_trials) > config.resolved_recipe.members:
        return False
    weights = {member.trial or 0: member.weight for member in selection.members}
    try:
        score = OutOfFoldPredictions.load_trials(block, list(weights), search_fits).score_ensemble(weights)
    except BlocknasError:
        return False
    return is_close(selection.score, score)


def _check_checkpoints(
    block: BlockDirectory, selection: EnsembleSpec, fits_by_trial: Mapping[int | None, list[FitRecord]]
) -> Iterator[str]:
    for member in selection.members:
        if member.penalty is not None:
            continue  # a closed-form member has no checkpoint
        path = block.get_checkpoint_file(member.trial or 0, member.fold or 0)
        recorded_hashes = [fit.weights for fit in fits_by_trial[member.trial] if fit.fold == member.fold]
        is_intact = path.exists() and compute_sha256(path.read_bytes()) == member.checkpoint
        if not is_intact or recorded_hashes != [member.checkpoint]:
            yield f"Block {block.id}: the checkpoint {path.name} is missing, or its SHA-256 is not the recorded one."


def _check_search(results: RunResults, block: BlockDirectory) -> Iterator[str]:
    search_fits = [fit for fit in results.fits[block.id] if fit.stage == "search"]
    fits_by_trial = defaultdict(list)
    for fit in search_fits:
        fits_by_trial[fit.trial].append(fit)
        yield from _check_search_fit(block, fit)
    trials = results.trials[block.id]
    for trial in trials:
        yield from _check_trial(block, trial, fits_by_trial[trial.trial])

    selection = results.selections.get(block.id)
    if selection is None or not results.run.config.has_search:
        return
    config = results.run.config
    selections = [("the selection", config.size_limit, selection)]
    for max_parameters in config.search.size_budgets:
        name = f"the selection for the size budget {max_parameters:,}"
        limit = config.get_size_limit(max_parameters)
        if max_parameters in selection.size_budgets:
            selections.append((name, limit, selection.size_budgets[max_parameters]))
        elif filter_candidate_trials(trials, limit):
            yield f"Block {block.id}: {name} is missing."
    for name, limit, selection in selections:
        if _is_selection_consistent(block, selection, limit, trials, search_fits):
            yield from _check_checkpoints(block, selection, fits_by_trial)
        else:
            yield f"Block {block.id}: {name} does not match its trials and their out-of-fold predictions."


def _check_pretraining(block: BlockDirectory, fit: FitRecord) -> Iterator[str]:
    fit_name = f"the pretraining of block {block.id}, trial {fit.trial}"
    yield from _check_subjects_read(fit, fit_name, set(block.test_subjects))
    if fit.block != block.id:
        yield f"The record of {fit_name} belongs to another block."


def _get_permitted_start_digests(member: EnsembleMember, pretraining_fits: list[FitRecord]) -> set[str | None]:
    """A refit starts from its member's checkpoint, or from a pretraining that started from that checkpoint."""
    digests = {member.checkpoint}
    for fit in pretraining_fits:
        if (fit.trial, fit.started_from) == (member.trial, member.checkpoint):
            digests.add(fit.weights)
    return digests


def _check_refits(
    run: RunDirectory, result: SubjectResult, selection: EnsembleSpec, pretraining_fits: list[FitRecord]
) -> Iterator[str]:
    fit_name = f"the refit for subject {result.subject}"
    expected_window_count = run.data_info.subjects[result.subject].score_windows
    if [fit.trial for fit in result.fits] != [member.trial for member in selection.members]:
        yield f"The record of {fit_name} lists other trials than its block's selection."
    if any(fit.target != result.subject for fit in result.fits) or len(result.labels) != expected_window_count:
        yield f"The record of {fit_name} names another test subject or has the wrong number of windows."
    for fit, member in zip(result.fits, selection.members, strict=False):
        yield from _check_subjects_read(fit, fit_name, {result.subject})
        if fit.started_from not in _get_permitted_start_digests(member, pretraining_fits):
            yield f"Leak: {fit_name} did not start from its own block's checkpoint."


def audit_records(results: RunResults) -> AuditResult:
    """Check the searches, the teachers, the pretraining, the refits, the baseline fits and the canaries."""
    run = results.run
    violations: list[str] = []
    pretraining_fits = {}
    for block in run.blocks:
        violations += _check_search(results, block)
        violations += check_teachers(block, results.fits[block.id])
        pretraining_fits[block.id] = [fit for fit in results.fits[block.id] if fit.stage == "pretrain"]
        for fit in pretraining_fits[block.id]:
            violations += _check_pretraining(block, fit)
    for result in results.subject_results:
        violations += _check_refits(run, result, results.selections[result.block], pretraining_fits[result.block])
    for budget in results.budgets:
        for result in budget.subject_results.values():
            messages = _check_refits(run, result, budget.selections[result.block], pretraining_fits[result.block])
            violations += [f"Size budget {budget.max_parameters:,}: {message}" for message in messages]
    for result in results.subject_results:
        if result.baseline_fit:
            fit_name = f"the baseline for subject {result.subject}"
            violations += _check_subjects_read(result.baseline_fit, fit_name, {result.subject})
    canaries = run.read_canaries()
    for canary in canaries:
        if canary.with_real_data != canary.with_scrambled_data:
            violations.append(f"Leak: scrambling subject {canary.subject} changed the weights that score it.")
    return AuditResult(
        violations=violations,
        scored_subject_count=len(results.subject_results),
        missing_subject_count=len(results.missing_subjects),
        fit_count=len(results.all_fits),
        canaries=canaries,
        adaptation=run.config.adaptation_description,
    )


def audit_run(results: RunResults, summary: dict[str, Any] | None) -> AuditResult:
    """Check the records and, if they pass, the tables. A run whose records fail has no tables."""
    audit = audit_records(results)
    if not audit.passed:
        return audit
    return replace(audit, violations=list(check_tables(results, summary)))
