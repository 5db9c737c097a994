"""Filter bank CCA (Chen et al., 2015): the spatial filters of each band use the noise covariance of that band."""

import math

import torch
from torch import Tensor

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.cca import FREQUENCY_OVERSAMPLING, compute_normalized_differences
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
)
from blocknas.models.modules.linalg import approximate_inverse
from blocknas.models.modules.stft import ShortTimeFourierTransform

_BAND_COUNT = 8
_NOISE_WINDOW_STD = 2  # in bands; of the Gaussian frequency weights with which a band's noise is estimated


class FilterBankCcaFeatures(FeatureExtractor):
    noise_weights: Tensor  # of shape (bands, bins)

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.stft = ShortTimeFourierTransform(sample_count - 1, FREQUENCY_OVERSAMPLING)
        self.bins_per_band = math.ceil(self.stft.bin_count / _BAND_COUNT)
        distances = torch.arange(self.stft.bin_count) / self.bins_per_band - 0.5 - torch.arange(_BAND_COUNT)[:, None]
        noise_weights = (-0.5 * (distances / _NOISE_WINDOW_STD).square()).softmax(1)
        self.register_constants(channel_count, sample_count, noise_weights=noise_weights)

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        spectrum = self.stft(compute_normalized_differences(x_BCT))
        band_powers = []
        for weights_F, band in zip(self.noise_weights, spectrum.split(self.bins_per_band, 4), strict=True):
            covariance_BCC = (spectrum * weights_F).flatten(2) @ spectrum.flatten(2).mT
            trace_B11 = (spectrum.square() @ weights_F).sum((1, 2, 3))[:, None, None] + EPSILON
            spatial_filters = approximate_inverse(covariance_BCC / trace_B11) @ band.flatten(2) / trace_B11
            band_powers.append((band * spatial_filters.unflatten(2, band.shape[2:])).sum((1, 2, 3)))
        power_BF = torch.cat(band_powers, 1).relu() + 1e-2
        yield AMPLITUDE, power_BF
        yield SIGNED, power_BF.square()
        # Each frequency plus its second harmonic.
        yield AMPLITUDE, power_BF[:, : power_BF.shape[1] // 2] + power_BF[:, 1::2]


class FilterBankCcaFamily(KernelRidgeFamily):
    description = "ridge regression on canonical correlations with sine waves, band by band"
    extractor_class = FilterBankCcaFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=max(64, 4 * self.shape.channels), min_channels=2, max_channels=32)
