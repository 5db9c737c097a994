"""Each reader against a plain loop over its library, and its memory at ten times the subjects.

Usage: python benchmarks/readers.py [LAYOUT...] [--subjects 2]

The plain loop reads, cuts and saves float32 windows with `numpy.save`. It checks nothing and computes no checksum.
Times are the least CPU seconds of three passes in one process, so libraries are loaded. Memory is the peak of a
fresh `blocknas import` process.
"""

import argparse
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mne
import mne_bids
import numpy as np
import pandas as pd
import wfdb
from import_biovid import read_reference_window
from scipy.io import loadmat

import blocknas
from blocknas.data.readers import FORMATS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import dataset_writers

# Per subject: an hour of two channels at 64 Hz, 100 BioVid files, or that many windows.
SIZES = {"biovid": 600, "biovid-authors": 200, "painmonit": 48}
PEAK_MEMORY_SCRIPT = "from blocknas.cli.app import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"


def split_by_subject(X, subjects):
    return (X[subjects == name] for name in np.unique(subjects))


def cut_segments(values, starts, stops):
    return np.concatenate(
        [dataset_writers.split_into_windows(values[:, start:stop]) for start, stop in zip(starts, stops, strict=True)]
    )


def cut_annotated_segments(raw):
    annotations = raw.annotations
    return cut_segments(
        raw.get_data(),
        raw.time_as_index(annotations.onset),
        raw.time_as_index(annotations.onset + annotations.duration),
    )


def read_plainly(layout, path):
    """Each subject's windows."""
    if layout == "arrays":
        arrays = np.load(path)
        yield from split_by_subject(arrays["X"], arrays["subject"])
    elif layout == "matlab":
        arrays = loadmat(path)
        yield from split_by_subject(arrays["X"], arrays["subject"])
    elif layout == "painmonit":
        yield from split_by_subject(np.load(path / "X.npy")[..., 0].swapaxes(1, 2), np.load(path / "subjects.npy"))
    elif layout == "biovid":
        yield from (np.stack(list(map(read_reference_window, directory.iterdir()))) for directory in path.glob("*/*"))
    elif layout == "biovid-authors":
        for file in path.glob("Test/GSR/*_data.npy"):
            halves = [
                [np.load(source_path)[..., 0] for source_path in path.glob(f"{half}/*/{file.name}")]
                for half in ("Test", "Train")
            ]
            yield np.concatenate([np.stack(half, axis=1) for half in halves])
    elif layout == "eeg":
        yield from (cut_annotated_segments(mne.io.read_raw(file)) for file in path.iterdir())
    elif layout == "bids":
        yield from (
            cut_annotated_segments(mne_bids.read_raw_bids(source_path))
            for source_path in mne_bids.find_matching_paths(path, extensions=".edf")
        )
    elif layout == "wfdb":
        for header in path.glob("*.hea"):
            values = wfdb.read_record(header, layout="uniform").signals.values.T
            annotations = wfdb.read_annotations(header.with_suffix(".atr")).sample
            yield cut_segments(values, annotations, [*annotations[1:], values.shape[1]])
    elif layout == "empatica":
        for name, events in pd.read_csv(path / "e.csv").groupby("subject"):
            values = np.stack([pd.read_csv(file, skiprows=1).iloc[:, 0] for file in (path / name).iterdir()])
            starts = (events.onset * dataset_writers.RATE_HZ).astype(int)
            yield cut_segments(values, starts, starts + (events.duration * dataset_writers.RATE_HZ).astype(int))
    else:
        for table in map(pd.read_csv, path.iterdir()):
            starts = np.flatnonzero(table.label != table.label.shift())
            yield cut_segments(table[dataset_writers.CHANNELS].to_numpy().T, starts, [*starts[1:], len(table)])


def measure_cpu_seconds(function, output_directory):
    times = []
    for _ in range(3):
        start_time = time.process_time()
        function()
        times.append(time.process_time() - start_time)
        shutil.rmtree(output_directory)
    return min(times)


def measure_peak_megabytes(dataset, output_directory):
    flags = [f"--{key}={value}" for key, value in dataset.import_options.items()]
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, "import", dataset.path, output_directory, *flags]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    shutil.rmtree(output_directory)
    return int(status.split("VmHWM:")[1].split()[0]) / 1e3


def benchmark_reader(layout, subjects, directory):
    output_directory = directory / "out"
    size = SIZES.get(layout, 3600)
    small, large = (
        dataset_writers.write_dataset(layout, directory / str(count), count, size)
        for count in (subjects, 10 * subjects)
    )

    def import_plainly():
        output_directory.mkdir()
        for index, windows in enumerate(read_plainly(layout, large.path)):
            np.save(output_directory / str(index), np.ascontiguousarray(windows, np.float32))

    plain_seconds = measure_cpu_seconds(import_plainly, output_directory)
    blocknas_seconds = measure_cpu_seconds(
        lambda: blocknas.import_data(large.path, output_directory, **large.import_options), output_directory
    )
    memory = " and ".join(f"{measure_peak_megabytes(dataset, output_directory):.0f}" for dataset in (small, large))
    timings = f"plain {plain_seconds:5.2f} s, blocknas {blocknas_seconds:5.2f} s"
    print(f"{layout:15} {timings} ({plain_seconds / blocknas_seconds:.2f}×); {memory} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(FORMATS))
    parser.add_argument("--subjects", type=int, default=2)
    arguments = parser.parse_args()
    mne.set_log_level("error")
    logging.disable(logging.WARNING)
    for layout in arguments.layouts:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_reader(layout, arguments.subjects, Path(directory))
