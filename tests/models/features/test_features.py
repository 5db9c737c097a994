"""What each feature extractor can and cannot distinguish, on simulated signals."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from blocknas.models.features.cca import CcaFeatures
from blocknas.models.features.covariance import BandCovarianceFeatures
from blocknas.models.features.filter_bank_cca import FilterBankCcaFeatures
from blocknas.models.features.lagged_covariance import LaggedCovarianceFeatures
from blocknas.models.features.motion import MotionFeatures, find_triaxial_sensors
from blocknas.models.features.scattering import ScatteringFeatures
from blocknas.models.features.segments import SegmentStatisticsFeatures
from blocknas.models.features.spectrogram import SpectrogramFeatures
from blocknas.models.features.spectrum import SpectrumFeatures
from blocknas.models.features.whitened import WhitenedFeatures
from blocknas.models.modules.functional import remove_mean


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_max_effect_size(extractor, first_BCT, second_BCT):
    """Return the largest difference of a feature's mean between two sets of windows, in standard deviations."""
    first_BF = extractor(first_BCT)
    second_BF = extractor(second_BCT)
    mean_std_F = (first_BF.std(0) + second_BF.std(0) + 1e-6) / 2
    return ((first_BF.mean(0) - second_BF.mean(0)).abs() / mean_std_F).max()


def test_cca_detects_sinusoid_under_common_mode_noise():
    rng = np.random.default_rng(0)
    x_BCT = 20 * rng.normal(size=(1, 1, 257)) + rng.normal(size=(1, 4, 257))
    x_BCT[0, 0] += np.sin(2 * np.pi * 40 / 256 * np.arange(257))
    power_F = CcaFeatures(4, 257)(torch.tensor(x_BCT).float())[0, :256]
    assert (power_F.argmax() + 1) / 2 == 40


def test_whitening_decorrelates_channels():
    x_BCT = 3 * make_noise(5, 1, 200) + make_noise(5, 6, 200, seed=1)
    for window_CT in WhitenedFeatures(6, 200).derive_signal(x_BCT * torch.logspace(-6, 4, 6)[:, None]):
        torch.testing.assert_close(window_CT.corrcoef(), torch.eye(6), atol=0.02, rtol=0)


def test_lagged_covariance_detects_leading_channel_unlike_band_covariance():
    source_B1T = make_noise(100, 1, 130)
    x_BCT = torch.cat([source_B1T[..., 2:], source_B1T[..., :-2]], 1) + 0.3 * make_noise(100, 2, 128, seed=1)
    assert compute_max_effect_size(LaggedCovarianceFeatures(2, 128), x_BCT, x_BCT.flip(1)) > 10
    assert compute_max_effect_size(BandCovarianceFeatures(2, 128), x_BCT, x_BCT.flip(1)) < 1


