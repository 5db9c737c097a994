"""Statistics of the octave bands of a window, which are the levels of an undecimated Haar transform.

The bands are concatenated along time, so that each step is one operation for all of them. In tensor names, L is that
axis and O the bands.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from blocknas.models.features.base import AMPLITUDE, SIGNED
from blocknas.models.modules.functional import EPSILON, is_eager_cpu

# The feature type and the number of statistics of each group, in the order of `OctaveBandStatistics.forward`.
BAND_STATISTIC_GROUPS = ((AMPLITUDE, 1), (AMPLITUDE, 1), (AMPLITUDE, 2), (AMPLITUDE, 1), (SIGNED, 4), (SIGNED, 4))
_MAX_LAG = 4
_MIN_VALUES_FOR_SUMS = 2**14  # from this size, a CPU sums each band faster than it multiplies by an averaging matrix


def _iter_octave_bands(x_BCT: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield the lag and the detail coefficients of each level. Those of level k are too large by a factor of 2^k.

    Once a level is oversampled fourfold, the signal is decimated and the lag stays at `_MAX_LAG`.
    """
    lag = 1
    while x_BCT.shape[2] >= 3 * lag:
        later_BCT = x_BCT[..., lag:]
        earlier_BCT = x_BCT[..., :-lag]
        yield lag, later_BCT - earlier_BCT
        x_BCT = later_BCT + earlier_BCT
        if lag < _MAX_LAG:
            lag *= 2
        else:
            x_BCT = x_BCT[..., ::2]


class _BandAverage(nn.Module):
    """Averages each band, without its last `omitted_counts` samples."""

    averaging: Tensor
    counts: Tensor

    def __init__(self, band_lengths: Sequence[int], omitted_counts: Sequence[int]) -> None:
        super().__init__()
        self.split_sizes = []
        columns = []
        for length, omitted_count in zip(band_lengths, omitted_counts, strict=True):
            count = length - omitted_count
            self.split_sizes += [count, omitted_count]
            columns.append((torch.arange(length)[:, None] < count) / count)
        self.register_buffer("averaging", torch.block_diag(*columns), persistent=False)
        self.register_buffer("counts", torch.tensor(self.split_sizes[::2]).float(), persistent=False)

    def forward(self, x_BCL: Tensor) -> Tensor:
        if not is_eager_cpu(x_BCL) or x_BCL.numel() < _MIN_VALUES_FOR_SUMS:
            return x_BCL @ self.averaging
        sums = [band_BCT.sum(2) for band_BCT in x_BCL.split_with_sizes(self.split_sizes, 2)[::2]]
        return torch.stack(sums, 2) / self.counts


class OctaveBandStatistics(nn.Module):
    """Needs windows of three samples or more."""

    band_expansion: Tensor  # repeats one value per band for each of its samples
    band_gains: Tensor

    def __init__(self, sample_count: int) -> None:
        super().__init__()
        bands = list(_iter_octave_bands(torch.zeros(1, 1, sample_count)))
        self.lags = [lag for lag, _ in bands]
        self.band_lengths = [band_BCT.shape[2] for _, band_BCT in bands]
        self.average_samples = _BandAverage(self.band_lengths, [0] * len(bands))
        self.average_pairs = _BandAverage(self.band_lengths, self.lags)
        band_expansion = torch.block_diag(*[torch.ones(length) for length in self.band_lengths])
        self.register_buffer("band_expansion", band_expansion, persistent=False)
        self.register_buffer("band_gains", 0.5 ** torch.arange(len(bands)), persistent=False)

    def _advance_by_lag(self, x_BCL: Tensor) -> Tensor:
        """Return the sample that follows each one by its band's lag. A band's last `lag` results are arbitrary."""
        parts = []
        start = 0
        for lag in dict.fromkeys(self.lags):
            stop = start + sum(
                length for length, other in zip(self.band_lengths, self.lags, strict=True) if other == lag
            )
            parts.append(x_BCL[..., start + lag : stop + lag])
            start = stop
        return torch.cat([*parts, x_BCL[..., : self.lags[-1]]], 2)

    def forward(self, x_BCT: Tensor) -> tuple[Tensor, Tensor]:
        """Return the statistics, of shape (batch, channels, statistics × bands), and the first band at unit RMS."""
        bands_BCL = torch.cat([band_BCT for _, band_BCT in _iter_octave_bands(x_BCT)], 2)
        unscaled_rms_BCO = self.average_samples(bands_BCL.square()).sqrt()
        rms_BCO = unscaled_rms_BCO * self.band_gains
        scaled_BCL = bands_BCL / ((unscaled_rms_BCO + EPSILON) @ self.band_expansion)
        scaled_bands = scaled_BCL.split_with_sizes(self.band_lengths, 2)
        magnitude_BCL = scaled_BCL.abs()
        positive_BCL = scaled_BCL.relu()
        positive_mean_BCO = self.average_samples(positive_BCL)
        negative_mean_BCO = self.average_samples(magnitude_BCL - positive_BCL)
        sign_BCL = scaled_BCL / (magnitude_BCL + 0.01)
        statistics = [
            rms_BCO,
            self.average_samples((magnitude_BCL + 0.03).log()).exp() * rms_BCO,  # geometric mean
            positive_mean_BCO * rms_BCO,
            negative_mean_BCO * rms_BCO,
            self.average_pairs((self._advance_by_lag(scaled_BCL) - scaled_BCL).square()).sqrt(),
            positive_mean_BCO + negative_mean_BCO,
            self.average_samples(scaled_BCL * scaled_BCL.square()),  # skewness
            *[band_BCT.amax(2, keepdim=True) for band_BCT in scaled_bands],
            *[band_BCT.amin(2, keepdim=True) for band_BCT in scaled_bands],
            # Soft fractions of the time in which the signal rises, changes at all, and keeps its direction. They vary
            # less between subjects than amplitudes do.
            self.average_samples(scaled_BCL / (magnitude_BCL + 0.3)),
            self.average_samples(sign_BCL),
            self.average_samples(sign_BCL.abs()),
            self.average_pairs(self._advance_by_lag(sign_BCL) * sign_BCL),
        ]
        return torch.cat(statistics, 2), scaled_bands[0]
