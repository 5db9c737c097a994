"""Spectra, band covariances and random convolutions of a window whose channels have been decorrelated.

A component common to all channels, such as the reference or the posture, differs between subjects and masks the weaker
sources.
"""

import math

from torch import Tensor

from blocknas.models.features.base import (
    DerivedSignalFeatures,
)
from blocknas.models.features.covariance import MAX_COVARIANCE_CHANNELS, BandCovarianceFeatures
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.features.rocket import RocketFeatures
from blocknas.models.features.spectrum import SpectrumFeatures
from blocknas.models.modules.functional import (
    compute_zscore,
)

_MAX_GAIN = 10  # the approximate limit on the amplification of a weak component


class WhitenedFeatures(DerivedSignalFeatures):
    extractor_classes = (SpectrumFeatures, BandCovarianceFeatures, RocketFeatures)

    def derive_signal(self, x_BCT: Tensor) -> Tensor:
        """Whiten by Newton-Schulz iteration. Each step multiplies small singular values by 1.5, and none exceeds 1."""
        _, channel_count, sample_count = x_BCT.shape
        x_BCT = compute_zscore(x_BCT) / math.sqrt(channel_count * sample_count)
        iteration_count = round(math.log(_MAX_GAIN * math.sqrt(channel_count), 1.5))
        for _ in range(iteration_count):
            x_BCT = 1.5 * x_BCT - 0.5 * (x_BCT @ x_BCT.mT) @ x_BCT
        return x_BCT


class WhitenedFamily(KernelRidgeFamily):
    description = "ridge regression on spectra and convolutions of the whitened channels"
    extractor_class = WhitenedFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(
            min_samples=max(16, self.shape.channels), min_channels=3, max_channels=MAX_COVARIANCE_CHANNELS
        )
