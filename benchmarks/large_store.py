"""Runs on simulated stores that exceed a cap on each process's heap, against runs without the cap.

Usage: python benchmarks/large_store.py [GIGABYTES...] [--set KEY=VALUE]... Each store is written to TMPDIR.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from blocknas.data.source import DataSource, SubjectData
from blocknas.data.store import write_store

HEAP_CAP_BYTES = 2 * 10**9
SUBJECT_SHAPE = (1040, 8, 3000)  # a night of 8 EEG channels at 100 Hz, in windows of 30 s: 0.1 GB
SUBJECTS_PER_GIGABYTE = 10
CLASS_COUNT = 5


def simulate_subject(index):
    """Noise with a faint slow wave, whose amplitude rises with the label."""
    rng = np.random.default_rng(index)
    labels = rng.integers(CLASS_COUNT, size=SUBJECT_SHAPE[0])
    signals = rng.random(SUBJECT_SHAPE, np.float32)
    signals[:, 0] += 0.01 * labels[:, None] * np.sin(np.linspace(0, 20, SUBJECT_SHAPE[2]))
    return SubjectData(f"s{index}", signals, labels.astype(str))


def cap_heap():
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_CAP_BYTES, HEAP_CAP_BYTES))


def measure_run(store, run_directory, settings, is_capped):
    """Return the CPU seconds of all processes, and the peak bytes of the largest."""
    command = [sys.executable, "-m", "blocknas", "run", "--data", store, "--out", run_directory, "--workers=1"]
    command += [f"--set={setting}" for setting in ["device=cpu", *settings]]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=cap_heap if is_capped else None)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("blocknas failed")
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def compare_runs(gigabytes, settings, directory):
    subject_count = round(SUBJECTS_PER_GIGABYTE * gigabytes)
    source = DataSource("simulated", None, 100, subject_count, map(simulate_subject, range(subject_count)))
    store = write_store(source, directory / "data.zarr").path
    predictions = set()
    for name in ("capped", "uncapped"):
        cpu_seconds, peak_bytes = measure_run(store, directory / name, settings, is_capped=name == "capped")
        predictions.add((directory / name / "predictions.csv").read_bytes())
        print(f"{gigabytes:g} GB, {name}: {cpu_seconds:.0f} s of CPU, peak {peak_bytes / 1e6:.0f} MB", flush=True)
    print(f"{gigabytes:g} GB: the predictions are {'the same' if len(predictions) == 1 else 'DIFFERENT'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[3, 10], help="in gigabytes")
    parser.add_argument("--set", action="append", default=[], help="job keys")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as directory:
            compare_runs(size, arguments.set, Path(directory))
