"""Content-defined sketches: a few hundred hashes of a signal's subsequences.

The subsequences are selected by their values and not by their positions, so two copies of a signal have the same
hashes however they are cut into windows.
"""

from typing import NamedTuple

import numpy as np

from blocknas.data.source import Array

_EXACT_HASH_COUNT = 512  # approximate, per signal
_LONG_SUBSEQUENCE_LENGTH = 24
_SHORT_SUBSEQUENCE_LENGTH = 6
_SLOPE_PATTERN_COUNT = 128  # approximate, per signal
_SLOPE_PATTERN_LENGTH = 64  # the bits of a uint64
_PROJECTION_DIMENSION = 12
_MAX_PROJECTED_CHANNELS = 8
# The multipliers of Fibonacci hashing.
_MULTIPLIER_32 = np.uint32(0x9E3779B1)
_MULTIPLIER_64 = np.uint64(0x9E3779B97F4A7C15)


class Sketch(NamedTuple):
    hashes: Array
    window_indices: Array  # the window in which each subsequence starts; it may extend into the next
    projections: Array | None = None  # if equal hashes do not prove a copy: random projections that must match too


def hash_rows(bits: Array) -> Array:
    """Hash each row as a sum with fixed random weights. The collision probability is about 2**-64."""
    weights = np.random.default_rng(0).integers(0, 2**64, bits.shape[1], np.uint64) | np.uint64(1)
    chunks = np.array_split(bits, 1 + bits.size // 2**17)
    # The low bits of an integer-valued float are zero, so the high bits are mixed into them.
    return np.concatenate([np.einsum("ij,j->i", chunk ^ (chunk >> 16), weights) for chunk in chunks])


def _count_distinct_values(rows: Array) -> Array:
    """Return the number of distinct values in each row."""
    sorted_rows = np.sort(rows, axis=1)
    return np.asarray(1 + (sorted_rows[:, 1:] != sorted_rows[:, :-1]).sum(axis=1))


def _select_start_indices(checksums: Array) -> Array:
    """Select about `_EXACT_HASH_COUNT` indices, each by a hash of its own value and the next two."""
    mixed = (checksums ^ (checksums >> 15)) * _MULTIPLIER_32
    hashes = ((mixed[:-2] * _MULTIPLIER_32 + mixed[1:-1]) * _MULTIPLIER_32 + mixed[2:]) * _MULTIPLIER_32
    # A mostly constant signal has few usable indices, so the second pass samples more densely.
    for candidate_count in (_EXACT_HASH_COUNT, 16 * _EXACT_HASH_COUNT):
        fraction = min(candidate_count / len(hashes), 1)
        indices = np.flatnonzero(hashes <= np.uint32(fraction * (2**32 - 1)))
        indices = indices[checksums[indices] != checksums[indices + 1]][: 4 * _EXACT_HASH_COUNT]
        if len(indices) >= _EXACT_HASH_COUNT // 4:
            break
    return indices


def hash_exact_subsequences(windows: Array) -> Sketch:
    """Sketch float32 `windows` (windows × channels × samples) to find bit-identical copies in all channels."""
    _, channel_count, window_length = windows.shape
    bits = windows.view(np.uint32)
    checksums = bits.sum(axis=1, dtype=np.uint32).ravel()  # per sample, over all channels
    if len(checksums) < _SHORT_SUBSEQUENCE_LENGTH:
        return Sketch(np.empty(0, np.uint64), np.empty(0, int))
    start_indices = _select_start_indices(checksums)
    lengths = [_LONG_SUBSEQUENCE_LENGTH]
    # Short subsequences of coarsely quantized values match by chance, so they are hashed only if values rarely repeat.
    first_checksums = checksums[:4096]
    if window_length < 4 * _LONG_SUBSEQUENCE_LENGTH and 2 * len(np.unique(first_checksums)) > len(first_checksums):
        lengths.append(_SHORT_SUBSEQUENCE_LENGTH)
    hashes = []
    start_windows = []
    for length in lengths:
        sample_indices = start_indices[start_indices + length <= len(checksums), None] + np.arange(length)
        # Ramps and steps, which have few distinct differences, match by chance even in long subsequences.
        sample_indices = sample_indices[_count_distinct_values(np.diff(checksums[sample_indices])) > length // 2]
        window_indices, offsets = np.divmod(sample_indices, window_length)
        subsequences = bits[window_indices, :, offsets].reshape(len(sample_indices), length * channel_count)
        unique_hashes, first_indices = np.unique(hash_rows(subsequences), return_index=True)
        hashes.append(unique_hashes)
        start_windows.append(window_indices[first_indices, 0])
    return Sketch(np.concatenate(hashes), np.concatenate(start_windows))


def _sample_slope_patterns(values: Array) -> tuple[Array, Array]:
    """Return about `_SLOPE_PATTERN_COUNT` patterns and their start indices. A pattern has one bit per step: 1 is up."""
    is_rising = values[1:] > values[:-1]
    hash_threshold = np.uint64(min(_SLOPE_PATTERN_COUNT / len(values), 0.999) * 2**64)
    pattern_parts = [np.empty(0, np.uint64)]
    start_parts = [np.empty(0, int)]
    for bit_offset in range(8):
        pattern_count = (len(is_rising) - bit_offset) // 8 - 7
        if pattern_count <= 0:
            continue
        packed_bits = np.packbits(is_rising[bit_offset:], bitorder="little")
        # A stride of one byte reads an overlapping 64-bit pattern at every eighth sample.
        candidates = np.ndarray(pattern_count, "<u8", packed_bits, strides=(1,))
        byte_indices = np.flatnonzero(candidates * _MULTIPLIER_64 <= hash_threshold)
        pattern_parts.append(candidates[byte_indices])
        start_parts.append(8 * byte_indices + bit_offset)
    patterns, first_indices = np.unique(np.concatenate(pattern_parts), return_index=True)
    start_indices = np.concatenate(start_parts)[first_indices]
    # Periodic and monotonic signals match across subjects, so a pattern must differ from itself at every lag.
    lags = np.arange(1, 33, dtype=np.uint64)
    hamming_distances = np.bitwise_count((patterns[:, None] ^ (patterns[:, None] >> lags)) << lags)
    is_aperiodic = (hamming_distances > 5).all(axis=1)
    return patterns[is_aperiodic], start_indices[is_aperiodic]


def hash_similar_subsequences(windows: Array) -> Sketch:
    """Sketch `windows` to find copies that are rounded, scaled or offset. The first channel's slopes are the hashes."""
    patterns, start_indices = _sample_slope_patterns(windows[:, 0].ravel())
    sample_indices = start_indices[:, None] + np.arange(_SLOPE_PATTERN_LENGTH + 1)
    window_indices, offsets = np.divmod(sample_indices, windows.shape[2])
    with np.errstate(invalid="ignore", over="ignore"):
        slopes = np.diff(windows[window_indices, :_MAX_PROJECTED_CHANNELS, offsets].astype(float), axis=1)
        is_informative = _count_distinct_values(slopes[:, :, 0]) > _SLOPE_PATTERN_LENGTH // 3
        slopes = slopes[is_informative]
        slopes = slopes / np.maximum(np.sqrt((slopes**2).sum(axis=1, keepdims=True)), 1e-300)
        directions = np.random.default_rng(0).normal(size=(*slopes.shape[1:], _PROJECTION_DIMENSION))
        projections = np.einsum("rtc,tck->rk", slopes, directions).astype(np.float32)
    return Sketch(patterns[is_informative], window_indices[is_informative, 0], projections)
