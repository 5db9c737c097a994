"""Random convolutions at every scale, with pooled outputs (MiniRocket and Hydra; Dempster et al., 2021 and 2023).

The thresholds are relative to the magnitude of each response, so nothing is fitted. The counts use soft thresholds, so
rounding errors cannot change them abruptly. In tensor names, N is the kernels.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    BlockFeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    compute_differences,
    compute_moving_average,
    compute_rms,
    compute_time_mean,
    remove_mean,
)

_KERNEL_SIZE = 9
_KERNEL_GROUP_SIZE = 8  # the kernels of a group compete for the largest response at each position
_MAX_CHANNELS_PER_KERNEL = 4
_CPU_CHUNK_RESPONSES = 2**19  # of one bank


def _get_scales(sample_count: int) -> list[tuple[int, int]]:
    """Return the downsampling factor and the dilation of each scale."""
    scales = [(1, 1)]
    factor = 1
    while sample_count // factor >= 2 * _KERNEL_SIZE + 2:
        scales.append((factor, 2))
        factor *= 2
    return scales


class _KernelBank(nn.Module):
    """Maps one input to the mean magnitude of each kernel's response, followed by the response's pooled values."""

    kernels: Tensor
    thresholds: Tensor

    def __init__(self, kernels_NCT: Tensor, thresholds_N1: Tensor, dilation: int, max_positions: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.max_positions = max_positions
        self.register_buffer("kernels", kernels_NCT, persistent=False)
        self.register_buffer("thresholds", thresholds_N1, persistent=False)

    def forward(self, x_BCT: Tensor) -> list[Tensor]:
        """The pooled values are the soft proportion above the threshold, the maximum, and the soft count of wins."""
        stride = math.ceil(x_BCT.shape[2] / self.max_positions)
        padding = _KERNEL_SIZE // 2 * self.dilation
        responses_BNT = F.conv1d(x_BCT, self.kernels, stride=stride, padding=padding, dilation=self.dilation)
        magnitude_BN1 = compute_time_mean(responses_BNT.abs()) + 1e-4
        responses_BNT = responses_BNT / magnitude_BN1
        groups = responses_BNT.unflatten(1, (-1, _KERNEL_GROUP_SIZE))
        margins = (groups - (groups.amax(2, keepdim=True) - 0.25)).relu_()
        return [
            magnitude_BN1,
            compute_time_mean((responses_BNT - self.thresholds).clamp_(-0.1, 0.1)),
            responses_BNT.amax(2, keepdim=True),
            compute_time_mean(margins.flatten(1, 2)),
        ]


class RocketFeatures(BlockFeatureExtractor):
    """In tensor names, A is the banks of kernels: one for the signal and one for its differences, at each scale."""

    kernel_count = 64  # per bank
    max_positions = 192  # longer inputs are convolved with a stride
    channel_fractions: Tensor  # of shape (channels, banks × kernels)

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.scales = _get_scales(sample_count)
        self.cpu_chunk_values = _CPU_CHUNK_RESPONSES // self.kernel_count * channel_count
        self.cpu_chunk_values *= math.ceil(sample_count / self.max_positions)
        # Stored models omit these constants. `RandomState` is the only generator whose stream numpy never changes.
        rng = np.random.RandomState(0)
        shape = (2 * len(self.scales), self.kernel_count)
        temporal_weights = rng.standard_normal((*shape, 1, _KERNEL_SIZE))
        temporal_weights -= temporal_weights.mean(-1, keepdims=True)
        temporal_weights /= np.abs(temporal_weights).sum(-1, keepdims=True)
        max_exponent = math.log2(min(channel_count, _MAX_CHANNELS_PER_KERNEL) + 1)
        channels_per_kernel = (2 ** rng.uniform(0, max_exponent, (*shape, 1))).astype(int)
        channel_mask = rng.rand(*shape, channel_count).argsort(-1) < channels_per_kernel
        channel_signs = rng.choice([-1, 1], (*shape, channel_count))
        kernels_ANCT = torch.tensor(temporal_weights * (channel_mask * channel_signs)[..., None]).float()
        thresholds_AN1 = torch.tensor(rng.standard_normal((*shape, 1))).float()
        self.banks = nn.ModuleList(
            _KernelBank(kernels_ANCT[index], thresholds_AN1[index], self.scales[index // 2][1], self.max_positions)
            for index in range(shape[0])
        )
        channel_fractions = torch.tensor(channel_mask / channel_mask.sum(-1, keepdims=True)).float()
        self.register_constants(channel_count, sample_count, channel_fractions=channel_fractions.flatten(0, 1).T)

    def compute_blocks(self, x_BCT: Tensor) -> list[Tensor]:
        x_BCT = remove_mean(x_BCT)
        std_BC1 = compute_rms(x_BCT) + EPSILON
        x_BCT = x_BCT / std_BC1
        inputs: list[Tensor] = []
        for factor, _ in self.scales:
            if factor > 1:
                x_BCT = compute_moving_average(x_BCT, length=2, stride=2)
            if factor > 1 or not inputs:
                differences_BCT = compute_differences(x_BCT)
            inputs += [x_BCT, differences_BCT]
        outputs = [bank(input_BCT) for bank, input_BCT in zip(self.banks, inputs, strict=True)]
        magnitudes_BF1, *pooled_blocks = [torch.cat(list(parts), 1) for parts in zip(*outputs, strict=True)]
        # The geometric mean of the standard deviations of a kernel's channels restores their unit.
        units_BF = (std_BC1.flatten(1).log() @ self.channel_fractions).exp()
        return [magnitudes_BF1.flatten(1) * units_BF, *pooled_blocks]

    def split_blocks(self, blocks: Sequence[Tensor]) -> FeatureGroups:
        for bank_blocks in zip(*[block.split(self.kernel_count, 1) for block in blocks], strict=True):
            yield from zip((AMPLITUDE, SIGNED, SIGNED, SIGNED), bank_blocks, strict=True)


class RocketFamily(KernelRidgeFamily):
    description = "ridge regression on random dilated convolutions"
    extractor_class = RocketFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16)
