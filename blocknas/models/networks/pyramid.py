"""A convolutional network that halves the time axis at each stage, and classifies from the mean of every stage."""

import torch
from torch import Tensor, nn

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.modules.functional import apply_signed_log, compute_rms, compute_time_mean
from blocknas.models.modules.layers import FastDropout, RowConv
from blocknas.models.network import DataShape, Network, StandardizedBranch
from blocknas.training.augmentation import apply_sensor_augmentation

_FRAME_COUNT = 128  # the first stage strides long windows down to between one and two times this length
_DOWNSAMPLING_STAGE_COUNT = 4
_INPUTS_PER_CHANNEL = 3


def _build_stage(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        RowConv(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.GELU(),
    )


class _PyramidBody(nn.Module):
    def __init__(self, shape: DataShape, width: int, dropout_rate: float) -> None:
        super().__init__()
        stride = max(1, shape.samples // _FRAME_COUNT)
        self.stages = nn.ModuleList([_build_stage(_INPUTS_PER_CHANNEL * shape.channels, width, 4 * stride + 3, stride)])
        for _ in range(_DOWNSAMPLING_STAGE_COUNT):
            self.stages.append(_build_stage(width, width, kernel_size=5, stride=2))
        feature_count = width * len(self.stages)
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count), FastDropout(dropout_rate), nn.Linear(feature_count, shape.classes)
        )

    def forward(self, x_BCT: Tensor) -> Tensor:
        # Each channel gives three inputs: its compressed waveform, its z-scored waveform and its compressed mean.
        mean_BC1 = compute_time_mean(x_BCT)
        centered_BCT = x_BCT - mean_BC1
        inputs = [
            apply_signed_log(centered_BCT),
            centered_BCT / (compute_rms(centered_BCT) + 1e-3),
            apply_signed_log(mean_BC1).expand_as(centered_BCT) / 2,
        ]
        activations = torch.cat(inputs, 1)
        stage_means = []
        for stage in self.stages:
            activations = stage(activations)
            stage_means.append(activations.mean((2, 3)))
        return torch.as_tensor(self.head(torch.cat(stage_means, 1)))


class _SensorAugmentedBranch(StandardizedBranch):
    def apply_augmentation(self, scaled: Tensor) -> Tensor:
        if not (self.training and self.augmentation_strength):
            return scaled
        return apply_sensor_augmentation(scaled, self.augmentation_strength)


class PyramidFamily(ModelFamily):
    description = "a pyramid of strided convolutions"
    smallest_params = {"kernels": 16}
    hyperparameters = {
        "kernels": make_categorical(16, 32, 64, default=32),
        "dropout": make_categorical(0.15, 0.3, 0.45, default=0.15),
        "lr": Hyperparameter(LogUniformRange(2e-3, 2e-2), default=8e-3, unbounded=True),
    }

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16)

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        width = suggest("kernels")
        dropout_rate = suggest("dropout")

        def build_network() -> Network:
            body = _PyramidBody(self.shape, width, dropout_rate)
            return Network([_SensorAugmentedBranch(range(self.shape.channels), body)])

        return ModelSpec(build_network, (width, dropout_rate), {"lr": suggest("lr")})
