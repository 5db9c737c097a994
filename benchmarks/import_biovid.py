"""Importing a generated Part A of full size, against a plain pandas loop with the same filters.

Usage: python benchmarks/import_biovid.py [--subjects 87]. The files take 1.2 GB of temporary space.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from generated_biovid import write_biovid_dataset
from scaling import measure_command
from scipy import signal

FILTERS = {
    "gsr": signal.butter(3, 0.2, "low", fs=512, output="sos"),
    "ecg": signal.butter(3, [0.1, 250], "band", fs=512, output="sos"),
    "emg_trapezius": signal.butter(4, [20, 250], "band", fs=512, output="sos"),
}
PADDING = {"gsr": {"padtype": "constant", "padlen": 2815}}


def read_reference_window(path):
    table = pd.read_csv(path, sep="\t")
    gsr, ecg, emg = (
        signal.sosfiltfilt(sections, table[name].to_numpy(), **PADDING.get(name, {}))
        for name, sections in FILTERS.items()
    )
    times = np.linspace(-1, 1, len(ecg))
    ecg = ecg - np.polyval(np.polyfit(times, ecg, 5), times)
    return signal.resample_poly([gsr, ecg, emg], 1, 2, axis=1, padtype="line").astype(np.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=87)
    with tempfile.TemporaryDirectory() as directory:
        root = write_biovid_dataset(Path(directory, "PartA"), parser.parse_args().subjects, files_per_class=20)
        start_time = time.perf_counter()
        file_count = len(np.stack([read_reference_window(path) for path in root.glob("*/*/*.csv")]))
        plain_seconds = time.perf_counter() - start_time
        blocknas_seconds, _, peak_bytes = measure_command("import", root, Path(directory, "biovid.zarr"))
    print(f"{file_count:,} files: pandas {plain_seconds:.1f} s, blocknas {blocknas_seconds:.1f} s")
    print(f"{plain_seconds / blocknas_seconds:.1f}× as fast, in {peak_bytes / 1e6:.0f} MB")
