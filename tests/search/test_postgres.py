"""Workers against a real PostgreSQL server."""

import subprocess
import sys

import optuna
import pytest
from helpers import (
    CLI_COMMAND,
    QUICK_FLAGS,
    assert_same_predictions,
    assert_same_result,
    make_dataset,
    prepare_run,
    read_fit_log,
    run_cli,
    run_cli_checked,
    run_worker,
    wait_until,
)

import blocknas
from blocknas.search import study_sync
from blocknas.search.custom_space import create_search_space
from blocknas.search.study_database import StudyDatabase, open_postgres_storage
from blocknas.storage.database import DatabaseUnavailableError
from blocknas.storage.run_directory import RunDirectory

pytestmark = pytest.mark.slow

# The processes are forked after the imports, and the barrier makes them connect at the same time.
CONCURRENT_OPEN_SCRIPT = """
import multiprocessing
from optuna.storages import RDBStorage
from blocknas.search.study_database import open_postgres_storage

def open_storage():
    barrier.wait()
    open_postgres_storage(url)

RDBStorage("sqlite://")  # triggers the lazy imports
url = input()
context = multiprocessing.get_context("fork")
barrier = context.Barrier(16)
processes = [context.Process(target=open_storage) for _ in range(16)]
for process in processes:
    process.start()
for process in processes:
    process.join()
    print(process.exitcode)
"""


def start_run(data_file, output_directory, *flags):
    return subprocess.Popen([*CLI_COMMAND, "run", "--data", data_file, "--out", output_directory, *QUICK_FLAGS, *flags])


def run_and_report(directory, **settings):
    run_worker(prepare_run(directory, make_dataset(), **settings))
    return blocknas.report(directory)


def list_local_folds(directory):
    """Return the folds that this run directory has fitted, without those that it has pulled from the study."""
    fits = [fit for block in RunDirectory(directory).blocks for fit in block.read_fold_fits()]
    return [(fit.block, fit.trial, fit.fold) for fit in fits if not fit.origin]


def test_16_workers_open_empty_database_concurrently(postgres_url):
    output = subprocess.check_output([sys.executable, "-c", CONCURRENT_OPEN_SCRIPT], input=postgres_url, text=True)
    assert output.split() == ["0"] * 16


def test_two_jobs_share_server_and_survive_outage(
    postgres_server, postgres_url, data_file, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("BLOCKNAS_DATABASE_URL", postgres_url)
    run_worker(prepare_run(tmp_path / "other", make_dataset(seed=1)))
    directory = tmp_path / "run"
    process = start_run(data_file, directory, "--workers=2")
    wait_until(lambda: read_fit_log(directory))

    postgres_server("stop", "--mode=immediate")
    wait_until(lambda: any("Waiting for the database" in log.read_text() for log in directory.glob("logs/*")))
    assert "The database is down" in run_cli_checked("status", directory)
    blocks = RunDirectory(directory).blocks
    wait_until(lambda: all(len(block.read_proposals()) == len(block.read_trials()) for block in blocks))

    postgres_server("start")
    assert process.wait() == 0
    assert_same_result(directory, finished_run)
    assert "down" not in run_cli_checked("status", directory)
    studies = optuna.get_all_study_summaries(open_postgres_storage(postgres_url))
    assert [study.n_trials for study in studies] == [6] * 4


def test_run_directories_share_study_without_repeating_folds(postgres_url, data_file, tmp_path, monkeypatch):
    settings = {
        "search.families": "compact",
        "search.parallel": 4,
        "search.epochs": 10,
        "search.members": 1,
        "refit.epochs": 1,
    }
    reference = run_and_report(tmp_path / "reference", **settings)
    monkeypatch.setenv("BLOCKNAS_DATABASE_URL", postgres_url)
    flags = ["--workers=1", *(f"--set={key}={value}" for key, value in settings.items())]
    processes = [start_run(data_file, tmp_path / name, *flags) for name in ("first", "second")]
    assert [process.wait() for process in processes] == [0, 0]
    run_and_report(tmp_path / "late", **settings)

    first_folds = list_local_folds(tmp_path / "first")
    second_folds = list_local_folds(tmp_path / "second")
    assert first_folds
    assert second_folds
    assert not list_local_folds(tmp_path / "late")
    assert sorted(first_folds + second_folds) == list_local_folds(tmp_path / "reference")
    for name in ("first", "second", "late"):
        assert_same_predictions(tmp_path / name, reference)


def test_trials_are_reclaimed_after_heartbeat_timeout(postgres_url, finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKNAS_DATABASE_URL", postgres_url)
    monkeypatch.setattr(study_sync, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    abandoned_run = prepare_run(tmp_path / "abandoned", make_dataset())
    block = abandoned_run.blocks[0]
    space = create_search_space(abandoned_run.config, abandoned_run.data_info)
    synchronizer = study_sync.StudySynchronizer(block)
    with StudyDatabase(abandoned_run).open_session(block) as storage:
        synchronizer.pull_trials(synchronizer.push_trials(storage), space, max_claims=2, is_shared=True)
    assert len(block.read_proposals()) == 2
    assert_same_result(run_and_report(tmp_path / "run"), finished_run)


def test_outage_timeout_stops_worker_without_showing_password(
    postgres_server, postgres_url, data_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("BLOCKNAS_DATABASE_URL", postgres_url)
    postgres_server("stop")
    with pytest.raises(DatabaseUnavailableError):
        run_worker(prepare_run(tmp_path / "run", make_dataset(), **{"cluster.database_wait_minutes": 0.01}))
    process = run_cli("run", "--data", data_file, "--out", tmp_path / "second")
    assert process.stderr.startswith("Error: The database cannot be used")
    assert "cret" not in process.stderr
    postgres_server("start")
