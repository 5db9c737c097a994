import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from blocknas.config.job_file import make_config
from blocknas.data.readers.arrays import create_source_from_arrays
from blocknas.data.source import ImportOptions
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.results.run_results import RunResults
from blocknas.search.custom_space import create_search_space
from blocknas.search.worker import Worker
from blocknas.training.device import configure_device
from blocknas.training.window_dataset import SubjectWindows, WindowDataset

PROJECT_ROOT = Path(__file__).parents[1]
REAL_DATA_DIRECTORY = PROJECT_ROOT.parent / "shared" / "data"
requires_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason="the real data in ../shared/data is absent"
)
REQUIRES_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")]
DEVICES = [
    pytest.param(torch.device("cpu"), id="cpu"),
    pytest.param(torch.device("cuda", 0), id="gpu", marks=REQUIRES_GPU),
]

QUICK_SETTINGS = {
    "device": "cpu",
    "protocol.blocks": 2,
    "protocol.inner_folds": 2,
    "search.trials": 6,
    "search.epochs": 3,
}
QUICK_FLAGS = [f"--set={key}={value}" for key, value in QUICK_SETTINGS.items()]
CLI_COMMAND = [sys.executable, "-m", "blocknas"]


def make_dataset(
    subject_count=6, windows_per_subject=24, channel_count=2, window_length=32, class_count=2, effect_size=0.6, seed=0
):
    """The amplitude rises with the label. The subjects' windows are interleaved."""
    rng = np.random.default_rng(seed)
    window_count = subject_count * windows_per_subject
    subject_indices = np.arange(window_count) % subject_count
    y = np.arange(window_count) // subject_count % class_count
    gain = rng.lognormal(0, 0.1, subject_count)[subject_indices] * (1 + effect_size * y)
    X = (rng.standard_normal((window_count, channel_count, window_length)) * gain[:, None, None]).astype(np.float32)
    return {"X": X, "y": y, "subject": np.array([f"s{index}" for index in subject_indices])}


def save_npz(path, arrays):
    np.savez(path, **arrays)
    return path


def run_cli(*arguments, **options):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def run_cli_checked(*arguments, **options):
    process = run_cli(*arguments, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def prepare_run(run_directory, arrays, **settings):
    with lock_run_directory(run_directory):
        source = create_source_from_arrays(arrays["X"], arrays["y"], arrays["subject"], ImportOptions())
        return prepare_run_directory(make_config(QUICK_SETTINGS, settings, {"out": run_directory}), source)


def make_search_space(tmp_path, arrays, **settings):
    run = prepare_run(tmp_path / "run", arrays, **settings)
    return create_search_space(run.config, run.data_info)


def make_window_dataset(device, signals, crop):
    """Subject `a` has these signals, and `b` the same plus 1000."""
    rows = np.arange(len(signals))
    full_mask = np.ones(len(signals), bool)
    subjects = [
        SubjectWindows(name, signals + offset, rows % 2, rows, full_mask, full_mask)
        for name, offset in (("a", 0), ("b", 1000))
    ]
    return WindowDataset(subjects, 2 * len(signals), crop, device)


def run_worker(run, test_subjects=None, device=None):
    """Run a worker in this process, where it starts faster and can be patched."""
    test_subjects = run.subjects if test_subjects is None else test_subjects
    blocks = [block for block in run.blocks if set(block.test_subjects) & set(test_subjects)]
    device = configure_device(device.index if device else None)
    Worker(run, device, "test", use_managed_server=False, log_file=None).run_tasks(blocks, test_subjects)
    return RunResults(run)


def read_fit_log(run_directory):
    path = Path(run_directory) / "fits.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def assert_same_predictions(run_directory, reference):
    assert (Path(run_directory) / "predictions.csv").read_bytes() == (Path(reference) / "predictions.csv").read_bytes()


def assert_same_result(run_directory, reference):
    """Assert bitwise equal predictions from the same fits, each of which ran once."""
    assert_same_predictions(run_directory, reference)
    assert sorted(fit["weights"] for fit in read_fit_log(run_directory)) == sorted(
        fit["weights"] for fit in read_fit_log(reference)
    )


def wait_until(condition, timeout=180, poll_interval=0.02):
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(poll_interval)
