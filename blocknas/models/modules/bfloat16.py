"""Operations for training in bfloat16 on a GPU, with fewer kernels or better-suited ones than autocast would launch."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

_FOLDED_FILTER_COUNT = 64  # with fewer, cuDNN leaves most of each tensor-core tile empty
_MAX_FOLD = 8
_MIN_FOLDED_LENGTH = 128  # on shorter rows, building the folded kernel costs more than it saves


class _CastToBfloat16(torch.autograd.Function):
    """Cast many tensors with one kernel, and their gradients with another."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.sources = tensors  # only for their dtypes and strides
        casts = [torch.empty_like(tensor, dtype=torch.bfloat16) for tensor in tensors]
        torch._foreach_copy_(casts, list(tensors))
        return tuple(casts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        casts = [torch.empty_like(tensor) for tensor in context.sources]
        torch._foreach_copy_(casts, list(gradients))
        return tuple(casts)


def call_in_bfloat16(module: nn.Module, x: Tensor) -> Tensor:
    """Run `module` in bfloat16 throughout. Its parameters and their gradients stay in float32.

    Autocast would cast each parameter with a kernel of its own, and run group and layer normalisation in float32.
    Batch normalisation takes bfloat16 activations with float32 parameters, so those are not cast.
    """
    parameters = {
        name: parameter
        for prefix, layer in module.named_modules()
        if not isinstance(layer, nn.BatchNorm2d)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
    }
    casts = dict(zip(parameters, _CastToBfloat16.apply(*parameters.values()), strict=True))
    with torch.autocast("cuda", enabled=False):
        return torch.as_tensor(functional_call(module, casts, (x.bfloat16(),)))


class FoldedConv(nn.Module):
    """A "same" convolution along time that treats `fold` adjacent samples as extra filters, on input and on output.

    In the channels-last layout, that is a view. The folded kernel is a block Toeplitz matrix of the original taps.
    """

    tap_selector: Tensor  # taps × (output phase, folded tap, input phase): 1 where that tap joins those two samples

    def __init__(self, input_count: int, output_count: int, tap_count: int) -> None:
        super().__init__()
        self.fold = min(_MAX_FOLD, max(1, _FOLDED_FILTER_COUNT // min(input_count, output_count)))
        self.padding = math.ceil(tap_count // 2 / self.fold)
        input_offsets = torch.arange(-self.padding * self.fold, (self.padding + 1) * self.fold)
        tap_indices = input_offsets - torch.arange(self.fold)[:, None] + tap_count // 2
        tap_selector = torch.arange(tap_count)[:, None] == tap_indices.flatten()
        self.register_buffer("tap_selector", tap_selector.bfloat16(), persistent=False)

    def is_applicable(self, x: Tensor) -> bool:
        length = x.shape[3]
        return x.dtype == torch.bfloat16 and self.fold > 1 and length >= _MIN_FOLDED_LENGTH and length % self.fold == 0

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `conv2d(x, weight, padding=(0, taps // 2))`."""
        batch_size, input_count, row_count, length = x.shape
        output_count, _, height, _ = weight.shape
        fold = self.fold
        taps = (weight.flatten(0, 2) @ self.tap_selector).view(output_count, input_count, height, fold, -1, fold)
        folded_weight = taps.permute(3, 0, 2, 4, 5, 1).reshape(fold * output_count, height, -1, fold * input_count)
        folded_input = x.movedim(1, 3).reshape(batch_size, row_count, length // fold, fold * input_count)
        output = F.conv2d(folded_input.movedim(3, 1), folded_weight.movedim(3, 1), padding=(0, self.padding))
        return output.movedim(1, 3).reshape(batch_size, -1, length, output_count).movedim(3, 1)


class MatmulLayerNorm(torch.autograd.Function):
    """Layer normalisation of rows × filters, with each row's means taken by matrix products.

    torch's kernel starts a block of 128 threads for each row, and here there are 100,000 rows of 8 to 128 values.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        filter_count = x.shape[1]
        averaging = x.new_full((filter_count, filter_count), 1 / filter_count)
        # Not `addmm`, which would add a memcpy node to a CUDA graph and make its launch ten times slower.
        centered = x @ (torch.eye(filter_count, dtype=x.dtype, device=x.device) - averaging)
        scale = (centered.square() @ averaging).add_(epsilon).rsqrt_()
        normalized = centered.mul_(scale)
        context.save_for_backward(normalized, scale, weight, averaging)
        return torch.addcmul(bias, normalized, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        normalized, scale, weight, averaging = context.saved_tensors
        product = gradient * normalized
        weighted_averaging = weight[:, None] * averaging
        input_gradient = gradient @ (weight.diag() - weighted_averaging)
        input_gradient.addcmul_(normalized, product @ weighted_averaging, value=-1).mul_(scale)
        return input_gradient, product.sum(0), gradient.sum(0), None
