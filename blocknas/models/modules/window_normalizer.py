"""Splits a raw window into its waveform, its mean and its amplitude, each on a scale that suits a network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blocknas.models.modules.functional import apply_signed_log, compute_rms, compute_time_mean, remove_mean
from blocknas.training.subject_subset import SubjectSubset

_MAX_SAMPLE_VALUES = 2**22
_MIN_RMS = 0.01  # relative to the typical amplitude of the channel


class NormalizedWindows(NamedTuple):
    centered_BCT: Tensor  # without the window's mean, in units of the channel's typical amplitude
    zscores_BCT: Tensor  # scaled by the window's own amplitude
    levels_BF: Tensor  # the compressed mean and the log amplitude of each channel


class WindowNormalizer(nn.Module):
    """The means and the amplitudes have separate scales, since in a slow signal they differ by orders of magnitude."""

    channel_indices: Tensor
    mean: Tensor
    mean_scale: Tensor
    amplitude_scale: Tensor

    def __init__(self, channel_indices: Sequence[int]) -> None:
        super().__init__()
        self.output_count = 2 * len(channel_indices)
        self.register_buffer("channel_indices", torch.tensor(list(channel_indices)), persistent=False)
        self.register_buffer("mean", torch.zeros(len(channel_indices), 1))
        self.register_buffer("mean_scale", torch.ones(len(channel_indices), 1))
        self.register_buffer("amplitude_scale", torch.ones(len(channel_indices), 1))

    def describe_layer(self) -> str:
        return "Mean and amplitude of each channel"

    def fit_preprocessing(self, subset: SubjectSubset) -> None:
        """A mean or an amplitude that is constant in training gets a scale of 0, so that it is ignored."""
        window_count = max(64, _MAX_SAMPLE_VALUES // subset.sample_windows(1).windows.numel())
        x_BCT = subset.sample_windows(window_count).windows.index_select(1, self.channel_indices)
        means_BC1 = compute_time_mean(x_BCT.double())
        rms_BC1 = compute_rms(remove_mean(x_BCT).double())
        mean_rms_C1 = rms_BC1.mean(0)
        typical_rms_C1 = (rms_BC1 + 1e-3 * mean_rms_C1).log().mean(0).exp()
        # Where the windows were centred beforehand, their means hold only rounding errors, which must stay small.
        mean_std_C1 = means_BC1.std(0, correction=0) + 0.01 * typical_rms_C1
        self.mean.copy_(means_BC1.mean(0))
        self.mean_scale.copy_(torch.where(mean_std_C1 > 1e-6 * self.mean.abs() + 1e-30, 1 / mean_std_C1, 0))
        self.amplitude_scale.copy_(torch.where(typical_rms_C1 > 1e-30, 1 / typical_rms_C1, 0))

    def forward(self, windows_BCT: Tensor) -> NormalizedWindows:
        x_BCT = windows_BCT.index_select(1, self.channel_indices)
        centered_BCT = remove_mean(x_BCT) * self.amplitude_scale
        rms_BC1 = compute_rms(centered_BCT) + _MIN_RMS
        means_BC1 = apply_signed_log((compute_time_mean(x_BCT) - self.mean) * self.mean_scale)
        return NormalizedWindows(centered_BCT, centered_BCT / rms_BC1, torch.cat([means_BC1, rms_BC1.log()], 1)[..., 0])
