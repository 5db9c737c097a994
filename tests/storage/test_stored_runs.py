"""Runs of blocknas 0.5.0, without layers, and of 0.6.0, with teachers and a size budget. They hold simulated data."""

import shutil

import pytest
from helpers import PROJECT_ROOT, run_worker

import blocknas
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.results.audit.checks import audit_records, audit_run
from blocknas.results.run_results import RunResults
from blocknas.storage.database import get_study_name
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.stored_job import load_config

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests/fixtures"


@pytest.fixture
def stored_run(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "format-2/store.zarr", tmp_path / "format-2/store.zarr")
    return RunDirectory(shutil.copytree(FIXTURE_DIRECTORY / "run-0.5.0", tmp_path / "run"))


def test_stored_run_keeps_its_result_and_study_name(stored_run):
    assert get_study_name(stored_run, 0) == "783970c7980983b3-block-0"
    assert blocknas.status(stored_run.path).summary["mean_score"] == 0.375
    result = blocknas.report(stored_run.path)
    assert result.mean_score == 0.375
    assert [block["macs"] for block in result.summary["blocks"]] == [None, None]
    assert "did not record their layers" in stored_run.report_file.read_text()


def test_extended_run_selects_among_old_and_new_trials(stored_run):
    with lock_run_directory(stored_run.path):
        run = prepare_run_directory(load_config(None, {"out": stored_run.path, "search.trials": 3}))
    results = run_worker(run)
    assert audit_records(results).violations == []
    assert [trial.macs is None for trial in results.trials[0]] == [True, True, False]
    assert all(block["macs"] > 0 for block in results.summary["blocks"])


def test_stored_run_of_format_3_passes_its_audit():
    run = RunDirectory(FIXTURE_DIRECTORY / "run-0.6.0")
    results = RunResults(run)
    audit = audit_run(results, run.read_summary())
    assert (audit.violations, audit.fit_count) == ([], 26)
    assert (results.summary["mean_score"], results.summary["size_budgets"][0]["mean_score"]) == (0.4375, 0.53125)
    assert get_study_name(run, 0) == "08ad63b1f63cccca-block-0"
