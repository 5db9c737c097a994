"""No command presents the score of a run that is not finished and valid."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT_ROOT, QUICK_SETTINGS, run_cli

import blocknas
from blocknas import BlocknasError
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.storage.records import SubjectPredictions
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import read_record, write_record
from blocknas.storage.stored_job import load_config


def inject_leak(run_directory):
    run = RunDirectory(run_directory)
    block = run.blocks[0]
    path = block.get_refit_file(block.read_selection(), block.test_subjects[0])
    record = read_record(path, SubjectPredictions)
    record.fits[-1].unread["fit"].remove(block.test_subjects[0])
    write_record(path, record)


def test_failed_audit_removes_every_score(run_copy, finished_run):
    inject_leak(run_copy)
    assert blocknas.status(run_copy).standing.state == "unchecked"
    for read_result in (
        lambda: blocknas.compare(run_copy, finished_run),
        lambda: blocknas.compare(finished_run, run_copy),
        lambda: blocknas.deploy(run_copy),
        lambda: blocknas.report(run_copy).mean_accuracy,
        lambda: blocknas.report(run_copy).subjects,
        lambda: blocknas.run(out=run_copy, **QUICK_SETTINGS),
    ):
        with pytest.raises(BlocknasError, match=r"fails its audit(.|\n)*Leak"):
            read_result()
    summary = RunDirectory(run_copy).read_summary()
    assert (summary["mean_accuracy"], summary["metrics"], summary["audit"]["passed"]) == (None, None, False)
    assert not [*run_copy.glob("*.csv"), *run_copy.glob("paper/*"), *run_copy.glob("model")]
    assert "%" not in (run_copy / "report.html").read_text()
    output = run_cli("status", run_copy).stdout
    assert "NO RESULT" in output
    assert "Held-out" not in output


@pytest.mark.parametrize(
    "modify_run",
    [
        lambda run: run.summary_file.write_text(json.dumps(run.read_summary() | {"mean_accuracy": 0.999})),
        lambda run: run.summary_file.write_text("{"),
        lambda run: run.summary_file.write_text("[]"),
        lambda run: run.predictions_file.unlink(),
        lambda run: run.blocks[0].get_fold_file(0, 0).unlink(),
    ],
)
def test_status_ignores_summary_that_does_not_match_records(run_copy, finished_run, modify_run):
    assert blocknas.status(run_copy).summary["mean_accuracy"] == finished_run.mean_accuracy
    modify_run(RunDirectory(run_copy))
    status = blocknas.status(run_copy)
    assert (status.standing.state, status.summary) == ("unchecked", None)


def test_status_does_not_import_numpy(finished_run):
    code = f"import sys, blocknas; assert blocknas.status({str(finished_run.path)!r}).summary; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_extending_run_marks_model_as_stale(tmp_path, caplog):
    fixture_copy = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-1", tmp_path / "stored")
    assert not blocknas.status(fixture_copy / "run").messages
    with lock_run_directory(fixture_copy / "run"):
        prepare_run_directory(load_config(None, {"out": fixture_copy / "run", "search.trials": 3}))
    assert "STALE. Its run was extended from 2 to 3 trials" in blocknas.status(fixture_copy / "run").messages[0]
    blocknas.predict(shutil.copytree(fixture_copy / "run/model", tmp_path / "copy"), fixture_copy / "store.zarr")
    assert "STALE" in caplog.text
