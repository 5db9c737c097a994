"""Layers that summarise a window by its spectrum and its channel covariance.

A spectrum has the shape batch × channels × P × frequency bins (Q), where the axis P holds the cosine and the sine part
of each frame. A band's power is a weighted sum over the bins (Parseval's theorem), so it needs no convolution.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.models.modules.functional import compute_differences, compute_pair_correlations, compute_rms, remove_mean
from blocknas.models.modules.linalg import approximate_inverse
from blocknas.models.modules.window_normalizer import NormalizedWindows

_MAX_FRAME_LENGTH = 512
_MAX_FRAME_COUNT = 8
_POWER_FLOOR = 1e-4
_BIN_POWER_FLOOR = 1e-3
_MAX_CHANNEL_PAIRS = 96


class FourierTransform(nn.Module):
    """Maps windows to the spectra of up to `_MAX_FRAME_COUNT` evenly spaced frames, without the DC bin.

    Training uses an FFT. Inference multiplies by a matrix, which is faster for one window in ONNX Runtime. An exported
    graph computes that matrix when it is loaded, so that the file does not hold it.
    """

    basis: Tensor

    def __init__(self, sample_count: int, oversampling: int = 1) -> None:
        super().__init__()
        frame_count = min(math.ceil(sample_count / _MAX_FRAME_LENGTH), _MAX_FRAME_COUNT)
        self.hop_length = sample_count // frame_count
        self.frame_length = min(self.hop_length, _MAX_FRAME_LENGTH)
        self.frame_count = frame_count
        self.fft_length = oversampling * self.frame_length
        self.bin_count = self.fft_length // 2
        self.register_buffer("basis", self._compute_basis(), persistent=False)

    def describe_layer(self) -> str:
        return f"Fourier transform of {self.frame_count} × {self.frame_length} samples"

    def _compute_basis(self) -> Tensor:
        phase_steps = torch.arange(self.frame_length)[:, None] * torch.arange(1, self.bin_count + 1) % self.fft_length
        angles = -2 * math.pi / self.fft_length * phase_steps.float()
        return torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(self.fft_length)

    def forward(self, x_BCT: Tensor) -> Tensor:
        frames = x_BCT[..., : self.frame_count * self.hop_length].unflatten(2, (self.frame_count, self.hop_length))
        frames = frames[..., : self.frame_length]
        if self.training:
            spectrum = torch.fft.rfft(frames, self.fft_length, norm="ortho")[..., 1:]
            return torch.stack([spectrum.real, spectrum.imag], 3).flatten(2, 3)
        basis = self._compute_basis() if torch.compiler.is_exporting() else self.basis
        return torch.matmul(frames, basis).reshape(-1, x_BCT.shape[1], 2 * self.frame_count, self.bin_count)


def _get_bin_positions(bin_count: int) -> Tensor:
    """Return each bin's position in (0, 1], on a scale that gives low frequencies more room."""
    return torch.linspace(0, 1, bin_count + 1)[1:].sqrt()


class SpatialBandPower(nn.Module):
    """The log power of S learned spatial filters, each in N learned Gaussian bands (after FBCSP; Ang et al., 2008)."""

    bin_positions: Tensor

    def __init__(self, channel_count: int, bin_count: int, filter_count: int, band_count: int) -> None:
        super().__init__()
        self.shape = (filter_count, band_count, 1)
        self.output_count = filter_count * band_count
        # Each filter starts near one channel. The parameters are flat, so that AdamW updates them, and not Muon.
        identity_SC = torch.eye(channel_count).repeat(math.ceil(filter_count / channel_count), 1)[:filter_count]
        noise_SC = (torch.rand(filter_count, channel_count) - 0.5) / math.sqrt(channel_count)
        self.spatial_weights = nn.Parameter((identity_SC + noise_SC).flatten())
        self.centers = nn.Parameter(((torch.arange(band_count) + torch.rand(self.shape[:2])) / band_count).flatten())
        self.log_widths = nn.Parameter(torch.full((self.output_count,), math.log(0.7 / band_count)))
        self.register_buffer("bin_positions", _get_bin_positions(bin_count), persistent=False)

    def describe_layer(self) -> str:
        return f"Log power of {self.shape[0]} spatial filters in {self.shape[1]} learned bands each"

    def forward(self, spectrum_BCPQ: Tensor) -> Tensor:
        _, channel_count, part_count, bin_count = spectrum_BCPQ.shape
        filtered = self.spatial_weights.view(-1, channel_count) @ spectrum_BCPQ.permute(1, 2, 0, 3).flatten(1)
        power_SBQ = filtered.square().reshape(self.shape[0], part_count, -1, bin_count).sum(1)
        distances_SNQ = (self.bin_positions - self.centers.view(self.shape)) / self.log_widths.view(self.shape).exp()
        bands_SNQ = (-distances_SNQ.square()).clamp_min(-30).softmax(2)
        return (power_SBQ @ bands_SNQ.mT + _POWER_FLOOR).log().transpose(0, 1).flatten(1)


