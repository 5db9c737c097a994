"""Synthetic landmarks for a kernel head: draws from one Gaussian per class, so that none is a training window.

The Gaussians share a low-rank covariance and diagonal noise, as in factor analysis. In tensor names, L is the
landmarks and R the rank.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer import upload

MAX_RANK = 64
_MIN_WINDOWS_PER_COMPONENT = 8
_SEED_WINDOW_COUNT = 128
# The fraction of the unexplained standard deviation that is added as noise. 1.0 gives a higher validation error.
_NOISE_SCALE = 0.5


def create_secret_generator(subset: SubjectSubset) -> np.random.PCG64:
    """Seed a generator from raw training windows, so that the draw cannot be repeated without them.

    The sum of the bit patterns is exact, so every device and processor derives the same seed. The generator is
    numpy's, because torch's CPU generator has a 32-bit seed, which can be searched exhaustively.
    """
    checksums = subset.sample_windows(_SEED_WINDOW_COUNT).windows.view(torch.int32).sum(2)
    digest = hashlib.sha256(checksums.cpu().numpy().tobytes()).digest()
    return np.random.PCG64(int.from_bytes(digest))


def _draw_normal(generator: np.random.PCG64, row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Draw standard normal values. The host supplies 16 random bits for each, and `device` transforms them."""
    value_count = row_count * column_count
    integers = generator.random_raw(math.ceil(value_count / 4)).view(np.int16)[:value_count]
    uniform = upload(torch.from_numpy(integers), device).float().add_(0.5).div_(2**15)
    return uniform.erfinv_().mul_(math.sqrt(2)).view(row_count, column_count)


def _estimate_factors(residuals_BF: Tensor, generator: np.random.PCG64) -> Tensor:
    """Approximate the leading principal components, scaled by their standard deviations (Halko et al., 2011)."""
    window_count, feature_count = residuals_BF.shape
    rank = min(MAX_RANK, window_count // _MIN_WINDOWS_PER_COMPONENT, feature_count)
    sketch_BR = _draw_normal(generator, window_count, rank, residuals_BF.device)
    basis_BR: Tensor = torch.linalg.qr(residuals_BF @ (residuals_BF.T @ sketch_BR)).Q
    return basis_BR.T @ residuals_BF / math.sqrt(window_count)


def draw_landmarks(means_LF: Tensor, residuals_BF: Tensor, generator: np.random.PCG64) -> Tensor:
    """Draw one landmark around each row of `means_LF`, along the principal components of `residuals_BF`."""
    # Clipped to the root mean square norm, so that an outlier does not become a principal component.
    norms_B1 = torch.linalg.vector_norm(residuals_BF, dim=1, keepdim=True).clamp_min(1e-12)
    clipped_BF = residuals_BF * (norms_B1.square().mean().sqrt() / norms_B1).clamp_max(1)
    factors_RF = _estimate_factors(clipped_BF, generator)
    noise_variances_F = clipped_BF.square_().mean(0) - factors_RF.square().sum(0)
    noise_LF = _draw_normal(generator, len(means_LF), means_LF.shape[1], means_LF.device)
    loadings_LR = _draw_normal(generator, len(means_LF), len(factors_RF), means_LF.device)
    noise_LF *= _NOISE_SCALE * noise_variances_F.clamp_min(0).sqrt()
    return noise_LF.add_(means_LF).addmm_(loadings_LR, factors_RF)
