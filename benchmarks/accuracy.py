"""Accuracy, network sizes and CPU time of default runs, over several seeds.

Usage: python benchmarks/accuracy.py OUT DATA.npz... [--set key=value]...
"""

import argparse
import os
import statistics
from pathlib import Path

import blocknas
from blocknas.config.job_file import parse_overrides


def get_cpu_seconds():
    """Return the user and system time of this process and of its finished workers."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new directory for the runs")
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    for data in arguments.data:
        start_time = get_cpu_seconds()
        options = {"workers": arguments.workers, **parse_overrides(arguments.set)}
        results = [
            blocknas.run(data, out=arguments.out / f"{data.stem}-{seed}", seed=seed, progress=False, **options)
            for seed in range(arguments.seeds)
        ]
        accuracies = [100 * result.mean_accuracy for result in results]
        parameter_counts = [block["parameters"] for result in results for block in result.summary["blocks"]]
        formatted_accuracies = ", ".join(f"{value:.1f}" for value in accuracies)
        seconds = get_cpu_seconds() - start_time
        print(
            f"{data.stem}: {statistics.fmean(accuracies):.2f}% ({formatted_accuracies}), "
            f"{min(parameter_counts):,} to {max(parameter_counts):,} parameters, "
            f"{seconds / len(results):.0f} CPU s a run",
            flush=True,
        )
