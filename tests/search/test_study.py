"""The Optuna study as the record of a search."""

import shutil

import optuna
import pytest
from helpers import (
    PROJECT_ROOT,
    QUICK_SETTINGS,
    assert_same_predictions,
    make_dataset,
    prepare_run,
    read_fit_log,
    run_worker,
)
from optuna.storages import RDBStorage
from optuna.trial import TrialState

import blocknas
from blocknas.launch.prepare import reopen_searches
from blocknas.search.study import BlockStudy, compute_record_digest
from blocknas.search.trial_archive import restore_trial
from blocknas.storage.database import get_study_name
from blocknas.storage.records import TrialProposal, TrialRecord
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import read_record, write_record

NETWORK_SETTINGS = {"search.families": "compact", "search.trials": 3}


def list_fitted_folds(directory):
    return [(fit["block"], fit["trial"], fit["fold"]) for fit in read_fit_log(directory) if fit["stage"] == "search"]


def list_selected_checkpoints(run):
    checkpoints = []
    for block in run.blocks:
        members = block.read_selection().members
        checkpoints += [(block.id, member.trial, member.fold) for member in members if member.checkpoint]
    return checkpoints


def load_study(run, block_id=0):
    return optuna.load_study(study_name=get_study_name(run, block_id), storage=f"sqlite:///{run.path}/study.db")


def record_loaded_trials(monkeypatch, storage):
    """Return a list that collects each trial that `storage` loads, which includes its archive."""
    loaded_trials = []
    get_trial = storage.get_trial
    get_all_trials = storage.get_all_trials

    def record_trial(trial_id):
        loaded_trials.append(get_trial(trial_id))
        return loaded_trials[-1]

    def record_all_trials(*args, **kwargs):
        trials = get_all_trials(*args, **kwargs)
        loaded_trials.extend(trials)
        return trials

    monkeypatch.setattr(storage, "get_trial", record_trial)
    monkeypatch.setattr(storage, "get_all_trials", record_all_trials)
    return loaded_trials


@pytest.mark.parametrize("settings", [{"search.trials": 3}, NETWORK_SETTINGS], ids=["default", "networks"])
def test_empty_directory_refits_only_selected_checkpoints(tmp_path, settings):
    expected = run_worker(prepare_run(tmp_path / "first", make_dataset(), **settings))
    run = prepare_run(tmp_path / "second", make_dataset(), **settings)
    shutil.copy(expected.run.path / "study.db", run.path)
    actual = run_worker(run)
    assert list(actual.iter_prediction_rows()) == list(expected.iter_prediction_rows())
    assert blocknas.report(run.path).summary["audit"]["passed"]
    assert sorted(list_fitted_folds(run.path)) == sorted(list_selected_checkpoints(run))
    if settings is NETWORK_SETTINGS:
        assert list_selected_checkpoints(run)


def test_study_name_depends_only_on_data_and_result_settings(tmp_path):
    def get_name(label, arrays, settings):
        return get_study_name(prepare_run(tmp_path / label, arrays, **settings), 0)

    relabelled = make_dataset()
    relabelled["y"][0] ^= 1
    distinct_jobs = [
        (make_dataset(), {}),
        (relabelled, {}),
        (make_dataset(seed=1), {}),
        (make_dataset(class_count=3), {"classes": {"a": ["0"], "b": ["1", "2"]}}),
        (make_dataset(class_count=3), {"classes": {"a": ["0", "1"], "b": ["2"]}}),
        (make_dataset(), {"seed": 1}),
        (make_dataset(), {"search.epochs": 4}),
        (make_dataset(), {"crop.length": 24}),
        (make_dataset(), {"channels": "0"}),
    ]
    names = [get_name(str(index), *job) for index, job in enumerate(distinct_jobs)]
    assert len(set(names)) == len(distinct_jobs)
    neutral_settings = {"search.trials": 9, "device": "auto", "lanes": 2, "cluster.partition": "x"}
    assert get_name("equivalent", make_dataset(), neutral_settings) == names[0]


