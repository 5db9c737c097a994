"""The paper's networks against the plain baseline, and the sizes of the dense ones."""

import random

import plain
import pytest
import torch
from helpers import make_dataset, make_search_space

from blocknas.models.modules.bfloat16 import FoldedConv, MatmulLayerNorm
from blocknas.models.modules.layers import FastDropout
from blocknas.models.network import DataShape, InferenceBatch
from blocknas.models.networks.paper import EARLY_FUSION_HYPERPARAMETERS, PaperCnnSpec, suggest_early_fusion_spec
from blocknas.search.sampler import propose_trial
from blocknas.training.step import create_autocast_context


@pytest.mark.parametrize(("fusion", "size"), [("early", 7_695_842), ("late", 5_526_265)])
def test_reference_networks_have_the_published_sizes(tmp_path, fusion, size):
    space = make_search_space(
        tmp_path,
        make_dataset(channel_count=3, window_length=1152, windows_per_subject=2),
        recipe="paper",
        **{"model.fusion": fusion},
    )
    assert space.count_parameters(space.initial_trials[0]) == size


@pytest.mark.parametrize(("channel_count", "fusion"), [(3, "early"), (64, "early"), (64, "late")])
def test_sampled_dense_networks_respect_max_parameters(tmp_path, channel_count, fusion):
    arrays = make_dataset(channel_count=channel_count, window_length=256, windows_per_subject=18, class_count=18)
    settings = {"search.families": "statistics", "search.max_parameters": 61_000, "model.fusion": fusion}
    space = make_search_space(tmp_path, arrays, **settings)
    proposals = []
    for number in range(6):
        proposals.append(propose_trial(space, 0, number, [], proposals))
        assert not proposals[-1].skipped
        assert space.get_model_spec(proposals[-1].params).build_network().count_parameters() <= 61_000


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(16))
def test_optimized_networks_match_the_baseline_outputs_and_gradients(seed):
    rng = random.Random(seed)
    params = {
        name: rng.choice(hyperparameter.domain)
        for name, hyperparameter in EARLY_FUSION_HYPERPARAMETERS.items()
        if name != "lr"
    }
    shape = DataShape(rng.choice([1, 3]), rng.choice([50, 128]), 3)
    torch.manual_seed(seed)
    reference = plain.build(params, shape.channels, shape.samples, shape.classes).cpu().double()
    network = suggest_early_fusion_spec(params.__getitem__).build_branch(range(shape.channels), shape).body.double()
    with torch.no_grad():
        for parameter, reference_parameter in zip(network.parameters(), reference.parameters(), strict=True):
            parameter.copy_(reference_parameter.add_(0.1 * torch.randn_like(reference_parameter)))
    for module in [*network.modules(), *reference.modules()]:
        module.train(not isinstance(module, torch.nn.Dropout))
    x = torch.randn(3, shape.channels, shape.samples, dtype=torch.float64)
    outputs = network(x), reference(x[:, None])
    torch.testing.assert_close(*outputs)
    gradients = (
        torch.autograd.grad(out.square().sum(), net.parameters())
        for out, net in zip(outputs, (network, reference), strict=True)
    )
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("norm", ["batch", "group", "layer"])
@pytest.mark.parametrize(("conv", "pool"), [("standard", "max"), ("separable", "average")])
def test_bfloat16_path_matches_float32(cuda_device, conv, norm, pool):
    torch.manual_seed(0)
    shape = DataShape(3, 264, 3)
    spec = PaperCnnSpec((16, 32, 8), (2, 1, 1), 7, "flatten", (32,), conv, norm, pool, pool_size=4)
    branch = spec.build_branch(range(shape.channels), shape).to(cuda_device)
    for module in branch.modules():
        module.train(not isinstance(module, torch.nn.Dropout))
    batch = InferenceBatch(torch.randn(8, shape.channels, shape.samples, device=cuda_device), None)
    expected = branch(batch)
    with create_autocast_context(cuda_device):
        actual = branch(batch)
    assert (actual.dtype, expected.dtype) == (torch.bfloat16, torch.float32)
    assert (actual - expected).norm() < 0.05 * expected.norm()
    actual_gradient, expected_gradient = (
        torch.cat([part.flatten() for part in torch.autograd.grad(logits.float().square().sum(), branch.parameters())])
        for logits in (actual, expected)
    )
    tolerance = 0.2 if pool == "max" else 0.05  # rounding changes which of two close values is the maximum
    assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize("tap_count", [3, 7, 11, 15])
@pytest.mark.parametrize(("input_count", "output_count", "height"), [(1, 8, 2), (8, 16, 1), (16, 16, 2), (32, 64, 1)])
def test_folded_conv_matches_conv2d(input_count, output_count, height, tap_count):
    torch.manual_seed(0)
    x = torch.randn(2, input_count, 3, 24, dtype=torch.float64)
    weight = torch.randn(output_count, input_count, height, tap_count, dtype=torch.float64)
    expected = torch.nn.functional.conv2d(x, weight, padding=(0, tap_count // 2))
    torch.testing.assert_close(FoldedConv(input_count, output_count, tap_count).double()(x, weight), expected)


def test_matmul_layer_norm_matches_torch():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 8), (8,), (8,)))
    expected = torch.nn.functional.layer_norm(x, (8,), weight, bias)
    torch.testing.assert_close(MatmulLayerNorm.apply(x, weight, bias, 1e-5), expected)
    assert torch.autograd.gradcheck(MatmulLayerNorm.apply, (x, weight, bias, 1e-5))


def test_dropout_has_its_rate_and_preserves_the_mean():
    torch.manual_seed(0)
    dropped = FastDropout(0.25)(torch.ones(10, 7, 3, 999))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
