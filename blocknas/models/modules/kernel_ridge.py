"""The head of the families with fixed features: ridge regression, on the features or on a Gaussian kernel.

The kernel is evaluated at a fixed number of landmarks, so the cost is linear in the number of windows (Nyström's
method; Williams and Seeger, 2001). Models are published, so the landmarks are synthetic and every stored mean is
pooled. In tensor names, S is the subjects, G the groups of subjects and L the landmarks.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.landmarks import create_secret_generator, draw_landmarks
from blocknas.models.modules.pooling import (
    MIN_CLASS_WINDOWS,
    count_class_windows,
    count_subject_groups,
    get_pooled_class_mask,
)
from blocknas.models.network import BatchInputs, Branch
from blocknas.training.mapped_features import map_features
from blocknas.training.subject_subset import SubjectSubset

_MAX_DIRECTIONS = 32
_MIN_SAMPLE_WINDOWS = 512  # for the norm and the covariance of the features
# `windows_per_landmark` does not lower the number of landmarks below either of these.
_MIN_LANDMARKS = 256
_MIN_LANDMARKS_PER_CLASS = 40
_LOGIT_SCALE = 5  # turns one-hot regression outputs into roughly calibrated logits if no ensemble weight is fitted


@dataclass(frozen=True)
class KernelRidgeSpec:
    feature_count: int
    feature_weight_exponent: float
    use_window_mean: bool
    subject_shrinkage: float  # how strongly the directions in which the training subjects differ are attenuated
    landmark_count: int  # the maximum; 0 makes the head linear
    bandwidth: float
    within_subject_covariance: float = 0.0
    use_sensor_augmentation: bool = False
    windows_per_landmark: int = 1


def _compute_square_norms(x_BF: Tensor) -> Tensor:
    return torch.as_tensor(torch.linalg.vector_norm(x_BF, dim=1)).square()


class KernelRidgeBranch(Branch):
    """`fit_preprocessing` fits everything except `weights`, which `blocknas.training.ridge` solves for."""

    directions: Tensor  # along which subjects differ, scaled so that projecting them out applies the shrinkage
    gain: Tensor  # scales the feature vectors to a root mean square norm of 1
    landmarks: Tensor
    weights: Tensor

    def __init__(self, spec: KernelRidgeSpec, scaler: FeatureScaler, output_count: int) -> None:
        super().__init__()
        self.spec = spec
        self.scaler = scaler
        self.class_count = scaler.class_count
        self.within_subject_covariance = spec.within_subject_covariance
        self.use_sensor_augmentation = spec.use_sensor_augmentation
        # These are the maximum shapes. The buffers are smaller after a fit on few windows or subjects.
        direction_count = _MAX_DIRECTIONS if spec.subject_shrinkage else 0
        self.register_buffer("directions", torch.empty(direction_count, spec.feature_count))
        self.register_buffer("landmarks", torch.empty(spec.landmark_count, spec.feature_count))
        self.register_buffer("weights", torch.empty((spec.landmark_count or spec.feature_count) + 1, output_count))
        self.register_buffer("gain", torch.ones(()))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in ("directions", "landmarks", "weights"):
            setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def count_parameters(self) -> int:
        return self.directions.numel() + self.landmarks.numel() + self.weights.numel()

    def _count_landmarks(self, window_count: int) -> int:
        min_count = max(_MIN_LANDMARKS, _MIN_LANDMARKS_PER_CLASS * self.class_count)
        proportional_count = max(min_count, window_count // self.spec.windows_per_landmark)
        return min(self.spec.landmark_count, window_count, proportional_count)

    def resize_for_training_set(self, window_count: int, subject_count: int) -> None:
        self.directions = self.directions[: count_subject_groups(subject_count) - 1]
        self.landmarks = self.landmarks[: self._count_landmarks(window_count)]
        self.weights = self.weights[: (len(self.landmarks) or self.spec.feature_count) + 1]

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        self.fit_design(subset)

    def fit_design(self, subset: SubjectSubset) -> SubjectSubset:
        scaled_subset = self.scaler.fit_transform(subset)
        self._fit_kernel(scaled_subset)
        return map_features(scaled_subset, lambda batch: self._expand_features(batch.features))

    def _fit_kernel(self, subset: SubjectSubset) -> None:
        """Fit the directions, the gain and the landmarks on `subset`, whose features are scaled."""
        if self.spec.subject_shrinkage or self.spec.landmark_count:
            counts_SK = count_class_windows(subset, self.class_count)
            class_means_KF, offsets_GF = self._compute_means(subset, counts_SK)
        if self.spec.subject_shrinkage:
            self.directions = self._compute_directions(offsets_GF)
        landmark_count = self._count_landmarks(len(subset))
        sample = subset.sample_windows(max(landmark_count, _MIN_SAMPLE_WINDOWS))
        sample_BF = self.apply_subject_shrinkage(sample.features)
        self.gain.copy_(_compute_square_norms(sample_BF).mean().clamp_min(1e-6).rsqrt())
        if not self.spec.landmark_count:
            return

        # The features are centred, so a class whose mean may not be stored takes the mean of all windows, zero.
        class_means_KF = self.apply_subject_shrinkage(class_means_KF) * get_pooled_class_mask(counts_SK)[:, None]
        counts_K = counts_SK.sum(0)
        # Rare classes are excluded from the covariance, unless together they are more than half of the windows.
        is_rare_K = counts_K < MIN_CLASS_WINDOWS
        is_included_K = ~is_rare_K | (2 * (counts_K * is_rare_K).sum() > len(subset))
        scales_K1 = is_included_K[:, None] * self.gain
        residuals_BF = sample_BF.sub_(class_means_KF.index_select(0, sample.labels))
        residuals_BF *= scales_K1.index_select(0, sample.labels)

        # Each class gets landmarks in proportion to its windows.
        quantiles_L = torch.arange(landmark_count, device=subset.device) * len(subset) // landmark_count
        labels_L = torch.bucketize(quantiles_L, counts_K.cumsum(0), right=True)
        means_LF = (class_means_KF * self.gain).index_select(0, labels_L)
        self.landmarks = draw_landmarks(means_LF, residuals_BF, create_secret_generator(subset))

    def _compute_means(self, subset: SubjectSubset, counts_SK: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the mean of each class, and the normalised offset from those means of each group of subjects."""
        subject_count = len(counts_SK)
        group_count = count_subject_groups(subject_count)
        # Each subject has the same weight in its group, so that one with many windows does not dominate it.
        membership_SG = F.one_hot(torch.arange(subject_count, device=subset.device) % group_count, group_count)
        window_weights_SG = membership_SG / (membership_SG.sum(0) * counts_SK.sum(1, keepdim=True))
        sums = self.gain.new_zeros(group_count + self.class_count, self.spec.feature_count)
        square_sum = self.gain.new_zeros(())
        for batch, subject_indices in zip(subset.iter_batches(), subset.get_batch_subject_indices(), strict=True):
            x_BF = batch.features
            one_hot_BK = F.one_hot(batch.labels, self.class_count).float()
            sums += torch.cat([window_weights_SG.index_select(0, subject_indices), one_hot_BK], 1).T @ x_BF
            square_sum += _compute_square_norms(x_BF).sum()
        class_means_KF = sums[group_count:] / counts_SK.sum(0).clamp_min(1)[:, None]
        offsets_GF = sums[:group_count] - window_weights_SG.T @ counts_SK.float() @ class_means_KF
        # The mean of n subjects has 1/n of their variance.
        divisor = group_count**2 / subject_count * (square_sum / len(subset)).clamp_min(1e-6)
        return class_means_KF, (offsets_GF - offsets_GF.mean(0)).double() / divisor.sqrt()

    def _compute_directions(self, offsets_GF: Tensor) -> Tensor:
        """Compute the principal components of the groups' offsets, along which a new subject is likely to differ."""
        variances, eigenvectors = torch.linalg.eigh(offsets_GF @ offsets_GF.T)
        # The offsets sum to zero, so the first eigenvalue is zero.
        first_index = max(1, len(variances) - _MAX_DIRECTIONS)
        variances = variances[first_index:].clamp_min(1e-12)
        eigenvectors = eigenvectors[:, first_index:]
        attenuations = 1 - (1 + self.spec.subject_shrinkage * variances).rsqrt()
        return torch.as_tensor((eigenvectors * (attenuations / variances).sqrt()).T @ offsets_GF).float()

    def apply_subject_shrinkage(self, x_BF: Tensor) -> Tensor:
        if len(self.directions) == 0:
            return x_BF
        return torch.addmm(x_BF, x_BF @ self.directions.T, self.directions, alpha=-1)

    def _compute_kernel(self, x_BF: Tensor) -> Tensor:
        square_norms_BL = _compute_square_norms(x_BF)[:, None] + _compute_square_norms(self.landmarks)
        precision = 1 / self.spec.bandwidth
        return torch.addmm(square_norms_BL, x_BF, self.landmarks.T, beta=-0.5 * precision, alpha=precision).exp_()

    def _expand_features(self, scaled_BF: Tensor) -> Tensor:
        """Return the features or the kernel values, followed by a column of ones. `scaled_BF` may be modified."""
        x_BF = self.apply_subject_shrinkage(scaled_BF).mul_(self.gain)
        if self.spec.landmark_count:
            x_BF = self._compute_kernel(x_BF)
        return F.pad(x_BF, (0, 1), value=1.0)

    def compute_design_matrix(self, inputs: BatchInputs) -> Tensor:
        return self._expand_features(self.scaler(inputs))

    def compute_penalty_matrix(self) -> Tensor:
        """Return the quadratic form that penalises `weights`. The intercept, in the last row, is barely penalised."""
        if self.spec.landmark_count:
            penalty_matrix = F.pad(self._compute_kernel(self.landmarks), (0, 1, 0, 1))
            penalty_matrix.diagonal().add_(1e-3)
        else:
            penalty_matrix = torch.eye(self.spec.feature_count + 1, device=self.gain.device)
            penalty_matrix[-1, -1] = 1e-3
        return penalty_matrix

    def convert_to_logits(self, outputs_BK: Tensor) -> Tensor:
        is_classification = outputs_BK.shape[1] > 1
        return _LOGIT_SCALE * outputs_BK if is_classification else outputs_BK

    def forward(self, inputs: BatchInputs) -> Tensor:
        return self.convert_to_logits(self.compute_design_matrix(inputs) @ self.weights)
