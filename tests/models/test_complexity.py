"""Layer lists and operation counts, against values worked out from the layers' definitions."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from blocknas.models.complexity import describe_layers
from blocknas.models.family import ChannelGroups
from blocknas.models.modules.layers import SeparableConv
from blocknas.models.network import DataShape, Network, StandardizedBranch
from blocknas.models.registry import FAMILIES

SHAPE = DataShape(channels=4, samples=64, classes=3)


class Apply(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module = module
        self.function = function

    def forward(self, x):
        return self.function(self.module, x)


def describe_body(*modules):
    network = Network([StandardizedBranch(range(SHAPE.channels), nn.Sequential(*modules))])
    _scaler, *layers = describe_layers(network, SHAPE)
    return layers


def test_layers_are_listed_in_order_with_their_sizes():
    layers = describe_body(nn.Conv1d(4, 8, 5, stride=2, groups=2), nn.Dropout(), nn.Flatten(), nn.Linear(240, 3))
    assert [tuple(layer.model_dump().values()) for layer in layers] == [
        ("branches.0.body.0", "Convolution 5, stride 2, 2 groups", [8, 30], 8 * 2 * 5 + 8, 8 * 30 * 2 * 5),
        ("branches.0.body.2", "Flatten", [240], 0, 0),
        ("branches.0.body.3", "Dense", [3], 240 * 3 + 3, 240 * 3),
    ]


def test_network_that_squeezes_its_axes_is_counted():
    pooling = Apply(nn.AdaptiveAvgPool1d(1), lambda pool, x: pool(x).squeeze())
    layers = describe_body(pooling, nn.BatchNorm1d(4), nn.Linear(4, 3))
    assert (layers[-1].output_shape, layers[-1].macs) == ([3], 12)


def test_module_with_describe_layer_is_one_layer():
    stage = nn.Sequential(nn.Linear(64, 2), nn.ReLU(), nn.Linear(2, 2))
    stage.describe_layer = lambda: "Bottleneck"
    (layer,) = describe_body(stage)
    assert (layer.description, layer.parameters, layer.macs) == ("Bottleneck", 130 + 6, 4 * (128 + 4))


def test_shared_layer_has_its_parameters_counted_once():
    dense = nn.Linear(64, 64, bias=False)
    assert [(layer.parameters, layer.macs) for layer in describe_body(dense, dense)] == [(4096, 16384), (0, 16384)]


@pytest.mark.parametrize(
    ("module", "function", "expected_count"),
    [
        (nn.LSTM(4, 6, batch_first=True), lambda lstm, x: lstm(x.mT)[0], 64 * 4 * 6 * (4 + 6)),
        (nn.GRU(4, 6, batch_first=True), lambda gru, x: gru(x.mT)[0], 64 * 3 * 6 * (4 + 6)),
        (
            nn.MultiheadAttention(64, 2, batch_first=True),
            lambda attention, x: attention(x, x, x, need_weights=False)[0],
            4 * 4 * 64 * 64 + 2 * 4 * 4 * 64,
        ),
        (SeparableConv(4, 8, (1, 15)), lambda convolution, x: convolution(x[:, :, None]), 64 * (4 * 15 + 4 * 8)),
        (nn.Linear(64, 1), lambda dense, x: x @ dense.weight[0], 4 * 64),
    ],
    ids=["lstm", "gru", "attention", "separable", "matrix-vector"],
)
def test_macs_match_the_definition(module, function, expected_count):
    assert sum(layer.macs for layer in describe_body(Apply(module, function))) == expected_count


@pytest.mark.parametrize("family_name", FAMILIES)
def test_layers_add_up_to_the_networks_totals(family_name):
    family_class = FAMILIES[family_name]
    shape = DataShape(6, 128, 3)
    groups = [[0], [1, 2, 3, 4, 5]] if family_class.supports_late_fusion else [[0, 1, 2, 3, 4, 5]]
    family = family_class(shape, ChannelGroups(list("abcdef"), groups, family_class.supports_late_fusion))
    model_spec = family.suggest_model_spec(lambda name: family.hyperparameters[name.rpartition(".")[2]].default)
    network = model_spec.build_network()
    layers = describe_layers(network, shape)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.eval()(torch.zeros(2, shape.channels, shape.samples))
    assert sum(layer.parameters for layer in layers) == network.count_parameters()
    # `FlopCounterMode` omits matrix-vector products.
    assert 1 <= sum(layer.macs for layer in layers) / (counter.get_total_flops() // 4) < 1.05


@pytest.mark.slow
def test_counting_does_not_import_dynamo():
    code = (
        "import sys; from blocknas.models.complexity import *; from blocknas.models.network import *;"
        "describe_layers(Network([StandardizedBranch([0], nn.Linear(8, 2))]), DataShape(1, 8, 2)); print(*sys.modules)"
    )
    assert "torch._dynamo" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
