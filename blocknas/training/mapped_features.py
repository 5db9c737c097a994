"""Subsets whose features are a function of another subset's batches, for one fit that reads them several times."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from blocknas.training.subject_subset import Batch, SubjectSubset

_MAX_CACHED_VALUES = 2**23


def map_features(subset: SubjectSubset, compute_features: Callable[[Batch], Tensor]) -> SubjectSubset:
    """Return `subset` with the features `compute_features(batch)`, which are computed on every read."""

    def read_mapped_batch(positions: Tensor, variant_indices: Tensor) -> Batch:
        batch = subset.read_batch(positions, variant_indices)
        return replace(batch, load_features=lambda: compute_features(batch))

    return replace(subset, read_batch=read_mapped_batch)


def cache_features(subset: SubjectSubset, feature_count: int) -> SubjectSubset:
    """Return `subset` with all features loaded on the first read and then kept, unless they exceed a fixed size.

    The choice depends on the subset alone, so it cannot make a result depend on the host or on another subject.
    """
    if subset.variant_count > 1 or len(subset) * feature_count > _MAX_CACHED_VALUES:
        return subset

    @cache
    def load_table() -> Tensor:
        return torch.cat([batch.features for batch in subset.iter_batches()])

    def read_cached_batch(positions: Tensor, variant_indices: Tensor) -> Batch:
        batch = subset.read_batch(positions, variant_indices)
        return replace(batch, load_features=lambda: load_table().index_select(0, positions))

    return replace(subset, read_batch=read_cached_batch)
