"""The covariance of time-delayed copies of the channels, in the tangent space (after Carrara and Papadopoulo, 2024).

Unlike the band covariance, it shows which channel leads another. In tensor names, E is channels × lags.
"""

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
    compute_rms,
    compute_zscore,
    remove_mean,
)
from blocknas.models.modules.linalg import approximate_logm

_MAX_EMBEDDING_SIZE = 48  # channels × lags
_MAX_LAGS = 12
_MIN_SAMPLES = 2 * _MAX_LAGS


class LaggedCovarianceFeatures(FeatureExtractor):
    lag_averaging: Tensor  # averages each upper diagonal of a flattened matrix of shape (lags, lags)

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.lag_count = min(_MAX_LAGS, _MAX_EMBEDDING_SIZE // channel_count)
        lags = torch.arange(self.lag_count)
        diagonal_masks = ((lags - lags[:, None]).reshape(-1, 1) == lags).float()
        self.register_constants(channel_count, sample_count, lag_averaging=diagonal_masks / diagonal_masks.sum(0))

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        yield AMPLITUDE, compute_rms(remove_mean(x_BCT))
        x_BCT = compute_zscore(x_BCT)
        while x_BCT.shape[2] >= _MIN_SAMPLES:
            rms_BC1 = compute_rms(x_BCT) + 1e-3
            yield AMPLITUDE, rms_BC1
            embedding_BET = (x_BCT / rms_BC1).unfold(2, x_BCT.shape[2] - self.lag_count + 1, 1).flatten(1, 2)
            trace_B11 = embedding_BET.square().sum((1, 2), keepdim=True) + EPSILON
            tangent_BEE = approximate_logm(embedding_BET @ embedding_BET.mT / trace_B11, iteration_count=11)
            # One block of shape (lags, lags) for each pair of channels.
            blocks = tangent_BEE.unflatten(2, (-1, self.lag_count)).unflatten(1, (-1, self.lag_count)).transpose(2, 3)
            yield SIGNED, blocks.flatten(3) @ self.lag_averaging
            x_BCT = F.avg_pool1d(x_BCT, 2)


class LaggedCovarianceFamily(KernelRidgeFamily):
    description = "ridge regression on lagged covariances in the tangent space"
    extractor_class = LaggedCovarianceFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=_MIN_SAMPLES, max_channels=24)
