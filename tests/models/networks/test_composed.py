"""The parts of the composed networks."""

import random

import onnx
import pytest
import torch
from torch.nn import functional as F

from blocknas.inference.export import ONNX_TOLERANCE, export_onnx
from blocknas.models.family import ChannelGroups
from blocknas.models.modules.spectral_layers import FourierTransform, WhitenedSpectrum
from blocknas.models.modules.temporal_layers import Stage
from blocknas.models.modules.window_normalizer import NormalizedWindows
from blocknas.models.network import DataShape, InferenceBatch
from blocknas.models.networks.composed import ComposedFamily

ALL_PARTS = {
    "spectrum_projections": 2,
    "frequency_filters": 8,
    "whitened_filters": 16,
    "waveform_filters": 4,
    "correlations": True,
}


def build_network(shape, overrides, groups=None):
    channel_groups = ChannelGroups(list(map(str, range(shape.channels))), groups or [range(shape.channels)])
    family = ComposedFamily(shape, channel_groups)
    spec = family.suggest_model_spec(lambda name: overrides.get(name, family.hyperparameters[name].default))
    return spec.build_network()


@pytest.mark.parametrize("seed", range(24))
def test_sampled_network_trains_every_parameter_and_predicts_windows_independently(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = DataShape(rng.choice([1, 2, 5, 17, 40]), rng.choice([4, 5, 33, 130, 1100]), 3)
    hyperparameters = ComposedFamily.hyperparameters
    overrides = {name: rng.choice(hyperparameters[name].domain) for name in hyperparameters if name != "lr"}
    groups = [[0], range(1, shape.channels)] if shape.channels > 1 and seed % 3 == 0 else None
    network = build_network(shape, overrides, groups)
    windows = torch.randn(4, shape.channels, shape.samples)
    windows[0] = 7  # constant
    network.compute_logits(InferenceBatch(windows, None)).square().sum().backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in network.parameters())
    network.eval()
    torch.testing.assert_close(network(windows[1:2]), network(windows)[1:2])


@pytest.mark.parametrize(("sample_count", "oversampling"), [(5, 1), (64, 2), (1153, 1), (9000, 1)])
def test_fourier_transform_is_the_same_in_training_and_inference(sample_count, oversampling):
    transform = FourierTransform(sample_count, oversampling)
    windows = torch.randn(2, 3, sample_count, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(transform.train()(windows), transform.eval()(windows), atol=1e-4, rtol=0)


@pytest.mark.parametrize("frame_count", [2, 7, 8])
def test_stage_is_a_strided_convolution(frame_count):
    torch.manual_seed(0)
    stage = Stage(3).eval()
    x_BNW = torch.randn(2, frame_count, 3)
    kernel = stage.filters.weight.view(3, 4, 3).mT
    expected = stage.norm(F.conv1d(F.pad(x_BNW.mT, (1, 2)), kernel, stride=2)).relu().mT
    torch.testing.assert_close(stage(x_BNW), expected)


def test_whitened_spectrum_finds_a_rhythm_under_common_noise():
    torch.manual_seed(0)
    windows = torch.randn(1, 1, 129) + 0.02 * torch.randn(1, 4, 129)
    windows[:, 0] += 0.1 * torch.sin(2 * torch.pi * 20 / 128 * torch.arange(129))
    layer = WhitenedSpectrum(129, 1).eval()
    layer.filters = torch.nn.Identity()
    spectrum = layer(NormalizedWindows(windows, windows, windows))
    assert spectrum.argmax() + 1 == 2 * 20  # the bins are oversampled twice, and start at 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ALL_PARTS,
        {"convolutions": "early", "temporal_head": "attention", "pooling": "max"},
        {"convolutions": "late", "temporal_head": "none"},
    ],
    ids=["all_parts", "early", "late"],
)
def test_onnx_file_has_standard_operators_and_little_besides_the_weights(tmp_path, overrides):
    torch.manual_seed(0)
    network = build_network(DataShape(18, 500, 3), overrides).eval()
    path = tmp_path / "model.onnx"
    assert export_onnx(network, torch.randn(5, 18, 500), path) <= ONNX_TOLERANCE
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert path.stat().st_size < 4 * network.count_parameters() + 150_000
