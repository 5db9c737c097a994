"""Filtering and resampling along the last axis. scipy is imported lazily, since it takes a second to load."""

from fractions import Fraction
from functools import cache

import numpy as np

from blocknas.config.host_resources import check_available_memory
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array
from blocknas.errors import BlocknasError

BUTTERWORTH_ORDER = 4
NOTCH_QUALITY_FACTOR = 30


def require_sampling_rate(rate_hz: float | None, source_name: object, required_by: str) -> float:
    if rate_hz is None:
        raise BlocknasError(
            f"{source_name} has no known sampling rate, which {required_by} needs. Give --rate or --time-unit."
        )
    return rate_hz


def _design_butterworth(low_hz: float, high_hz: float, rate_hz: float) -> Array:
    """Return second-order sections. A cutoff of 0 leaves that side of the band open."""
    from scipy import signal

    if low_hz and high_hz:
        return np.asarray(signal.butter(BUTTERWORTH_ORDER, (low_hz, high_hz), "bandpass", fs=rate_hz, output="sos"))
    band_type = "highpass" if low_hz else "lowpass"
    return np.asarray(signal.butter(BUTTERWORTH_ORDER, low_hz or high_hz, band_type, fs=rate_hz, output="sos"))


class ZeroPhaseFilter:
    """The filters of --band and --notch, applied forwards and backwards so that they add no delay."""

    def __init__(self, options: ImportOptions, rate_hz: float | None, source_name: object) -> None:
        from scipy import signal

        rate_hz = require_sampling_rate(rate_hz, source_name, "a filter")
        low_hz, high_hz = options.band or (0, 0)
        if options.band and (low_hz == high_hz == 0 or 0 < high_hz <= low_hz):
            raise BlocknasError("--band takes LOW,HIGH in Hz, with LOW below HIGH. A 0 leaves that side open.")
        max_frequency = max(low_hz, high_hz, *options.notch)
        if max_frequency >= rate_hz / 2:
            option = "--notch" if max_frequency in options.notch else "--band"
            raise BlocknasError(
                f"{option}: {source_name} has {rate_hz:g} Hz, so {max_frequency:g} Hz must be below {rate_hz / 2:g} Hz."
            )
        sections = []
        for line_frequency in options.notch:
            numerator, denominator = signal.iirnotch(line_frequency, NOTCH_QUALITY_FACTOR, rate_hz)
            sections.append(signal.tf2sos(numerator, denominator))
        if options.band:
            sections.append(_design_butterworth(low_hz, high_hz, rate_hz))
        self._sections = np.concatenate(sections)
        # The impulse response lasts several periods of the narrowest band, far longer than scipy's default padding.
        notch_bandwidths = [line_frequency / NOTCH_QUALITY_FACTOR for line_frequency in options.notch]
        bandwidths = [low_hz, high_hz, high_hz - low_hz, *notch_bandwidths]
        self._padding_length = int(3 * rate_hz / min(bandwidth for bandwidth in bandwidths if bandwidth > 0))

    def __call__(self, values: Array) -> Array:
        from scipy import signal

        padding_length = min(self._padding_length, values.shape[-1] - 1)
        with np.errstate(invalid="ignore"):
            return np.asarray(signal.sosfiltfilt(self._sections, values, padtype="even", padlen=padding_length))


def compute_resampling_ratio(from_hz: float, to_hz: float) -> Fraction:
    """Approximate `to_hz / from_hz` by a fraction whose terms are small enough for a polyphase filter."""
    ratio = Fraction(to_hz / from_hz)
    if ratio < 1:
        return ratio.limit_denominator(2000)
    return 1 / (1 / ratio).limit_denominator(max(2000, 2 * int(ratio)))


@cache
def _design_antialiasing_filter(up: int, down: int) -> Array:
    """Return scipy's default taps, with each phase scaled to unit gain so that a constant signal gets no ripple."""
    from scipy import signal

    taps = signal.firwin(20 * max(up, down) + 1, 1 / max(up, down), window=("kaiser", 5.0))
    phases = np.arange(len(taps)) % up
    return np.asarray(taps / (up * np.bincount(phases, taps)[phases]))


def resample_signals(values: Array, ratio: Fraction) -> Array:
    """Multiply the sampling rate by `ratio` with a polyphase anti-aliasing filter. The first sample keeps its time."""
    if ratio == 1:
        return values
    if not 1e-3 <= ratio <= 1e5:
        raise BlocknasError(f"--resample multiplies the rate by {float(ratio):g}; the limits are 0.001 and 100,000.")
    from scipy import signal

    check_available_memory("Resampling", 16 * values.size * float(ratio))
    up, down = ratio.as_integer_ratio()
    taps = _design_antialiasing_filter(up, down)
    return np.asarray(signal.resample_poly(values.astype(float), up, down, axis=-1, window=taps, padtype="edge"))
