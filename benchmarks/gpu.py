"""The GPU's figures, in under 8 minutes and without the network.

Usage: python benchmarks/gpu.py [DATA.npz]. `--dry-run` tries the script itself, on the CPU and on tiny data.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import blocknas
from blocknas.launch.gpus import GpuUnavailableError, get_gpu_count
from blocknas.results.progress import get_progress
from blocknas.storage.run_directory import RunDirectory

BENCHMARK_DIRECTORY = Path(__file__).parent
UTILIZATION_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=500"]


def print_row(title, result, target):
    print(f"{title:44} {result:58} target: {target}", flush=True)


def time_run(data, run_directory, settings, timeout):
    """Return the run's duration as text, extrapolated if it was stopped at `timeout`."""
    command = [sys.executable, "-m", "blocknas", "run", "--data", data, "--out", run_directory]
    command += [f"--set={setting}" for setting in settings]
    if "device=cuda" in settings:
        command.append("--workers=1")
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            if process.wait(timeout):
                sys.exit(f"The run in {run_directory} failed.")
        except subprocess.TimeoutExpired:
            process.terminate()
    seconds = time.perf_counter() - start_time
    run = RunDirectory(run_directory)
    if run.read_summary():
        return f"{seconds:.0f} s"
    fraction = min(0.99, get_progress(run, run.blocks).completed_fraction)
    estimate = f"; about {seconds / fraction:.0f} s in all" if fraction else ""
    return f"stopped at {fraction:.0%} after {seconds:.0f} s{estimate}"


def print_utilization(monitor):
    gpu_count = subprocess.check_output(["nvidia-smi", "--list-gpus"]).count(b"\n")
    samples = [int(line) for line in monitor.communicate()[0].split() if line.isdigit()]
    utilization = max(statistics.fmean(samples[index::gpu_count] or [0]) for index in range(gpu_count))
    print_row("Utilisation during it, of the busiest card", f"{utilization:.0f}%", "70% or more")


def compare_with_cpu(data, directory, device, settings, seed_count):
    deadline = time.monotonic() + 150
    score_pairs = []
    for seed in range(seed_count):
        run_directories = [directory / f"{side}-{seed}" for side in ("device", "cpu")]
        for run_directory, run_device in zip(run_directories, (device, "cpu"), strict=True):
            timeout = deadline - time.monotonic()
            if timeout > 10:
                time_run(data, run_directory, [f"device={run_device}", f"seed={seed}", *settings], timeout)
        summary_files = [run_directory / "summary.json" for run_directory in run_directories]
        if all(path.exists() for path in summary_files):
            score_pairs.append([json.loads(path.read_text())["mean_score"] for path in summary_files])
    means = " against ".join(f"{statistics.fmean(scores):.1%}" for scores in zip(*score_pairs, strict=True))
    print_row(
        f"GPU against CPU on {data.stem}", f"{means or 'timed out'}, {len(score_pairs)} seed(s)", "within 1 point"
    )


def main(data, is_dry_run, directory):
    device = "cpu" if is_dry_run else "cuda"
    settings = ["search.trials=2", "search.epochs=1"] if is_dry_run else []
    epoch_flags = ["--windows=40", "--epochs=1", "--draws=2"] if is_dry_run else []
    data_shape = {"subjects": 6, "length": 64} if is_dry_run else {}

    epoch_command = [sys.executable, BENCHMARK_DIRECTORY / "epoch.py", "--concurrent", *epoch_flags]
    lines = subprocess.check_output(epoch_command, text=True).splitlines()
    print(lines[0], "\n")
    print_row("The same training work, against plain PyTorch", lines[-1], "5×; the aim is 15×")

    store = blocknas.simulate(directory / "data.zarr", **data_shape)
    duration = time_run(store, directory / "default", [f"device={device}", *settings], 60)
    print_row("BioVid-sized default run (simulated)", duration, "under 15 s on an H100")
    monitor = None if is_dry_run else subprocess.Popen(UTILIZATION_QUERY, stdout=subprocess.PIPE, text=True)
    try:
        paper_settings = [f"device={device}", "recipe=paper", *settings]
        duration = time_run(store, directory / "paper", paper_settings, 10 if is_dry_run else 180)
    finally:
        if monitor:
            monitor.terminate()
    print_row("BioVid-sized paper run (simulated)", duration, "under 120 s on an H100")
    if monitor:
        print_utilization(monitor)

    if data.exists():
        compare_with_cpu(data, directory, device, settings, seed_count=1 if is_dry_run else 3)
    else:
        print_row("GPU against CPU", f"not measured: there is no {data}", "within 1 point")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, default=BENCHMARK_DIRECTORY.parent.parent / "shared/data/emg_small.npz"
    )
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    try:
        get_gpu_count("cpu" if arguments.dry_run else "cuda")
    except GpuUnavailableError as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.data, arguments.dry_run, Path(directory))
