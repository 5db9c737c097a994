"""Selection and scaling of a feature extractor's output, fitted on the training windows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from blocknas.models.features.base import AMPLITUDE, WINDOW_MEAN
from blocknas.models.modules.functional import apply_signed_log
from blocknas.models.network import BatchInputs
from blocknas.training.mapped_features import cache_features, map_features
from blocknas.training.subject_subset import Batch, SubjectSubset

INPUT_SCALE = 0.7
_MAX_ZSCORE = 2.5
_CPU_CHUNK_VALUE_COUNT = 2**18  # a batch of this size stays in a core's cache during its ten passes
_MIN_CPU_CHUNK_SIZE = 64  # windows
_MAX_CPU_CHUNK_SIZE = 512
_MAX_CLASS_OFFSET = 16  # each class is compared with up to this many classes on either side of its index
_VARIANCE_RATIO_WEIGHT = 0.01  # small, because a feature's variance differs between subjects as well as classes


def _compute_class_separation(means_KF: Tensor, variances_KF: Tensor, is_present_K: Tensor) -> Tensor:
    """Score each feature by its Fisher ratio and its variance ratio, summed over pairs of the present classes.

    Each pair's scores are normalised, so that the features of an easily separated pair do not dominate the ranking.
    Absent classes are masked, because removing them would make the host wait for the device.
    """
    class_count = len(means_KF)
    present_count = is_present_K.sum()
    order_K = is_present_K.byte().argsort(descending=True, stable=True)  # the present classes come first
    statistics_K3F = torch.stack([means_KF, variances_KF, variances_KF.log()], 1).index_select(0, order_K)
    means_KF, variances_KF, log_variances_KF = statistics_K3F.unbind(1)
    ranks_K = torch.arange(class_count, device=means_KF.device)
    offsets_O1 = 1 + ranks_K[: min(class_count // 2, _MAX_CLASS_OFFSET), None]
    partners_OK = (ranks_K - offsets_O1) % present_count
    is_pair_OK = (ranks_K < present_count) & (2 * offsets_O1 <= present_count)
    scores_F = torch.zeros_like(means_KF[0])
    for partners_K, is_pair_K in zip(partners_OK, is_pair_OK, strict=True):
        paired_K3F = statistics_K3F.index_select(0, partners_K)
        distances_KF = (means_KF - paired_K3F[:, 0]).square_().div_(variances_KF + paired_K3F[:, 1])
        distances_KF.add_((log_variances_KF - paired_K3F[:, 2]).square_(), alpha=_VARIANCE_RATIO_WEIGHT)
        scores_F += (is_pair_K / distances_KF.mean(1).clamp_min(1e-12)) @ distances_KF
    return scores_F.sqrt()


class FeatureScaler(nn.Module):
    """Selects the features that best separate the training classes, then compresses, z-scores and weights them.

    Args:
        feature_types: The type of each candidate feature.
        first_column: The column of the first candidate in the extractor's output.
        feature_count: The number of features to select.
        feature_weight_exponent: Each feature is weighted by its class separation raised to this power.
        use_window_mean: If False, features of type `WINDOW_MEAN` get a class separation of 0.
        class_count: The number of classes, or of label bins in a regression.
    """

    feature_types: Tensor
    kept: Tensor  # the selected columns
    gain: Tensor
    mean: Tensor
    scale: Tensor
    weight: Tensor

    def __init__(
        self,
        feature_types: Sequence[int],
        first_column: int,
        feature_count: int,
        feature_weight_exponent: float,
        use_window_mean: bool,
        class_count: int,
    ) -> None:
        super().__init__()
        self.first_column = first_column
        self.feature_weight_exponent = feature_weight_exponent
        self.use_window_mean = use_window_mean
        self.class_count = class_count
        self.register_buffer("feature_types", torch.tensor(feature_types), persistent=False)
        self.register_buffer("kept", first_column + torch.arange(feature_count))
        for name in ("gain", "mean", "scale", "weight"):
            self.register_buffer(name, torch.ones(feature_count))

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        if from_checkpoint:
            # The loaded weights were trained on these columns, so the selection and its order must not change.
            columns_F = self.kept
        else:
            columns_F = self.first_column + torch.arange(len(self.feature_types), device=self.kept.device)

        def get_candidates(batch: Batch) -> Tensor:
            if from_checkpoint:
                return batch.features.index_select(1, columns_F)
            return batch.features.narrow(1, self.first_column, len(columns_F))

        subset = map_features(subset, get_candidates)
        if subset.device.type == "cpu":
            chunk_size = max(_CPU_CHUNK_VALUE_COUNT // len(columns_F), _MIN_CPU_CHUNK_SIZE)
            subset = replace(subset, chunk_size=min(chunk_size, _MAX_CPU_CHUNK_SIZE))
        types_F = self.feature_types[columns_F - self.first_column]
        magnitude_sums_F = torch.zeros_like(types_F, dtype=torch.float64)
        for batch in subset.iter_batches():
            magnitude_sums_F += batch.features.abs().sum(0)
        mean_magnitude_F = (magnitude_sums_F / len(subset)).float()
        # Amplitudes span orders of magnitude, so a high gain makes the compression logarithmic over their whole range.
        # A low gain compresses only the tails of the other types.
        relative_gain_F = torch.where(types_F == AMPLITUDE, 1000, 0.5)
        gain_F = torch.where(mean_magnitude_F > 1e-25, relative_gain_F / mean_magnitude_F, 0)
        mean_F, std_F, separation_F = self._compute_statistics(subset, gain_F)
        if not self.use_window_mean:
            separation_F = separation_F.masked_fill(types_F == WINDOW_MEAN, 0)
        if from_checkpoint:
            selected_indices = torch.arange(len(columns_F), device=columns_F.device)
        else:
            selected_indices = separation_F.argsort(descending=True, stable=True)[: len(self.kept)]
        weights = separation_F[selected_indices] ** self.feature_weight_exponent
        self.kept.copy_(columns_F[selected_indices])
        self.gain.copy_(gain_F[selected_indices])
        self.mean.copy_(mean_F[selected_indices])
        self.scale.copy_(1 / std_F[selected_indices].clamp_min(1e-6))
        self.weight.copy_(INPUT_SCALE * weights / weights.square().mean().sqrt().clamp_min(1e-12))

    def fit_transform(self, subset: SubjectSubset) -> SubjectSubset:
        """Fit on `subset`, and return it with scaled features."""
        self.fit_preprocessing(subset, from_checkpoint=False)
        return cache_features(map_features(subset, lambda batch: self.transform(batch.features)), len(self.kept))

    def _compute_statistics(self, subset: SubjectSubset, gain_F: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the standard deviation and the class separation of each compressed feature."""
        sums_KF = gain_F.new_zeros(self.class_count, len(gain_F), dtype=torch.float64)
        square_sums_KF = torch.zeros_like(sums_KF)
        counts_K1 = torch.zeros_like(sums_KF[:, :1])
        classes_K1 = torch.arange(self.class_count, device=gain_F.device)[:, None]
        offset_F = None
        for batch in subset.iter_batches():
            x_BF = apply_signed_log(batch.features, gain_F)
            # A batch is summed in float32, which is accurate enough only for values that are roughly centred.
            if offset_F is None:
                offset_F = x_BF.mean(0)
            x_BF -= offset_F
            one_hot_KB = (classes_K1 == batch.labels).float()
            sums_KF += one_hot_KB @ x_BF
            square_sums_KF += one_hot_KB @ x_BF.square_()
            counts_K1 += one_hot_KB.sum(1, keepdim=True)
        assert offset_F is not None
        mean_F = sums_KF.sum(0) / counts_K1.sum()
        variance_F = (square_sums_KF.sum(0) / counts_K1.sum() - mean_F.square()).clamp_min(0)
        means_KF = sums_KF / counts_K1.clamp_min(1)
        variances_KF = (square_sums_KF / counts_K1.clamp_min(1) - means_KF.square()).clamp_min(0)
        variances_KF += 0.05 * variance_F + 1e-9
        separation_F = _compute_class_separation(means_KF.float(), variances_KF.float(), counts_K1[:, 0] > 0)
        return mean_F + offset_F, variance_F.sqrt(), torch.where(variance_F > 1e-9, separation_F + 1e-6, 0)

    def forward(self, inputs: BatchInputs) -> Tensor:
        return self.transform(inputs.features)

    def transform(self, features_BF: Tensor) -> Tensor:
        x_BF = apply_signed_log(features_BF.index_select(1, self.kept), self.gain)
        return x_BF.sub_(self.mean).mul_(self.scale).clamp_(-_MAX_ZSCORE, _MAX_ZSCORE).mul_(self.weight)
