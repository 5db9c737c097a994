"""What the host does for each fit on a GPU, counted under the CUDA emulation of the tests. It needs no GPU.

Usage: python benchmarks/host_work.py {default,paper}
The host's time is the CPU time of the scheduling thread outside torch's calls on device tensors.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import cuda_emulation
from helpers import make_dataset, prepare_run, read_fit_log, run_worker

# The default recipe's 11 trials; and the paper's reference network, of 7.7 million parameters.
SCENARIOS = {
    "default": ({"subject_count": 8, "channel_count": 3, "window_length": 64}, {"search.trials": 11}),
    "paper": (
        {"subject_count": 8, "windows_per_subject": 2, "channel_count": 3, "window_length": 1152},
        {"recipe": "paper", "search.trials": 1, "search.epochs": 2, "lanes": 2},
    ),
}


class DeviceTimer(TorchFunctionMode):
    """Sums the time of the calls that a GPU would run, with the emulation's overhead."""

    seconds = 0.0

    def exclude_call(self, function, *args):
        start = time.thread_time()
        function(*args)
        self.seconds += time.thread_time() - start

    def __torch_function__(self, function, types, args=(), kwargs=None):
        start = time.thread_time()
        result = function(*args, **(kwargs or {}))
        if any(map(cuda_emulation.is_on_device, tree_leaves((args, result)))):
            self.seconds += time.thread_time() - start
        return result


def count_host_work(scenario, directory):
    warm_up_run = prepare_run(directory / "warm-up", make_dataset(), **{"search.trials": 1})  # for torch's lazy imports
    with cuda_emulation.emulate_cuda():
        run_worker(warm_up_run, ["s0"], cuda_emulation.CUDA)
    shape, settings = SCENARIOS[scenario]
    run = prepare_run(directory / "run", make_dataset(**shape), **settings)
    with cuda_emulation.emulate_cuda() as counts, DeviceTimer() as timer:
        replay = torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda graph: timer.exclude_call(replay, graph)
        start = time.thread_time()
        run_worker(run, device=cuda_emulation.CUDA)
        host_seconds = time.thread_time() - start - timer.seconds
    fit_count = len(read_fit_log(run.path))
    print(f"{scenario}: {fit_count} fits; per fit, the host takes {1000 * host_seconds / fit_count:.0f} ms")
    for name, count in sorted(counts.items()):
        print(f"  {name:18} {count:8,} {count / fit_count:8.1f} per fit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    with tempfile.TemporaryDirectory() as directory:
        count_host_work(parser.parse_args().scenario, Path(directory))
