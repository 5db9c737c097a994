"""The `nas` recipe against its own first trial, against random sampling, and against the `default` recipe.

Usage: python benchmarks/nas.py OUT DATA.npz... [--variants nas first_trial ...] [--set key=value]...
Each run has one worker. The network of each `nas` run's first block is also timed in ONNX Runtime, on one thread.
"""

import argparse
import statistics
import timeit
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

import blocknas
from blocknas.config.job_file import parse_overrides
from blocknas.config.recipes import NAS_RECIPE, RECIPES
from blocknas.inference.export import export_onnx
from blocknas.inference.onnx_runtime import load_onnx_predictor
from blocknas.search.custom_space import create_search_space
from blocknas.storage.run_directory import RunDirectory

# Each variant is a recipe for the name "nas", and job settings. A run stores its recipe, so its workers use it too.
VARIANTS = {
    "nas": (NAS_RECIPE, {"recipe": "nas"}),
    "first_trial": (replace(NAS_RECIPE, trials=1), {"recipe": "nas"}),
    "random": (replace(NAS_RECIPE, random_trials=NAS_RECIPE.trials), {"recipe": "nas"}),
    "default": (NAS_RECIPE, {"recipe": "default"}),
}


def describe_onnx_file(run_directory, path):
    """The size and the latency depend on the architecture alone, so the network has random weights."""
    run = RunDirectory(run_directory)
    space = create_search_space(run.config, run.data_info)
    network = space.build_network(run.blocks[0].read_selection().members[0].params).eval()
    windows = torch.randn(3, space.shape.channels, space.shape.samples)
    export_onnx(network, windows, path)
    predict = load_onnx_predictor(path, thread_count=1)
    window = windows[:1].numpy()
    seconds = statistics.median(timeit.repeat(lambda: predict(window), number=1, repeat=501))
    return f"{path.stat().st_size / 1000:.0f} kB and {1000 * seconds:.3f} ms in ONNX"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a directory for the runs")
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--set", action="append", default=["search.metric=accuracy"])
    arguments = parser.parse_args()
    for data in arguments.data:
        for name in arguments.variants:
            recipe, settings = VARIANTS[name]
            run_directory = arguments.out / f"{name}-{data.stem}"
            with patch.dict(RECIPES, nas=recipe):
                options = settings | parse_overrides(arguments.set)
                result = blocknas.run(data, out=run_directory, workers=1, progress=False, **options)
            parameter_counts = [block["parameters"] for block in result.summary["blocks"]]
            fields = [
                f"{data.stem}, {name}: {100 * result.mean_accuracy:.2f}%",
                f"{min(parameter_counts):,} to {max(parameter_counts):,} parameters",
                f"{result.summary['compute']['seconds']:.0f} s of fitting",
            ]
            if name == "nas":
                fields.append(describe_onnx_file(run_directory, arguments.out / f"{data.stem}.onnx"))
            print(", ".join(fields), flush=True)
