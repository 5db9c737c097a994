"""`blocknas deploy`, and predictions with its ONNX file."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK_SETTINGS, make_dataset, read_fit_log, run_cli, run_worker, save_npz
from typer.testing import CliRunner

import blocknas
from blocknas import BlocknasError
from blocknas.cli.app import app
from blocknas.config.job_file import make_config
from blocknas.inference.model_card import read_model_card
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("model")]

METADATA = {"channels": ["EDA", "ECG"], "sampling_rate_hz": 32.0}
SEARCH_SETTINGS = {"search.families": ["statistics", "spectrum"], "search.trials": 2}

# Prints the variable at the moment when onnxruntime is imported.
TELEMETRY_SCRIPT = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def record_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(record_import)
import blocknas
blocknas.predict(*sys.argv[1:])
"""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployed")
    paths = {"data": save_npz(directory / "data.npz", make_dataset() | METADATA), "out": directory / "run"}
    with lock_run_directory(paths["out"]):
        run = prepare_run_directory(make_config(QUICK_SETTINGS, SEARCH_SETTINGS, paths))
    run_worker(run)
    blocknas.report(run.path)
    result = CliRunner().invoke(app, ["deploy", str(run.path), "--workers=1"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "agrees with torch" in result.stdout
    return run.model_directory


def test_deploy_searches_and_fits_on_all_subjects(model_directory):
    fits = [fit for fit in read_fit_log(model_directory.parent) if fit["block"] == "deploy"]
    assert {fit["trial"] for fit in fits if fit["stage"] == "search"} == {0, 1}
    windows_per_epoch = [fit["trained_windows"] // fit["epochs"] for fit in fits if fit["stage"] == "deploy"]
    assert windows_per_epoch == [144] * len(read_model_card(model_directory).members)
    assert "not a test of these weights" in " ".join((model_directory / "README.md").read_text().split())
    assert blocknas.audit(model_directory.parent).passed


def test_predict_agrees_with_torch_and_matches_channels_by_name(model_directory, tmp_path):
    X, _, subject_ids = make_dataset().values()
    data_file = save_npz(tmp_path / "new.npz", {"X": X[:, ::-1], "channels": ["ecg", "EDA"], "subject": subject_ids})
    process = run_cli("predict", model_directory, data_file, "--out", tmp_path / "out.csv")
    assert "was trained on subject s0" in process.stderr
    table = pd.read_csv(tmp_path / "out.csv")
    expected = blocknas.load_network(model_directory)(torch.from_numpy(X)).detach().numpy()
    assert list(table.columns[:4]) == ["window", "predicted", "p_0", "p_1"]
    np.testing.assert_allclose(table[["p_0", "p_1"]], expected, atol=1e-4)
    np.testing.assert_allclose(blocknas.predict(model_directory, X[:1]).p_1, expected[:1, 1], atol=1e-4)


def test_predict_detects_training_data_by_windows_not_subject_ids(model_directory, caplog):
    blocknas.predict(model_directory, make_dataset(seed=5)["X"], subject=make_dataset()["subject"])
    assert "was trained on" not in caplog.text
    blocknas.predict(model_directory, make_dataset()["X"])
    assert "was trained on some of these windows" in caplog.text


def test_onnx_runtime_loads_without_telemetry(model_directory):
    command = [sys.executable, "-c", TELEMETRY_SCRIPT, model_directory, model_directory.parents[1] / "data.npz"]
    assert subprocess.check_output(command, text=True).split() == ["1"]


def test_predict_splits_unlabelled_recording_into_windows(model_directory, tmp_path):
    X = make_dataset()["X"][:3]
    recording = pd.DataFrame({"ecg": X[:, 1].ravel(), "extra": 1.5, "eda": X[:, 0].ravel()})
    recording.to_csv(tmp_path / "new.csv", index=False)
    actual = blocknas.predict(model_directory, tmp_path / "new.csv").p_1
    np.testing.assert_allclose(actual, blocknas.predict(model_directory, X).p_1, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sampling_rate_hz": 64.0}, "rate is 64 Hz, and the model's is 32"),
        ({"X": np.ones((2, 2, 40))}, "length is 40 samples, and the model's is 32"),
        ({"channels": ["EDA", "EMG"]}, "needs channel ECG"),
    ],
)
def test_predict_rejects_incompatible_data(model_directory, tmp_path, overrides, message):
    data_file = save_npz(tmp_path / "new.npz", {"X": np.ones((2, 2, 32))} | METADATA | overrides)
    with pytest.raises(BlocknasError, match=message):
        blocknas.predict(model_directory, data_file)
