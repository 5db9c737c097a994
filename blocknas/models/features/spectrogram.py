"""Band powers over time, for events at a fixed latency in the window whose waveform differs between subjects."""

import math

import torch
from torch import Tensor, nn

from blocknas.models.features.base import (
    AMPLITUDE,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    make_averaging_matrix,
    remove_mean,
)
from blocknas.models.modules.stft import make_fourier_basis, make_taper

_FRAME_DIVISORS = (8, 3)  # the window length divided by the frame length, for each spectrogram
_BAND_COUNT = 8
_MIN_FRAME_LENGTH = 4


class _Spectrogram(nn.Module):
    """Maps signals of shape (time, signals) to powers of shape (frames, bands, signals).

    Frames overlap by half, and band 0 is DC. The signals are the last axis because frames and bands are too short for
    vector instructions.
    """

    frame_indices: Tensor
    basis: Tensor
    band_averaging: Tensor

    def __init__(self, sample_count: int, frame_length: int) -> None:
        super().__init__()
        self.frame_length = frame_length
        window_T = make_taper(frame_length) / math.sqrt(frame_length)
        fourier_basis = make_fourier_basis(window_T, frame_length, remove_mean=True)
        band_edges = torch.logspace(0, math.log10(frame_length // 2 + 1), _BAND_COUNT + 1) - 1
        constants = {
            "frame_indices": torch.arange(sample_count).unfold(0, frame_length, frame_length // 2).flatten(),
            "basis": torch.cat([torch.full((1, frame_length), 1 / frame_length), fourier_basis.T]),
            "band_averaging": torch.block_diag(torch.ones(1), make_averaging_matrix(band_edges).T.repeat(1, 2)),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, x_TN: Tensor) -> Tensor:
        frames = torch.unflatten(x_TN.index_select(0, self.frame_indices), 0, (-1, self.frame_length))
        return self.band_averaging @ (self.basis @ frames).square()


class SpectrogramFeatures(FeatureExtractor):
    """In tensor names, N is the channels of all windows."""

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.spectrograms = nn.ModuleList(
            _Spectrogram(sample_count, sample_count // divisor) for divisor in _FRAME_DIVISORS
        )
        self.register_constants(channel_count, sample_count)

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        x_TN = remove_mean(x_BCT).flatten(0, 1).T.contiguous()
        noise_floor_N = 1e-7 * x_TN.square().mean(0)  # masks rounding errors
        for spectrogram in self.spectrograms:
            power_TFN = spectrogram(x_TN) + noise_floor_N
            amplitudes_TFN = power_TFN.sqrt()
            relative_TFN = amplitudes_TFN / (power_TFN.mean(0) + EPSILON).sqrt() + 0.1
            for features_TFN in (amplitudes_TFN, relative_TFN):
                yield AMPLITUDE, features_TFN.permute(2, 1, 0).unflatten(0, x_BCT.shape[:2])


class SpectrogramFamily(KernelRidgeFamily):
    description = "ridge regression on spectrograms"
    extractor_class = SpectrogramFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=_MIN_FRAME_LENGTH * max(_FRAME_DIVISORS), max_channels=32)
