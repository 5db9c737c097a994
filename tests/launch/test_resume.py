"""Interrupting, resuming and extending a local run."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from helpers import (
    CLI_COMMAND,
    QUICK_FLAGS,
    QUICK_SETTINGS,
    assert_same_result,
    make_dataset,
    prepare_run,
    read_fit_log,
    run_cli,
    run_worker,
    wait_until,
)
from typer.testing import CliRunner

import blocknas
from blocknas import BlocknasError
from blocknas.cli.app import app
from blocknas.launch.prepare import lock_run_directory
from blocknas.storage.run_directory import RunDirectory


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def start_run(data_file, run_directory, worker_count=1):
    command = [
        *CLI_COMMAND,
        "run",
        "--data",
        data_file,
        "--out",
        run_directory,
        "--workers",
        str(worker_count),
        *QUICK_FLAGS,
    ]
    return subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_three_workers_match_one_worker_after_a_worker_is_killed(data_file, finished_run, tmp_path):
    process = start_run(data_file, tmp_path / "run", worker_count=3)
    wait_until(lambda: read_fit_log(tmp_path / "run"))
    psutil.Process(process.pid).children()[0].kill()
    output, _ = process.communicate()
    assert process.returncode == 0
    assert "Held-out accuracy" in output
    assert_same_result(tmp_path / "run", finished_run)


@pytest.mark.slow
def test_run_resumes_after_sigkill_sigint_and_parent_death(data_file, finished_run, tmp_path):
    run_directory = tmp_path / "run"
    total_fit_count = len(read_fit_log(finished_run))
    for send_signal, signal_number, fit_count in (
        (os.killpg, signal.SIGKILL, 2),
        (os.killpg, signal.SIGINT, 7),
        (os.kill, signal.SIGKILL, total_fit_count - 5),
    ):
        process = start_run(data_file, run_directory)
        wait_until(lambda count=fit_count: len(read_fit_log(run_directory)) >= count, poll_interval=0.002)
        send_signal(process.pid, signal_number)
        _, stderr = process.communicate()
        assert "Traceback" not in stderr
        assert process.returncode == (130 if signal_number == signal.SIGINT else -9)
        assert not (run_directory / "summary.json").exists()
    previous_fits = read_fit_log(run_directory)
    assert "Resuming" in start_run(data_file, run_directory).communicate()[1]
    assert read_fit_log(run_directory)[: len(previous_fits)] == previous_fits
    assert_same_result(run_directory, finished_run)


def test_second_process_cannot_lock_run(data_file, run_copy):
    with lock_run_directory(run_copy):
        process = run_cli("run", "--data", data_file, "--out", run_copy, *QUICK_FLAGS)
    assert process.returncode == 1
    assert f"in use by process {os.getpid()}" in process.stderr


def test_resume_lists_changed_settings_and_data(run_copy):
    arrays = make_dataset()
    arrays["X"][3, 0, 0] += 1
    with pytest.raises(BlocknasError) as error_info:
        blocknas.run(*arrays.values(), out=run_copy, **{**QUICK_SETTINGS, "seed": 4, "search.trials": 3})
    for expected_text in ("seed was 0, now 4", "search.trials was 6, now 3", "for subjects s3"):
        assert expected_text in str(error_info.value)
    assert RunDirectory(run_copy).config.seed == 0


def test_resume_accepts_new_paths_device_and_cluster_settings(run_copy, data_file, finished_run, tmp_path):
    store = blocknas.import_data(data_file, tmp_path / "moved.zarr")
    blocknas.run(store, out=run_copy, **{**QUICK_SETTINGS, "device": "auto", "cluster.partition": "other"})
    assert_same_result(run_copy, finished_run)


@pytest.mark.slow
def test_extended_run_matches_fresh_run(tmp_path, finished_run):
    run_directory = tmp_path / "run"
    initial_results = run_worker(prepare_run(run_directory, make_dataset(), **{"search.trials": 1}))
    (run_directory / "study.db").unlink()  # the study is rebuilt from the run's records
    invoke_cli("run", "--out", run_directory, "--set", "search.trials=6", "--workers", "1")
    assert (run_directory / "predictions.csv").read_bytes() == (finished_run.path / "predictions.csv").read_bytes()
    summary = json.loads((run_directory / "summary.json").read_text())
    assert [(step["from_trials"], step["to_trials"]) for step in summary["extensions"]] == [(1, 6)]
    repeated_refit_count = sum(len(block["targets"]) for block in summary["blocks"] if block["winner"] != 0)
    assert repeated_refit_count > 0
    assert len(read_fit_log(run_directory)) == len(read_fit_log(finished_run)) + repeated_refit_count
    assert initial_results.summary["complete"]


def test_run_completes_without_flock(tmp_path, monkeypatch, finished_run):
    def raise_enosys(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(fcntl, "lockf", raise_enosys)
    results = run_worker(prepare_run(tmp_path / "run", make_dataset()))
    assert results.summary["mean_accuracy"] == finished_run.mean_accuracy


def test_directory_with_unrelated_files_is_rejected_unchanged(data_file, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(BlocknasError, match="not a run directory"):
        blocknas.run(data_file, out=tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_status_reports_finished_and_partial_runs(run_copy):
    assert "Held-out accuracy" in invoke_cli("status", run_copy)
    (run_copy / "summary.json").unlink()
    shutil.rmtree(run_copy / "blocks/0/refits")
    status = invoke_cli("status", run_copy)
    assert "0/3" in status
    assert "PARTIAL RUN" in status
