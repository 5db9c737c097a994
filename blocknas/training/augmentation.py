"""Data augmentation that simulates the differences between subjects' sensors, independently for each window."""

import math

import torch
from torch import Tensor

_LOG_GAIN_STD = 0.3
_CROSSTALK_STD = 0.35
_LOG_RESPONSE_STD = 0.15
_RESPONSE_TERM_COUNT = 4  # cosines over log frequency, whose sum is the log of the frequency response
_MAX_DELAY_FRACTION = 0.04  # of the window length


def apply_sensor_augmentation(
    x_BCT: Tensor, strength: Tensor | float = 1.0, generator: torch.Generator | None = None, delay: bool = True
) -> Tensor:
    """Apply a random gain per channel, crosstalk, frequency response and delay. Each channel keeps its mean."""
    batch_size, channel_count, length = x_BCT.shape
    device = x_BCT.device

    def draw_normal(*shape: int) -> Tensor:
        return strength * torch.randn(batch_size, *shape, generator=generator, device=device)

    first_sample = x_BCT[..., :1]
    shifted = x_BCT - first_sample  # exact, so that a constant channel stays constant
    mean = shifted.mean(2, keepdim=True)
    centered = (shifted - mean) * (_LOG_GAIN_STD * draw_normal(channel_count, 1)).exp()

    # Crosstalk is relative to each channel's RMS, since channels may have different units.
    rms = centered.square().mean(2, keepdim=True).sqrt()
    mixing_BCC = _CROSSTALK_STD / math.sqrt(channel_count) * draw_normal(channel_count, channel_count)
    centered = centered + rms * (mixing_BCC @ (centered / (rms + 1e-30)))

    spectrum = torch.fft.rfft(torch.cat([centered, centered.flip(2)], 2))  # an even extension has no discontinuity
    bins = torch.arange(length + 1, device=device)
    term_phases = torch.arange(1, _RESPONSE_TERM_COUNT + 1, device=device)[:, None] * bins.log1p() / math.log1p(length)
    uniform = (draw_normal(1, 1) / math.sqrt(2)).erf()
    delays = (_MAX_DELAY_FRACTION * length * uniform).round() if delay else 0
    log_magnitude = _LOG_RESPONSE_STD * draw_normal(1, _RESPONSE_TERM_COUNT) @ (math.pi * term_phases).cos()
    response = torch.polar(log_magnitude.exp(), math.pi / length * delays * bins)
    filtered: Tensor = torch.fft.irfft(spectrum * response)
    return first_sample + mean + filtered[..., :length]
