"""Times a deployed model on one window and on many, in torch and in ONNX Runtime, and through `blocknas.predict`."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import blocknas
from blocknas.inference.model_card import ONNX_FILENAME, read_model_card
from blocknas.inference.onnx_runtime import load_onnx_predictor


def time_call(function, repeat_count):
    """The median seconds of CPU time and of wall time."""
    times = []
    for _ in range(repeat_count):
        start_times = time.process_time(), time.perf_counter()
        function()
        times.append((time.process_time() - start_times[0], time.perf_counter() - start_times[1]))
    return "{:10.4f} s CPU {:10.4f} s".format(*map(statistics.median, zip(*times, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="an .npz whose X suits the model; it is repeated as needed")
    parser.add_argument("--windows", type=int, default=100_000)
    arguments = parser.parse_args()
    card = read_model_card(arguments.model)
    X = np.load(arguments.data)["X"].astype(np.float32)
    repeated_windows = X[np.arange(arguments.windows) % len(X)]
    print(f"{card.parameters:,} parameters: {', '.join(member.family for member in card.members)}; {X.shape[1:]}")
    print(f"{'blocknas.predict, first call':40}", time_call(lambda: blocknas.predict(arguments.model, X[:1]), 1))
    torch.set_num_threads(1)
    network = blocknas.load_network(arguments.model)
    session = load_onnx_predictor(arguments.model / ONNX_FILENAME, thread_count=1)

    def apply_in_chunks(classify):
        return lambda windows: [classify(windows[start : start + 256]) for start in range(0, len(windows), 256)]

    for name, function in {
        "torch": apply_in_chunks(torch.no_grad()(lambda windows: network(torch.from_numpy(windows)))),
        "ONNX Runtime": apply_in_chunks(session),
        "blocknas.predict": lambda windows: blocknas.predict(arguments.model, windows),
    }.items():
        print(f"{name + ', one window':40}", time_call(lambda function=function: function(X[:1]), 11))
        print(
            f"{f'{name}, {len(repeated_windows):,} windows':40}",
            time_call(lambda function=function: function(repeated_windows), 1),
            flush=True,
        )


if __name__ == "__main__":
    main()
