"""The canonical correlation of the channels with a sinusoid of each frequency (CCA; Lin et al., 2007).

The spatial filter is estimated within each window, so it needs no other windows of the subject.
"""

from torch import Tensor
from torch.nn import functional as F

from blocknas.models.features.base import (
    AMPLITUDE,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.covariance import MAX_COVARIANCE_CHANNELS
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    compute_differences,
    compute_rms,
    remove_mean,
)
from blocknas.models.modules.linalg import approximate_inverse
from blocknas.models.modules.stft import ShortTimeFourierTransform

FREQUENCY_OVERSAMPLING = 2
_BACKGROUND_RADIUS = 4 * FREQUENCY_OVERSAMPLING  # the bins on either side of a peak that estimate its background


def compute_normalized_differences(x_BCT: Tensor) -> Tensor:
    """Return the z-scored first differences, whose background spectrum is flatter than that of the signal."""
    differences_BCT = remove_mean(compute_differences(x_BCT))
    return differences_BCT / (compute_rms(differences_BCT) + 1e-4 * compute_rms(remove_mean(x_BCT)) + EPSILON)


class CcaFeatures(FeatureExtractor):
    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.stft = ShortTimeFourierTransform(sample_count - 1, FREQUENCY_OVERSAMPLING)
        self.register_constants(channel_count, sample_count)

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        x_BCT = compute_normalized_differences(x_BCT)
        _, channel_count, sample_count = x_BCT.shape
        spectrum = self.stft(x_BCT)
        covariance_BCC = x_BCT @ x_BCT.mT / (channel_count * sample_count)
        spatial_filters = (approximate_inverse(covariance_BCC) @ spectrum.flatten(2)).unflatten(2, spectrum.shape[2:])
        power_B1F = (spectrum * spatial_filters).flatten(1, 3).sum(1, keepdim=True) / channel_count**2
        power_B1F = power_B1F.relu() + 1e-3
        background_B1F = F.avg_pool1d(
            power_B1F, 2 * _BACKGROUND_RADIUS + 1, stride=1, padding=_BACKGROUND_RADIUS, count_include_pad=False
        )
        yield AMPLITUDE, power_B1F
        yield AMPLITUDE, power_B1F / background_B1F


class CcaFamily(KernelRidgeFamily):
    description = "ridge regression on canonical correlations with sine waves"
    extractor_class = CcaFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(
            min_samples=max(64, 2 * self.shape.channels), min_channels=2, max_channels=MAX_COVARIANCE_CHANNELS
        )
