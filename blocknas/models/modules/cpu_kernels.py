"""Equivalents of torch's operations that train faster on a CPU. Inputs are channels-last images."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CACHE_VALUE_COUNT = 2**17  # float32 values that fit into a core's cache


class FastElu(torch.autograd.Function):
    """An in-place ELU through `exp2`, which takes half the time of torch's `expm1`."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.mark_dirty(x)
        context.save_for_backward(x)
        for chunk in x.split(max(1, _CACHE_VALUE_COUNT // x[0].numel())):
            negative_branch = chunk.clamp_max(0).mul_(math.log2(math.e)).exp2_().sub_(1)
            torch.maximum(chunk, negative_branch, out=chunk)
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.as_tensor(torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *context.saved_tensors))


def pad_rows(x: Tensor, kernel_height: int) -> Tensor:
    """Append the rows of zeros that "same" padding needs, and keep the channels-last layout."""
    if kernel_height == 1:
        return x
    x = x.movedim(1, 3)
    return torch.cat([x, torch.zeros_like(x[:, : kernel_height - 1])], 1).movedim(3, 1)


def apply_folded_conv_elu(x: Tensor, weight: Tensor, bias: Tensor | None, fold: int) -> Tensor:
    """Apply a "same" convolution and an ELU, treating `fold` adjacent samples as extra filters.

    oneDNN leaves most of a vector register empty with 8 filters, and has no fast kernel for 15 taps.
    """
    batch_size, input_count, row_count, length = x.shape
    output_count, _, height, tap_count = weight.shape
    padding = math.ceil(tap_count // 2 / fold)
    left_zero_count = padding * fold - tap_count // 2
    right_zero_count = (2 * padding + 1) * fold - tap_count - left_zero_count
    phases = torch.stack([F.pad(weight, (left_zero_count + phase, right_zero_count - phase)) for phase in range(fold)])
    folded_weight = phases.view(fold * output_count, input_count, height, -1, fold).permute(0, 4, 1, 2, 3).flatten(1, 2)
    folded_input = x.movedim(1, 3).reshape(batch_size, row_count, length // fold, fold * input_count).movedim(3, 1)
    folded_weight = folded_weight.contiguous(memory_format=torch.channels_last)
    padded_input = pad_rows(folded_input, height)
    folded_bias = None if bias is None else bias.repeat(fold)
    # The ELU precedes the reshape: in place on a view, autograd would copy the whole gradient twice.
    output: Tensor = FastElu.apply(F.conv2d(padded_input, folded_weight, folded_bias, padding=(0, padding)))
    return output.movedim(1, 3).reshape(batch_size, row_count, length, output_count).movedim(3, 1)


class DepthwiseConv(torch.autograd.Function):
    """Computes both gradients as forward convolutions, since oneDNN has no fast backward kernel for long filters."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        height, tap_count = weight.shape[2:]
        padded_input = F.pad(x, (tap_count // 2, tap_count // 2, 0, height - 1))
        context.save_for_backward(padded_input, weight)
        return F.conv2d(padded_input, weight, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        padded_input, weight = context.saved_tensors
        filter_count, _, height, tap_count = weight.shape
        row_count, length = gradient.shape[2:]
        padded_gradient = F.pad(gradient, (0, 0, height - 1, 0)) if height > 1 else gradient
        input_gradient = F.conv2d(padded_gradient, weight.flip(2, 3), padding=(0, tap_count // 2), groups=filter_count)
        # The rows of all windows are stacked into one image, which is convolved with the output gradient.
        kernel = gradient.transpose(0, 1).reshape(filter_count, 1, -1, length)
        row_gradients = []
        for first_row in range(height):
            rows = padded_input[:, :, first_row : first_row + row_count].movedim(1, 3)
            image = rows.reshape(1, -1, length + tap_count - 1, filter_count).movedim(3, 1)
            row_gradients.append(F.conv2d(image, kernel, groups=filter_count))
        return input_gradient, torch.cat(row_gradients, 2).transpose(0, 1)
