"""The Muon update (Jordan et al., 2024): Nesterov momentum, orthogonalised by Newton-Schulz iterations.

`torch.optim.Muon` takes no convolution kernels, and iterates in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.9
_LEARNING_RATE_FACTOR = 4  # relative to AdamW, whose updates have a larger norm
_ITERATION_COUNT = 4
_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of an odd quintic that moves all singular values towards 1


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and with singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def apply_muon_update(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momenta: Sequence[Tensor],
    learning_rate: Tensor,
    weight_decay: float,
) -> None:
    """Update `parameters` and `momenta` in place. A kernel is treated as a matrix with one row per filter."""
    torch._foreach_lerp_(list(momenta), list(gradients), 1 - _MOMENTUM)
    directions = torch._foreach_lerp(list(gradients), list(momenta), _MOMENTUM)
    torch._foreach_mul_(list(parameters), 1 - weight_decay * learning_rate)
    step_size = -_LEARNING_RATE_FACTOR * learning_rate
    for parameter, direction in zip(parameters, directions, strict=True):
        parameter.addcmul_(orthogonalize_matrix(direction.flatten(1)).reshape(parameter.shape), step_size)
