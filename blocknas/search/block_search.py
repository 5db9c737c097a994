"""One worker's view of a block's search: the pending folds, when to synchronise with the study, and the selection.

Workers read the unfinished trials from the block's directory. The worker that gets the search lock synchronises that
directory with the study on behalf of all, and publishes the outcome in a state file. So no worker queues for the
database, whatever the number of workers.
"""

import math
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from blocknas.search.checkpoint_rebuilder import CheckpointRebuilder
from blocknas.search.fitter import ModelFitter
from blocknas.search.outage import OutageTracker
from blocknas.search.selection import select_ensemble
from blocknas.search.study_database import StudyDatabase
from blocknas.search.study_sync import HEARTBEAT_TIMEOUT_SECONDS, SearchState, StudySynchronizer
from blocknas.search.trial import TrialRunner
from blocknas.storage.database import DatabaseUnavailableError
from blocknas.storage.locks import is_lock_held, try_acquire_lock
from blocknas.storage.records import TrialProposal
from blocknas.storage.repair import find_missing_checkpoints
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import CorruptRecordError, Record, read_record, write_record

_HEARTBEAT_INTERVAL_SECONDS = HEARTBEAT_TIMEOUT_SECONDS / 4
_POLL_INTERVAL_SECONDS = 1  # while all unfinished trials belong to other run directories


class _SyncState(Record):
    """The outcome of a synchronisation. A file that does not parse as one is ignored."""

    token: str  # random, so that two synchronisations with the same outcome differ
    proposal_count: int
    result_count: int
    search_state: SearchState
    missing_checkpoints: list[int]  # the selected trials whose checkpoint must be rebuilt


@dataclass
class _ActiveTrial:
    """An unfinished trial, with its folds as of the last time that their records were read."""

    runner: TrialRunner
    finished_folds: set[int] = field(default_factory=set)
    pending_folds: list[int] = field(default_factory=list)


