"""The baseline of every run: linear ridge regression on each channel's mean, RMS and octave band powers."""

import torch
from torch import Tensor

from blocknas.config.hyperparameters import make_categorical
from blocknas.models.features.base import (
    AMPLITUDE,
    WINDOW_MEAN,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    compute_rms,
    compute_time_mean,
    make_averaging_matrix,
    multiply_by_narrow_matrix,
    remove_mean,
)
from blocknas.models.modules.stft import ShortTimeFourierTransform

_OCTAVE_COUNT = 8


class BandPowerFeatures(FeatureExtractor):
    band_averaging: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.stft = ShortTimeFourierTransform(sample_count, taper=True)
        band_edges = [0, *(self.stft.bin_count >> octave for octave in range(_OCTAVE_COUNT))]
        band_averaging = make_averaging_matrix(torch.tensor(band_edges).float())
        self.register_constants(channel_count, sample_count, band_averaging=band_averaging)

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        yield WINDOW_MEAN, compute_time_mean(x_BCT)
        x_BCT = remove_mean(x_BCT)
        yield AMPLITUDE, compute_rms(x_BCT)
        power_BCF = multiply_by_narrow_matrix(self.stft.compute_power(x_BCT), self.band_averaging)
        yield AMPLITUDE, (power_BCF + 1e-6 * power_BCF.mean(2, keepdim=True)).sqrt()


class BandPowerFamily(KernelRidgeFamily):
    description = "linear ridge regression on each channel's mean and band powers"
    extractor_class = BandPowerFeatures
    hyperparameters = KernelRidgeFamily.hyperparameters | {
        "emphasis": make_categorical(0.0, 1.0, default=0.0),
        "damping": make_categorical(0.0, default=0.0),
        "landmarks": make_categorical(0, default=0),
    }
