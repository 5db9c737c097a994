"""A whole default experiment against `plain.py`, side by side, each on a core of its own, start-up included.

Usage: python benchmarks/whole_run.py [DATA.npz]. It takes as long as `plain.py`: half an hour or more.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent


def time_command(command, core):
    start_time = time.perf_counter()
    pinned = ["taskset", "--cpu-list", str(core), sys.executable, *map(str, command)]
    subprocess.run(pinned, check=True, capture_output=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    return time.perf_counter() - start_time


def main(data, seed_count, directory):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(time_command, [BENCHMARK_DIRECTORY / "plain.py", data, directory / "plain.json"], cores[0])
        seconds = []
        accuracies = []
        for seed in range(seed_count):
            run_directory = directory / str(seed)
            command = [
                "-m",
                "blocknas",
                "run",
                "--data",
                data,
                "--out",
                run_directory,
                "--workers=1",
                f"--set=seed={seed}",
            ]
            seconds.append(time_command(command, cores[-1]))
            accuracies.append(json.loads((run_directory / "summary.json").read_text())["mean_accuracy"])
            print(f"blocknas, seed {seed}: {accuracies[-1]:.1%} in {seconds[-1]:.1f} s", flush=True)
    baseline = json.loads((directory / "plain.json").read_text())
    print(f"plain.py, seed 0: {baseline['mean_accuracy']:.1%} in {plain.result():.0f} s")
    print(f"blocknas: {statistics.fmean(accuracies):.1%}, {plain.result() / statistics.fmean(seconds):.1f}× faster")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, default=BENCHMARK_DIRECTORY.parent.parent / "shared/data/emg_small.npz"
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.data.exists():
        sys.exit(f"{arguments.data} does not exist. Name an .npz with X, y and subject.")
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.data, arguments.seeds, Path(directory))
