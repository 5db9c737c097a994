"""Stateless operations on batches of windows. Time is axis 2."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

EPSILON = 1e-30  # prevents division by zero, and is negligible for signals in any unit


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether operations on `x` run at once on a CPU, rather than on a GPU or into an exported graph."""
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def multiply_by_narrow_matrix(x_BCT: Tensor, matrix_TF: Tensor) -> Tensor:
    """Return `x_BCT @ matrix_TF`. For fewer than 16 columns, a CPU's BLAS is faster with the operands transposed."""
    if matrix_TF.shape[1] >= 16 or not is_eager_cpu(x_BCT):
        return x_BCT @ matrix_TF
    return torch.unflatten((matrix_TF.T @ x_BCT.flatten(0, 1).T).T, 0, x_BCT.shape[:2])


def compute_moving_average(x_BCT: Tensor, length: int, stride: int) -> Tensor:
    """Equivalent to `avg_pool1d`, which is not vectorised on a CPU."""
    stop = x_BCT.shape[2] - length + 1
    sums_BCT = x_BCT[..., :stop:stride]
    for start in range(1, length):
        sums_BCT = sums_BCT + x_BCT[..., start : start + stop : stride]
    return sums_BCT / length


def compute_time_mean(x_BCT: Tensor) -> Tensor:
    return x_BCT.mean(2, keepdim=True)


def compute_rms(x_BCT: Tensor) -> Tensor:
    return compute_time_mean(x_BCT.square()).sqrt()


def compute_differences(x_BCT: Tensor, lag: int = 1) -> Tensor:
    return x_BCT[..., lag:] - x_BCT[..., :-lag]


def remove_mean(x_BCT: Tensor) -> Tensor:
    # Subtracting the first sample is exact, so a constant window gives zeros and a large offset adds no rounding error.
    shifted_BCT = x_BCT - x_BCT[..., :1]
    return shifted_BCT - compute_time_mean(shifted_BCT)


def compute_zscore(x_BCT: Tensor) -> Tensor:
    x_BCT = remove_mean(x_BCT)
    return x_BCT / (compute_rms(x_BCT) + EPSILON)


def apply_signed_log(values: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    """Compress large magnitudes, since a new subject's values can be far outside the training range."""
    if not is_eager_cpu(values) or values.requires_grad:
        return values.sign() * (1 + values.abs() * gain).log()
    # torch's logarithm is MKL's, which takes three times as long as numpy's on an AMD processor.
    magnitudes = values.abs().mul_(gain).add_(1)
    np.log(magnitudes.numpy(), out=magnitudes.numpy())
    return magnitudes.mul_(values.sign())


def make_averaging_matrix(edges: Tensor) -> Tensor:
    """Return a matrix with one column per interval between the rounded `edges`, which averages that interval."""
    edges = edges.round().long().unique()
    indices = torch.arange(int(edges[-1]))[:, None]
    interval_masks = ((indices >= edges[:-1]) & (indices < edges[1:])).float()
    return interval_masks / interval_masks.sum(0)


def downsample(x_BCT: Tensor, max_samples: int) -> Tensor:
    """Average-pool by the smallest integer factor that leaves at most `max_samples` samples."""
    factor = math.ceil(x_BCT.shape[2] / max_samples)
    return F.avg_pool1d(x_BCT, factor) if factor > 1 else x_BCT


def compute_pair_correlations(zscores_BCT: Tensor, pair_indices: Tensor) -> Tensor:
    """Return the entries at `pair_indices` of each window's flattened channel correlation matrix."""
    return (zscores_BCT @ zscores_BCT.mT).flatten(1).index_select(1, pair_indices) / zscores_BCT.shape[2]
