"""How often `predict` refuses held-out subjects as they are, and in other units, over five folds of subjects.

Usage: python benchmarks/amplitude_check.py DATA.npz...
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from blocknas.errors import BlocknasError
from blocknas.inference.amplitudes import MIN_WINDOW_COUNT, check_amplitudes, summarize_amplitudes

FOLD_COUNT = 5


def is_refused(recordings, training):
    try:
        check_amplitudes(recordings, [str(index) for index in range(len(training))], training, "data")
    except BlocknasError:
        return True
    return False


def measure_refusals(path):
    arrays = np.load(path)
    amplitudes = np.ptp(arrays["X"].astype(np.float32), axis=2)
    labels = arrays["y"]
    subjects = arrays["subject"]
    ids = np.unique(subjects)
    refusals = defaultdict(list)
    first_channel = np.where(np.arange(amplitudes.shape[1]) == 0, 9.81, 1)
    for fold in range(FOLD_COUNT):
        test_ids = ids[fold::FOLD_COUNT]
        training = summarize_amplitudes([amplitudes[subjects == name] for name in np.setdiff1d(ids, test_ids)])
        for title, factor in (("as is", 1), ("×9.81", 9.81), ("×0.2", 0.2), ("one channel ×9.81", first_channel)):
            recordings = [factor * amplitudes[subjects == name] for name in test_ids]
            subject_refusals = [is_refused([recording], training) for recording in recordings]
            refusals[f"subjects {title}"] += subject_refusals
            refusals[f"folds {title}"].append(any(subject_refusals) or is_refused(recordings, training))
        for label in np.unique(labels):
            recordings = [amplitudes[(subjects == name) & (labels == label)] for name in test_ids]
            recordings = [recording for recording in recordings if len(recording) >= MIN_WINDOW_COUNT]
            refusals["one class of a subject as is"] += [is_refused([recording], training) for recording in recordings]
            if recordings:
                refusals["one class of a fold as is"].append(is_refused(recordings, training))
    return refusals


if __name__ == "__main__":
    totals = defaultdict(list)
    for path in map(Path, sys.argv[1:]):
        refusals = measure_refusals(path)
        print(path.stem, *(f"{title} {sum(values)}/{len(values)};" for title, values in refusals.items()), flush=True)
        for title, values in refusals.items():
            totals[title] += values
    print("total", *(f"{title} {sum(values)}/{len(values)};" for title, values in totals.items()))
