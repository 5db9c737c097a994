"""Synchronisation between a block's directory and its study.

A result is written to the directory first, so a database outage loses nothing, and either side can be rebuilt from the
other. The study records which run directory owns each unfinished trial. A directory holds the proposals of all
finished trials and of the unfinished trials that it owns.
"""

import itertools
import logging
import math
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import optuna
from optuna.storages import BaseStorage

from blocknas.search.sampler import propose_enqueued_trial, propose_trial
from blocknas.search.study import BlockStudy, TrialEntry, create_frozen_trial
from blocknas.search.study_database import StudyDatabase
from blocknas.search.trial_archive import restore_trial, serialize_trial
from blocknas.storage.atomic_files import compute_sha256, refresh_directory_cache, wait_until_visible
from blocknas.storage.database import DatabaseUnavailableError, get_study_name
from blocknas.storage.records import TrialProposal, TrialRecord
from blocknas.storage.repair import find_missing_folds
from blocknas.storage.run_directory import BlockDirectory, RunDirectory
from blocknas.storage.serialization import read_record, write_record

if TYPE_CHECKING:
    from blocknas.search.spaces import SearchSpace

log = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT_SECONDS = 60  # without a heartbeat for this long, a run directory loses its claims

# "complete": all trials have finished. "unclaimed": at least one trial can be claimed now. "busy": none can.
SearchState = Literal["complete", "unclaimed", "busy"]


class StudySynchronizer:
    def __init__(self, block: BlockDirectory) -> None:
        self._block = block
        # The path is included because a copy of a run directory has the same manifest id.
        path_digest = compute_sha256(os.fsencode(block.run.path))[:8]
        self._owner = f"{block.run.manifest.id}-{path_digest}"
        self._base_study_name = get_study_name(block.run, block.id)
        self._current_study_name = self._base_study_name
        self._history: list[optuna.trial.FrozenTrial] = []
        self.trial_filenames: set[str] = set()
        self.proposals: dict[int, TrialProposal] = {}
        self.results: dict[int, TrialRecord] = {}

    @property
    def unfinished_proposals(self) -> list[TrialProposal]:
        return [self.proposals[number] for number in sorted(self.proposals.keys() - self.results.keys())]

    def _find_trial_numbers(self, suffix: str) -> set[int]:
        filenames = [name for name in self.trial_filenames if name.endswith(suffix) and name[0].isdecimal()]
        return {int(name.partition(".")[0]) for name in filenames}

    def scan_directory(self) -> None:
        """Update `trial_filenames`, `proposals` and `results`. Only new files are read."""
        block = self._block
        trial_directory = block.path / "trials"
        refresh_directory_cache(block.path)
        self.trial_filenames = set(os.listdir(trial_directory)) if trial_directory.is_dir() else set()
        proposals = {}
        for number in self._find_trial_numbers(".proposal.json"):
            proposal = self.proposals.get(number) or read_record(block.get_proposal_file(number), TrialProposal)
            if proposal:
                proposals[number] = proposal
        results = {}
        for number in self._find_trial_numbers(".result.json") & proposals.keys():
            result = self.results.get(number) or read_record(block.get_trial_file(number), TrialRecord)
            if result:
                results[number] = result
        self.proposals = proposals
        self.results = results

    def push_trials(self, storage: BaseStorage) -> BlockStudy:
        """Open the study, and add the proposals and results that only the directory has."""
        self.scan_directory()
        study = BlockStudy.open_consistent_study(
            storage, self._base_study_name, list(self.proposals.values()), list(self.results.values())
        )
        if study.name != self._current_study_name:
            log.warning(
                "The study %s conflicts with this run's results. The run continues in the study %s.",
                self._current_study_name,
                study.name,
            )
            self._current_study_name = study.name
        for number, proposal in sorted(self.proposals.items()):
            entry = study.entries.get(number)
            if number in self.results and not (entry and entry.outcome):
                self._push_result(study, proposal, self.results[number])
            if number not in study.entries:
                study.add_trial(proposal, self._owner)
        return study

    def _push_result(self, study: BlockStudy, proposal: TrialProposal, result: TrialRecord) -> None:
        """Finish the trial in the study. If a file of its folds is missing or corrupt, reopen the trial instead."""
        block = self._block
        if wait_until_visible(block.path, lambda: not find_missing_folds(block, result)):
            store_result = study.finish_trial if result.trial in study.entries else study.add_finished_trial
            store_result(proposal, result, serialize_trial(block, result))
            return
        for path in (block.get_trial_file(result.trial), *find_missing_folds(block, result)):
            path.unlink(missing_ok=True)
        del self.results[result.trial]

    def pull_trials(self, study: BlockStudy, space: "SearchSpace", max_claims: float, is_shared: bool) -> SearchState:
        """Fetch the finished trials, and claim up to `max_claims` unfinished or new ones.

        A new trial is proposed once all trials of the earlier batches have finished. Enqueued trials come after the
        initial trials, and do not count towards `search.trials`. `is_shared` enables heartbeats.
        """
        heartbeat_ages = study.record_heartbeat(self._owner) if is_shared else {}
        remaining_budget = self._block.run.config.trial_count
        remaining_claims = max_claims
        state: SearchState = "busy"
        for number in itertools.count():
            entry = study.entries.get(number)
            if entry:
                is_enqueued = entry.by_hand
            elif study.enqueued_trials:
                is_enqueued = remaining_budget == 0 or number >= len(space.initial_trials)
            else:
                is_enqueued = False
            if not is_enqueued:
                if remaining_budget == 0:
                    break
                remaining_budget -= 1

            if entry is None:
                if not self.results.keys() >= set(range(space.get_history_length(number))):
                    return state
                if remaining_claims < 1:
                    return "unclaimed"
                self._add_proposal(study, space, number, is_enqueued, is_shared)
                remaining_claims -= 1
            elif number in self.results:
                continue
            elif entry.outcome:
                self._pull_result(study, number)
            elif self._has_other_live_owner(entry, heartbeat_ages):
                self._block.get_proposal_file(number).unlink(missing_ok=True)
                self.proposals.pop(number, None)
            elif number in self.proposals:
                study.claim_trial(number, self._owner)
            elif remaining_claims >= 1:
                study.claim_trial(number, self._owner)
                self._save_proposal(study.read_proposal(number))
                remaining_claims -= 1
            else:
                state = "unclaimed"
        return "complete" if len(self.results) >= number else state

    def _has_other_live_owner(self, entry: TrialEntry, heartbeat_ages: dict[str, float]) -> bool:
        if entry.holder is None or entry.holder == self._owner:
            return False
        return heartbeat_ages.get(entry.holder, math.inf) < HEARTBEAT_TIMEOUT_SECONDS

    def _save_proposal(self, proposal: TrialProposal) -> None:
        self.proposals[proposal.trial] = proposal
        write_record(self._block.get_proposal_file(proposal.trial), proposal)

    def _pull_result(self, study: BlockStudy, trial_number: int) -> None:
        if trial_number not in self.proposals:
            self._save_proposal(study.read_proposal(trial_number))
        result = restore_trial(self._block, study.read_archive(trial_number))
        if result:
            self.results[trial_number] = result

    def _add_proposal(
        self, study: BlockStudy, space: "SearchSpace", trial_number: int, is_enqueued: bool, is_shared: bool
    ) -> None:
        block = self._block
        history_length = space.get_history_length(trial_number)
        for number in range(len(self._history), history_length):
            self._history.append(create_frozen_trial(self.proposals[number], self.results[number]))
        history = self._history[:history_length]
        if is_enqueued:
            proposal = propose_enqueued_trial(space, block.id, trial_number, history, study.get_next_enqueued_params())
        else:
            earlier = [self.proposals.get(number) or study.read_proposal(number) for number in range(trial_number)]
            proposal = propose_trial(space, block.id, trial_number, history, earlier)
        # Existing files with this number belong to a lost proposal, which may have had other parameters.
        for path in block.path.glob(f"trials/{trial_number:05}.*"):
            path.unlink()
        # A trial that no other run directory can claim is added by the next push, by when it has usually finished.
        if is_shared or is_enqueued:
            study.add_trial(proposal, self._owner, enqueued=is_enqueued)
        self._save_proposal(proposal)