def test_enqueued_trials_are_run_and_reported(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(), **NETWORK_SETTINGS)
    run_worker(run)
    study = load_study(run)
    study.enqueue_trial({"lr": 0.00321})
    study.enqueue_trial({"depht": 3})
    study.enqueue_trial({"lr": 1e9})
    reopen_searches(run, False)
    run_worker(run)
    result = blocknas.report(run.path)

    valid, misspelled, out_of_range = run.blocks[0].read_trials()[3:]
    assert valid.params["lr"] == 0.00321
    assert valid.scores
    assert "it has no depht" in misspelled.note
    assert "cannot be run" in out_of_range.note
    assert [block["added_by_hand"] for block in result.summary["blocks"]] == [[3, 4, 5], []]
    assert "Added by hand" in run.report_file.read_text()
    assert "3 trials were added by hand" in (run.path / "paper/methods.txt").read_text()
    optuna_trials = load_study(run).trials
    assert all(trial.state.is_finished() for trial in optuna_trials)
    assert optuna_trials[3].params == valid.params


def test_trials_of_other_programs_are_ignored(tmp_path, finished_run):
    run = prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": 1})
    run_worker(run)
    load_study(run).optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    run_worker(prepare_run(run.path, make_dataset()))
    assert_same_predictions(blocknas.report(run.path), finished_run)


def test_conflicting_scores_continue_in_new_study(run_copy):
    run = RunDirectory(run_copy)
    trial_file = run.blocks[0].get_trial_file(0)
    trial = read_record(trial_file, TrialRecord)
    write_record(trial_file, trial.model_copy(update={"scores": [0.123] * len(trial.scores)}))
    blocknas.report(run_copy, studies=True)
    assert load_study(run).trials[0].value == trial.scores[-1]
    new_trials = load_study(run, "0-2").trials
    assert new_trials[0].value == 0.123
    assert len(new_trials) == QUICK_SETTINGS["search.trials"]


def test_stored_study_opens_and_loads_finished_trials_once(tmp_path, monkeypatch):
    run = RunDirectory(shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2", tmp_path / "stored") / "run")
    block = run.blocks[0]
    trials = block.read_trials()
    storage = RDBStorage(f"sqlite:///{run.path}/study.db")
    (name,) = [name for name in optuna.get_all_study_names(storage) if name.endswith("-block-0")]
    loaded_trials = record_loaded_trials(monkeypatch, storage)
    for _ in range(2):
        study = BlockStudy(storage, name)
        assert [entry.outcome for entry in study.entries.values()] == [compute_record_digest(trial) for trial in trials]
        assert len(loaded_trials) == len(trials) > 0
    for trial in trials:
        assert study.read_proposal(trial.trial).params == trial.params
        assert restore_trial(block, study.read_archive(trial.trial)) == trial


PROPOSAL = TrialProposal(trial=0, params={}, distributions={})
RESULT = TrialRecord(trial=0, state="complete", params={}, scores=[0.5])


@pytest.fixture
def storage(tmp_path):
    """A database whose study "name" has one running trial."""
    storage = RDBStorage(f"sqlite:///{tmp_path}/study.db")
    BlockStudy(storage, "name").add_trial(PROPOSAL, "owner")
    return storage


def test_opening_study_loads_no_archive(storage, monkeypatch):
    BlockStudy(storage, "name").finish_trial(PROPOSAL, RESULT, "archive")
    loaded_trials = record_loaded_trials(monkeypatch, storage)
    assert BlockStudy(storage, "name").entries[0].outcome == compute_record_digest(RESULT)
    assert not loaded_trials


@pytest.mark.parametrize(
    ("failing_method", "expected_outcome"),
    [("set_trial_state_values", None), ("set_study_system_attr", compute_record_digest(RESULT))],
)
def test_interrupted_finish_counts_only_if_state_was_set(storage, monkeypatch, failing_method, expected_outcome):
    def raise_error(*args):
        raise ConnectionError

    study = BlockStudy(storage, "name")
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(storage, failing_method, raise_error)
        study.finish_trial(PROPOSAL, RESULT, "archive")
    assert BlockStudy(storage, "name").entries[0].outcome == expected_outcome


def test_trial_ended_by_other_program_is_added_again(storage):
    optuna.load_study(study_name="name", storage=storage).tell(0, state=TrialState.FAIL)
    study = BlockStudy(storage, "name")
    assert not study.entries
    study.add_trial(PROPOSAL, "owner")
    study.finish_trial(PROPOSAL, RESULT, "archive")
    assert BlockStudy(storage, "name").read_archive(0) == "archive"
