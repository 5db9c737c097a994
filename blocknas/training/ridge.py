"""The closed-form solver: ridge regression through the normal equations.

Its cost is linear in the number of windows. Subjects are only ever added to the equations, never subtracted from them,
so a test subject leaves no trace even in the rounding.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from blocknas.training.loop import DivergenceError
from blocknas.training.mapped_features import map_features
from blocknas.training.scheduler import FitCoroutine, YieldReason
from blocknas.training.subject_subset import Batch, SubjectSubset

ALPHA_GRID = tuple(0.005 * 4**step for step in range(9))
DEFAULT_ALPHA = ALPHA_GRID[3]
_MAX_TUNING_WINDOWS = 8192  # alpha is chosen on an evenly spaced sample of a larger validation set
_GRAM_STRIP_ROWS = 192  # on a CPU, the Gram matrix is computed in strips of this height, each up to the diagonal
_MAX_GROUP_SIZE = 30  # windows of one subject and label; the mean of a larger group is shrunk no further

type TargetEncoder = Callable[[Tensor], tuple[Tensor, Tensor]]  # from labels to regression targets and sample weights


class RidgeModel(Protocol):
    weights: Tensor
    within_subject_covariance: float  # see `_compute_whitening_matrix`

    def fit_design(self, subset: SubjectSubset) -> SubjectSubset:
        """Fit everything except `weights`. Return `subset` with the rows of its design matrix as features."""

    def compute_design_matrix(self, inputs: Batch) -> Tensor: ...

    def compute_penalty_matrix(self) -> Tensor:
        """Return the matrix of the quadratic form that penalises `weights`."""

    def convert_to_logits(self, outputs_BK: Tensor) -> Tensor: ...


def _compute_whitening_matrix(subject_indices: Tensor, labels: Tensor, within_subject_covariance: float) -> Tensor:
    """Return the matrix that shrinks the mean of each subject's windows of one label (generalised least squares).

    The residuals of such windows are correlated, so their mean counts as fewer observations than their differences do.
    """
    same_group = ((subject_indices == subject_indices[:, None]) & (labels == labels[:, None])).double()
    group_sizes = same_group.sum(1, keepdim=True)
    mean_scale = (1 + within_subject_covariance * group_sizes.clamp_max(_MAX_GROUP_SIZE) / _MAX_GROUP_SIZE).rsqrt()
    return torch.eye(len(labels), device=labels.device) - (1 - mean_scale) / group_sizes * same_group


def _iter_design_batches(
    subset: SubjectSubset, design_subset: SubjectSubset
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the design matrix, the labels and the subject indices of each batch of each variant."""
    batch_subject_indices = subset.get_batch_subject_indices()
    for variant_index in range(subset.variant_count):
        batches = zip(design_subset.iter_batches(variant_index), subset.iter_batches(variant_index), strict=True)
        for (design_batch, batch), subject_indices in zip(batches, batch_subject_indices, strict=True):
            yield design_batch.features, batch.labels, subject_indices


