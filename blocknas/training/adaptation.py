"""`protocol.adapt`: per-subject scaling, fitted on that subject's unlabelled calibration windows alone."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AffineScaler:
    offset: Tensor
    gain: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.offset) * self.gain


def _compute_safe_reciprocal(values: Tensor) -> Tensor:
    """Return 0 for a value near 0, so that a constant channel or feature stays constant."""
    return torch.where(values > 1e-25, 1 / values, 0)


def fit_signal_scaler(calibration_BCT: Tensor) -> AffineScaler:
    """Return the scaler that z-scores each channel."""
    variance, mean = torch.var_mean(calibration_BCT, (0, 2), correction=0)
    return AffineScaler(mean[:, None], _compute_safe_reciprocal(variance.sqrt())[:, None])


def fit_feature_scaler(calibration_BF: Tensor, amplitude_mask_F: Tensor) -> AffineScaler:
    """Return the scaler that divides amplitude features by their geometric mean, and centres the other features.

    Dividing by the standard deviation as well gained nothing on the development data, and needs more windows.
    """
    mean = calibration_BF.mean(0)
    geometric_mean = (calibration_BF.abs() + 1e-3 * mean.abs()).log().mean(0).exp()
    offset = torch.where(amplitude_mask_F, 0, mean)
    gain = torch.where(amplitude_mask_F, _compute_safe_reciprocal(geometric_mean), 1)
    return AffineScaler(offset, gain)
