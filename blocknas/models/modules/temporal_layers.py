"""Layers that summarise a window by learned filters along time.

Activations have the shape batch × frames (N) × filters (W).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.models.modules.functional import apply_signed_log
from blocknas.models.modules.layers import RowConv
from blocknas.models.modules.window_normalizer import NormalizedWindows

# More channels are first mixed down. That makes the stem compute the gradient of its input, which doubles its cost.
_MAX_STEM_CHANNELS = 24
_MIXED_CHANNEL_COUNT = 12
_INPUTS_PER_CHANNEL = 2
_TEMPORAL_HEAD_OUTPUTS = 192
_ATTENTION_QUERY_COUNT = 2
_WAVEFORM_FRAME_COUNT = 48


@dataclass(frozen=True)
class ConvolutionSpec:
    fusion: str  # where the channels are combined: "early" in the stem, "middle" after it, "late" after the pooling
    frame_count: int  # the approximate length of the stem's output
    filter_count: int  # of the layers that all channels share; 0 in early fusion
    width: int  # of the layers after the channels are combined; 0 in late fusion
    depth: int  # the number of stages, each of which halves the time axis
    pooling: str  # "mean", "max" or "both"
    head: str  # what follows the last stage: "none", "temporal" or "attention"


class ConvolutionBlock(nn.Module):
    """A filter bank, batch norm and a ReLU."""

    def __init__(self, filters: nn.Module, output_count: int, description: str) -> None:
        super().__init__()
        self.description = f"{description}, batch norm, ReLU"
        self.filters = filters
        self.norm = nn.BatchNorm1d(output_count)

    def describe_layer(self) -> str:
        return self.description

    def apply_filters(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.filters(x))

    def forward(self, x: Tensor) -> Tensor:
        x_BNW = self.apply_filters(x)
        return F.relu(self.norm(x_BNW.flatten(0, 1))).view(x_BNW.shape)


class Stem(ConvolutionBlock):
    """The first convolution. If it is shared, each channel passes through the same filters, and keeps its outputs."""

    def __init__(self, channel_count: int, filter_count: int, stride: int, is_shared: bool) -> None:
        self.group_count = channel_count if is_shared else 1
        input_count = _INPUTS_PER_CHANNEL * channel_count // self.group_count
        kernel_size = 2 * stride + 3
        scope = "shared by the channels" if is_shared else "over all channels"
        super().__init__(
            RowConv(input_count, filter_count, kernel_size, stride, kernel_size // 2, bias=False),
            self.group_count * filter_count,
            f"{filter_count} filters {scope}, length {kernel_size}, stride {stride}",
        )

    def apply_filters(self, inputs_BCIT: Tensor) -> Tensor:
        groups = inputs_BCIT.flatten(1, 2).unflatten(1, (self.group_count, -1)).flatten(0, 1)
        outputs_BGWN = self.filters(groups)[:, :, 0].unflatten(0, (-1, self.group_count))
        return torch.flatten(outputs_BGWN.permute(0, 3, 1, 2), 2)


class Stage(ConvolutionBlock):
    """Halves the time axis. For such narrow layers, a matrix product trains faster than torch's convolution."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(4 * width, width, bias=False), width, f"{width} filters, length 4, stride 2")

    def apply_filters(self, x_BNW: Tensor) -> Tensor:
        _, frame_count, width = x_BNW.shape
        pairs = F.pad(x_BNW, (0, 0, 1, 1 + frame_count % 2)).reshape(-1, (frame_count + 3) // 2, 2 * width)
        return super().apply_filters(torch.cat([pairs[:, :-1], pairs[:, 1:]], 2))


class GlobalPooling(nn.Module):
    """The log of the mean over time, the maximum over time, or both."""

    def __init__(self, pooling: str) -> None:
        super().__init__()
        self.pooling = pooling
        self.statistic_count = 2 if pooling == "both" else 1

    def describe_layer(self) -> str:
        return {"mean": "Log mean", "max": "Maximum", "both": "Log mean and maximum"}[self.pooling] + " over time"

    def forward(self, x_BNW: Tensor) -> Tensor:
        statistics = []
        if self.pooling != "max":
            statistics.append((x_BNW.mean(1) + 0.01).log())
        if self.pooling != "mean":
            # The gradient of `max` is a scatter, and that of `amax` needs several passes. ONNX has only the latter.
            statistics.append(x_BNW.max(1).values if self.training else x_BNW.amax(1))
        return torch.cat(statistics, 1)


class TemporalHead(nn.Module):
    """Keeps a projection of each frame, and so the timing within the window."""

    def __init__(self, width: int, frame_count: int, max_output_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, min(width, max(1, max_output_count // frame_count)), bias=False)
        self.output_count = frame_count * self.projection.out_features

    def describe_layer(self) -> str:
        return f"Temporal head: {self.projection.out_features} values per frame"

    def forward(self, x_BNW: Tensor) -> Tensor:
        return torch.as_tensor(self.projection(x_BNW).flatten(1))


class AttentionHead(nn.Module):
    """Averages the frames with weights that depend on their content and on their position."""

    def __init__(self, width: int, frame_count: int) -> None:
        super().__init__()
        self.queries = nn.Linear(width, _ATTENTION_QUERY_COUNT, bias=False)
        self.position_scores = nn.Parameter(torch.zeros(frame_count * _ATTENTION_QUERY_COUNT))
        self.output_count = _ATTENTION_QUERY_COUNT * width

    def describe_layer(self) -> str:
        return f"Attention head: {_ATTENTION_QUERY_COUNT} queries"

    def forward(self, x_BNW: Tensor) -> Tensor:
        scores = self.queries(x_BNW) + self.position_scores.view(-1, _ATTENTION_QUERY_COUNT)
        return torch.as_tensor((scores.softmax(1).mT @ x_BNW).flatten(1))


class ChannelMixer(nn.Module):
    def __init__(self, channel_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(output_count, channel_count) / math.sqrt(3 * channel_count))

    def describe_layer(self) -> str:
        return f"{len(self.weight)} spatial filters"

    def forward(self, x_BCT: Tensor) -> Tensor:
        return torch.bmm(self.weight.expand(x_BCT.shape[0], -1, -1), x_BCT)  # `@` would transpose the input


class MultiScaleConvolutions(nn.Module):
    """A stem and strided stages. The output holds the pooled activations at every scale, and the head's."""

    def __init__(self, spec: ConvolutionSpec, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.fusion = spec.fusion
        self.mixer = None
        if channel_count > _MAX_STEM_CHANNELS:
            self.mixer = ChannelMixer(channel_count, _MIXED_CHANNEL_COUNT)
            channel_count = _MIXED_CHANNEL_COUNT
        self.channel_count = channel_count
        stride = max(1, round(sample_count / spec.frame_count))
        frame_count = math.ceil(sample_count / stride)
        self.pooling = GlobalPooling(spec.pooling)
        self.stem = Stem(channel_count, spec.filter_count or spec.width, stride, is_shared=spec.fusion != "early")
        pooled_count = 0
        if spec.fusion == "middle":
            self.stem_pooling = GlobalPooling("mean")
            pooled_count = channel_count * spec.filter_count
            filters = nn.Linear(pooled_count, spec.width, bias=False)
            self.fusion_block = ConvolutionBlock(filters, spec.width, f"{spec.width} filters that fuse the channels")

        width = spec.width or spec.filter_count
        stream_count = channel_count if spec.fusion == "late" else 1
        self.stages = nn.ModuleList()
        while len(self.stages) < spec.depth and frame_count > 1:
            self.stages.append(Stage(width))
            frame_count = math.ceil(frame_count / 2)
        self.head: TemporalHead | AttentionHead | None = None
        if spec.head == "temporal":
            self.head = TemporalHead(width, frame_count, _TEMPORAL_HEAD_OUTPUTS // stream_count)
        elif spec.head == "attention":
            self.head = AttentionHead(width, frame_count)
        stream_output_count = (len(self.stages) + 1) * self.pooling.statistic_count * width
        if self.head:
            stream_output_count += self.head.output_count
        self.output_count = pooled_count + stream_count * stream_output_count

    def forward(self, windows: NormalizedWindows) -> Tensor:
        # Each channel gives two inputs (I): one keeps the amplitude, and the other has only the shape.
        inputs = [apply_signed_log(windows.centered_BCT), windows.zscores_BCT]
        if self.mixer is not None:
            inputs = [self.mixer(input_BCT) for input_BCT in inputs]
        x = self.stem(torch.stack(inputs, 2))
        outputs = []
        if self.fusion == "middle":
            outputs.append(self.stem_pooling(x))
            x = self.fusion_block(x)
        elif self.fusion == "late":  # the channels become separate items of the batch
            x = x.unflatten(2, (self.channel_count, -1)).transpose(1, 2).flatten(0, 1)
        outputs.append(self.pooling(x))
        for stage in self.stages:
            x = stage(x)
            outputs.append(self.pooling(x))
        if self.head is not None:
            outputs.append(self.head(x))
        batch_size = windows.levels_BF.shape[0]
        return torch.cat([output.reshape(batch_size, -1) for output in outputs], 1)


class SpatialWaveform(nn.Module):
    """The downsampled time course of learned spatial filters, for responses that are locked to the window's start."""

    def __init__(self, channel_count: int, sample_count: int, filter_count: int) -> None:
        super().__init__()
        self.pool_size = max(1, sample_count // _WAVEFORM_FRAME_COUNT)
        self.mixer = ChannelMixer(channel_count, min(filter_count, channel_count))
        self.output_count = len(self.mixer.weight) * (sample_count // self.pool_size)

    def describe_layer(self) -> str:
        return f"Waveform of {self.mixer.describe_layer()}, averaged over {self.pool_size} samples"

    def forward(self, windows: NormalizedWindows) -> Tensor:
        return torch.as_tensor(self.mixer(F.avg_pool1d(windows.centered_BCT, self.pool_size)).flatten(1))
