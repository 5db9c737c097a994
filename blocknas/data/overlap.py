"""Detecting overlapping windows that are not in the order in which they were cut."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blocknas.metrics import Array

_PROBE_COUNT = 16
_MAX_CHANNELS = 4
_WINDOWS_PER_CHUNK = 64
_MIN_PROBE_LENGTH = 6
_MAX_PROBE_LENGTH = 48
_MAX_DISTANCE_RATIO = 0.2  # of a match, to the best match of the time-reversed probe
_MIN_UNORDERED_FRACTION = 0.25


def _normalize_segments(segments: Array) -> Array:
    """Scale to zero mean and unit norm along the last axis. A constant segment becomes zero."""
    centered = segments - segments.mean(-1, keepdims=True)
    return np.asarray(centered / np.linalg.norm(centered, axis=-1, keepdims=True).clip(1e-300))


def _compute_distances(slopes: Array, probes: Array) -> Array:
    """Return windows × probes: 1 minus the correlation at the best offset, averaged over channels.

    `slopes` is windows × channels × time, and `probes` is probes × channels × probe length.
    """
    # A channel in which the probe is constant correlates with nothing, and is left out of the mean.
    channel_counts = probes.any(2).sum(1).clip(1)
    distances = []
    for start in range(0, len(slopes), _WINDOWS_PER_CHUNK):
        chunk = slopes[start : start + _WINDOWS_PER_CHUNK]
        segments = _normalize_segments(sliding_window_view(chunk, probes.shape[2], axis=2))
        correlations = np.tensordot(segments, probes, axes=([1, 3], [1, 2])) / channel_counts
        distances.append(1 - correlations.max(1))
    return np.concatenate(distances)


def has_unordered_overlaps(signals: Array) -> bool:
    """Whether many of one subject's windows (windows × channels × time) overlap a window that is not adjacent.

    A probe is a segment near the start of a window. It is compared by the correlation of first differences, so a
    gain, an offset or a mild filter per window does not hide an overlap. The time-reversed probe has the same spectrum
    and occurs nowhere, so its best match shows how close unrelated segments come.
    """
    window_count, _, length = signals.shape
    probe_start = length // 16
    probe_length = int(np.clip(length // 4 - probe_start - 1, _MIN_PROBE_LENGTH, _MAX_PROBE_LENGTH))
    # Windows that are aligned to events, such as heartbeats, resemble each other at small offsets without overlapping.
    min_offset = max(1, length // 8)
    if window_count < 4 or probe_start + min_offset + probe_length >= length:
        return False
    indices = np.unique(np.linspace(0, window_count - 1, _PROBE_COUNT).astype(int))
    change_counts = np.count_nonzero(np.diff(signals[indices]), axis=(0, 2))
    channels = np.argsort(-change_counts, kind="stable")[:_MAX_CHANNELS]
    slopes = np.diff(signals[:, channels].astype(float))
    probes = _normalize_segments(slopes[indices, :, probe_start : probe_start + probe_length])
    searched_slopes = slopes[:, :, probe_start + min_offset :]
    distances = _compute_distances(searched_slopes, probes)
    reversed_distances = _compute_distances(searched_slopes, -probes[:, :, ::-1])
    unordered_count = 0
    for column, index in enumerate(indices):
        is_other = np.arange(window_count) != index
        is_adjacent = np.abs(np.arange(window_count) - index) == 1
        threshold = _MAX_DISTANCE_RATIO * reversed_distances[is_other, column].min() - 1e-9
        adjacent_distance = _compute_distances(slopes[is_adjacent], probes[[column]]).min()
        if distances[is_other, column].min() < threshold <= adjacent_distance:
            unordered_count += 1
    return unordered_count >= _MIN_UNORDERED_FRACTION * len(indices)
