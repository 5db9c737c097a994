"""The value range of a model's training data, and the detection of new windows that are far outside it.

A window's amplitude is its peak-to-peak value. `minima` and `maxima` are taken over time, and have the shape
(windows, channels).
"""

import itertools
from collections.abc import Sequence

import numpy as np

from blocknas.data.source import Array
from blocknas.data.stored_subject import StoredSubject
from blocknas.errors import BlocknasError
from blocknas.storage.serialization import Record

_OUTLIER_AMPLITUDE_RATIO = 3  # beyond this, a window is flagged
_MAX_AMPLITUDE_RATIO = 10  # beyond this, a channel appears to be in other units
_MAX_RANGE_DISTANCE = 3  # the same for a channel's offset, in widths of the training range


class ChannelRange(Record):
    """The range of one channel over all training windows. The field names are keys of `model.json`."""

    lowest: float
    highest: float
    swings: tuple[float, float]  # the minimum and maximum amplitude
    usual_swings: tuple[float, float]  # the 1st and 99th percentile of the non-zero amplitudes


def read_window_extrema(subject: StoredSubject, window_length: int) -> tuple[Array, Array]:
    """Return the minima and the maxima of the last `window_length` samples of each window, one chunk at a time."""
    minima = []
    maxima = []
    for chunk in subject.iter_chunks():
        windows = chunk.signals[..., -window_length:]
        minima.append(windows.min(axis=2))
        maxima.append(windows.max(axis=2))
    return np.concatenate(minima), np.concatenate(maxima)


def compute_channel_ranges(minima: Array, maxima: Array) -> list[ChannelRange]:
    ranges = []
    for channel_minima, channel_maxima in zip(minima.T.astype(float), maxima.T.astype(float), strict=True):
        amplitudes = channel_maxima - channel_minima
        low, high = np.quantile(amplitudes[amplitudes > 0], [0.01, 0.99]) if amplitudes.any() else (0, 0)
        ranges.append(
            ChannelRange(
                lowest=channel_minima.min(),
                highest=channel_maxima.max(),
                swings=(amplitudes.min(), amplitudes.max()),
                usual_swings=(low, high),
            )
        )
    return ranges


def _compute_range_distances(low: Array, high: Array, ranges: Sequence[ChannelRange]) -> Array:
    """Compute how far each channel's interval from `low` to `high` extends beyond its training range, in its widths."""
    lowest, highest = np.array([(training.lowest, training.highest) for training in ranges]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.maximum(lowest - low, high - highest) / (highest - lowest))


def find_out_of_range_channels(
    minima: Array, maxima: Array, channels: Sequence[str], ranges: Sequence[ChannelRange]
) -> list[str]:
    """For each window, return the space-separated channels whose values or amplitude are far outside `ranges`."""
    min_amplitudes, max_amplitudes = np.array([training.swings for training in ranges]).T
    amplitudes = maxima - minima
    is_outlier = (
        (amplitudes < min_amplitudes / _OUTLIER_AMPLITUDE_RATIO)
        | (amplitudes > max_amplitudes * _OUTLIER_AMPLITUDE_RATIO)
        | (_compute_range_distances(minima, maxima, ranges) > 1)
    )
    # A network ignores a channel that was constant in training.
    is_outlier &= [training.highest > training.lowest for training in ranges]
    names = np.array(channels)
    descriptions = [""] * len(is_outlier)
    for index in np.flatnonzero(is_outlier.any(1)):
        descriptions[index] = " ".join(names[is_outlier[index]])
    return descriptions


def _compute_nonzero_medians(amplitudes: Array) -> Array:
    """Return the median of each channel's non-zero amplitudes, which is 0 if there are none."""
    window_count, channel_count = amplitudes.shape
    nonzero_counts = np.count_nonzero(amplitudes, axis=0).clip(1)
    middle_rows = window_count - 1 - np.stack([nonzero_counts - 1, nonzero_counts]) // 2
    return np.asarray(np.sort(amplitudes, axis=0)[middle_rows, np.arange(channel_count)].mean(0))


def _find_unit_mismatch(
    amplitude: float, offset: float, distance: float, name: str, training: ChannelRange
) -> tuple[float, str] | None:
    """Return the severity and the description of a mismatch in one channel, or None if it matches `training`.

    `amplitude` and `offset` are medians over the windows, and `distance` is that of `offset` from the training range.
    """
    low, high = training.usual_swings
    if not high:
        return None
    ratio = max(low / amplitude, amplitude / high) if amplitude else 1
    if ratio > _MAX_AMPLITUDE_RATIO:
        return ratio, (
            f"channel {name!r} has a median peak-to-peak amplitude of {amplitude:.3g}; the training range "
            f"(1st to 99th percentile) was {low:.3g} to {high:.3g}"
        )
    if distance > _MAX_RANGE_DISTANCE:
        return _MAX_AMPLITUDE_RATIO * distance, (
            f"channel {name!r} has a median offset of {offset:.4g}; the training range was "
            f"{training.lowest:.4g} to {training.highest:.4g}"
        )
    return None


def check_units(
    minima: Array, maxima: Array, channels: Sequence[str], ranges: Sequence[ChannelRange], source_name: str
) -> None:
    """Reject a recording whose median window is off by a factor of 10 in half of the channels, or of 100 in one."""
    amplitudes = (maxima - minima).astype(float)
    offsets = np.median(minima + amplitudes / 2, axis=0)
    distances = _compute_range_distances(offsets, offsets, ranges)
    channel_values = zip(_compute_nonzero_medians(amplitudes), offsets, distances, channels, ranges, strict=True)
    mismatches = [mismatch for mismatch in itertools.starmap(_find_unit_mismatch, channel_values) if mismatch]
    if not mismatches:
        return
    severity, description = max(mismatches)
    if 2 * len(mismatches) >= len(channels) or severity > _MAX_AMPLITUDE_RATIO**2:
        raise BlocknasError(
            f"{source_name}: {description}. If it is in other units, convert it with --scale FACTOR or "
            "--scale CHANNEL=FACTOR. --allow-unusual skips this check."
        )
