"""The base classes of the fixed feature extractors. Each feature depends on one window alone.

Extractors use only real-valued operations that are available on a CPU, on a GPU and in ONNX Runtime.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from blocknas.models.modules.functional import is_eager_cpu

# The feature types. They determine how `FeatureScaler` compresses a feature before it z-scores it.
AMPLITUDE = 0
SIGNED = 1
WINDOW_MEAN = 2

FeatureGroups = Iterator[tuple[int, Tensor]]


def concatenate_features(groups: Sequence[Tensor]) -> Tensor:
    return torch.cat([features.flatten(1) for features in groups], 1)


class FeatureExtractor(nn.Module):
    """Maps windows to features. It has no fitted state, so its output is computed once per window and cached."""

    feature_types: list[int]  # one per output column
    # A CPU computes at most this many input values at once, so that the intermediate tensors stay in its cache.
    cpu_chunk_values = 2**17

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        """Yield pairs of a feature type and a tensor of features whose first axis is the batch."""
        raise NotImplementedError

    def register_constants(self, channel_count: int, sample_count: int, **constants: Tensor) -> None:
        """Register `constants` as non-persistent buffers and set `feature_types`. Call this last in `__init__`."""
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.feature_types = []
        for feature_type, features in self.compute_feature_groups(torch.zeros(1, channel_count, sample_count)):
            self.feature_types += [feature_type] * features.numel()

    def get_amplitude_mask(self) -> Tensor:
        return torch.tensor(self.feature_types) == AMPLITUDE

    def compute_features(self, x_BCT: Tensor) -> Tensor:
        return concatenate_features([features for _, features in self.compute_feature_groups(x_BCT)])

    def forward(self, x_BCT: Tensor) -> Tensor:
        if not is_eager_cpu(x_BCT) or x_BCT.numel() <= self.cpu_chunk_values:
            return self.compute_features(x_BCT)
        chunk_count = min(len(x_BCT), math.ceil(x_BCT.numel() / self.cpu_chunk_values))
        return torch.cat([self.compute_features(chunk_BCT) for chunk_BCT in x_BCT.tensor_split(chunk_count)])


class BlockFeatureExtractor(FeatureExtractor):
    """Computes a few large blocks of features, and orders their columns in one operation rather than one per group."""

    column_order: Tensor

    def compute_blocks(self, x_BCT: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def split_blocks(self, blocks: Sequence[Tensor]) -> FeatureGroups:
        """Yield the groups in the order of the output. It may only index and concatenate `blocks`."""
        raise NotImplementedError

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        return self.split_blocks(self.compute_blocks(x_BCT))

    def register_constants(self, channel_count: int, sample_count: int, **constants: Tensor) -> None:
        super().register_constants(channel_count, sample_count, **constants)
        blocks = self.compute_blocks(torch.zeros(1, channel_count, sample_count))
        sizes = [block.numel() for block in blocks]
        block_columns = zip(torch.arange(sum(sizes)).split(sizes), blocks, strict=True)
        groups = self.split_blocks([columns.view(block.shape) for columns, block in block_columns])
        column_order = concatenate_features([columns for _, columns in groups])[0]
        self.register_buffer("column_order", column_order, persistent=False)

    def compute_features(self, x_BCT: Tensor) -> Tensor:
        return concatenate_features(self.compute_blocks(x_BCT)).index_select(1, self.column_order)


class DerivedSignalFeatures(FeatureExtractor):
    """Applies the extractors of `extractor_classes` to the output of `derive_signal`."""

    extractor_classes: ClassVar[tuple[type[FeatureExtractor], ...]]

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        derived_shape = self.derive_signal(torch.zeros(1, channel_count, sample_count)).shape[1:]
        self.extractors = nn.ModuleList(extractor_class(*derived_shape) for extractor_class in self.extractor_classes)
        self.register_constants(channel_count, sample_count)

    def derive_signal(self, x_BCT: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        x_BCT = self.derive_signal(x_BCT)
        for extractor in self.extractors:
            yield from cast(FeatureExtractor, extractor).compute_feature_groups(x_BCT)

    def compute_features(self, x_BCT: Tensor) -> Tensor:
        x_BCT = self.derive_signal(x_BCT)
        return torch.cat([extractor(x_BCT) for extractor in self.extractors], 1)
