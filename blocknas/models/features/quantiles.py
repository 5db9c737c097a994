"""Quantiles of nested intervals of the window, its differences and its spectrum (QUANT; Dempster et al., 2024)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    WINDOW_MEAN,
    BlockFeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    compute_differences,
    compute_moving_average,
    compute_time_mean,
    downsample,
    is_eager_cpu,
    remove_mean,
)
from blocknas.models.modules.sorting_network import RankQuery, SortingNetwork
from blocknas.models.modules.stft import ShortTimeFourierTransform

_MAX_SAMPLES = 1024  # longer windows are downsampled
_MAX_DEPTH = 5  # the number of interval lengths, each half of the previous one
_INTERVAL_COUNT = 96  # approximate, summed over all channels
_SIGNAL_TYPES = (SIGNED, SIGNED, SIGNED, AMPLITUDE)  # of the outputs of `_derive_signals`


class _Level(NamedTuple):
    """The half-overlapping intervals of one length in one derived signal, and the evenly spaced ranks of each."""

    signal_index: int
    intervals: list[range]
    ranks: list[int]


def _list_levels(signal_lengths: Sequence[int], depth: int) -> list[_Level]:
    levels = []
    for signal_index, signal_length in enumerate(signal_lengths):
        for level in range(depth):
            length = signal_length >> level
            if length < 3:
                continue
            intervals = [range(start, start + length) for start in range(0, signal_length - length + 1, length // 2)]
            quantile_count = min(max(2, length // 4), max(3, 9 >> (level // 2)))
            ranks = [round(index * (length - 1) / (quantile_count - 1)) for index in range(quantile_count)]
            levels.append(_Level(signal_index, intervals, ranks))
    return levels


def _make_centering_matrices(levels: Sequence[_Level], sample_count: int) -> tuple[Tensor, Tensor]:
    """Return the matrix from a signal to its intervals' means, and the one from those to every second quantile."""
    intervals = [(interval, len(level.ranks)) for level in levels for interval in level.intervals]
    averaging_TI = torch.zeros(sample_count, len(intervals))
    for index, (interval, _) in enumerate(intervals):
        averaging_TI[interval.start : interval.stop, index] = 1 / len(interval)
    return averaging_TI, torch.block_diag(*[torch.arange(float(count)) % 2 for _, count in intervals])


class IntervalQuantileFeatures(BlockFeatureExtractor):
    """In tensor names, I is the intervals and Q the quantiles, which are ordered by level, interval and rank."""

    ranks: Tensor  # of all levels
    interval_averaging: Tensor
    mean_selection: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        depth = int(min(_MAX_DEPTH, max(1, math.log2(_INTERVAL_COUNT / channel_count))))
        self.stft = ShortTimeFourierTransform(downsample(torch.zeros(1, 1, sample_count), _MAX_SAMPLES).shape[2])
        signal_lengths = [signal.shape[2] for signal in self._derive_signals(torch.zeros(1, 1, sample_count))]
        self.levels = _list_levels(signal_lengths, depth)
        queries = []
        for level in self.levels:
            offset = sum(signal_lengths[: level.signal_index])
            intervals = [range(offset + interval.start, offset + interval.stop) for interval in level.intervals]
            queries.append(RankQuery(intervals, level.ranks))
        self.sorting_network = SortingNetwork(queries, sum(signal_lengths))
        centered_levels = [level for level in self.levels if level.signal_index == 0]
        interval_averaging, mean_selection = _make_centering_matrices(centered_levels, signal_lengths[0])
        self.register_constants(
            channel_count,
            sample_count,
            ranks=torch.tensor([rank for level in self.levels for rank in level.ranks]),
            interval_averaging=interval_averaging,
            mean_selection=mean_selection,
        )

    def _derive_signals(self, x_BCT: Tensor) -> list[Tensor]:
        """Return the window, its smoothed first differences, its second differences and its amplitude spectrum."""
        x_BCT = downsample(remove_mean(x_BCT), _MAX_SAMPLES)
        differences_BCT = compute_differences(x_BCT)
        power_BCF = self.stft.compute_power(x_BCT)
        amplitudes_BCF = (power_BCF + 1e-7 * power_BCF.mean(2, keepdim=True)).sqrt()
        smoothed_BCT = compute_moving_average(differences_BCT, length=3, stride=1)
        return [x_BCT, smoothed_BCT, compute_differences(differences_BCT), amplitudes_BCF]

    def _compute_quantiles(self, signals: Sequence[Tensor]) -> Tensor:
        if torch.compiler.is_exporting():
            x_TN = torch.cat(list(signals), 2).flatten(0, 1).T
            return torch.unflatten(self.sorting_network(x_TN).T, 0, signals[0].shape[:2])
        quantiles = []
        for level, ranks in zip(
            self.levels, self.ranks.split([len(level.ranks) for level in self.levels]), strict=True
        ):
            length = len(level.intervals[0])
            intervals_BCIT = signals[level.signal_index].unfold(2, length, length // 2)
            if is_eager_cpu(intervals_BCIT) and not intervals_BCIT.requires_grad:
                # numpy's sort is vectorised, and about 20 times as fast as torch's.
                quantiles_BCIQ = torch.from_numpy(np.sort(intervals_BCIT.numpy()).take(level.ranks, 3))
            else:
                quantiles_BCIQ = intervals_BCIT.sort(3).values.index_select(3, ranks)
            quantiles.append(quantiles_BCIQ.flatten(2))
        return torch.cat(quantiles, 2)

    def compute_blocks(self, x_BCT: Tensor) -> list[Tensor]:
        signals = self._derive_signals(x_BCT)
        quantiles_BCQ = self._compute_quantiles(signals)
        # The interval's mean is subtracted from every second quantile of the window itself.
        means_BCQ = signals[0] @ self.interval_averaging @ self.mean_selection
        centered_count = means_BCQ.shape[2]
        centered_BCQ = quantiles_BCQ[..., :centered_count] - means_BCQ
        return [torch.cat([compute_time_mean(x_BCT), centered_BCQ, quantiles_BCQ[..., centered_count:]], 2)]

    def split_blocks(self, blocks: Sequence[Tensor]) -> FeatureGroups:
        level_sizes = [len(level.intervals) * len(level.ranks) for level in self.levels]
        means_BC1, *level_quantiles = blocks[0].split([1, *level_sizes], 2)
        yield WINDOW_MEAN, means_BC1
        for level, quantiles_BCQ in zip(self.levels, level_quantiles, strict=True):
            quantiles_BCIQ = quantiles_BCQ.unflatten(2, (len(level.intervals), len(level.ranks)))
            if level.signal_index == 0:
                quantiles_BCIQ = torch.cat([quantiles_BCIQ[..., ::2], quantiles_BCIQ[..., 1::2]], 3)
            yield _SIGNAL_TYPES[level.signal_index], quantiles_BCIQ


class IntervalQuantileFamily(KernelRidgeFamily):
    description = "ridge regression on interval quantiles"
    extractor_class = IntervalQuantileFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16, max_channels=128)
