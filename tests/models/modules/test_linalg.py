import numpy as np
import pytest
import torch
from scipy import linalg

from blocknas.models.modules.linalg import approximate_inverse, approximate_logm


def make_scaled_correlation_matrix(seed):
    return np.corrcoef(np.random.default_rng(seed).normal(size=(8, 60))) / 16


@pytest.mark.parametrize("seed", range(3))
def test_logm_matches_scipy_up_to_a_constant(seed):
    matrix = make_scaled_correlation_matrix(seed)
    difference = approximate_logm(torch.tensor(matrix), iteration_count=14).numpy() - linalg.logm(matrix) / np.log(2)
    np.testing.assert_allclose(difference, np.eye(8) * difference[0, 0], atol=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_inverse_matches_scipy(seed):
    matrix = make_scaled_correlation_matrix(seed)
    np.testing.assert_allclose(approximate_inverse(torch.tensor(matrix)), linalg.inv(matrix), atol=1e-6)
