"""The CPU time and peak memory of importing one large file that holds all subjects.

Usage: python benchmarks/large_files.py [--subjects 40] [--baseline CHECKOUT] [FILE...]

The data is noise. In a table a subject has 100,000 rows of five channels, and in an array 500 windows of 4 × 500.
Each import is a fresh process. With --baseline, the package in that directory imports the same file for comparison.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from scipy.io import savemat

ROWS_PER_SUBJECT = 100_000
WINDOWS_PER_SUBJECT = 500
IMPORT_SCRIPT = """
import logging, re, sys, time, blocknas
logging.disable(logging.WARNING)
blocknas.import_data(sys.argv[1], sys.argv[2], window=100)
peak_kilobytes = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{time.process_time():.1f} s, {peak_kilobytes * 1024 / 1e6:,.0f} MB")
"""


def make_table(subject_count, is_interleaved=False):
    rng = np.random.default_rng(0)
    row_indices = np.arange(subject_count * ROWS_PER_SUBJECT)
    if is_interleaved:
        samples, subjects = np.divmod(row_indices, subject_count)
    else:
        subjects, samples = np.divmod(row_indices, ROWS_PER_SUBJECT)
    channels = {name: rng.normal(size=len(row_indices)).round(4) for name in "abcd"}
    channels["e"] = rng.integers(-200, 200, len(row_indices))
    return pa.table({"subject": subjects, "time": samples / 100, **channels, "label": samples // 1000 % 2})


def make_arrays(subject_count, order="C"):
    window_indices = np.arange(subject_count * WINDOWS_PER_SUBJECT)
    signals = np.random.default_rng(0).normal(size=(len(window_indices), 4, 500)).round(1)
    subjects = window_indices // WINDOWS_PER_SUBJECT
    return {"X": np.asarray(signals, order=order), "y": window_indices % 2, "subject": subjects}


WRITERS = {
    "sorted.csv": lambda path, count: pa.csv.write_csv(make_table(count), path),
    "interleaved.csv": lambda path, count: pa.csv.write_csv(make_table(count, is_interleaved=True), path),
    "sorted.parquet": lambda path, count: pa.parquet.write_table(make_table(count), path),
    "plain.mat": lambda path, count: savemat(path, make_arrays(count)),
    "compressed.mat": lambda path, count: savemat(path, {"study": make_arrays(count)}, do_compression=True),
    "column_major.npz": lambda path, count: np.savez(path, **make_arrays(count, order="F")),
}


def measure_import(path, checkout):
    store_path = path.with_name("store.zarr")
    command = [sys.executable, "-P", "-c", IMPORT_SCRIPT, path, store_path]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": str(checkout)})
    shutil.rmtree(store_path)
    return output.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=list(WRITERS))
    parser.add_argument("--subjects", type=int, default=40)
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], *filter(None, [arguments.baseline])]
    for name in arguments.files:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            WRITERS[name](path, arguments.subjects)
            measurements = [measure_import(path, checkout) for checkout in checkouts]
            print(name, f"{path.stat().st_size / 1e6:,.0f} MB", *measurements, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
