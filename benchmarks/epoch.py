"""The same training work in `plain.py` and in blocknas: epochs at 3 × 1152 over 12 draws from the paper's space.

It uses the GPU if there is one: python benchmarks/epoch.py
blocknas's time includes all its set-up: the scaler, the optimiser and, on a GPU, graph capture and its check.
Each side runs in its own process, alternately, since blocknas also tunes the process's allocator.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.modules.setdefault("optuna", MagicMock())  # plain.py imports it only to search

import plain

from blocknas.launch.gpus import get_gpu_count
from blocknas.models.network import DataShape, Network
from blocknas.models.networks.paper import EARLY_FUSION_HYPERPARAMETERS, suggest_early_fusion_spec
from blocknas.training.device import configure_device, get_device_name
from blocknas.training.loop import TrainingConfig, train_model
from blocknas.training.scheduler import FitRequest, FitScheduler, estimate_slot_count
from blocknas.training.transfer import AllocateOnDevice
from blocknas.training.window_dataset import AccessTracker, SubjectWindows, WindowDataset

SHAPE = DataShape(3, 1152, 2)
LEARNING_RATE = 1e-4
_LABEL_HYPERPARAMETERS = ("conv", "width", "kernel", "norm", "pool", "pool_size", "head")
ON_GPU = get_gpu_count("auto") > 0


def sample_params(seed):
    rng = random.Random(seed)
    return {
        name: rng.choice(hyperparameter.domain)
        for name, hyperparameter in EARLY_FUSION_HYPERPARAMETERS.items()
        if name != "lr"
    }


def build_network(params):
    return Network([suggest_early_fusion_spec(params.__getitem__).build_branch(range(SHAPE.channels), SHAPE)])


def measure_output_difference(params):
    """Compare the two networks' outputs with the same weights, in training mode without dropout."""
    reference = plain.build(params, 3, 1152, 2)
    network = build_network(params).to(plain.DEVICE)
    body = network.branches[0].body
    x = torch.randn(4, 3, 1152, device=plain.DEVICE)
    with torch.no_grad():
        for parameter, reference_parameter in zip(body.parameters(), reference.parameters(), strict=True):
            parameter.copy_(reference_parameter)
        for module in [*body.modules(), *reference.modules()]:
            module.train(not isinstance(module, torch.nn.Dropout))
        return (body(x) - reference(x[:, None])).abs().max().item()


def serve_timings(side, window_count, epoch_count):
    """Time one list of fits for each line of standard input."""
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((window_count, 3, 1152), np.float32)
    labels = rng.integers(2, size=window_count)
    rows = np.arange(window_count)
    full_mask = np.ones(window_count, bool)
    torch.set_num_threads(1)
    if side == "plain":
        experiment = object.__new__(plain.Experiment)
        experiment.args = argparse.Namespace(batch=40)
        experiment.trained_windows = 0
        experiment.x = torch.tensor(signals, device=plain.DEVICE)[:, None]
        experiment.y = torch.tensor(labels, device=plain.DEVICE)
    else:
        device = configure_device(0 if ON_GPU else None)
        subject = SubjectWindows("s", signals, labels, rows, full_mask, full_mask)
        dataset = WindowDataset([subject], window_count, (1152, 1), device)
        scheduler = FitScheduler(device, estimate_slot_count(device, 40 * 3 * 1152))

    def run_fit(params, slot):
        with AllocateOnDevice(device):
            network = build_network(params).to(device, non_blocking=True)
        subset = AccessTracker(dataset).create_subset(["s"], "fit")
        yield from train_model(
            slot, network, subset, TrainingConfig(epoch_count, LEARNING_RATE, 40), 0, architecture=tuple(params.items())
        )

    def raise_failure(error):
        if error:
            raise error

    for line in sys.stdin:
        params_list = json.loads(line)
        start_time = time.perf_counter()
        for params in params_list:
            if side == "plain":
                x = experiment.scaled(rows)
                model = plain.build(params, 3, 1152, 2)
                adam = torch.optim.Adam(model.parameters(), LEARNING_RATE)
                for _ in range(epoch_count):
                    experiment.epoch(model, adam, x, rows)
            else:
                scheduler.submit_request(FitRequest(partial(run_fit, params), raise_failure))
        while side != "plain" and scheduler.is_busy:
            scheduler.run_until_completion()
        if ON_GPU:
            torch.cuda.synchronize()
        print(time.perf_counter() - start_time, flush=True)


def main(arguments):
    command = [sys.executable, __file__, f"--windows={arguments.windows}", f"--epochs={arguments.epochs}", "--side"]
    sides = [
        subprocess.Popen([*command, side], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for side in ("plain", "blocknas")
    ]

    def time_both_sides(*params_list):
        for side in sides:
            print(json.dumps(params_list), file=side.stdin, flush=True)
            yield float(side.stdout.readline())

    torch.set_num_threads(1)
    print(f"{get_device_name(torch.device(plain.DEVICE))}, torch {torch.__version__}, one thread")
    print(f"{arguments.epochs} epoch(s) of {arguments.windows} windows, one timing each")
    print(
        "warm-up, not counted: plain {:.2f} s, blocknas {:.2f} s".format(
            *time_both_sides(sample_params(arguments.draws))
        )
    )
    draws = [sample_params(seed) for seed in range(arguments.draws)]
    ratios = []
    if arguments.concurrent:
        plain_seconds, blocknas_seconds = time_both_sides(*draws)
        speedup = plain_seconds / blocknas_seconds
        print(
            f"{speedup:.1f}× for {len(draws)} concurrent fits: {blocknas_seconds:.1f} s against {plain_seconds:.1f} s"
        )
    else:
        for params in draws:
            plain_seconds, blocknas_seconds = time_both_sides(params)
            ratios.append(plain_seconds / blocknas_seconds)
            label = " ".join(str(params[name]) for name in _LABEL_HYPERPARAMETERS)
            print(
                f"{label:42} plain {plain_seconds:6.2f} s  blocknas {blocknas_seconds:6.2f} s  {ratios[-1]:4.1f}×  "
                f"outputs differ by {measure_output_difference(params):.0e}",
                flush=True,
            )
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}×")
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=1840, help="by default those of an inner fold of BioVid")
    parser.add_argument("--epochs", type=int, default=10 if ON_GPU else 1, help="per fit")
    parser.add_argument("--draws", type=int, default=12)
    parser.add_argument("--concurrent", action="store_true", default=ON_GPU, help="all draws at once, in lanes")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.side:
        serve_timings(parsed.side, parsed.windows, parsed.epochs)
    else:
        main(parsed)
