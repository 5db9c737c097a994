"""The only interface through which training code reads windows. A subset can address only its own subjects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from blocknas.training.transfer import upload

# From host tensors of positions and variant indices, and `can_compute`, to a host tensor; see `StreamedTable`.
type HostReader = Callable[[Tensor, Tensor, bool], Tensor]


@dataclass
class Batch:
    """Each attribute is gathered from the dataset on first use."""

    load_windows: Callable[[], Tensor]
    load_features: Callable[[], Tensor]
    load_labels: Callable[[], Tensor]

    @cached_property
    def windows(self) -> Tensor:
        return self.load_windows()

    @cached_property
    def features(self) -> Tensor:
        """The cached output of the model's feature extractor."""
        return self.load_features()

    @cached_property
    def labels(self) -> Tensor:
        return self.load_labels()


@dataclass(frozen=True)
class SubjectSubset:
    """A position is an index into this subset, and a row is an index into the whole dataset."""

    window_counts: dict[str, int]  # by subject, in the order of the positions
    window_indices: Tensor  # each position's index in the user's input
    variant_count: int  # crops or augmented copies of each window; the last variant is the one that is scored
    chunk_size: int
    device: torch.device
    # For "windows" and "features", if they are streamed from disk: what `read_batch` reads, for a `BatchPrefetcher`.
    host_readers: Mapping[str, HostReader]
    read_batch: Callable[[Tensor, Tensor], Batch]  # takes positions and variant indices
    # The device memory that `read_batch` uses. Its shapes are the same for any subjects, so a graph can be reloaded.
    row_indices: Tensor  # each position's row; out of range from position `len(self)` on
    accessed_mask: Tensor  # the rows that have been read
    table_addresses: tuple[int, ...]  # of the signals, features and labels
    clone: Callable[[], "SubjectSubset"]  # returns a copy with its own `row_indices` and `accessed_mask`

    def __len__(self) -> int:
        return len(self.window_indices)

    def _read_variant(self, positions: Tensor, variant_index: int) -> Batch:
        return self.read_batch(positions, torch.full_like(positions, variant_index % self.variant_count))

    def iter_batches(self, variant_index: int = -1) -> Iterator[Batch]:
        """Yield every window once, in order, in batches of `chunk_size`."""
        for positions in torch.split(torch.arange(len(self), device=self.device), self.chunk_size):
            yield self._read_variant(positions, variant_index)

    def sample_windows(self, max_count: int) -> Batch:
        """Return evenly spaced windows, so that each subject is represented in proportion to its window count."""
        count = min(max_count, len(self))
        return self._read_variant(torch.arange(count, device=self.device) * len(self) // count, -1)

    def get_batch_subject_indices(self) -> tuple[Tensor, ...]:
        """For each batch of `iter_batches`, return the index in `window_counts` of each window's subject."""
        window_counts = torch.tensor(list(self.window_counts.values()))
        subject_indices = torch.arange(len(window_counts)).repeat_interleave(window_counts)
        return torch.split(upload(subject_indices, self.device), self.chunk_size)

    def get_labels(self) -> Tensor:
        return self.sample_windows(len(self)).labels
