"""A residual network whose dilations double, pooled over time (after Wang et al., 2017, and Bai et al., 2018)."""

import torch
from torch import Tensor, nn

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.modules.layers import FastDropout
from blocknas.models.network import DataShape, Network, StandardizedBranch

_FRAME_COUNT = 48  # the stem strides long windows down to between one and two times this length
_MAX_ZSCORE = 8  # inputs are clipped, since a new subject's artefacts can be far outside the training range


class _ResidualBody(nn.Module):
    def __init__(self, shape: DataShape, width: int, depth: int, dropout_rate: float) -> None:
        super().__init__()
        stride = max(1, shape.samples // _FRAME_COUNT)
        kernel_size = 4 * stride + 3
        self.stem = nn.Sequential(
            nn.Conv1d(shape.channels, width, kernel_size, stride, padding=kernel_size // 2, bias=False),
            nn.BatchNorm1d(width),
        )
        self.stages = nn.ModuleList()
        for index in range(depth):
            dilation = 2**index
            conv = nn.Conv1d(width, width, kernel_size=3, padding=dilation, dilation=dilation, bias=False)
            self.stages.append(nn.Sequential(conv, nn.BatchNorm1d(width)))
        self.head = nn.Sequential(FastDropout(dropout_rate), nn.Linear(2 * width, shape.classes))

    def forward(self, x_BCT: Tensor) -> Tensor:
        stem_BFT = self.stem(x_BCT.clamp(-_MAX_ZSCORE, _MAX_ZSCORE)).relu()
        x_BFT = stem_BFT
        for stage in self.stages:
            x_BFT = (x_BFT + stage(x_BFT)).relu()
        log_amplitudes_BF = (stem_BFT.mean(2) + 0.05).log() + 1
        return torch.as_tensor(self.head(torch.cat([log_amplitudes_BF, x_BFT.mean(2)], 1)))


class ResidualFamily(ModelFamily):
    description = "a multi-scale residual network"
    smallest_params = {"kernels": 16, "depth": 2}
    hyperparameters = {
        "kernels": make_categorical(16, 32, 64, default=32),
        "depth": make_categorical(2, 4, 5, default=4),
        "levels": make_categorical(False, True, default=False),
        "dropout": make_categorical(0.15, 0.3, 0.45, default=0.15),
        "lr": Hyperparameter(LogUniformRange(2e-3, 2e-2), default=8e-3, unbounded=True),
    }

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16)

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        use_window_mean = suggest("levels")
        width = suggest("kernels")
        depth = suggest("depth")
        dropout_rate = suggest("dropout")

        def build_network() -> Network:
            body = _ResidualBody(self.shape, width, depth, dropout_rate)
            return Network([StandardizedBranch(range(self.shape.channels), body, center_windows=not use_window_mean)])

        return ModelSpec(build_network, (width, depth, dropout_rate, use_window_mean), {"lr": suggest("lr")})
