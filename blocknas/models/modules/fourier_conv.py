"""A convolution along time, computed frame by frame in the frequency domain (overlap-save).

For wide layers with long kernels it needs a fraction of the multiplications. Each complex product is computed as three
real products (Gauss's algorithm), so every step is a product of real matrices. Activations have the shape
(batch, rows, time, filters), and spectra the shape (real products, rows, batch × frames, filters).
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_FRAME_LENGTH = 32  # in samples; at least twice the longest kernel
_VALUES_PER_CHUNK = 2**18  # so that a chunk's spectra fit in the CPU cache


def _make_fourier_basis(sample_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cosines of the DC and Nyquist bins, which are real, and the cosines and sines of the other bins."""
    bins = torch.arange(_FRAME_LENGTH // 2 + 1)[:, None].double()
    angles = 2 * math.pi / _FRAME_LENGTH * bins * torch.arange(sample_count)
    return angles[[0, -1]].cos(), angles[1:-1].cos(), angles[1:-1].sin()


@cache
def _make_transforms(kernel_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of an input frame, the kernel and an output frame, with one row per real product."""
    real_bins, cosines, sines = _make_fourier_basis(_FRAME_LENGTH)
    input_transform = torch.cat([real_bins, cosines + sines, cosines, sines])
    real_bins, cosines, sines = _make_fourier_basis(kernel_size)
    kernel_transform = torch.cat([real_bins, cosines, cosines + sines, sines - cosines])
    real_bins, cosines, sines = _make_fourier_basis(_FRAME_LENGTH - kernel_size + 1)
    output_transform = torch.cat([real_bins / 2, cosines + sines, -sines, cosines]) * 2 / _FRAME_LENGTH
    return input_transform.to(dtype), kernel_transform.to(dtype), output_transform.to(dtype)


def _compute_spectra(x: Tensor, transform: Tensor, hop_length: int, padding: int = 0) -> Tensor:
    """Cut the activations `x` into frames and apply `transform` to each frame."""
    frame_length = transform.shape[1]
    _, row_count, sample_count, filter_count = x.shape
    padded = F.pad(x, (0, 0, padding, padding + -sample_count % hop_length))
    frames = padded.unfold(2, frame_length, hop_length).permute(4, 1, 0, 2, 3)
    return (transform @ frames.reshape(frame_length, -1)).view(len(transform), row_count, -1, filter_count)


def _compute_frames(spectra: Tensor, transform: Tensor, batch_size: int) -> Tensor:
    """Apply the transpose of `transform`. The result has the shape (batch, rows, frames, time, filters)."""
    frames = (transform.T @ spectra.flatten(1)).unflatten(1, spectra.shape[1:])
    return torch.unflatten(frames, 2, (batch_size, -1)).permute(2, 1, 3, 0, 4)


def _flatten_rows(spectra: Tensor, skip_first: int = 0, skip_last: int = 0) -> Tensor:
    """Return a view without the first `skip_first` and last `skip_last` rows, with rows and frames on one axis."""
    return spectra[:, skip_first : spectra.shape[1] - skip_last].flatten(1, 2)


class FourierConv(torch.autograd.Function):
    """Equivalent to `conv2d` with `padding="same"`, for a kernel of odd length and one or two rows."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        kernel_size = weight.shape[3]
        chunk_size = max(1, _VALUES_PER_CHUNK // x[0].numel())
        input_transform, kernel_transform, output_transform = _make_transforms(kernel_size, x.dtype)
        hop_length = output_transform.shape[1]
        kernel_spectra = torch.einsum("mk,oihk->hmio", kernel_transform, weight).contiguous()
        output = x.new_empty(*x.shape[:3], len(weight))
        chunk_spectra = []
        for input_chunk, output_chunk in zip(x.split(chunk_size), output.split(chunk_size), strict=True):
            spectra = _compute_spectra(input_chunk, input_transform, hop_length, kernel_size // 2)
            chunk_spectra.append(spectra)
            products = (_flatten_rows(spectra) @ kernel_spectra[0]).unflatten(1, spectra.shape[1:3])
            for row in range(1, len(kernel_spectra)):
                shifted_spectra = _flatten_rows(spectra, skip_first=row)
                _flatten_rows(products, skip_last=row).baddbmm_(shifted_spectra, kernel_spectra[row])
            frames = _compute_frames(products, output_transform, len(input_chunk))
            torch.add(frames.flatten(2, 3)[:, :, : x.shape[2]], bias, out=output_chunk)
        context.kernel_size = kernel_size
        context.chunk_size = chunk_size
        context.save_for_backward(kernel_spectra, *chunk_spectra)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kernel_spectra, *chunk_spectra = context.saved_tensors
        input_transform, kernel_transform, output_transform = _make_transforms(context.kernel_size, grad_output.dtype)
        hop_length = output_transform.shape[1]
        batch_size, row_count, sample_count, _ = grad_output.shape
        grad_kernel_spectra = torch.zeros_like(kernel_spectra)
        transposed_kernels = kernel_spectra.mT.contiguous()
        hop_count = math.ceil(sample_count / hop_length) + 1
        grad_padded = grad_output.new_zeros(batch_size, row_count, hop_count, hop_length, kernel_spectra.shape[2])
        for grad_output_chunk, grad_input_chunk, spectra in zip(
            grad_output.split(context.chunk_size), grad_padded.split(context.chunk_size), chunk_spectra, strict=True
        ):
            grad_products = _compute_spectra(grad_output_chunk, output_transform, hop_length)
            grad_spectra = (_flatten_rows(grad_products) @ transposed_kernels[0]).view_as(spectra)
            for row in range(len(kernel_spectra)):
                grad_rows = _flatten_rows(grad_products, skip_last=row)
                grad_kernel_spectra[row].baddbmm_(_flatten_rows(spectra, skip_first=row).mT, grad_rows)
                if row > 0:
                    _flatten_rows(grad_spectra, skip_first=row).baddbmm_(grad_rows, transposed_kernels[row])
            # Overlap-add: each frame extends into the next hop.
            frames = _compute_frames(grad_spectra, input_transform, len(grad_input_chunk))
            grad_input_chunk[:, :, :-1] += frames[..., :hop_length, :]
            grad_input_chunk[:, :, 1:, : _FRAME_LENGTH - hop_length] += frames[..., hop_length:, :]
        grad_input = grad_padded.flatten(2, 3).narrow(2, context.kernel_size // 2, sample_count)
        grad_weight = torch.einsum("mk,hmio->oihk", kernel_transform, grad_kernel_spectra)
        return grad_input, grad_weight, grad_output.sum((0, 1, 2))
