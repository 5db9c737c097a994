import numpy as np
import pytest

from blocknas.inference.value_ranges import _compute_nonzero_medians


@pytest.mark.parametrize("window_count", [1, 2, 7, 8])
def test_nonzero_medians_match_numpy(window_count):
    rng = np.random.default_rng(window_count)
    amplitudes = rng.random((window_count, 40)) * (rng.random((window_count, 40)) < np.linspace(0, 1, 40))
    expected = [np.median(column[column > 0]) if column.any() else 0 for column in amplitudes.T]
    np.testing.assert_allclose(_compute_nonzero_medians(amplitudes), expected)
