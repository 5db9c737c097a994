import numpy as np
import pytest
import torch

from blocknas.models.modules.stft import ShortTimeFourierTransform


@pytest.mark.parametrize("sample_count", [50, 333])
def test_power_matches_numpy(sample_count):
    x_BCT = np.random.default_rng(0).normal(size=(2, 3, sample_count)).astype(np.float32)
    expected = np.abs(np.fft.rfft(x_BCT, norm="ortho"))[..., 1:] ** 2
    actual = ShortTimeFourierTransform(sample_count).compute_power(torch.from_numpy(x_BCT))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("sample_count", "oversampling", "taper"), [(200, 1, True), (199, 2, False), (2500, 1, True)])
def test_fft_matches_exported_matrix_product(monkeypatch, sample_count, oversampling, taper):
    x_BCT = 3 + torch.randn(2, 3, sample_count, generator=torch.Generator().manual_seed(0))
    transform = ShortTimeFourierTransform(sample_count, oversampling, taper)
    expected = transform(x_BCT)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.delattr(torch.fft, "rfft")
    torch.testing.assert_close(transform(x_BCT), expected, atol=1e-4, rtol=0)
