"""A compact network of spatial and depthwise filters (EEGNet; Lawhern et al., 2018).

Its temporal and spatial convolutions are both linear, so the spatial one is applied first, which is much cheaper.
"""

import math

from torch import nn

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.modules.layers import ChannelsLastFlatten, FastDropout, RowConv
from blocknas.models.network import DataShape, Network, StandardizedBranch

_MAX_SAMPLES = 256  # the maximum input length of the first depthwise convolution
_FRAME_COUNT = 64  # the approximate input length of the second


def _build_body(shape: DataShape, width: int, kernel_fraction: float, pool_size: int, dropout_rate: float) -> nn.Module:
    stride = math.ceil(shape.samples / _MAX_SAMPLES)
    sample_count = shape.samples // stride
    kernel_radius = max(2, round(kernel_fraction * sample_count / 2))
    first_pool_size = max(1, sample_count // _FRAME_COUNT)
    frame_count = sample_count // first_pool_size
    pool_size = min(pool_size, frame_count)
    return nn.Sequential(
        RowConv(shape.channels, width, kernel_size=stride, stride=stride, bias=False),
        RowConv(width, width, kernel_size=2 * kernel_radius + 1, padding=kernel_radius, groups=width, bias=False),
        nn.BatchNorm2d(width),
        nn.ELU(),
        nn.AvgPool2d((1, first_pool_size)),
        FastDropout(dropout_rate / 2),
        RowConv(width, width, kernel_size=13, padding=6, groups=width, bias=False),
        RowConv(width, width, kernel_size=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ELU(),
        nn.AvgPool2d((1, pool_size)),
        FastDropout(dropout_rate),
        ChannelsLastFlatten(average=False),
        nn.Linear(width * (frame_count // pool_size), shape.classes),
    )


class EegNetFamily(ModelFamily):
    description = "a compact network of depthwise filters"
    smallest_params = {"kernels": 16}
    hyperparameters = {
        "kernels": make_categorical(16, 32, 64, default=32),
        # The length of the first depthwise kernel, as a fraction of the window.
        "reach": make_categorical(0.06, 0.125, 0.25, default=0.125),
        "pooling": make_categorical(4, 8, 64, default=4),
        "dropout": make_categorical(0.15, 0.3, 0.45, default=0.3),
        "lr": Hyperparameter(LogUniformRange(2e-3, 2e-2), default=8e-3, unbounded=True),
    }

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16)

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        width = suggest("kernels")
        kernel_fraction = suggest("reach")
        pool_size = suggest("pooling")
        dropout_rate = suggest("dropout")

        def build_network() -> Network:
            body = _build_body(self.shape, width, kernel_fraction, pool_size, dropout_rate)
            return Network([StandardizedBranch(range(self.shape.channels), body, center_windows=True)])

        return ModelSpec(build_network, (width, kernel_fraction, pool_size, dropout_rate), {"lr": suggest("lr")})
