"""Inferring the sampling rate and the gaps from timestamps in any unit."""

import math
from dataclasses import dataclass, replace

import numpy as np

from blocknas.data.source import Array

# The clocks of wearables drift by about 1%, and 250 Hz must still differ from 256 Hz.
RATE_TOLERANCE = 0.02
SECONDS_PER_UNIT = {"min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_STEPS_PER_BLOCK = 64
# A step of up to this multiple of the median step is not a lost sample.
_MAX_STEP_RATIO = 1.501


@dataclass(frozen=True)
class SamplingInfo:
    """Statistics of the steps between timestamps, in the unit of the timestamps."""

    mean_step: float  # excluding gaps
    nominal_step: float  # the median step if samples are delayed or lost, and otherwise `mean_step`
    max_step: float  # any longer step is a gap
    tolerance: float  # the maximum error of a timestamp
    has_jitter: bool

    def scale_steps(self, factor: float) -> "SamplingInfo":
        return replace(
            self,
            mean_step=self.mean_step * factor,
            nominal_step=self.nominal_step * factor,
            max_step=self.max_step * factor,
            tolerance=self.tolerance * factor,
        )

    def has_step(self, expected_step: float) -> bool:
        steps = (self.mean_step, self.nominal_step)
        return any(math.isclose(step, expected_step, rel_tol=RATE_TOLERANCE) for step in steps)

    def infer_unit_factor(self, expected_step: float) -> float:
        """Return the power of 1000 that brings `mean_step` closest to `expected_step`."""
        return float(1000.0 ** round(math.log(expected_step / self.mean_step, 1000)))

    @property
    def rate_hz(self) -> float:
        """The rate, rounded to an integer if it is close to one, and otherwise to four significant digits."""
        rate = 1 / self.mean_step
        if abs(rate - round(rate)) < min(0.1, 0.002 * rate):
            return float(round(rate))
        return float(f"{rate:.4g}")


def _infer_max_step(positive_steps: Array, median_step: float) -> tuple[float, bool]:
    """Return the longest step that is not a gap, and whether the timestamps have jitter.

    Without jitter, one lost sample is a gap. With jitter, only a step far longer than the jitter is.
    """
    ratios = positive_steps / median_step
    # If the timestamps' resolution equals the step, a delayed sample cannot be distinguished from a lost one.
    is_coarse = abs(math.log10(median_step) - round(math.log10(median_step))) < 1e-3
    # Rounding produces double steps at regular intervals.
    intervals = np.diff(np.flatnonzero(np.abs(ratios - 2) < 0.1))
    is_periodic = len(intervals) > 1 and (np.abs(intervals - np.median(intervals)) <= 1).mean() > 0.9
    if is_periodic and (is_coarse or np.median(intervals) < 10):
        return 2.5 * median_step, False
    normal_ratios = ratios[ratios <= _MAX_STEP_RATIO]
    is_steady = not is_coarse and (np.abs(normal_ratios - 1) < 0.02).mean() > 0.95
    delayed_fraction = ((ratios > _MAX_STEP_RATIO) & (ratios <= 4.5)).mean()
    if is_steady or len(positive_steps) < 200 or delayed_fraction <= 0.01:
        ratio_std = float(normal_ratios[normal_ratios > 0.5].std())
        return median_step * max(_MAX_STEP_RATIO, 1 + 4 * ratio_std), False
    return 5 * float(np.quantile(positive_steps[ratios <= 10], 0.99)), True


def _compute_mean_step(steps: Array, is_gap: Array) -> float:
    """Return the time per sample, measured between distinct timestamps so that repeated timestamps count as samples.

    Blocks whose rate is 10% or more off the median block's are excluded.
    """
    change_indices = np.flatnonzero(steps != 0)
    is_contiguous = ~is_gap[change_indices[1:]] & ~is_gap[change_indices[:-1]]
    durations = steps[change_indices[1:]][is_contiguous]
    sample_counts = np.diff(change_indices)[is_contiguous]
    if not len(durations):
        return float(steps[~is_gap].mean())
    block_starts = np.arange(0, len(durations), _STEPS_PER_BLOCK)
    block_durations = np.add.reduceat(durations, block_starts)
    block_sample_counts = np.add.reduceat(sample_counts, block_starts)
    block_steps = block_durations / block_sample_counts
    is_typical = np.abs(block_steps / np.quantile(block_steps, 0.5, method="nearest") - 1) < 0.1
    return float(block_durations[is_typical].sum() / block_sample_counts[is_typical].sum())


def infer_sampling_info(timestamps: Array, max_gap: float | None) -> tuple[SamplingInfo | None, Array]:
    """Return the sampling info (None if time never advances), and a mask of the steps that are gaps.

    A gap is a negative step, or one longer than `max_gap`, which is inferred if it is None.
    """
    with np.errstate(invalid="ignore"):
        steps = np.diff(timestamps)
    positive_steps = steps[(steps > 0) & np.isfinite(steps)]
    if not len(positive_steps):
        return None, steps != 0
    median_step = float(np.quantile(positive_steps, 0.5, method="lower"))
    if max_gap:
        max_step = max_gap
        has_jitter = False
        tolerance = math.inf
    else:
        max_step, has_jitter = _infer_max_step(positive_steps, median_step)
        tolerance = max_step / 2 if has_jitter else max_step
    is_gap = ~((steps >= 0) & (steps <= max_step))
    if not steps[~is_gap].any():
        return None, is_gap
    mean_step = _compute_mean_step(steps, is_gap)
    has_lost_samples = (has_jitter or bool(max_gap)) and 1 < mean_step / median_step < 1.2
    nominal_step = median_step if has_lost_samples else mean_step
    return SamplingInfo(mean_step, nominal_step, max_step, tolerance, has_jitter), is_gap


def interpolate_repeated_timestamps(timestamps: Array, step: float) -> Array:
    """Spread consecutive samples that share a timestamp evenly, at most `step` apart."""
    is_group_start = np.diff(timestamps, prepend=np.nan) != 0
    if is_group_start.all():
        return timestamps
    group_starts = np.flatnonzero(is_group_start)
    group_indices = np.cumsum(is_group_start) - 1
    group_sizes = np.diff(group_starts, append=len(timestamps))
    max_steps = np.diff(timestamps[group_starts], append=np.inf) / group_sizes
    group_steps = np.where(max_steps > 0, np.minimum(max_steps, step), step)
    indices_in_group = np.arange(len(timestamps)) - group_starts[group_indices]
    return np.asarray(timestamps + indices_in_group * group_steps[group_indices])


def infer_time_unit(sampling_info: SamplingInfo, first_timestamp: float) -> str | None:
    """Return the unit of numeric timestamps if only one unit gives a plausible sampling rate."""
    step = sampling_info.mean_step
    for unit in ("s", "ms", "us", "ns"):
        is_unix_time = 9e8 < first_timestamp * SECONDS_PER_UNIT[unit] < 2.5e9
        if is_unix_time and 2e-5 < step * SECONDS_PER_UNIT[unit] <= 1.5:
            return unit
    if 5e-5 < step < 0.19:
        return "s"
    if 1.5e6 < step < 1.5e9:
        return "ns"
    return None
