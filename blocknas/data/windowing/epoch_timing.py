"""Where windows start relative to their event, in data that is already cut into epochs."""

import numpy as np

from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, find_name_index
from blocknas.data.windowing.recording import Recording
from blocknas.errors import BlocknasError


def is_same_start(first_seconds: float, second_seconds: float, rate_hz: float) -> bool:
    """One nominal start is rounded differently at each sampling rate."""
    return abs(first_seconds - second_seconds) <= max(0.75 / rate_hz, 0.002)


def is_event_locked(start_seconds: float, event_seconds: Array, epoch_length: int, rate_hz: float) -> bool:
    """Whether epochs were cut around events, unlike those that tile a recording."""
    if start_seconds:
        return True
    return len(event_seconds) > 1 and bool(np.median(np.diff(event_seconds)) * rate_hz > epoch_length + 1)


def find_window_in_epoch(
    epoch_start: float, epoch_length: int, window_start: float, window_length: int, rate_hz: float, source_name: str
) -> int:
    """Return the index of the window's first sample. Starts are in seconds from the event, and lengths in samples."""
    index = 0
    if not is_same_start(epoch_start, window_start, rate_hz):
        index = round((window_start - epoch_start) * rate_hz)
    if index < 0 or (index > 0 and index + window_length > epoch_length):
        raise BlocknasError(
            f"{source_name}: the epochs last from {epoch_start:g} to {epoch_start + epoch_length / rate_hz:g} s "
            f"around their event, and a window from {window_start:g} to {window_start + window_length / rate_hz:g} s. "
            "Cut epochs that contain it, or give another --offset."
        )
    return index


def compute_baseline_means(recording: Recording, starts: Array, options: ImportOptions) -> Array | None:
    """Return what MNE would have subtracted from the windows at `starts` (channels × windows), as in a model's epochs.

    Return None if there is nothing to subtract. A high-pass filter of the import has undone the correction.
    """
    model_input = options.model_input
    is_high_passed = options.band is not None and options.band[0] > 0
    if not model_input or model_input.windows_per_epoch != 1 or is_high_passed or recording.epoch_length:
        return None
    baseline = model_input.epoch_baseline
    if baseline is None or not recording.rate_hz:
        return None
    first, last = (np.array([baseline.start, baseline.end]) - (model_input.epoch_start or 0)) * recording.rate_hz
    # The tolerance absorbs the rounding of times that were stored as float32.
    sample_indices = np.add.outer(starts, np.arange(np.ceil(first - 0.01), last + 0.01).astype(int))
    means = np.zeros((len(recording.channels), len(starts)))
    for index, name in enumerate(recording.channels):
        if find_name_index(name, baseline.channels) is not None:
            means[index] = recording.signals[index].take(sample_indices, mode="clip").mean(axis=1)
    return means


def check_same_start(start: float, source_name: str, reference: float, reference_name: str, rate_hz: float) -> None:
    if not is_same_start(start, reference, rate_hz):
        raise BlocknasError(
            f"The windows of {source_name} start {start:g} s from their event, and those of {reference_name} "
            f"{reference:g} s. Crop all epochs to one span; for files, --offset {max(start, reference):g} and "
            "--window do that."
        )
