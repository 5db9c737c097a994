"""The Muon update."""

import pytest
import torch

from blocknas.training.muon import apply_muon_update, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 5)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize_matrix(1e-3 * matrix) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert ((core.diag() > 0.6) & (core.diag() < 1.25)).all()


def test_zero_gradient_applies_only_weight_decay():
    kernel = torch.ones(4, 2, 3)
    apply_muon_update([kernel], [torch.zeros_like(kernel)], [torch.zeros_like(kernel)], torch.tensor(0.1), 0.5)
    torch.testing.assert_close(kernel, torch.full_like(kernel, 0.95))