def _push_with_retry(database: StudyDatabase, synchronizer: StudySynchronizer, block: BlockDirectory) -> BlockStudy:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with suppress(DatabaseUnavailableError), database.open_session(block) as storage:
        return synchronizer.push_trials(storage)
    # If the SQLite file was corrupt, the first session has renamed it.
    with database.open_session(block) as storage:
        return synchronizer.push_trials(storage)


def reopen_blocks_with_enqueued_trials(run: RunDirectory, blocks: list[BlockDirectory]) -> None:
    """Delete the selection of each block whose study has a new trial from `enqueue_trial`."""
    database = StudyDatabase(run)
    for block in blocks:
        if not block.read_selection():
            continue
        synchronizer = StudySynchronizer(block)
        study = _push_with_retry(database, synchronizer, block)
        next_entry = study.entries.get(len(synchronizer.proposals))
        has_enqueued_trial = next_entry.by_hand if next_entry else bool(study.enqueued_trials)
        if has_enqueued_trial:
            log.info("Block %s has a new enqueued trial.", block.id)
            block.selection_file.unlink()


def write_sqlite_copy(run: RunDirectory) -> None:
    """Write the studies to `study.db`, which outlives the run's PostgreSQL server and needs no password."""
    database = StudyDatabase(run, use_sqlite=True)
    for block in [*run.blocks, run.deployment_block]:
        if block.read_proposals():
            _push_with_retry(database, StudySynchronizer(block), block)
