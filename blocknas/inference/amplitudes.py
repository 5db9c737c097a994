"""Detecting data in other units, by comparing its typical amplitude with the spread between the training subjects.

A window's amplitude is its peak-to-peak value. All statistics are of its natural logarithm, over non-flat windows.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from blocknas.data.source import Array
from blocknas.errors import BlocknasError
from blocknas.storage.serialization import Record

MIN_WINDOW_COUNT = 4  # with fewer, a unit mismatch is indistinguishable from an artefact
_STANDARD_ERRORS = 2.5
_MARGIN = 0.3
_MIN_TOLERANCE = math.log(2.5)
_MIN_OUTSIDE_FRACTION = 0.03
_MIN_RECORDING_COUNT = 3
_SINGLE_CHANNEL_EXCESS = math.log(2)
_MAX_SENSOR_CHANNELS = 6


class AmplitudeStatistics(Record):
    """The log-amplitude statistics of one channel, pooled over recordings or subjects."""

    count: int  # the number of recordings in which the channel is not flat
    mean: float  # of their medians
    std: float  # of their medians
    deciles: tuple[float, float]  # the medians of their 10th and 90th percentiles; pooled, if they are short
    percentiles: tuple[float, float]  # the 1st and 99th, of all windows

    @property
    def width(self) -> float:
        return self.deciles[1] - self.deciles[0]


def _compute_logarithms(amplitudes: Array) -> Array:
    return np.asarray(np.log(np.where(amplitudes > 0, amplitudes, np.nan), dtype=float))


def summarize_amplitudes(recordings: Sequence[Array]) -> list[AmplitudeStatistics | None]:
    """Summarize each channel; a flat channel gives None. Each of `recordings` holds amplitudes, windows × channels."""
    logarithms = [_compute_logarithms(amplitudes) for amplitudes in recordings]
    deciles = np.array([_compute_quantiles(values, [0.1, 0.5, 0.9]) for values in logarithms])
    percentiles = _compute_quantiles(np.concatenate(logarithms), [0.01, 0.1, 0.9, 0.99])
    has_short_recordings = np.median([len(values) for values in logarithms]) < MIN_WINDOW_COUNT
    statistics: list[AmplitudeStatistics | None] = []
    for channel_deciles, (p1, p10, p90, p99) in zip(deciles.transpose(2, 0, 1), percentiles.T, strict=True):
        lows, medians, highs = channel_deciles[~np.isnan(channel_deciles[:, 1])].T
        if not len(medians):
            statistics.append(None)
            continue
        std = medians.std(ddof=1) if len(medians) > 1 else 0.0
        typical_deciles = (p10, p90) if has_short_recordings else (np.median(lows), np.median(highs))
        statistics.append(
            AmplitudeStatistics(
                count=len(medians), mean=medians.mean(), std=std, deciles=typical_deciles, percentiles=(p1, p99)
            )
        )
    return statistics


def _compute_quantiles(values: Array, levels: list[float]) -> Array:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a flat channel is all NaN
        return np.asarray(np.nanquantile(values, levels, axis=0))


def _compute_excess(actual: AmplitudeStatistics, expected: AmplitudeStatistics, logarithms: Array) -> float:
    """Compute by how much the difference of the means exceeds its tolerance. The result is 0 if it does not."""
    standard_error = expected.std * math.sqrt(1 / actual.count + 1 / expected.count)
    tolerance = max(_MIN_TOLERANCE, _MARGIN + _STANDARD_ERRORS * standard_error)
    # A change of units shifts both deciles. A subject who is mostly at rest shifts only the lower one.
    decile_shifts = np.sign(actual.mean - expected.mean) * np.subtract(actual.deciles, expected.deciles)
    if decile_shifts.min() < tolerance / 2:
        return 0
    # A recording of one activity covers only part of a subject's amplitudes, and that can be any part.
    allowance = max(0, 0.75 * expected.width - actual.width)
    if actual.mean > expected.mean:
        is_outside = logarithms > expected.percentiles[1] + allowance
    else:
        is_outside = logarithms < expected.percentiles[0] - allowance
    if is_outside.mean() <= _MIN_OUTSIDE_FRACTION:
        return 0
    return max(0, abs(actual.mean - expected.mean) - tolerance - 1.5 * allowance)


def check_amplitudes(
    recordings: Sequence[Array],
    channels: Sequence[str],
    training: Sequence[AmplitudeStatistics | None],
    source_name: str,
) -> None:
    """Reject `recordings` whose typical amplitude is well outside the spread between the training subjects.

    One bad electrode is common in a single recording, so there half of the channels must be outside. One channel
    suffices in `_MIN_RECORDING_COUNT` recordings or more, or if it exceeds the tolerance by `_SINGLE_CHANNEL_EXCESS`
    and there are at most `_MAX_SENSOR_CHANNELS` channels.
    """
    logarithms = _compute_logarithms(np.concatenate(recordings))
    if len(logarithms) < MIN_WINDOW_COUNT:
        return
    compared_count = 0
    outliers = []
    for index, (actual, expected) in enumerate(zip(summarize_amplitudes(recordings), training, strict=True)):
        if actual is None or expected is None:
            continue
        compared_count += 1
        excess = _compute_excess(actual, expected, logarithms[:, index])
        if excess:
            outliers.append((excess, channels[index], actual.mean, expected.mean, expected.std))
    if not outliers:
        return
    excess, channel, actual_mean, expected_mean, std = max(outliers)
    is_far_outside = excess > _SINGLE_CHANNEL_EXCESS and len(channels) <= _MAX_SENSOR_CHANNELS
    if 2 * len(outliers) >= compared_count or len(recordings) >= _MIN_RECORDING_COUNT or is_far_outside:
        raise BlocknasError(
            f"{source_name}: channel {channel!r} has a median peak-to-peak amplitude of {math.exp(actual_mean):.3g}, "
            f"{math.exp(actual_mean - expected_mean):.3g} times the typical training subject's. Most training "
            f"subjects had {math.exp(expected_mean - 2 * std):.3g} to {math.exp(expected_mean + 2 * std):.3g}. If it "
            "is in other units, convert it with --scale FACTOR or --scale CHANNEL=FACTOR. --allow-unusual skips "
            "this check."
        )
