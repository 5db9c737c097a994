"""Filtering and resampling recordings, and aligning sensors in time. Each gap-free segment is processed separately."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blocknas.data.filters import ZeroPhaseFilter, compute_resampling_ratio, require_sampling_rate, resample_signals
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.sampling_info import RATE_TOLERANCE, infer_sampling_info
from blocknas.errors import BlocknasError, format_list

# A shorter segment has too few timestamps for a rate estimate.
_MIN_SEGMENT_LENGTH = 32


class _SampleMatches(NamedTuple):
    sample_indices: Array  # per reference time, a sensor's nearest sample
    segment_indices: Array  # the segment of that sample; -1 if the sensor has no sample near that time


def filter_recording(recording: Recording, options: ImportOptions) -> Recording:
    apply_filter = ZeroPhaseFilter(options, recording.rate_hz, recording.source_name)
    signals = recording.signals.astype(float)
    for segment in recording.iter_segments():
        for values in signals[:, segment]:
            # Each finite span is filtered separately, since one NaN would spread over the whole segment.
            edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2):
                values[start:stop] = apply_filter(values[start:stop])
    return replace(recording, signals=signals)


def _estimate_segment_rate(recording: Recording, segment: slice, nominal_hz: float) -> float:
    """Return the rate of `segment`, since a device may resume at another rate after a gap."""
    if recording.sampling_info is None or recording.timestamps is None:
        return nominal_hz
    if segment.stop - segment.start < _MIN_SEGMENT_LENGTH:
        return nominal_hz
    sampling_info, _ = infer_sampling_info(recording.timestamps[segment], recording.sampling_info.max_step)
    if sampling_info is None or sampling_info.has_step(1 / nominal_hz):
        return nominal_hz
    return sampling_info.rate_hz


def _select_labels_and_rows(recording: Recording, sample_indices: Array) -> Recording:
    """Index the label codes and row numbers. The caller replaces the signals and timestamps to match."""
    label_codes = None if recording.label_codes is None else recording.label_codes[sample_indices]
    row_numbers = None if recording.row_numbers is None else recording.row_numbers[sample_indices]
    return replace(recording, label_codes=label_codes, row_numbers=row_numbers)


def resample_recording(recording: Recording, rate_hz: float) -> Recording:
    """Resample each segment to `rate_hz`. A new sample gets the label and data row of the preceding old sample."""
    old_rate_hz = require_sampling_rate(recording.rate_hz, recording.source_name, "--resample")
    segments = list(recording.iter_segments())
    segment_rates = [_estimate_segment_rate(recording, segment, old_rate_hz) for segment in segments]
    tolerance = RATE_TOLERANCE if recording.sampling_info else 1e-9
    ratios = []
    for segment_rate in segment_rates:
        is_same_rate = math.isclose(segment_rate, rate_hz, rel_tol=tolerance)
        ratios.append(compute_resampling_ratio(segment_rate, segment_rate if is_same_rate else rate_hz))
    if all(ratio == 1 for ratio in ratios):
        return replace(recording, rate_hz=rate_hz)
    resampled_segments = [
        resample_signals(recording.signals[:, segment], ratio) for segment, ratio in zip(segments, ratios, strict=True)
    ]
    has_per_sample_data = recording.timestamps is not None or recording.row_numbers is not None
    if len(segments) == 1 and not has_per_sample_data and ratios[0] * old_rate_hz == rate_hz:
        return replace(recording, signals=resampled_segments[0], rate_hz=rate_hz)

    lengths = [signals.shape[1] for signals in resampled_segments]
    timestamps = []
    preceding_indices = []
    for segment, segment_rate, ratio, length in zip(segments, segment_rates, ratios, lengths, strict=True):
        old_indices = np.arange(segment.start, segment.stop)
        fractional_indices = segment.start + np.arange(length) * ratio.denominator / ratio.numerator
        times = np.interp(fractional_indices, old_indices, recording.get_sample_times(old_indices))
        # np.interp clamps, so the times after the last old sample are extrapolated.
        timestamps.append(times + np.maximum(fractional_indices - old_indices[-1], 0) / segment_rate)
        preceding_indices.append(fractional_indices.astype(int))
    sampling_info = recording.sampling_info
    if sampling_info is not None:
        sampling_info = replace(sampling_info, mean_step=1 / rate_hz, nominal_step=1 / rate_hz)
    return replace(
        _select_labels_and_rows(recording, np.concatenate(preceding_indices)),
        signals=np.concatenate(resampled_segments, axis=1),
        rate_hz=rate_hz,
        timestamps=np.concatenate(timestamps),
        sampling_info=sampling_info,
        gap_indices=np.cumsum(lengths)[:-1],
        epoch_length=lengths[0] if recording.epoch_length else None,
    )


def _get_segment_indices(recording: Recording, sample_indices: Array) -> Array:
    return np.asarray(np.searchsorted(recording.gap_indices, sample_indices, side="right"))


def _match_nearest_samples(sensor: Recording, times: Array) -> _SampleMatches:
    assert sensor.rate_hz
    if sensor.timestamps is None:
        sample_indices = np.rint((times - sensor.start_time) * sensor.rate_hz).astype(int)
        is_near = (sample_indices >= 0) & (sample_indices < len(sensor))
    else:
        order = np.argsort(sensor.timestamps, kind="stable")
        insertion_indices = np.clip(np.searchsorted(sensor.timestamps[order], times), 1, len(order) - 1)
        previous_indices = order[insertion_indices - 1]
        next_indices = order[insertion_indices]
        previous_times = sensor.timestamps[previous_indices]
        next_times = sensor.timestamps[next_indices]
        sample_indices = np.where(times - previous_times <= next_times - times, previous_indices, next_indices)
        is_between = (times >= previous_times) & (times <= next_times)
        is_contiguous = (next_indices == previous_indices + 1) & ~np.isin(next_indices, sensor.gap_indices)
        distances = np.abs(sensor.timestamps[sample_indices] - times)
        is_near = (is_between & is_contiguous) | (distances <= 0.75 / sensor.rate_hz)
    return _SampleMatches(sample_indices, np.where(is_near, _get_segment_indices(sensor, sample_indices), -1))


def _check_segments_are_disjoint(sensor: Recording) -> None:
    """Segments may be stored out of order, but a time that occurs in two of them cannot be aligned."""
    time_spans = sorted(
        tuple(sensor.get_sample_times(np.array([segment.start, segment.stop - 1])))
        for segment in sensor.iter_segments()
    )
    for (_, previous_end), (start, end) in itertools.pairwise(time_spans):
        if min(previous_end, end) - start > 10 / (sensor.rate_hz or 1):
            raise BlocknasError(
                f"{sensor.source_name}: the timestamps restart and pass {start - sensor.time_origin:g} s twice, so the "
                "file cannot be aligned with other sensors. Split it there, or select one sensor with --pattern."
            )


def _resample_sensors(sensors: list[Recording], rate_hz: float | None, import_log: ImportLog) -> list[Recording]:
    rates = [require_sampling_rate(sensor.rate_hz, sensor.source_name, "aligning sensors") for sensor in sensors]
    rate_hz = rate_hz or max(rates)
    for sensor in sensors:
        _check_segments_are_disjoint(sensor)
    resampled_sensors = [resample_recording(sensor, rate_hz) for sensor in sensors]
    if max(rates) > min(rates) * (1 + RATE_TOLERANCE):
        rates_text = format_list(f"{rate:g}" for rate in sorted(set(rates)))
        import_log.add_message(f"Sensors at {rates_text} Hz are resampled to {rate_hz:g} Hz.")
    elif list(map(len, sensors)) != list(map(len, resampled_sensors)):
        import_log.add_message(f"Segments at another rate are resampled to {rate_hz:g} Hz.")
    return resampled_sensors


def _find_label_conflicts(reference: Recording, sensor: Recording, sample_indices: Array) -> Array:
    """Flag the samples of `reference` whose label differs from that of `sensor` at `sample_indices`."""
    assert sensor.label_codes is not None
    # A label that `reference` lacks gets a code that none of its samples has.
    reference_codes = np.array([[*reference.label_names, name].index(name) for name in sensor.label_names])
    return np.asarray(reference_codes[sensor.label_codes.take(sample_indices, mode="clip")] != reference.label_codes)


def align_recordings(sensors: list[Recording], rate_hz: float | None, import_log: ImportLog) -> Recording:
    """Merge `sensors` into one recording that covers the times at which all of them have samples.

    All are resampled to `rate_hz`, by default the highest of their rates. Each then contributes its nearest sample to
    each timestamp of the reference, which is the first sensor with labels, or else the first.
    """
    if len(sensors) == 1:
        return sensors[0]
    sensors = _resample_sensors(sensors, rate_hz, import_log)
    reference = next((sensor for sensor in sensors if sensor.label_codes is not None), sensors[0])
    reference_indices = np.arange(len(reference))
    times = reference.get_sample_times(reference_indices)
    matches = []
    for sensor in sensors:
        if sensor is reference:
            matches.append(_SampleMatches(reference_indices, _get_segment_indices(reference, reference_indices)))
        else:
            matches.append(_match_nearest_samples(sensor, times))

    is_valid = np.all([match.segment_indices >= 0 for match in matches], axis=0)
    if not is_valid.any():
        source_names = format_list(dict.fromkeys(sensor.source_name for sensor in sensors))
        raise BlocknasError(f"The sensors of {source_names} do not overlap in time. Check --pattern and --time-unit.")
    import_log.add_skipped_count((~is_valid).sum(), "sample", "not every sensor was running")
    for sensor, match in zip(sensors, matches, strict=True):
        if sensor is not reference and sensor.label_codes is not None:
            is_conflict = is_valid & _find_label_conflicts(reference, sensor, match.sample_indices)
            import_log.add_skipped_count(is_conflict.sum(), "sample", "the sensors' files give different labels")
            is_valid &= ~is_conflict

    valid_indices = np.flatnonzero(is_valid)
    is_gap = np.diff(valid_indices) > 1
    channels = []
    units = {}
    signals = []
    for sensor, match in zip(sensors, matches, strict=True):
        is_gap |= np.diff(match.segment_indices[valid_indices]) != 0
        channels.extend(sensor.channels)
        units.update(sensor.units)
        signals.append(sensor.signals.take(match.sample_indices[valid_indices], axis=1))
    return replace(
        _select_labels_and_rows(reference, valid_indices),
        channels=channels,
        units=units,
        signals=np.concatenate(signals),
        timestamps=times[valid_indices],
        time_origin=min(sensor.time_origin for sensor in sensors),
        gap_indices=np.flatnonzero(is_gap) + 1,
    )
