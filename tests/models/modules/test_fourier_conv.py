import random

import pytest
import torch
from torch.nn import functional as F

from blocknas.models.modules.fourier_conv import FourierConv


@pytest.mark.parametrize("seed", range(12))
def test_output_and_gradients_match_conv2d(seed, monkeypatch):
    monkeypatch.setattr("blocknas.models.modules.fourier_conv._VALUES_PER_CHUNK", 1000)
    rng = random.Random(seed)
    row_count = rng.choice([1, 2, 3])
    sample_count = rng.choice([1, 32, 36, 44, 52, 101])
    kernel_height = rng.choice([1, 2])
    kernel_size = rng.choice([3, 7, 11, 15])
    torch.manual_seed(seed)
    x = torch.randn(5, row_count, sample_count, 4, requires_grad=True)
    weight = torch.randn(6, 4, kernel_height, kernel_size, requires_grad=True)
    bias = torch.randn(6, requires_grad=True)

    actual = FourierConv.apply(x, weight, bias)
    padded = F.pad(x.movedim(3, 1), (kernel_size // 2, kernel_size // 2, 0, kernel_height - 1))
    expected = F.conv2d(padded, weight, bias).movedim(1, 3)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)

    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, (x, weight, bias), grad_output)
    expected_gradients = torch.autograd.grad(expected, (x, weight, bias), grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=2e-4, rtol=0)
