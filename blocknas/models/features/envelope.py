"""Window statistics and interval quantiles of the amplitude envelope of the signal's first differences."""

from torch import Tensor
from torch.nn import functional as F

from blocknas.models.features.base import (
    DerivedSignalFeatures,
)
from blocknas.models.features.quantiles import IntervalQuantileFeatures
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.features.window_statistics import WindowStatisticsFeatures
from blocknas.models.modules.functional import (
    compute_differences,
)

_SMOOTHING_LENGTH = 5  # in samples


class EnvelopeFeatures(DerivedSignalFeatures):
    extractor_classes = (WindowStatisticsFeatures, IntervalQuantileFeatures)

    def derive_signal(self, x_BCT: Tensor) -> Tensor:
        return F.avg_pool1d(compute_differences(x_BCT).abs(), _SMOOTHING_LENGTH, stride=1).sqrt()


class EnvelopeFamily(KernelRidgeFamily):
    description = "ridge regression on statistics of the signal's activity"
    extractor_class = EnvelopeFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16 + _SMOOTHING_LENGTH, max_channels=32)
