"""A scattering transform of two layers (Andén and Mallat, 2014).

A spectrum gives the power of each band. The second layer adds its amplitude modulation: steady, in bursts or periodic.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    compute_differences,
    compute_pair_correlations,
    compute_rms,
    compute_time_mean,
    compute_zscore,
    remove_mean,
)
from blocknas.models.modules.linalg import get_upper_triangle_indices

_CENTER_FREQUENCIES = (0.35, 0.25)  # in cycles per sample; the signal is downsampled by 2 for each further octave
_WAVELET_RADIUS = 8  # in samples
_WAVELET_STD = 0.75  # in cycles
_MAX_CORRELATED_CHANNELS = 20  # with more channels, the correlations between envelopes are omitted


class ScatteringFeatures(FeatureExtractor):
    wavelets: Tensor
    lowpass_kernel: Tensor
    pair_indices: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        cycles = torch.tensor(_CENTER_FREQUENCIES)[:, None] * torch.arange(-_WAVELET_RADIUS, _WAVELET_RADIUS + 1)
        gaussians = (-0.5 * (cycles / _WAVELET_STD).square()).softmax(1)
        carriers = torch.stack([(2 * math.pi * cycles).cos(), (2 * math.pi * cycles).sin()])
        # Morlet wavelets, corrected to have zero mean.
        wavelets = gaussians * (carriers - (gaussians * carriers).sum(2, keepdim=True))
        pair_indices = get_upper_triangle_indices(channel_count)[channel_count:]
        if channel_count > _MAX_CORRELATED_CHANNELS:
            pair_indices = pair_indices[:0]
        self.register_constants(
            channel_count,
            sample_count,
            wavelets=wavelets.flatten(0, 1)[:, None],
            lowpass_kernel=torch.tensor([[[1.0, 4, 6, 4, 1]]]) / 16,
            pair_indices=pair_indices,
        )

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        channel_count = x_BCT.shape[1]
        x_BCT = remove_mean(x_BCT)
        std_BC1 = compute_rms(x_BCT)
        signals = compute_zscore(x_BCT).flatten(0, 1)[:, None]  # of shape (batch × channels, 1, time)
        while signals.shape[2] >= _WAVELET_RADIUS:
            padded = F.pad(signals, (_WAVELET_RADIUS, _WAVELET_RADIUS), "replicate")
            responses = F.conv1d(padded, self.wavelets, stride=2)
            # The floor of 1e-6 masks rounding errors.
            envelopes = (responses.unflatten(1, (2, -1)).square().sum(1) + 1e-6).sqrt()
            for envelope in envelopes.unbind(1):
                envelope_BCT = envelope.reshape(-1, channel_count, envelope.shape[1])
                mean_BC1 = compute_time_mean(envelope_BCT)
                yield AMPLITUDE, mean_BC1 * std_BC1
                yield from self._compute_modulation_features(envelope_BCT / (mean_BC1 + EPSILON))
            signals = F.conv1d(F.pad(signals, (2, 2), "replicate"), self.lowpass_kernel, stride=2)

    def _compute_modulation_features(self, envelope_BCT: Tensor) -> FeatureGroups:
        """Yield the second layer's features of an envelope whose mean is 1."""
        yield SIGNED, (envelope_BCT + 0.05).log().mean(2)
        yield AMPLITUDE, envelope_BCT.amax(2)
        if len(self.pair_indices):
            centered_BCT = envelope_BCT - 1
            zscores_BCT = centered_BCT / (compute_rms(centered_BCT) + 0.01)
            yield SIGNED, compute_pair_correlations(zscores_BCT, self.pair_indices)
        while envelope_BCT.shape[2] >= 2:
            yield AMPLITUDE, compute_time_mean(compute_differences(envelope_BCT).abs()) + 0.01
            envelope_BCT = F.avg_pool1d(envelope_BCT, 2)


class ScatteringFamily(KernelRidgeFamily):
    description = "ridge regression on a scattering transform"
    extractor_class = ScatteringFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16, max_channels=128)