@dataclass(frozen=True)
class NormalEquations:
    """In float64, since the Gram matrix has the squared condition number of the design matrix.

    Symmetric matrices are packed, because the refits of a block keep several equations per member.
    """

    model: RidgeModel
    encode_targets: TargetEncoder
    triangle_indices: Tensor  # the flat indices of the lower triangle, which a packed matrix holds
    packed_penalty: Tensor
    packed_gram: Tensor
    moments: Tensor

    @classmethod
    def create_empty(cls, model: RidgeModel, encode_targets: TargetEncoder) -> "NormalEquations":
        penalty_matrix = model.compute_penalty_matrix()
        size = len(penalty_matrix)
        rows, columns = torch.tril_indices(size, size, device=penalty_matrix.device)
        triangle_indices = rows * size + columns
        packed_penalty = penalty_matrix.flatten().index_select(0, triangle_indices)
        moments = penalty_matrix.new_zeros(size, model.weights.shape[1], dtype=torch.float64)
        packed_gram = moments.new_zeros(len(triangle_indices))
        return cls(model, encode_targets, triangle_indices, packed_penalty, packed_gram, moments)

    def _apply_weights(
        self, design: Tensor, labels: Tensor, subject_indices: Tensor, variant_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted rows of `design` and their targets. Variants share one weight."""
        targets, sample_weights = self.encode_targets(labels)
        row_scales = (sample_weights.double() / variant_count).sqrt()[:, None]
        design = design.double().mul_(row_scales)
        targets = targets * row_scales
        if not self.model.within_subject_covariance:
            return design, targets
        whitening = _compute_whitening_matrix(subject_indices, labels, self.model.within_subject_covariance)
        return whitening @ design, whitening @ targets

    def accumulate_subset(self, subset: SubjectSubset, design_subset: SubjectSubset | None = None) -> "NormalEquations":
        """Return new equations that also include the windows of `subset`.

        If the model was fitted on `subset`, passing the result of `fit_design` as `design_subset` saves work.
        """
        if design_subset is None:
            design_subset = map_features(subset, self.model.compute_design_matrix)
        moments = self.moments.clone()
        size = len(moments)
        gram = moments.new_zeros(size, size)
        strip_count = math.ceil(size / _GRAM_STRIP_ROWS) if gram.is_cpu else 1
        strip_edges = [size * index // strip_count for index in range(strip_count + 1)]
        for design, labels, subject_indices in _iter_design_batches(subset, design_subset):
            design, targets = self._apply_weights(design, labels, subject_indices, subset.variant_count)
            for start, stop in itertools.pairwise(strip_edges):
                gram[start:stop, :stop].addmm_(design[:, start:stop].T, design[:, :stop])
            moments += (targets.T @ design).T
        packed_gram = gram.flatten().index_select(0, self.triangle_indices).add_(self.packed_gram)
        return replace(self, packed_gram=packed_gram, moments=moments)

    def solve_or_nan(self, alpha: float) -> Tensor:
        """Return the weights, or NaN if there is no solution. The host does not wait for the device."""
        size = len(self.moments)
        packed_matrix = self.packed_gram.add(self.packed_penalty.double(), alpha=alpha)
        matrix = packed_matrix.new_zeros(size * size).scatter_(0, self.triangle_indices, packed_matrix).view(size, size)
        factor, error_code = torch.linalg.cholesky_ex(matrix)  # it reads only the lower triangle
        intermediate = torch.linalg.solve_triangular(factor, self.moments, upper=False)
        weights: Tensor = torch.linalg.solve_triangular(factor.T, intermediate, upper=True)
        return weights.float().masked_fill(error_code != 0, math.nan).contiguous()

    def solve(self, alpha: float) -> Tensor:
        weights = self.solve_or_nan(alpha)
        _check_finite(weights.sum().item())
        return weights


def _check_finite(value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError("the ridge regression has no solution")


class _Solution(NamedTuple):
    validation_error: float  # infinite if there is no solution
    weights: Tensor
    outputs: Tensor


def _compute_tuning_design(model: RidgeModel, validation: SubjectSubset) -> tuple[Tensor, Tensor]:
    """Return the design matrix and the labels of up to `_MAX_TUNING_WINDOWS` evenly spaced windows."""
    count = min(len(validation), _MAX_TUNING_WINDOWS)
    all_positions = torch.arange(count, device=validation.device) * len(validation) // count
    designs = []
    labels = []
    for positions in torch.split(all_positions, validation.chunk_size):
        batch = validation.read_batch(positions, torch.full_like(positions, validation.variant_count - 1))
        designs.append(model.compute_design_matrix(batch))
        labels.append(batch.labels)
    return torch.cat(designs), torch.cat(labels)


def tune_alpha(equations: NormalEquations, validation: SubjectSubset) -> FitCoroutine[tuple[float, Tensor]]:
    """Set the model's weights with the alpha of least validation error. Return that alpha and the validation logits.

    The search steps from `DEFAULT_ALPHA` through `ALPHA_GRID` for as long as the validation error falls.
    """
    model = equations.model
    design, labels = _compute_tuning_design(model, validation)
    targets, sample_weights = equations.encode_targets(labels)
    solutions: dict[int, _Solution] = {}

    def evaluate_alphas(indices: Sequence[int]) -> FitCoroutine[None]:
        """Add the solutions for these indices of `ALPHA_GRID`, with one synchronisation for all of them."""
        weights = [equations.solve_or_nan(ALPHA_GRID[index]) for index in indices]
        outputs_BAK = torch.unflatten(design @ torch.cat(weights, 1), 1, (len(indices), -1))
        errors_A = sample_weights.double() @ (outputs_BAK - targets[:, None]).square_().sum(2).double()
        yield YieldReason.WAIT_FOR_DEVICE
        for position, error in enumerate(errors_A.nan_to_num(math.inf, math.inf).tolist()):
            solutions[indices[position]] = _Solution(error, weights[position], outputs_BAK[:, position])

    best_index = ALPHA_GRID.index(DEFAULT_ALPHA)
    pending_indices = [best_index, best_index + 1]
    while pending_indices:
        yield from evaluate_alphas(pending_indices)
        best_index = min(solutions, key=lambda index: solutions[index].validation_error)
        neighbors = (best_index + 1, best_index - 1)
        pending_indices = [index for index in neighbors if 0 <= index < len(ALPHA_GRID) and index not in solutions]
    error, model.weights, outputs = solutions[best_index]
    _check_finite(error)
    if len(outputs) < len(validation):
        outputs = torch.cat([model.compute_design_matrix(batch) @ model.weights for batch in validation.iter_batches()])
    return ALPHA_GRID[best_index], model.convert_to_logits(outputs.contiguous())