class FrequencyFilters(nn.Module):
    """The log power of each channel in N filters, which all channels share, with one learned gain per bin."""

    _LOG_GAIN_SCALE = 4  # lets a filter narrow to a single bin within a few hundred steps

    def __init__(self, channel_count: int, bin_count: int, filter_count: int) -> None:
        super().__init__()
        self.filter_count = filter_count
        self.output_count = channel_count * filter_count
        distances_QN = _get_bin_positions(bin_count)[:, None] * filter_count - torch.arange(filter_count) - 0.5
        self.log_gains = nn.Parameter((-distances_QN.square()).clamp_min(-8).flatten() / self._LOG_GAIN_SCALE)

    def describe_layer(self) -> str:
        return f"Log power of each channel in {self.filter_count} learned frequency filters"

    def forward(self, spectrum_BCPQ: Tensor) -> Tensor:
        gains_QN = (self._LOG_GAIN_SCALE * self.log_gains.view(-1, self.filter_count)).softmax(0)
        return (spectrum_BCPQ.square().sum(2) @ gains_QN + _POWER_FLOOR).log().flatten(1)


class LogSpectrumProjection(nn.Module):
    """Linear functions of the log power in every bin of every channel."""

    def __init__(self, channel_count: int, bin_count: int, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        self.norm = nn.BatchNorm1d(channel_count * bin_count, affine=False)
        self.projection = nn.Linear(channel_count * bin_count, output_count, bias=False)

    def describe_layer(self) -> str:
        return f"{self.output_count} projections of the log spectra of all channels"

    def forward(self, spectrum_BCPQ: Tensor) -> Tensor:
        log_power_BCQ = (spectrum_BCPQ.square().sum(2) + _BIN_POWER_FLOOR).log()
        return torch.as_tensor(self.projection(self.norm(log_power_BCQ.flatten(1))))


class WhitenedSpectrum(nn.Module):
    """Learned filters on the spectrum of the channels after they are whitened by the window's own covariance.

    That spectrum is the canonical correlation with a sinusoid of each frequency (Lin et al., 2007). It shows a narrow
    rhythm in whichever mixture of channels a subject has it.
    """

    def __init__(self, sample_count: int, filter_count: int) -> None:
        super().__init__()
        self.output_count = filter_count
        self.transform = FourierTransform(sample_count - 1, oversampling=2)
        self.norm = nn.BatchNorm1d(self.transform.bin_count, affine=False)
        self.filters = nn.Linear(self.transform.bin_count, filter_count, bias=False)

    def describe_layer(self) -> str:
        return f"{self.output_count} learned filters on the spatially whitened spectrum"

    def forward(self, windows: NormalizedWindows) -> Tensor:
        x_BCT = remove_mean(compute_differences(windows.zscores_BCT))
        _, channel_count, sample_count = x_BCT.shape
        x_BCT = x_BCT / (compute_rms(x_BCT) + 1e-4)
        inverse_BCC = approximate_inverse(x_BCT @ x_BCT.mT / (channel_count * sample_count))
        spectrum_BCPQ = self.transform(x_BCT)
        whitened_BCPQ = (inverse_BCC @ spectrum_BCPQ.flatten(2)).view_as(spectrum_BCPQ)
        power_BQ = (spectrum_BCPQ * whitened_BCPQ).flatten(1, 2).mean(1)
        return torch.as_tensor(self.filters(self.norm((F.relu(power_BQ) + 1e-3).sqrt())))


class ChannelCorrelations(nn.Module):
    """The correlations of the pairs of channels with the nearest indices, for the signal and for its differences."""

    pair_indices: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        pairs = [
            (row, row + distance) for distance in range(1, channel_count) for row in range(channel_count - distance)
        ]
        pair_indices = [row * channel_count + column for row, column in pairs[:_MAX_CHANNEL_PAIRS]]
        self.output_count = 2 * len(pair_indices)
        self.register_buffer("pair_indices", torch.tensor(pair_indices), persistent=False)

    def describe_layer(self) -> str:
        return f"Correlations of {len(self.pair_indices)} pairs of channels"

    def forward(self, windows: NormalizedWindows) -> Tensor:
        differences_BCT = compute_differences(windows.zscores_BCT)
        signals = (windows.zscores_BCT, differences_BCT / (compute_rms(differences_BCT) + 1e-3))
        return torch.cat([compute_pair_correlations(x_BCT, self.pair_indices) for x_BCT in signals], 1)
