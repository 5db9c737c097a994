"""Layers that are equivalent to torch's, with the fastest implementation for a CPU or for bfloat16 on a GPU.

Activations are channels-last images of batch × filters × signal channels × time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.models.modules.bfloat16 import FoldedConv, MatmulLayerNorm
from blocknas.models.modules.cpu_kernels import DepthwiseConv, FastElu, apply_folded_conv_elu, pad_rows
from blocknas.models.modules.fourier_conv import FourierConv

_MAX_FAST_TAP_COUNT = 13  # for longer filters, oneDNN falls back to slow kernels
_MIN_FOURIER_WEIGHTS_PER_FILTER = 150  # with fewer, the transforms cost more than they save
_MIN_OPTIMIZED_LENGTH = 32  # samples, for the Fourier and folded convolutions


def _is_training_on_cpu(module: nn.Module, x: Tensor) -> bool:
    return module.training and x.is_cpu


class FastDropout(nn.Dropout):
    """On a CPU, draws one random byte per value instead of a double. The rate is rounded to a multiple of 1/256."""

    def forward(self, x: Tensor) -> Tensor:
        if not _is_training_on_cpu(self, x):
            return super().forward(x)
        threshold = round(self.p * 256)
        random_words = torch.empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
        random_bytes = random_words.view(torch.uint8)[: x.numel()]
        mask = random_bytes.to(x.dtype).ge_(threshold).mul_(256 / (256 - threshold))
        if x.ndim == 4:
            return x * mask.view(x.movedim(1, 3).shape).movedim(3, 1)
        return x * mask.view(x.shape)


def _apply_elu(module: nn.Module, x: Tensor) -> Tensor:
    return torch.as_tensor(FastElu.apply(x)) if _is_training_on_cpu(module, x) else F.elu_(x)


def _choose_cpu_fold(weight: Tensor) -> int:
    output_count, input_count, _, tap_count = weight.shape
    if input_count == 1:
        return 4
    return 2 if tap_count > _MAX_FAST_TAP_COUNT or min(input_count, output_count) < 16 else 1


def _apply_conv_elu(
    module: "SamePaddingConv | SeparableConv", x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    output_count, input_count, height, tap_count = weight.shape
    length = x.shape[3]
    if bias is not None and module.folded_conv.is_applicable(x):
        return F.elu_(module.folded_conv(pad_rows(x, height), weight) + bias[:, None, None])
    if _is_training_on_cpu(module, x) and length >= _MIN_OPTIMIZED_LENGTH:
        if weight.numel() >= _MIN_FOURIER_WEIGHTS_PER_FILTER * (input_count + output_count):
            return _apply_elu(module, FourierConv.apply(x.movedim(1, 3), weight, bias)).movedim(3, 1)
        fold = _choose_cpu_fold(weight)
        if fold > 1 and length % fold == 0:
            return apply_folded_conv_elu(x, weight, bias, fold)
    return _apply_elu(module, F.conv2d(pad_rows(x, height), weight, bias, padding=(0, tap_count // 2)))


class SamePaddingConv(nn.Conv2d):
    """A convolution with "same" padding, followed by an ELU."""

    def __init__(self, input_count: int, output_count: int, kernel_size: tuple[int, int]) -> None:
        super().__init__(input_count, output_count, kernel_size)
        self.folded_conv = FoldedConv(input_count, output_count, kernel_size[1])

    def describe_layer(self) -> str:
        return "Convolution {}×{}, ELU".format(*self.kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        return _apply_conv_elu(self, x, self.weight, self.bias)


def reshape_to_row_image(x_BCT: Tensor) -> Tensor:
    """Return a channels-last image of batch × channels × 1 × time."""
    return x_BCT.mT.contiguous()[:, None].movedim(3, 1)


class RowConv(nn.Conv1d):
    """A 1-D convolution on a one-row image, which is twice as fast on a CPU. No activation follows it."""

    def forward(self, x: Tensor) -> Tensor:
        image = x if x.ndim == 4 else reshape_to_row_image(x)
        weight = self.weight[:, :, None].to(memory_format=torch.channels_last)
        return F.conv2d(image, weight, self.bias, (1, *self.stride), (0, int(self.padding[0])), 1, self.groups)


class SeparableConv(nn.Module):
    """A depthwise convolution with "same" padding and a pointwise convolution, followed by an ELU."""

    def __init__(self, input_count: int, output_count: int, kernel_size: tuple[int, int]) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(input_count, input_count, kernel_size, groups=input_count, bias=False)
        self.pointwise = nn.Conv2d(input_count, output_count, 1)
        self.folded_conv = FoldedConv(input_count, output_count, kernel_size[1])

    def describe_layer(self) -> str:
        return "Separable convolution {}×{}, ELU".format(*self.depthwise.kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.depthwise.weight
        input_count, _, height, tap_count = weight.shape
        # The product of the two kernels is an equivalent dense kernel. That is small for one input filter, and
        # tensor cores run it several times as fast as cuDNN runs a long depthwise kernel.
        if input_count == 1:
            return _apply_conv_elu(self, x, self.pointwise.weight * weight, self.pointwise.bias)
        if x.dtype == torch.bfloat16:
            return _apply_conv_elu(self, x, self.pointwise.weight * weight.transpose(0, 1), self.pointwise.bias)
        max_fast_tap_count = _MAX_FAST_TAP_COUNT if input_count > 16 else 7
        if _is_training_on_cpu(self, x) and tap_count > max_fast_tap_count:
            x = DepthwiseConv.apply(x, weight)
        else:
            x = F.conv2d(pad_rows(x, height), weight, padding=(0, tap_count // 2), groups=input_count)
        return _apply_elu(self, F.conv2d(x, self.pointwise.weight, self.pointwise.bias))


class _ChannelsLastGradient(torch.autograd.Function):
    """The identity, whose gradient is converted to channels-last. Any other layout slows the preceding layers."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=torch.channels_last)


class ChannelsLastFlatten(nn.Module):
    """Flattens each image or, with `average`, applies global average pooling."""

    def __init__(self, average: bool) -> None:
        super().__init__()
        self.average = average

    def describe_layer(self) -> str:
        return "Global average pooling" if self.average else "Flatten"

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            x = _ChannelsLastGradient.apply(x)
        return x.mean((2, 3)) if self.average else x.flatten(1)


class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, 3)
        if x.dtype != torch.bfloat16:
            return super().forward(x).movedim(3, 1)
        normalized: Tensor = MatmulLayerNorm.apply(x.flatten(0, 2), self.weight, self.bias, self.eps)
        return normalized.view(x.shape).movedim(3, 1)


class ChannelsLastGroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            return super().forward(x)
        # CUDA's kernel returns its output and its gradient channels-first, which slows every kernel around it.
        return super().forward(_ChannelsLastGradient.apply(x)).contiguous(memory_format=torch.channels_last)


class TimePool(nn.Module):
    def __init__(self, size: int, average: bool) -> None:
        super().__init__()
        self.size = size
        self.average = average

    def describe_layer(self) -> str:
        return f"{'Average' if self.average else 'Max'} pooling 1×{self.size}"

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16 or x.shape[3] % self.size:
            return F.avg_pool2d(x, (1, self.size)) if self.average else F.max_pool2d(x, (1, self.size))
        # A reduction and its gradient need no index arithmetic, unlike CUDA's pooling kernels.
        groups = torch.unflatten(x.movedim(1, 3), 2, (-1, self.size))
        pooled = groups.mean(3) if self.average else groups.max(3).values
        return pooled.movedim(3, 1)
