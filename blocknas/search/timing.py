"""The duration of a run's training, extrapolated from a few fits on a sample. It writes no file."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from blocknas.config.hyperparameters import Params
from blocknas.search.baseline import BaselineEvaluator
from blocknas.search.cache_size import TableSpec, count_transfer_set, list_teacher_trials
from blocknas.search.closed_form import RidgeRefitter, apply_search_limits, fit_ridge_fold, prepare_ridge_fit
from blocknas.search.fitter import FitKey, ModelFitter
from blocknas.search.fold_fit import get_student_epochs
from blocknas.search.sampler import propose_trial
from blocknas.search.student import get_steps_per_epoch
from blocknas.search.timing_sample import create_sample_fitter, read_clock
from blocknas.storage.records import EnsembleMember, TrialProposal
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.loop import predict_logits, train_model
from blocknas.training.ridge import DEFAULT_ALPHA
from blocknas.training.scheduler import FitCoroutine, StreamSlot, run_to_completion

_FIT_KEY = FitKey("search", block=0, trial=0, fold=0)
_SAMPLED_TRIAL_COUNT = 6  # timed in addition to the initial trials
_TIMEOUT_SECONDS = 20  # after which one trial of each solver stands for the others
_TIMED_REFIT_COUNT = 2
_STEP_TIMING_SECONDS = 0.3
_MAX_TIMED_STEPS = 50
_WARM_UP_STEPS = 2
# The following are typical of the development data.
_UNPRUNED_FRACTION = 0.65  # of the training of a trial that can be pruned
_STUDENT_SURVIVAL_FRACTIONS = (1, 0.45, 0.25)  # of the trials, at the first, the second and each later fold
_BEST_EPOCH_FRACTION = 0.6  # of `search.epochs`, with early stopping
_MEMBER_FRACTION = 0.85  # of the most members that a selection can have
_TEACHER_MEMBER_COUNT = 4


@dataclass(frozen=True)
class TrainingTimes:
    """The seconds that one worker needs for the whole run, without reading and writing its records."""

    feature_seconds: float
    search_seconds: float
    refit_seconds: float


class _ModelTimes(NamedTuple):
    trial_seconds: float  # in one block, if it is not pruned
    refit_seconds: float  # of all subjects, if every block selects it


class _NetworkTimes(NamedTuple):
    fit_seconds: float  # once per fit
    preprocessing_seconds: float  # per training window
    step_seconds: float
    prediction_seconds: float  # per window


def _count_refit_passes(run: RunDirectory) -> float:
    """Return how often the ridge refits of all blocks together read each window; see `closed_form`."""
    return len(run.blocks) - 1 + math.log2(len(run.subjects) / len(run.blocks))


class _RunTimer:
    def __init__(self, run: RunDirectory, device: torch.device) -> None:
        self._run = run
        self._config = run.config
        self._device = device
        self.fitter, self._dataset = create_sample_fitter(run, device)
        self._block = self.fitter.run.blocks[0]
        self._window_count = run.data_info.count_training_windows(run.subjects)
        self._search_count = self._window_count * (1 - 1 / len(run.blocks))
        self._ridge_refit_seconds: list[float] = []

    def _count_windows(self, subjects: Sequence[str]) -> int:
        return self.fitter.run.data_info.count_training_windows(subjects)

    def _time_call(self, function: Callable[[], object]) -> float:
        start_time = read_clock(self._device)
        function()
        return read_clock(self._device) - start_time

    def _time_fit(self, create_coroutine: Callable[[StreamSlot], FitCoroutine[object]]) -> float:
        return self._time_call(partial(run_to_completion, self._device, create_coroutine))

    def time_features(self, tables: list[TableSpec]) -> float:
        seconds = 0.0
        for table in tables:
            if isinstance(table.extractor, torch.nn.Module):
                seconds += table.row_count * self._dataset.time_extractor(table.extractor.to(self._device))
        return seconds

    def _time_ridge_refits(self, refit_subject: Callable[[StreamSlot, str], object]) -> float:
        """Time the refits of one block. Repeating the last one gives the part that does not grow with the windows."""

        def time_subject(subject: str) -> float:
            def refit_in_slot(slot: StreamSlot) -> FitCoroutine[None]:
                refit_subject(slot, subject)
                yield from ()

            return self._time_fit(refit_in_slot)

        test_subjects = self._block.test_subjects
        block_seconds = sum(map(time_subject, test_subjects))
        subject_seconds = time_subject(test_subjects[-1])
        pass_seconds = max(0, block_seconds - len(test_subjects) * subject_seconds)
        sample_count: float = self._count_windows(self._block.search_subjects)
        sample_count += max(0, math.log2(len(test_subjects)) - 1) * self._count_windows(test_subjects)
        # `subject_seconds` includes adding the last group, so the sample's share of that pass is counted already.
        total_count = self._window_count * _count_refit_passes(self._run)
        if len(test_subjects) > 1:
            total_count -= len(self._run.subjects) * self._count_windows(test_subjects) / len(test_subjects)
        return len(self._run.subjects) * subject_seconds + pass_seconds * total_count / sample_count

    def time_baseline(self) -> float:
        baseline = BaselineEvaluator(self.fitter)
        seconds = self._time_ridge_refits(
            lambda slot, subject: baseline.predict_test_subject(slot, self._block, subject)
        )
        assert self._dataset.last_extractor
        return seconds + self._window_count * self._dataset.time_extractor(self._dataset.last_extractor)

    def _time_ridge(self, params: Params) -> _ModelTimes:
        fitter = self.fitter
        fitter.create_access_tracker(fitter.build_network(params), params)  # the features are timed apart
        trial_seconds = 0.0
        if self._config.has_search:
            subjects = (self._block.split.get_training_subjects(0), self._block.split.folds[0])
            fold_seconds = self._time_fit(lambda slot: fit_ridge_fold(fitter, slot, _FIT_KEY, params, *subjects))
            scale = self._search_count / self._count_windows(self._block.search_subjects)
            trial_seconds = self._config.protocol.inner_folds * fold_seconds * scale

        refitter = RidgeRefitter(fitter)
        member = EnsembleMember(trial=0, params=params, parameters=0, refit_epochs=1, penalty=DEFAULT_ALPHA)

        def refit_subject(slot: StreamSlot, subject: str) -> None:
            fit_key = FitKey("refit", self._block.id, trial=0, test_subject=subject)
            network = refitter.refit_member(slot, fit_key, self._block, member).network
            fitter.predict_test_subject(network, params, subject)

        if len(self._ridge_refit_seconds) < _TIMED_REFIT_COUNT:
            self._ridge_refit_seconds.append(self._time_ridge_refits(refit_subject))
        return _ModelTimes(trial_seconds, statistics.fmean(self._ridge_refit_seconds))

    def _time_network(self, params: Params) -> _NetworkTimes:
        fitter = self.fitter
        network = fitter.build_network(params)
        overrides = fitter.space.get_model_spec(params).training_overrides
        for branch in network.get_branches():
            branch.augmentation_strength = overrides.get("augment", fitter.recipe.augment)
        subset = fitter.create_access_tracker(network, params).create_subset(self._block.search_subjects[:2], "fit")
        config = replace(fitter.create_training_config(params, epochs=1), use_muon=fitter.space.is_student(params))
        config = replace(config, batch_size=min(config.batch_size, math.ceil(self._search_count)))

        def time_steps(step_count: int) -> float:
            step_config = replace(config, steps_per_epoch=step_count)
            return self._time_fit(lambda slot: train_model(slot, network, subset, step_config, seed=0))

        time_steps(1)
        short_seconds = time_steps(_WARM_UP_STEPS)
        step_count = min(_MAX_TIMED_STEPS, math.ceil(_STEP_TIMING_SECONDS * _WARM_UP_STEPS / short_seconds))
        long_seconds = time_steps(_WARM_UP_STEPS + step_count)
        # The difference is noisy if the set-up dominates, as on a GPU.
        step_seconds = max(long_seconds - short_seconds, 0.01 * long_seconds) / step_count
        batch = subset.sample_windows(subset.chunk_size)
        with torch.no_grad():
            preprocessing_seconds = self._time_call(lambda: network.fit_preprocessing(subset, from_checkpoint=False))
            prediction_seconds = self._time_call(lambda: network.eval().compute_logits(batch))
        return _NetworkTimes(
            fit_seconds=max(0, short_seconds - _WARM_UP_STEPS * step_seconds - preprocessing_seconds),
            preprocessing_seconds=preprocessing_seconds / len(subset),
            step_seconds=step_seconds,
            prediction_seconds=prediction_seconds / len(batch.labels),
        )

    def _time_gradient_model(self, params: Params) -> _ModelTimes:
        config = self._config
        times = self._time_network(params)
        is_student = self.fitter.space.is_student(params)
        batch_size = self.fitter.create_training_config(params, epochs=1).batch_size

        def estimate_fit(epochs: float, train_count: float, validation_count: float = 0) -> float:
            step_count = get_steps_per_epoch(int(train_count)) if is_student else max(1, train_count / batch_size)
            epoch_seconds = step_count * times.step_seconds + validation_count * times.prediction_seconds
            return times.fit_seconds + train_count * times.preprocessing_seconds + epochs * epoch_seconds

        subject_count = len(self._run.subjects)
        refit_epochs = config.refit_epochs or config.search_epochs * (_BEST_EPOCH_FRACTION if config.has_search else 1)
        refit_seconds = subject_count * estimate_fit(refit_epochs, self._window_count * (1 - 1 / subject_count))
        fold_count = config.protocol.inner_folds
        fold_sizes = (self._search_count * (1 - 1 / fold_count), self._search_count / fold_count)
        if not is_student:
            return _ModelTimes(fold_count * estimate_fit(config.search_epochs, *fold_sizes), refit_seconds)
        trial_seconds = 0.0
        for fold in range(fold_count):
            survival_fraction = _STUDENT_SURVIVAL_FRACTIONS[min(fold, len(_STUDENT_SURVIVAL_FRACTIONS) - 1)]
            epochs = get_student_epochs(config.search_epochs, fold, fold_count)
            trial_seconds += survival_fraction * estimate_fit(epochs, *fold_sizes)
        pretraining_epochs = config.resolved_recipe.pretraining_factor * config.search_epochs
        refit_seconds += len(self._run.blocks) * estimate_fit(pretraining_epochs, self._search_count)
        return _ModelTimes(trial_seconds, refit_seconds)

    def time_model(self, params: Params) -> _ModelTimes:
        return (
            self._time_ridge(params) if self.fitter.space.is_closed_form(params) else self._time_gradient_model(params)
        )

    @torch.no_grad()
    def _time_teacher_member(self, fitter: ModelFitter, params: Params) -> tuple[float, float]:
        """Return the seconds to fit it on a block's search subjects, and to label the whole transfer set with it."""
        subjects = self._block.search_subjects
        tracker = fitter.create_access_tracker(fitter.build_network(params), params)
        subset = tracker.create_subset(self._block.test_subjects, "score")
        start_time = read_clock(self._device)
        network, equations, _ = prepare_ridge_fit(fitter, params, subjects)
        equations.model.weights = equations.solve(DEFAULT_ALPHA)
        fit_seconds = (read_clock(self._device) - start_time) * self._search_count / self._count_windows(subjects)
        window_seconds = self._time_call(partial(predict_logits, network, subset)) / len(subset)
        return fit_seconds, window_seconds * count_transfer_set(self._run)

    def time_teachers(self) -> float:
        """Only the members of a block's teacher have full heads. All other fits are within the search's limits."""
        space, candidates = list_teacher_trials(self._run)
        fitter = self.fitter.copy_with_space(space)
        # The training subjects of a block's folds add up to this many times its search subjects.
        fold_pass_count = self._config.protocol.inner_folds - 1 if self._config.has_search else 0
        validation_fit_count = len(candidates) * (2 * fold_pass_count + 3)
        block_seconds = []
        for params in candidates[:_TIMED_REFIT_COUNT]:
            limited_times = self._time_teacher_member(fitter, apply_search_limits(fitter, params))
            member_seconds = fold_pass_count * sum(limited_times) + sum(self._time_teacher_member(fitter, params))
            block_seconds.append(validation_fit_count * limited_times[0] + _TEACHER_MEMBER_COUNT * member_seconds)
        return len(self._run.blocks) * statistics.fmean(block_seconds)


