"""The rules for means that a model may store: each pools enough windows and subjects to reveal none of them."""

import torch
from torch import Tensor

from blocknas.training.subject_subset import SubjectSubset

MIN_CLASS_WINDOWS = 10
SUBJECTS_PER_GROUP = 3
_MAX_GROUP_COUNT = 512


def count_subject_groups(subject_count: int) -> int:
    """Count the groups of at least `SUBJECTS_PER_GROUP` subjects whose means replace those of single subjects."""
    return max(1, min(subject_count // SUBJECTS_PER_GROUP, _MAX_GROUP_COUNT))


def count_class_windows(subset: SubjectSubset, class_count: int) -> Tensor:
    """Count the windows of `subset` in a table of subjects × classes."""
    flat_indices = torch.cat(subset.get_batch_subject_indices()) * class_count + subset.get_labels()
    counts = flat_indices.new_zeros(len(subset.window_counts) * class_count)
    return counts.index_add_(0, flat_indices, torch.ones_like(flat_indices)).view(-1, class_count)


def get_pooled_class_mask(counts_SK: Tensor) -> Tensor:
    """Mask the classes that have at least `MIN_CLASS_WINDOWS` windows and no subject with more than half of them."""
    totals_K = counts_SK.sum(0)
    return (totals_K >= MIN_CLASS_WINDOWS) & (2 * counts_SK.amax(0) <= totals_K)
