"""The networks of the paper's search space, after Thiam et al. (2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, make_categorical
from blocknas.data.source import make_default_channel_names
from blocknas.models.family import ChannelGroups, ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.modules.bfloat16 import call_in_bfloat16
from blocknas.models.modules.layers import (
    ChannelLayerNorm,
    ChannelsLastFlatten,
    ChannelsLastGroupNorm,
    FastDropout,
    SamePaddingConv,
    SeparableConv,
    TimePool,
    reshape_to_row_image,
)
from blocknas.models.network import BatchInputs, Branch, DataShape, Network, StandardizedBranch

EARLY_FUSION_FILTERS = (16, 32, 32, 64, 64)
LATE_FUSION_FILTERS = (16, 16, 32, 32, 64, 64, 128)
DROPOUT_RATE = 0.25

_SHARED_HYPERPARAMETERS = {
    "width": make_categorical(0.5, 1.0, 2.0, default=1.0),
    "head": make_categorical("flatten", "average", default="flatten"),
    "dense_layers": make_categorical(1, 2, default=2),
    "dense0": make_categorical(128, 256, 512, 1024, default=1024),
    "dense1": make_categorical(128, 256, 512, default=512),
    "kernel": make_categorical(7, 11, 15, default=11),
    "lr": Hyperparameter(LogUniformRange(1e-5, 1e-3), default=1e-5, unbounded=True),
}
EARLY_FUSION_HYPERPARAMETERS = {
    "stages": make_categorical(3, 4, 5, default=5),
    **{f"convs{stage}": make_categorical(1, 2, default=2 if stage == 0 else 1) for stage in range(5)},
    "conv": make_categorical("standard", "separable", default="standard"),
    "norm": make_categorical("batch", "group", "layer", default="batch"),
    "pool": make_categorical("max", "average", default="max"),
    "pool_size": make_categorical(2, 4, default=2),
    **_SHARED_HYPERPARAMETERS,
}
LATE_FUSION_HYPERPARAMETERS = {
    "stages": make_categorical(5, 6, 7, default=7),
    **{f"convs{stage}": make_categorical(1, 2, default=1) for stage in range(7)},
    "eda_kernel": make_categorical(3, 5, 7, default=3),
    **_SHARED_HYPERPARAMETERS,
}


class _ReshapeToImage(nn.Module):
    """In early fusion, the image is one plane of channels × time. In late fusion, each channel is a plane."""

    def __init__(self, is_early_fusion: bool) -> None:
        super().__init__()
        self.is_early_fusion = is_early_fusion

    def forward(self, x_BCT: Tensor) -> Tensor:
        return x_BCT[..., None].movedim(3, 1) if self.is_early_fusion else reshape_to_row_image(x_BCT)


class _PaperBranch(StandardizedBranch):
    def forward(self, inputs: BatchInputs) -> Tensor:
        if not (inputs.windows.is_cuda and torch.is_autocast_enabled("cuda")):
            return super().forward(inputs)
        return call_in_bfloat16(self.body, self.apply_augmentation(self.scaler(inputs)))


@dataclass(frozen=True)
class PaperCnnSpec:
    filter_counts: tuple[int, ...]  # per stage
    conv_counts: tuple[int, ...]  # per stage
    tap_count: int
    head: str
    dense_widths: tuple[int, ...]
    conv: str = "standard"
    norm: str = "batch"
    pool: str = "max"
    pool_size: int = 2
    is_early_fusion: bool = True
    has_stage_dropout: bool = True

    def build_branch(self, channels: Sequence[int], shape: DataShape) -> Branch:
        conv_class = SamePaddingConv if self.conv == "standard" else SeparableConv
        stage_dropout = [FastDropout(DROPOUT_RATE)] if self.has_stage_dropout else []
        layers: list[nn.Module] = [_ReshapeToImage(self.is_early_fusion)]
        width = 1 if self.is_early_fusion else len(channels)
        row_count = len(channels) if self.is_early_fusion else 1
        length = shape.samples
        for stage, (filter_count, conv_count) in enumerate(zip(self.filter_counts, self.conv_counts, strict=True)):
            kernel_height = 2 if stage == 0 and self.is_early_fusion else 1
            for _ in range(conv_count):
                layers.append(conv_class(width, filter_count, (kernel_height, self.tap_count)))
                width = filter_count
            pool_size = min(self.pool_size, length)
            length //= pool_size
            layers += [self._build_norm(width), TimePool(pool_size, average=self.pool == "average"), *stage_dropout]
        layers += [ChannelsLastFlatten(average=self.head == "average"), *stage_dropout]
        if self.head == "flatten":
            width *= row_count * length
        for dense_width in self.dense_widths:
            layers += [nn.Linear(width, dense_width), nn.ELU(inplace=True), FastDropout(DROPOUT_RATE)]
            width = dense_width
        body = nn.Sequential(*layers, nn.Linear(width, shape.classes))
        return _PaperBranch(channels, body.to(memory_format=torch.channels_last))

    def _build_norm(self, filter_count: int) -> nn.Module:
        if self.norm == "group":
            return ChannelsLastGroupNorm(8, filter_count)
        if self.norm == "batch":
            return nn.BatchNorm2d(filter_count)
        return ChannelLayerNorm(filter_count)


def _suggest_shared_fields(suggest: SuggestFunction, base_filter_counts: tuple[int, ...]) -> dict[str, Any]:
    stage_count = suggest("stages")
    width_multiplier = suggest("width")
    dense_widths = [suggest("dense0")]
    conv_counts = tuple(suggest(f"convs{stage}") for stage in range(stage_count))
    head = suggest("head")
    if suggest("dense_layers") == 2:
        dense_widths.append(min(dense_widths[0], suggest("dense1")))
    return {
        "filter_counts": tuple(int(count * width_multiplier) for count in base_filter_counts[:stage_count]),
        "conv_counts": conv_counts,
        "head": head,
        "dense_widths": tuple(dense_widths),
    }


def suggest_early_fusion_spec(suggest: SuggestFunction) -> PaperCnnSpec:
    tap_count = suggest("kernel")
    layer_choices = {name: suggest(name) for name in ("conv", "norm", "pool", "pool_size")}
    return PaperCnnSpec(**_suggest_shared_fields(suggest, EARLY_FUSION_FILTERS), tap_count=tap_count, **layer_choices)


def suggest_late_fusion_spec(suggest: SuggestFunction, is_eda: bool) -> PaperCnnSpec:
    tap_count = suggest("eda_kernel" if is_eda else "kernel")
    fields = _suggest_shared_fields(suggest, LATE_FUSION_FILTERS)
    return PaperCnnSpec(**fields, tap_count=tap_count, is_early_fusion=False, has_stage_dropout=not is_eda)


class PaperCnnFamily(ModelFamily):
    description = "a convolutional network of the space of Hihn and Schwenker (2026)"
    supports_late_fusion = True
    smallest_params = {"width": 0.5, "head": "average", "dense_layers": 1, "dense0": 128}

    def __init__(self, shape: DataShape, channels: ChannelGroups) -> None:
        super().__init__(shape, channels)
        self.hyperparameters = LATE_FUSION_HYPERPARAMETERS if channels.is_late_fusion else EARLY_FUSION_HYPERPARAMETERS

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        groups = self.channel_groups.groups
        if self.channel_groups.is_late_fusion:
            specs = tuple(self._suggest_branch_spec(suggest, index) for index in range(len(groups)))
        else:
            specs = (suggest_early_fusion_spec(suggest),)

        def build_network() -> Network:
            return Network([spec.build_branch(group, self.shape) for spec, group in zip(specs, groups, strict=True)])

        return ModelSpec(build_network, specs, {"lr": suggest("lr")})

    def _suggest_branch_spec(self, suggest: SuggestFunction, branch_index: int) -> PaperCnnSpec:
        names = self.channel_groups.names
        group = self.channel_groups.groups[branch_index]
        is_eda = all("eda" in names[channel].lower() or "gsr" in names[channel].lower() for channel in group)
        if list(names) == make_default_channel_names(len(names)):
            is_eda = list(group) == [0]  # unnamed channels are taken to be in BioVid's order
        return suggest_late_fusion_spec(lambda name: suggest(f"branch{branch_index}.{name}"), is_eda)
