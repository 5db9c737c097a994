"""Stored models hold only their heads, so no feature may change its value, type or column under its family's name."""

import numpy as np
import pytest
import torch

from blocknas.data.source import make_default_channel_names
from blocknas.models.family import ChannelGroups
from blocknas.models.network import DataShape
from blocknas.models.registry import FAMILIES

SHAPES = [(3, 50), (36, 64), (6, 333), (1, 1300)]
# The output of `compute_projection` for each of `SHAPES`, from the release that introduced the family.
EXPECTED_PROJECTIONS = {
    "statistics": [16.1601, 132.7492, 30.4094, -9.7068],
    "statistics_kernel": [16.1601, 132.7492, 30.4094, -9.7068],
    "quantiles": [142.2834, -16.9387, -60.8107, -151.3523],
    "dilated": [67.8125, 74.2824, 60.4163, 169.1897],
    "covariance": [-7.7262, -26.3286, 40.5595, None],
    "spectrum": [4.7021, 44.0038, 37.8708, 21.6306],
    "rhythms": [None, None, 55.3647, None],
    "waveform": [14.474, -25.8513, 104.9232, -15.1744],
    "prototypes": [None, 17.2758, 12.0982, None],
    "spectrogram": [25.8157, None, 56.9579, 29.5176],
    "motion": [37.5998, None, 122.6194, None],
    "tones": [None, None, 198.3646, None],
    "segments": [47.2016, None, 22.9972, 75.1523],
    "scattering": [15.7671, 10.5014, 37.4968, 12.1942],
    "lags": [5.0614, None, -3.7011, 26.99],
    "whitened": [-40.6169, -12.6384, 86.0442, None],
    "envelope": [-17.167, None, 43.3339, 4.0831],
    "bands": [-2.6144, 37.6503, 4.3025, -16.2891],
}


def create_extractor(family_name, channel_count, sample_count):
    """Return None if the family does not take the shape."""
    groups = ChannelGroups(make_default_channel_names(channel_count), [range(channel_count)])
    family = FAMILIES[family_name](DataShape(channel_count, sample_count, 2), groups)
    return None if family.get_incompatibility() else family.feature_extractor


def make_windows(window_count, channel_count, sample_count):
    noise_BCT = np.random.RandomState(0).standard_normal((window_count, channel_count, sample_count))
    return torch.tensor(2 + noise_BCT + 0.2 * noise_BCT.cumsum(2)).float()


def compute_projection(family_name, shape):
    """Project the features and their types on a random direction. One wrong feature changes the result by about 1."""
    extractor = create_extractor(family_name, *shape)
    if extractor is None:
        return None
    features_BF = extractor(make_windows(2, *shape)).double().asinh()
    values = np.concatenate([features_BF.flatten(), np.ravel(extractor.feature_types)])
    return float(values @ np.random.RandomState(1).standard_normal(len(values)))


@pytest.mark.parametrize("family_name", EXPECTED_PROJECTIONS)
def test_features_match_their_first_release(family_name):
    projections = [compute_projection(family_name, shape) for shape in SHAPES]
    assert projections == pytest.approx(EXPECTED_PROJECTIONS[family_name], abs=0.01)


@pytest.mark.parametrize("family_name", EXPECTED_PROJECTIONS)
def test_features_do_not_depend_on_batch_size(family_name):
    """A large batch is split into chunks, and takes other kernels than a single window."""
    extractor = create_extractor(family_name, 6, 200)
    windows_BCT = make_windows(120, 6, 200)
    torch.testing.assert_close(extractor(windows_BCT)[-1:], extractor(windows_BCT[-1:]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family_name", EXPECTED_PROJECTIONS)
def test_gpu_computes_the_same_features_without_synchronizing(cuda_device, family_name):
    extractor = create_extractor(family_name, 6, 200)
    windows_BCT = make_windows(2, 6, 200)
    expected_BF = extractor(windows_BCT)
    extractor.to(cuda_device)
    windows_BCT = windows_BCT.to(cuda_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual_BF = extractor(windows_BCT)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual_BF.cpu(), expected_BF, atol=2e-3, rtol=2e-3)