def test_scattering_detects_bursts_unlike_spectrum():
    stationary_BCT = make_noise(100, 1, 256)
    bursts_BCT = 2**0.5 * make_noise(100, 1, 256, seed=1) * (torch.arange(256) // 16 % 2)
    assert compute_max_effect_size(ScatteringFeatures(1, 256), stationary_BCT, bursts_BCT) > 3
    assert compute_max_effect_size(SpectrumFeatures(1, 256), stationary_BCT, bursts_BCT) < 1


def test_spectrogram_detects_burst_latency_unlike_spectrum():
    early_burst_BCT = make_noise(100, 1, 128)
    early_burst_BCT[..., 32:48] *= 6
    late_burst_BCT = early_burst_BCT.flip(2)
    assert compute_max_effect_size(SpectrogramFeatures(1, 128), early_burst_BCT, late_burst_BCT) > 3
    assert compute_max_effect_size(SpectrumFeatures(1, 128), early_burst_BCT, late_burst_BCT) < 1


def make_band_noise(bins, seed):
    """Return 100 windows of one channel and 256 samples, with power only in the slice `bins`."""
    spectrum_B1F = torch.zeros(100, 1, 129, dtype=torch.complex64)
    spectrum_B1F[..., bins] = torch.view_as_complex(make_noise(100, 1, 129, 2, seed=seed))[..., bins]
    return 100 * torch.fft.irfft(spectrum_B1F)


def test_filter_bank_cca_outperforms_cca_if_noise_sources_differ_by_band():
    antiphase_C1 = torch.tensor([[1], [-1]])
    low_band_B1T = make_band_noise(slice(None, 40), seed=1)
    high_band_B1T = make_band_noise(slice(100, None), seed=2)
    noise_BCT = low_band_B1T + high_band_B1T * antiphase_C1 + make_noise(100, 2, 256)
    signal_BCT = noise_BCT + torch.sin(2 * torch.pi * 15 / 256 * torch.arange(256)) * antiphase_C1
    filter_bank_effect = compute_max_effect_size(FilterBankCcaFeatures(2, 256), noise_BCT, signal_BCT)
    broadband_effect = compute_max_effect_size(CcaFeatures(2, 256), noise_BCT, signal_BCT)
    assert filter_bank_effect > 3
    assert filter_bank_effect > 2 * broadband_effect


def test_artefact_changes_only_the_maximum_of_segment_amplitudes():
    def compute_std_statistics(x_BCT):
        _, std_statistics = list(SegmentStatisticsFeatures(1, 128).compute_feature_groups(x_BCT))[2]
        return std_statistics.T

    x_BCT = make_noise(20, 1, 128)
    clean_min, clean_mean, clean_max = compute_std_statistics(x_BCT)
    x_BCT[..., 3] += 1000
    corrupted_min, corrupted_mean, corrupted_max = compute_std_statistics(x_BCT)
    assert (corrupted_max > 50 * clean_max).all()
    assert (corrupted_mean < 1.2 * clean_mean).all()
    assert (corrupted_min < 1.3 * clean_min).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sensors", [[[0, 1, 2], [3, 4, 5]], [[3, 4, 5], [0, 1, 2]]])
def test_motion_signals_are_invariant_to_sensor_orientation(seed, sensors):
    # An accelerometer and a gyroscope, with gravity along z.
    upright_BCT = remove_mean(make_noise(1, 6, 400, seed=seed)) * torch.tensor([1, 1, 1, 90, 90, 90])[:, None]
    upright_BCT[:, 2] += 9.8
    rotation = torch.tensor(Rotation.random(random_state=seed).as_matrix()).float()
    rotated_BCT = torch.block_diag(rotation, rotation) @ upright_BCT
    derived_3ST = MotionFeatures(6, 400, sensors).derive_signal(rotated_BCT)[0, 6:].view(3, 2, 400)
    for sensor_index, channel_indices in enumerate(sensors):
        x, y, z = upright_BCT[0, channel_indices]
        expected_3T = torch.stack([x.hypot(y).hypot(z), z, x.hypot(y)])
        torch.testing.assert_close(derived_3ST[:, sensor_index], expected_3T, atol=0.1 * x.std().item(), rtol=0)


def test_motion_signals_of_resting_sensor_are_correctly_rounded():
    """Otherwise ONNX Runtime and torch disagree, and a deployed model loses its ONNX file."""
    x_BCT = torch.tensor([0.3, -0.5, 0.8])[:, None] + 1e-4 * make_noise(4, 3, 64)
    extractor = MotionFeatures(3, 64, [[0, 1, 2]])
    assert torch.equal(extractor.derive_signal(x_BCT), extractor.derive_signal(x_BCT.double()).float())


@pytest.mark.parametrize(
    ("channel_names", "expected"),
    [
        ("ax,ay,az,temp,EDA", [[0, 1, 2]]),
        ("Z,Y,X", [[2, 1, 0]]),
        ("Thorax X (g),Thorax Y (g),Thorax Z (g)", [[0, 1, 2]]),
        ("x1,x2,y1,y2,z1,z2", [[0, 2, 4], [1, 3, 5]]),
        ("0,1,2,3,4,5", [[0, 1, 2], [3, 4, 5]]),
        ("0,1,2,3", []),
        ("acc_x,acc_y,gyro_z", []),
        ("Fz,Cz,Pz", []),
    ],
)
def test_triaxial_sensors_are_found_by_channel_name(channel_names, expected):
    assert find_triaxial_sensors(channel_names.split(",")) == expected
