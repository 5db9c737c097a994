"""Fourier transforms of real signals, as a product of real matrices or, where that is slower, by an FFT."""

import math

import torch
from torch import Tensor, nn

from blocknas.models.modules.functional import is_eager_cpu

_MAX_FRAME_LENGTH = 1024
# ONNX Runtime's FFT is slower than the product at every length, and a GPU would create a plan for each batch size.
_MIN_CPU_FFT_LENGTH = 160


def make_fourier_basis(window_T: Tensor, fft_length: int, remove_mean: bool) -> Tensor:
    """Return the matrix of shape (time, 2 × bins) from a frame to the real, then the imaginary parts of its spectrum.

    The DC bin is omitted. With `remove_mean`, the product also subtracts the frame's mean before it applies `window_T`.
    """
    phases = 2 * math.pi / fft_length * torch.arange(fft_length, dtype=torch.float64)
    phase_indices = torch.arange(len(window_T))[:, None] * torch.arange(1, max(1, fft_length // 2) + 1) % fft_length
    basis = torch.cat([phases.cos().take(phase_indices), -phases.sin().take(phase_indices)], 1) * window_T[:, None]
    if remove_mean:
        basis -= basis.mean(0)
    return basis.float()


def make_taper(frame_length: int) -> Tensor:
    """Return a square-root Hann window."""
    return torch.hann_window(frame_length + 1)[1:].sqrt()


class FrameTransform(nn.Module):
    """Maps windows to the spectra of their frames, of shape (batch, channels, frames, 2, bins).

    The other arguments are those of `make_fourier_basis`. Axis 3 holds the real and the imaginary parts.
    """

    window: Tensor
    basis: Tensor

    def __init__(self, window_T: Tensor, hop_length: int, fft_length: int, remove_mean: bool) -> None:
        super().__init__()
        self.frame_length = len(window_T)
        self.hop_length = hop_length
        self.fft_length = fft_length
        self.bin_count = max(1, fft_length // 2)
        self.remove_mean = remove_mean
        self.register_buffer("window", window_T, persistent=False)
        self.register_buffer("basis", make_fourier_basis(window_T, fft_length, remove_mean), persistent=False)

    def _cut_frames(self, x_BCT: Tensor) -> Tensor:
        if x_BCT.shape[2] == self.frame_length:
            return x_BCT[:, :, None]
        if not torch.compiler.is_exporting():
            return x_BCT.unfold(2, self.frame_length, self.hop_length)
        frame_indices = torch.arange(x_BCT.shape[2]).unfold(0, self.frame_length, self.hop_length)
        return torch.unflatten(x_BCT.index_select(2, frame_indices.flatten()), 2, frame_indices.shape)

    def forward(self, x_BCT: Tensor) -> Tensor:
        frames = self._cut_frames(x_BCT)
        if self.frame_length < _MIN_CPU_FFT_LENGTH or not is_eager_cpu(frames):
            return torch.unflatten(frames.contiguous() @ self.basis, 3, (2, self.bin_count))
        if self.remove_mean:
            frames = frames - frames.mean(3, keepdim=True)
        spectra = torch.fft.rfft(frames * self.window, self.fft_length)[..., 1:]
        return torch.stack([spectra.real, spectra.imag], 3)

    def compute_power(self, x_BCT: Tensor) -> Tensor:
        """Return the power spectrum summed over the frames, of shape (batch, channels, bins)."""
        return self.forward(x_BCT).square().flatten(2, 3).sum(2)


class ShortTimeFourierTransform(FrameTransform):
    """An orthonormal transform of frames without their means. A window of up to `_MAX_FRAME_LENGTH` samples is one.

    `oversampling` multiplies the number of bins by zero-padding, and `taper` applies a square-root Hann window.
    """

    def __init__(self, sample_count: int, oversampling: int = 1, taper: bool = False) -> None:
        frame_length = min(sample_count, _MAX_FRAME_LENGTH)
        remaining_length = sample_count - frame_length
        hop_count = max(1, math.ceil(remaining_length / frame_length))
        window_T = make_taper(frame_length) if taper else torch.ones(frame_length)
        super().__init__(
            window_T / math.sqrt(frame_length),
            hop_length=max(1, remaining_length // hop_count),
            fft_length=oversampling * frame_length,
            remove_mean=True,
        )