def _time_trials(timer: _RunTimer, trials: list[Params]) -> list[_ModelTimes]:
    """A trial that fails, or comes after the timeout, gets the mean of the timed trials with its solver."""
    space = timer.fitter.space
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    times_by_solver: dict[bool, list[_ModelTimes]] = {True: [], False: []}
    all_times: list[_ModelTimes] = []
    for params in trials:
        similar_times = times_by_solver[space.is_closed_form(params)]
        if not similar_times or time.monotonic() < deadline:
            try:
                similar_times.append(timer.time_model(params))
            except Exception:
                if not all_times:
                    raise
            else:
                all_times.append(similar_times[-1])
                continue
        all_times.append(_ModelTimes(*map(statistics.fmean, zip(*similar_times or all_times, strict=True))))
    return all_times


def measure_training_times(run: RunDirectory, device: torch.device, tables: list[TableSpec]) -> TrainingTimes:
    """`tables` are those of `list_cached_tables`."""
    config = run.config
    timer = _RunTimer(run, device)
    space = timer.fitter.space
    trial_count = config.trial_count or 1
    proposals: list[TrialProposal] = []
    for trial_number in range(min(trial_count, len(space.initial_trials) + _SAMPLED_TRIAL_COUNT)):
        proposals.append(propose_trial(space, 0, trial_number, [], proposals))
    trials = [proposal.params for proposal in proposals]
    baseline_seconds = timer.time_baseline()  # first, since it also warms up the solver
    model_times = _time_trials(timer, trials)

    trial_seconds = []
    for trial_number, (params, times) in enumerate(zip(trials, model_times, strict=True)):
        can_be_pruned = trial_number >= len(space.initial_trials) and not space.is_student(params)
        trial_seconds.append(times.trial_seconds * (_UNPRUNED_FRACTION if can_be_pruned else 1))
    untimed_seconds = (trial_count - len(trials)) * statistics.fmean(trial_seconds[-_SAMPLED_TRIAL_COUNT:])
    search_seconds = len(run.blocks) * (sum(trial_seconds) + untimed_seconds) if config.has_search else 0
    if config.resolved_recipe.teacher_families and any(map(space.is_student, trials)):
        search_seconds += timer.time_teachers()
    member_count = max(1, _MEMBER_FRACTION * min(config.resolved_recipe.members, trial_count))
    member_seconds = statistics.fmean(times.refit_seconds for times in model_times)
    refit_seconds = baseline_seconds + len(config.size_limits) * member_count * member_seconds
    return TrainingTimes(timer.time_features(tables), search_seconds, refit_seconds)
