"""Matrix functions that use only matrix products, because ONNX has no inverse or eigendecomposition."""

import torch
from torch import Tensor

_INVERSE_ITERATION_COUNT = 12


def approximate_logm(matrices: Tensor, iteration_count: int = 9) -> Tensor:
    """Approximate the base-2 logarithm, up to a constant, of symmetric matrices with eigenvalues λ in [0, 1].

    The sum of (1 - λ)^(2^k) over k grows by one with each halving of λ. It saturates for λ < 2^-iteration_count,
    which has the effect of shrinkage.
    """
    power = torch.eye(matrices.shape[-1], device=matrices.device).sub(matrices)
    series_sum = power
    for _ in range(iteration_count - 1):
        power = power @ power
        series_sum = series_sum + power
    return torch.neg(series_sum)


def approximate_inverse(matrices: Tensor) -> Tensor:
    """Invert symmetric matrices with eigenvalues λ in [0, 1] by a truncated Neumann series.

    The result saturates for λ < 2^-_INVERSE_ITERATION_COUNT, which has the effect of shrinkage.
    """
    power = torch.eye(matrices.shape[-1], device=matrices.device) - matrices
    series_sum = 2 * power + matrices
    for _ in range(_INVERSE_ITERATION_COUNT - 1):
        power = power @ power
        series_sum = series_sum + series_sum @ power
    return series_sum


def get_upper_triangle_indices(size: int) -> Tensor:
    """Return the flat indices of a square matrix's upper triangle, ordered by their distance from the diagonal."""
    rows, columns = torch.triu_indices(size, size)
    return torch.take(rows * size + columns, (columns - rows).argsort(stable=True))
