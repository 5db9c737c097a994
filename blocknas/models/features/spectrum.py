"""The amplitude spectrum of each channel, at the highest frequency resolution that the feature budget allows."""

import torch
from torch import Tensor

from blocknas.models.features.base import (
    AMPLITUDE,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    make_averaging_matrix,
    remove_mean,
)
from blocknas.models.modules.stft import ShortTimeFourierTransform

_FEATURE_BUDGET = 4096  # summed over all channels
_MIN_BANDS_PER_CHANNEL = 16


class SpectrumFeatures(FeatureExtractor):
    band_averaging: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.stft = ShortTimeFourierTransform(sample_count, taper=True)
        bin_count = self.stft.bin_count
        band_count = min(bin_count, max(_MIN_BANDS_PER_CHANNEL, _FEATURE_BUDGET // channel_count))
        # The cubic term merges mostly high-frequency bins, because physiological rhythms have low frequencies.
        fractions = torch.linspace(0, 1, band_count + 1)
        band_edges = band_count * fractions + (bin_count - band_count) * fractions**3
        self.register_constants(channel_count, sample_count, band_averaging=make_averaging_matrix(band_edges))

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        power_BCF = self.stft.compute_power(remove_mean(x_BCT)) @ self.band_averaging
        yield AMPLITUDE, (power_BCF + 1e-4 * power_BCF.mean(2, keepdim=True)).sqrt()


class SpectrumFamily(KernelRidgeFamily):
    description = "ridge regression on fine spectra"
    extractor_class = SpectrumFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16)
