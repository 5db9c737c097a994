"""For evoked responses: the covariance of a window with each class's mean response, in the tangent space.

After xDAWN (Rivet et al., 2009) and Barachant and Congedo (2014). The mean responses, their spatial filters and the
mean covariance that whitens them are fitted on the training windows. In tensor names, N is the spatial filters.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    FeatureExtractor,
)
from blocknas.models.features.covariance import MAX_COVARIANCE_CHANNELS
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.features.waveform import WaveformFeatures
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.kernel_ridge import KernelRidgeSpec
from blocknas.models.modules.linalg import approximate_logm, get_upper_triangle_indices
from blocknas.models.modules.pooling import count_class_windows, get_pooled_class_mask
from blocknas.models.network import BatchInputs, DataShape
from blocknas.training.mapped_features import cache_features, map_features
from blocknas.training.subject_subset import SubjectSubset

_FILTERS_PER_CLASS = 3
_POINTS_PER_CHANNEL = 64
_MAX_CLASSES = 6
_SHRINKAGE = 0.02


class _XdawnScaler(FeatureScaler):
    """Maps the cached waveforms to covariance features, which depend on fitted state, and then scales those."""

    filters: Tensor
    responses: Tensor
    pair_indices: Tensor

    def __init__(self, feature_types: list[int], spec: KernelRidgeSpec, shape: DataShape) -> None:
        super().__init__(
            feature_types,
            first_column=0,
            feature_count=spec.feature_count,
            feature_weight_exponent=spec.feature_weight_exponent,
            use_window_mean=spec.use_window_mean,
            class_count=shape.label_bin_count,
        )
        filter_count = _FILTERS_PER_CLASS * shape.label_bin_count
        self.register_buffer("filters", torch.zeros(filter_count, shape.channels))
        self.register_buffer("responses", torch.zeros(filter_count, min(_POINTS_PER_CHANNEL, shape.samples)))
        self.register_buffer("pair_indices", get_upper_triangle_indices(2 * filter_count), persistent=False)

    def _get_waveforms(self, inputs: BatchInputs) -> Tensor:
        return torch.unflatten(inputs.features, 1, (self.filters.shape[1], self.responses.shape[1]))

    def _compute_covariance_features(self, inputs: BatchInputs) -> Tensor:
        filtered_BNT = self.filters @ self._get_waveforms(inputs)
        responses_BNT = torch.zeros_like(filtered_BNT) + self.responses
        stacked = torch.cat([responses_BNT, filtered_BNT], 1)
        trace_B11 = stacked.square().sum((1, 2), keepdim=True) + 1e-6
        tangent_BF = approximate_logm(stacked @ stacked.mT / trace_B11).flatten(1).index_select(1, self.pair_indices)
        return torch.cat([trace_B11[:, 0], tangent_BF], 1)

    def _fit_spatial_filters(self, subset: SubjectSubset) -> None:
        channel_count = self.filters.shape[1]
        point_count = self.responses.shape[1]
        scatter_CC = self.filters.new_zeros(channel_count, channel_count, dtype=torch.float64)
        class_sums_KF = scatter_CC.new_zeros(self.class_count, channel_count * point_count)
        for batch in subset.iter_batches():
            x_BCT = self._get_waveforms(batch).double()
            scatter_CC += torch.einsum("bct,bdt->cd", x_BCT, x_BCT) / len(subset)
            class_sums_KF += F.one_hot(batch.labels, self.class_count).double().T @ x_BCT.flatten(1)
        # The mean response of a class with few windows, or with mostly one subject, would be a participant's data.
        class_sums_KF *= get_pooled_class_mask(count_class_windows(subset, self.class_count))[:, None]
        inverse_std_C = torch.where(scatter_CC.diagonal() > 0, scatter_CC.diagonal().rsqrt(), 0)
        eigenvalues, eigenvectors = torch.linalg.eigh(scatter_CC * inverse_std_C * inverse_std_C[:, None])
        whitening_CC = (eigenvectors / (eigenvalues + _SHRINKAGE).sqrt()).T * inverse_std_C
        evoked_KCT = whitening_CC @ class_sums_KF.view(self.class_count, channel_count, point_count)
        components_KNC = torch.linalg.eigh(evoked_KCT @ evoked_KCT.mT).eigenvectors[..., -_FILTERS_PER_CLASS:].mT
        self.filters.copy_((components_KNC @ whitening_CC).flatten(0, 1))
        self.responses.copy_(F.normalize(components_KNC @ evoked_KCT, dim=2).flatten(0, 1))

    def fit_transform(self, subset: SubjectSubset) -> SubjectSubset:
        self._fit_spatial_filters(subset)
        covariance_subset = map_features(subset, self._compute_covariance_features)
        return super().fit_transform(cache_features(covariance_subset, len(self.feature_types)))

    def forward(self, inputs: BatchInputs) -> Tensor:
        return self.transform(self._compute_covariance_features(inputs))


class XdawnCovarianceFamily(KernelRidgeFamily):
    description = "ridge regression on covariances with each class's mean response"

    def get_incompatibility(self) -> str | None:
        if self.shape.label_bin_count > _MAX_CLASSES:
            return f"it takes at most {_MAX_CLASSES} classes"
        return self.check_input_shape(
            min_samples=16, min_channels=2 * _FILTERS_PER_CLASS, max_channels=MAX_COVARIANCE_CHANNELS
        )

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        return WaveformFeatures(self.shape.channels, self.shape.samples, _POINTS_PER_CHANNEL)

    @property
    def feature_types(self) -> list[int]:
        pair_count = len(get_upper_triangle_indices(2 * _FILTERS_PER_CLASS * self.shape.label_bin_count))
        return [AMPLITUDE] + [SIGNED] * pair_count

    def create_scaler(self, spec: KernelRidgeSpec) -> FeatureScaler:
        return _XdawnScaler(self.feature_types, spec, self.shape)
