"""Checking that all recordings of a store, or a model's inference data, have the same sampling rate."""

import math
from dataclasses import replace

from blocknas.data.import_log import ImportLog
from blocknas.data.options import SignalMetadata
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.sampling_info import RATE_TOLERANCE
from blocknas.errors import BlocknasError


def has_sampling_rate(recording: Recording, rate_hz: float) -> bool:
    """Whether `recording` is consistent with `rate_hz`, which it is if it has neither timestamps nor a rate."""
    if recording.sampling_info:
        return recording.sampling_info.has_step(1 / rate_hz)
    return math.isclose(recording.rate_hz or rate_hz, rate_hz, rel_tol=1e-3)


def _reconcile_unknown_unit(
    recording: Recording, reference: SignalMetadata, reference_name: str, import_log: ImportLog
) -> Recording:
    """Compare the steps up to a power of 1000, because the timestamps of one side have no known unit."""
    rate_hz = reference.rate_hz
    expected_step = 1 / rate_hz if rate_hz else reference.stamp_step
    sampling_info = recording.sampling_info
    step = None
    if sampling_info:
        step = sampling_info.mean_step
    elif recording.rate_hz:
        step = 1 / recording.rate_hz
    if not expected_step or not step:
        return recording

    unit_factor = 1000.0 ** round(math.log(expected_step / step, 1000))
    if sampling_info is None:
        is_same_rate = math.isclose(step * unit_factor, expected_step, rel_tol=RATE_TOLERANCE)
    else:
        is_same_rate = sampling_info.scale_steps(unit_factor).has_step(expected_step)
        if not is_same_rate and rate_hz and sampling_info.nominal_step == 1:
            import_log.add_message(f"Timestamps with a step of 1 are assumed to count samples at {rate_hz:g} Hz.")
            unit_factor = expected_step
            is_same_rate = True
    if not is_same_rate:
        rate_text = f"{rate_hz:g}" if rate_hz else "HZ"
        raise BlocknasError(
            f"{recording.source_name} has another rate than {reference_name}: a step of {step:.4g}, where "
            f"{expected_step:.4g} is expected. Convert them with --resample {rate_text}, and give --time-unit or "
            "--rate."
        )
    if not rate_hz or sampling_info is None or recording.timestamps is None:
        return recording
    return replace(
        recording,
        rate_hz=rate_hz,
        timestamps=recording.timestamps * unit_factor,
        time_origin=recording.time_origin * unit_factor,
        sampling_info=sampling_info.scale_steps(unit_factor),
    )


def reconcile_sampling_rate(
    recording: Recording, reference: SignalMetadata, reference_name: str, will_resample: bool, import_log: ImportLog
) -> Recording:
    """Give `recording` the rate of `reference`, or raise if they conflict. The signal values are not changed."""
    rate_hz = reference.rate_hz
    if will_resample and recording.rate_hz:
        return recording
    if rate_hz and not recording.rate_hz and recording.sampling_info is None:
        import_log.add_message(
            f"Recordings without a sampling rate are assumed to have {rate_hz:g} Hz, as {reference_name} has."
        )
        return replace(recording, rate_hz=rate_hz, timestamps=None)
    if not rate_hz or not recording.rate_hz:
        return _reconcile_unknown_unit(recording, reference, reference_name, import_log)
    if not has_sampling_rate(recording, rate_hz):
        raise BlocknasError(
            f"{recording.source_name} has {recording.rate_hz:g} Hz, and {reference_name} {rate_hz:g} Hz. "
            f"Convert them to one rate with --resample {rate_hz:g}."
        )
    return recording if recording.timestamps is None else replace(recording, rate_hz=rate_hz)