class BlockSearch:
    def __init__(
        self, fitter: ModelFitter, block: BlockDirectory, database: StudyDatabase, outage: OutageTracker
    ) -> None:
        self._fitter = fitter
        self._block = block
        self._database = database
        self._outage = outage
        self._synchronizer = StudySynchronizer(block)
        self._state_file = block.run.get_lock_file(f"{block.search_task_name}.note")
        self._initial_state = self._read_sync_state()
        # None until a synchronisation has ended since this worker started. Until then, the study may hold the results
        # of trials that the directory shows as unfinished.
        self._state: _SyncState | None = None
        self._state_time = time.monotonic()
        self._active_trials: dict[int, _ActiveTrial] = {}

    def _read_sync_state(self) -> _SyncState | None:
        try:
            return read_record(self._state_file, _SyncState)
        except CorruptRecordError:
            return None

    def _set_sync_state(self, state: _SyncState) -> None:
        self._state = state
        self._state_time = time.monotonic()

    def _refresh_sync_state(self) -> None:
        state = self._read_sync_state()
        if state is not None and state not in (self._initial_state, self._state):
            self._set_sync_state(state)

    def _refresh_from_directory(self) -> None:
        self._refresh_sync_state()
        self._synchronizer.scan_directory()

    @property
    def _state_age_seconds(self) -> float:
        return time.monotonic() - self._state_time

    def has_updates(self) -> bool:
        """Return whether a synchronisation has added trials or ended the search, without scanning the directory."""
        state = self._read_sync_state()
        if state is None:
            return False
        if self._state is None:
            return state != self._initial_state
        if state == self._state:
            return False
        return state.proposal_count != self._state.proposal_count or state.search_state == "complete"

    def _find_pending_rebuilders(self) -> list[CheckpointRebuilder]:
        if self._state is None:
            return []
        results = self._synchronizer.results
        rebuilders = [
            CheckpointRebuilder(self._fitter, self._block, results[trial_number])
            for trial_number in self._state.missing_checkpoints
            if trial_number in results
        ]
        return [rebuilder for rebuilder in rebuilders if not rebuilder.is_finished]

    def iter_pending_folds(self) -> Iterator[tuple[TrialRunner | CheckpointRebuilder, int]]:
        """Yield each fold that can be fitted now, as its runner and its index."""
        self._refresh_from_directory()
        for rebuilder in self._find_pending_rebuilders():
            yield rebuilder, rebuilder.fold
        if self._state is None:
            return
        first_unfinished_trial = 0
        while first_unfinished_trial in self._synchronizer.results:
            first_unfinished_trial += 1
        for proposal in self._synchronizer.unfinished_proposals:
            if self._fitter.space.get_history_length(proposal.trial) > first_unfinished_trial:
                continue  # its pruning needs results that are not yet visible on this host
            trial = self._refresh_active_trial(proposal)
            for fold in trial.pending_folds:
                yield trial.runner, fold

    def _refresh_active_trial(self, proposal: TrialProposal) -> _ActiveTrial:
        """Read the trial's fold records again only if the directory listing shows that its pending folds are stale."""
        trial = self._active_trials.get(proposal.trial)
        if trial is None:
            results = list(self._synchronizer.results.values())
            trial = _ActiveTrial(TrialRunner(self._fitter, self._block, proposal, results))
            self._active_trials[proposal.trial] = trial
        finished_folds = {
            fold
            for fold in range(len(self._block.split.folds))
            if trial.runner.get_result_file(fold).name in self._synchronizer.trial_filenames
        }
        is_stale = finished_folds != trial.finished_folds or not finished_folds.isdisjoint(trial.pending_folds)
        if is_stale or not trial.pending_folds:
            trial.pending_folds = trial.runner.get_pending_folds()
            trial.finished_folds = finished_folds
        return trial

    def _is_sync_due(self, is_idle: bool) -> bool:
        state = self._state
        if state is None:
            return is_idle
        if is_idle and state.search_state == "unclaimed":
            return True
        if self._synchronizer.unfinished_proposals or self._find_pending_rebuilders():
            return self._state_age_seconds > _HEARTBEAT_INTERVAL_SECONDS
        return (
            len(self._synchronizer.results) != state.result_count
            or state.search_state == "complete"
            or self._state_age_seconds > _POLL_INTERVAL_SECONDS
        )

    def record_heartbeat(self) -> None:
        """If one is due, push new results and renew the claim on unfinished trials. For a worker with no free slot."""
        if self._state is None or self._state_age_seconds <= _HEARTBEAT_INTERVAL_SECONDS:
            return
        self._refresh_sync_state()
        if self._state_age_seconds > _HEARTBEAT_INTERVAL_SECONDS:
            self.synchronize_study(is_idle=False)

    def synchronize_study(self, is_idle: bool = True) -> bool:
        """Synchronise with the study if that is due, and return whether it changed the pending work.

        `is_idle` says that this worker has a free slot, so that it may claim more trials.
        """
        lock_file = self._block.run.get_lock_file(self._block.search_task_name)
        if time.monotonic() < self._outage.next_retry_time or is_lock_held(lock_file):
            return False
        self._refresh_from_directory()
        if not self._is_sync_due(is_idle):
            return False
        with try_acquire_lock(lock_file) as lease:
            if lease is None:
                return False
            with lease.fence_writes():
                return self._synchronize_under_lock(is_idle)

    def _get_max_claims(self, is_idle: bool) -> float:
        """On a shared database, claim trials only as fast as workers take them, to leave some to other directories."""
        if not self._database.is_shared:
            return math.inf
        if not is_idle:
            return 0
        return max(1, len(self._synchronizer.unfinished_proposals))

    def _synchronize_under_lock(self, is_idle: bool) -> bool:
        self._refresh_from_directory()
        if self._block.read_selection() or not self._is_sync_due(is_idle):
            return False
        synchronizer = self._synchronizer
        previous_state = self._state
        previous_trials = set(synchronizer.proposals)
        max_claims = self._get_max_claims(is_idle)
        try:
            with self._database.open_session(self._block) as storage:
                study = synchronizer.push_trials(storage)
                search_state = synchronizer.pull_trials(study, self._fitter.space, max_claims, self._database.is_shared)
        except DatabaseUnavailableError as error:
            self._outage.record_failure(error)
            return False
        self._outage.record_success()
        missing_checkpoints = self._try_write_selection() if search_state == "complete" else []
        state = _SyncState(
            token=secrets.token_hex(4),
            proposal_count=len(synchronizer.proposals),
            result_count=len(synchronizer.results),
            search_state=search_state,
            missing_checkpoints=missing_checkpoints,
        )
        write_record(self._state_file, state)
        self._set_sync_state(state)
        return (
            previous_state is None
            or previous_state.missing_checkpoints != missing_checkpoints
            or previous_trials != set(synchronizer.proposals)
        )

    def _try_write_selection(self) -> list[int]:
        """Write the selection if all of its checkpoints are intact. Otherwise return the trials that lack theirs."""
        selection = select_ensemble(self._block, self._fitter.space)
        missing_checkpoints = find_missing_checkpoints(self._block, selection)
        for path in missing_checkpoints.values():
            path.unlink(missing_ok=True)
        if not missing_checkpoints:
            write_record(self._block.selection_file, selection)
        return list(missing_checkpoints)
