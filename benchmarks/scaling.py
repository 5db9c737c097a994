"""Time and memory of default runs with one worker, on simulated data of several sizes.

Usage: python benchmarks/scaling.py [SUBJECTSxWINDOWSxCHANNELSxSAMPLES...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = ["20x40x3x1152", "20x400x3x1152", "200x40x3x1152", "87x40x3x1152", "20x40x64x256", "20x40x1x10000"]


def save_dataset(path, subject_count, windows_per_subject, channel_count, window_length):
    """Noise with a faint slow wave in one class."""
    rng = np.random.default_rng(0)
    window_count = subject_count * windows_per_subject
    X = rng.standard_normal((window_count, channel_count, window_length), np.float32)
    y = np.arange(window_count) % 2
    X[y == 1] += np.sin(np.linspace(0, 20, window_length)) * 2 / np.sqrt(channel_count * window_length)
    np.savez(path, X=X, y=y, subject=np.arange(window_count) // windows_per_subject)
    return X.nbytes


def measure_command(*arguments):
    """Run a blocknas command, and return its seconds, CPU seconds, and the peak bytes of the largest process."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "blocknas", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("blocknas failed")
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--set", action="append", default=[], help="job keys")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as directory:
            data = Path(directory, "data.npz")
            signal_bytes = save_dataset(data, *map(int, size.split("x")))
            settings = [f"--set={setting}" for setting in arguments.set]
            seconds, cpu_seconds, peak_bytes = measure_command(
                "run", "--data", data, "--out", Path(directory, "run"), "--workers=1", *settings
            )
        memory = f"signals {signal_bytes / 1e6:.0f} MB, peak {peak_bytes / 1e6:.0f} MB"
        print(f"{size}: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU; {memory}")
