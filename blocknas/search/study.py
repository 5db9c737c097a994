"""A block's Optuna study, which is the record of its search.

Beside Optuna's own data, the system attributes of a trial hold its entry, its proposal and, once it has finished, its
archive: the records of its folds with their out-of-fold predictions. Only checkpoints are not stored.

Optuna loads all attributes of a trial at once, and archives are large. A finished trial is immutable, so its entry is
also cached in the system attributes of the study, and opening a study reads only those and the unfinished trials.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, Self

import optuna
import sqlalchemy
from optuna.distributions import json_to_distribution
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.records import TrialProposal, TrialRecord
from blocknas.storage.serialization import Record, check_format_version

STUDY_FORMAT = 2  # studies of format 1 have other names, and no attributes

# System attributes of a trial.
_ENTRY_KEY = "blocknas:entry"
_PROPOSAL_KEY = "blocknas:proposal"
_ARCHIVE_KEY = "blocknas:archive"
# System attributes of the study.
_HEARTBEAT_KEY_PREFIX = "blocknas:heard:"  # followed by the owner
_FINISHED_KEY_PREFIX = "blocknas:finished:"  # followed by Optuna's trial number

_OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


class TrialEntry(Record):
    """The summary of a trial, by which a study and a run directory are compared."""

    format: int = STUDY_FORMAT
    trial: int  # the number in the run directory. Optuna's number differs if another program has added trials
    by_hand: bool  # added with `enqueue_trial`
    proposal: str  # the digest of its proposal
    outcome: str | None = None  # the digest of its result
    holder: str | None = None  # its owner: the run directory that is fitting it


def compute_record_digest(record: TrialProposal | TrialRecord) -> str:
    fields = [record.params, record.skipped] if isinstance(record, TrialProposal) else [record.state, record.scores]
    return compute_sha256(json.dumps(fields, sort_keys=True).encode())[:16]


def create_frozen_trial(
    proposal: TrialProposal, result: TrialRecord | None, system_attrs: dict[str, Any] | None = None
) -> FrozenTrial:
    """Convert to an Optuna trial, which is running if `result` is None. Step k holds the score after k folds."""
    distributions = {name: json_to_distribution(text) for name, text in proposal.distributions.items()}
    if result is None:
        return optuna.trial.create_trial(
            state=TrialState.RUNNING, params=proposal.params, distributions=distributions, system_attrs=system_attrs
        )
    intermediate_values = dict(enumerate(result.scores, 1))
    if not intermediate_values and result.halfway_score is not None:
        intermediate_values = {0: result.halfway_score}  # pruned during its first fold
    return optuna.trial.create_trial(
        state=_OPTUNA_STATES[result.state],
        value=result.scores[-1] if result.state == "complete" else None,
        params=proposal.params,
        distributions=distributions,
        intermediate_values=intermediate_values,
        user_attrs={"parameters": result.parameters},
        system_attrs=system_attrs,
    )


class BlockStudy:
    """A snapshot of a study, valid for one database session. `trial_number` is always the run directory's number."""

    def __init__(self, storage: BaseStorage, name: str) -> None:
        self.name = name
        self.entries: dict[int, TrialEntry] = {}  # by trial number
        self.enqueued_trials: list[FrozenTrial] = []  # added with `enqueue_trial`, and still waiting
        self._storage = storage
        self._optuna_numbers: dict[int, int] = {}  # by trial number
        self._proposals: dict[int, dict[str, Any]] = {}  # of the trials that were unfinished in the snapshot
        try:
            self._study_id = storage.get_study_id_from_name(name)
        except KeyError:
            self._study_id = storage.create_new_study([optuna.study.StudyDirection.MAXIMIZE], name)
        self._load_trials()

    @classmethod
    def open_consistent_study(
        cls, storage: BaseStorage, name: str, proposals: Sequence[TrialProposal], results: Sequence[TrialRecord]
    ) -> Self:
        """Open the first of `name`, `name-2`, … that does not conflict with `proposals` and `results`.

        Two runs of one job can conflict, because scores on a GPU are not reproducible.
        """
        study = cls(storage, name)
        suffix = 1
        while study._has_conflict(proposals, results):
            suffix += 1
            study = cls(storage, f"{name}-{suffix}")
        return study

    def _has_conflict(self, proposals: Sequence[TrialProposal], results: Sequence[TrialRecord]) -> bool:
        for proposal in proposals:
            entry = self.entries.get(proposal.trial)
            if entry and entry.proposal != compute_record_digest(proposal):
                return True
        for result in results:
            entry = self.entries.get(result.trial)
            if entry and entry.outcome not in (None, compute_record_digest(result)):
                return True
        return False

    def _load_trials(self) -> None:
        study_attributes = self._storage.get_study_system_attrs(self._study_id)
        states = (TrialState.WAITING, TrialState.RUNNING)
        unfinished_trials = {
            trial.number: trial for trial in self._storage.get_all_trials(self._study_id, deepcopy=False, states=states)
        }
        for optuna_number in itertools.count():
            cache_key = f"{_FINISHED_KEY_PREFIX}{optuna_number}"
            if cache_key in study_attributes:
                self._load_finished_trial(optuna_number, study_attributes[cache_key])
                continue
            trial = unfinished_trials.get(optuna_number) or self._read_trial(optuna_number)
            if trial is None:
                return
            if trial.state.is_finished():  # by another program or an earlier release, or just before a crash
                entry_fields = trial.system_attrs.get(_ENTRY_KEY)
                self._load_finished_trial(optuna_number, entry_fields)
                self._cache_finished_trial(optuna_number, entry_fields)
            else:
                self._load_unfinished_trial(trial)

    def _read_trial(self, optuna_number: int) -> FrozenTrial | None:
        try:
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._study_id, optuna_number)
        except KeyError:
            return None
        return self._storage.get_trial(trial_id)

    def _parse_entry(self, entry_fields: dict[str, Any]) -> TrialEntry:
        check_format_version(f"The study {self.name}", entry_fields.get("format"), STUDY_FORMAT)
        return TrialEntry.model_validate(entry_fields)

    def _register_entry(self, entry: TrialEntry, optuna_number: int) -> None:
        self.entries[entry.trial] = entry
        self._optuna_numbers[entry.trial] = optuna_number

    def _load_finished_trial(self, optuna_number: int, entry_fields: dict[str, Any] | None) -> None:
        if entry_fields is None:  # another program's trial
            return
        entry = self._parse_entry(entry_fields)
        if entry.outcome:  # otherwise another program has ended the trial, and it is added again
            self._register_entry(entry, optuna_number)

    def _load_unfinished_trial(self, trial: FrozenTrial) -> None:
        if _ENTRY_KEY in trial.system_attrs:
            # An outcome is left over from a `finish_trial` that was interrupted.
            entry = self._parse_entry({**trial.system_attrs[_ENTRY_KEY], "outcome": None})
            self._register_entry(entry, trial.number)
            self._proposals[entry.trial] = trial.system_attrs[_PROPOSAL_KEY]
        elif trial.state == TrialState.WAITING:
            self.enqueued_trials.append(trial)

    def _cache_finished_trial(self, optuna_number: int, entry_fields: dict[str, Any] | None) -> None:
        self._storage.set_study_system_attr(self._study_id, f"{_FINISHED_KEY_PREFIX}{optuna_number}", entry_fields)

    def _get_trial_id(self, trial_number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, self._optuna_numbers[trial_number])

    def _read_attribute(self, trial_number: int, key: str) -> Any:
        return self._storage.get_trial_system_attrs(self._get_trial_id(trial_number)).get(key)

    def _write_entry(self, trial_id: int, entry: TrialEntry) -> None:
        self._storage.set_trial_system_attr(trial_id, _ENTRY_KEY, entry.model_dump())
        self.entries[entry.trial] = entry

    def read_proposal(self, trial_number: int) -> TrialProposal:
        fields = self._proposals.get(trial_number) or self._read_attribute(trial_number, _PROPOSAL_KEY)
        return TrialProposal.model_validate(fields)

    def read_archive(self, trial_number: int) -> str:
        return str(self._read_attribute(trial_number, _ARCHIVE_KEY))

    def get_next_enqueued_params(self) -> dict[str, Any]:
        return dict(self.enqueued_trials[0].system_attrs.get("fixed_params", {}))

    def add_trial(self, proposal: TrialProposal, owner: str | None, enqueued: bool = False) -> None:
        """Add a running trial. With `enqueued`, the first enqueued trial is started in place of creating one."""
        entry = TrialEntry(
            trial=proposal.trial, by_hand=proposal.by_hand, proposal=compute_record_digest(proposal), holder=owner
        )
        system_attrs = {_ENTRY_KEY: entry.model_dump(), _PROPOSAL_KEY: proposal.model_dump()}
        template = create_frozen_trial(proposal, None, system_attrs)
        if not enqueued:
            trial_id = self._storage.create_new_trial(self._study_id, template)
            self._register_entry(entry, self._storage.get_trial_number_from_id(trial_id))
            return
        waiting_trial = self.enqueued_trials.pop(0)
        self._register_entry(entry, waiting_trial.number)
        trial_id = self._get_trial_id(entry.trial)
        for name in template.params.keys() - waiting_trial.params.keys():
            distribution = template.distributions[name]
            internal_value = distribution.to_internal_repr(template.params[name])
            self._storage.set_trial_param(trial_id, name, internal_value, distribution)
        self._storage.set_trial_system_attr(trial_id, _PROPOSAL_KEY, proposal.model_dump())
        self._write_entry(trial_id, entry)
        self._storage.set_trial_state_values(trial_id, TrialState.RUNNING)

    def add_finished_trial(self, proposal: TrialProposal, result: TrialRecord, archive: str) -> None:
        """Equivalent to `add_trial` and `finish_trial`, in two transactions in place of eleven."""
        entry = TrialEntry(
            trial=proposal.trial,
            by_hand=proposal.by_hand,
            proposal=compute_record_digest(proposal),
            outcome=compute_record_digest(result),
        )
        system_attrs = {_ENTRY_KEY: entry.model_dump(), _PROPOSAL_KEY: proposal.model_dump(), _ARCHIVE_KEY: archive}
        trial_id = self._storage.create_new_trial(self._study_id, create_frozen_trial(proposal, result, system_attrs))
        optuna_number = self._storage.get_trial_number_from_id(trial_id)
        self._register_entry(entry, optuna_number)
        self._cache_finished_trial(optuna_number, entry.model_dump())

    def claim_trial(self, trial_number: int, owner: str) -> None:
        entry = self.entries[trial_number]
        if entry.holder != owner:
            self._write_entry(self._get_trial_id(trial_number), entry.model_copy(update={"holder": owner}))

    def finish_trial(self, proposal: TrialProposal, result: TrialRecord, archive: str) -> None:
        """Store a result. Setting the state commits it: after an earlier interruption the trial is still running."""
        trial_id = self._get_trial_id(result.trial)
        trial = create_frozen_trial(proposal, result)
        entry = self.entries[result.trial].model_copy(update={"outcome": compute_record_digest(result), "holder": None})
        for step, score in trial.intermediate_values.items():
            self._storage.set_trial_intermediate_value(trial_id, step, score)
        self._storage.set_trial_user_attr(trial_id, "parameters", result.parameters)
        self._storage.set_trial_system_attr(trial_id, _ARCHIVE_KEY, archive)
        self._write_entry(trial_id, entry)
        self._storage.set_trial_state_values(trial_id, trial.state, trial.values)
        self._cache_finished_trial(self._optuna_numbers[result.trial], entry.model_dump())

    def record_heartbeat(self, owner: str) -> dict[str, float]:
        """Record a heartbeat of `owner`, and return the age in seconds of each owner's latest heartbeat.

        The times come from the PostgreSQL server, since the clocks of the owners' hosts may differ.
        """
        assert isinstance(self._storage, RDBStorage)
        with self._storage.engine.connect() as connection:
            query = sqlalchemy.select(sqlalchemy.extract("epoch", sqlalchemy.func.now()))
            server_time = float(connection.execute(query).scalar_one())
        self._storage.set_study_system_attr(self._study_id, _HEARTBEAT_KEY_PREFIX + owner, server_time)
        return {
            key.removeprefix(_HEARTBEAT_KEY_PREFIX): server_time - heartbeat_time
            for key, heartbeat_time in self._storage.get_study_system_attrs(self._study_id).items()
            if key.startswith(_HEARTBEAT_KEY_PREFIX)
        }
