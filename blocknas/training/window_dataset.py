"""The windows and features of all subjects, and the tracking of which subjects a fit has read.

Every read sets its rows in a mask. A fit's record lists the subjects of that mask, not those that it was meant to read.
A table is a tensor on the device if it fits there, and is otherwise streamed from disk. Both give the same bits.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from blocknas.training.device import synchronize_device
from blocknas.training.feature_tables import (
    EVALUATION_VARIANT,
    FeatureExtractorProtocol,
    FeatureTables,
    WindowVariant,
    list_variants,
)
from blocknas.training.signal_table import SignalTable
from blocknas.training.streamed_tables import StreamedTable, Table
from blocknas.training.subject_subset import Batch, HostReader, SubjectSubset
from blocknas.training.subject_windows import SubjectWindows
from blocknas.training.table_storage import TableStorage
from blocknas.training.transfer import upload

__all__ = ["AccessPurpose", "AccessTracker", "FeatureExtractorProtocol", "SubjectWindows", "WindowDataset"]

AccessPurpose = Literal["fit", "validate", "score"]
# Values per batch outside training: small enough for a CPU's cache, and large enough to amortise a GPU's launch.
_CHUNK_VALUE_COUNTS = {"cpu": 2**18, "cuda": 2**21}
_CLOSED_FORM_CHUNK_SIZE = 512  # windows


def _find_indices(mask: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask))


class WindowDataset:
    """The data of a worker. Training code receives only subsets of it, from an `AccessTracker`.

    It computes no statistic across windows, except within one subject for `protocol.adapt`.
    """

    def __init__(
        self,
        subjects: Iterable[SubjectWindows],
        window_count: int,
        crop: tuple[int, int],
        device: torch.device,
        storage: TableStorage | None = None,
    ) -> None:
        """`crop` is the length of a network's input and the stride between crops, both in samples.

        Without a `storage`, all tables are kept in memory.
        """
        subjects = list(subjects)
        self.device = device
        self.storage = storage or TableStorage()
        self.signals = SignalTable(subjects, crop, device, self.storage)
        self.labels = torch.from_numpy(np.concatenate([subject.labels for subject in subjects])).to(device)
        self.window_indices = torch.from_numpy(np.concatenate([subject.window_indices for subject in subjects])).long()
        assert len(self.labels) == window_count
        self.subject_rows: dict[str, dict[AccessPurpose, Tensor]] = {}
        for subject, rows in zip(subjects, self.signals.subject_slices, strict=True):
            train_rows = rows.start + _find_indices(subject.train_mask)
            test_rows = rows.start + _find_indices(subject.test_mask)
            self.subject_rows[subject.id] = {"fit": train_rows, "validate": test_rows, "score": test_rows}
        self.chunk_size = max(2, _CHUNK_VALUE_COUNTS[device.type] // math.prod(self.signals.crop_shape))
        self._feature_tables = FeatureTables(self.signals, self.chunk_size, self.storage)
        synchronize_device(device)  # other streams read these tensors

    def get_features(
        self, extractor: FeatureExtractorProtocol, variants: tuple[WindowVariant, ...] = (EVALUATION_VARIANT,)
    ) -> Table:
        """Return windows × variants × features, computed on first use. The last variant is the one that is scored."""
        return self._feature_tables.get_table(extractor, variants)

    def get_subject_ids(self, row_mask: Tensor) -> list[str]:
        """Return the subjects that have at least one row in `row_mask`."""
        accessed_rows = np.flatnonzero(row_mask.cpu().numpy())
        row_counts = np.diff(np.searchsorted(accessed_rows, self.signals.first_rows), append=len(accessed_rows))
        subject_ids = list(self.subject_rows)
        return [subject_ids[index] for index in np.flatnonzero(row_counts)]


class AccessTracker:
    """Creates the subsets of one fit, and records which subjects they read. Each fit has its own tracker."""

    def __init__(
        self,
        dataset: WindowDataset,
        extractor: FeatureExtractorProtocol | None = None,
        closed_form: bool = False,
        augment: bool = False,
    ) -> None:
        """A closed-form fit reads only each window's last crop and, with `augment`, an augmented copy of it."""
        self._dataset = dataset
        self._accessed_masks: dict[AccessPurpose, Tensor] = {}
        crop_count = 1 if closed_form else len(dataset.signals.crop_starts)
        self._tables = {"windows": dataset.signals.last_crops if closed_form else dataset.signals.crops}
        variants = list_variants(crop_count, augment)
        self._variant_count = len(variants)
        self._chunk_size = _CLOSED_FORM_CHUNK_SIZE if closed_form else dataset.chunk_size
        if extractor is not None:
            self._tables["features"] = dataset.get_features(extractor, variants)

    def create_subset(self, subjects: Sequence[str], purpose: AccessPurpose) -> SubjectSubset:
        dataset = self._dataset
        device = dataset.device
        tables = self._tables
        rows = torch.cat([dataset.subject_rows[subject][purpose] for subject in subjects])
        window_counts = {subject: len(dataset.subject_rows[subject][purpose]) for subject in subjects}
        host_readers: dict[str, HostReader] = {
            name: partial(_read_positions, table, rows)
            for name, table in tables.items()
            if not isinstance(table, Tensor)
        }

        def bind_subset(row_indices: Tensor, accessed_mask: Tensor) -> SubjectSubset:
            def read_batch(positions: Tensor, variant_indices: Tensor) -> Batch:
                batch_rows = row_indices.index_select(0, positions)
                accessed_mask.index_fill_(0, batch_rows, True)
                return Batch(
                    lambda: _gather_rows(tables["windows"], batch_rows, variant_indices),
                    lambda: _gather_rows(tables["features"], batch_rows, variant_indices),
                    lambda: dataset.labels.index_select(0, batch_rows),
                )

            return SubjectSubset(
                window_counts,
                dataset.window_indices[rows],
                self._variant_count,
                self._chunk_size,
                device,
                host_readers=host_readers,
                read_batch=read_batch,
                row_indices=row_indices,
                accessed_mask=accessed_mask,
                table_addresses=tuple(map(_get_address, [*tables.values(), dataset.labels])),
                clone=lambda: bind_subset(row_indices.clone(), accessed_mask.clone()),
            )

        row_count = len(dataset.labels)
        if purpose not in self._accessed_masks:
            self._accessed_masks[purpose] = torch.zeros(row_count, dtype=torch.bool, device=device)
        padded_rows = F.pad(rows, (0, row_count - len(rows)), value=row_count)
        return bind_subset(upload(padded_rows, device), self._accessed_masks[purpose])

    def get_accessed_subjects(self) -> dict[str, list[str]]:
        """Return the subjects that the subsets have read, by purpose."""
        accessed = {purpose: self._dataset.get_subject_ids(mask) for purpose, mask in self._accessed_masks.items()}
        return {purpose: subjects for purpose, subjects in accessed.items() if subjects}


def _get_address(table: Table) -> int:
    return table.data_ptr() if isinstance(table, Tensor) else id(table)


def _read_positions(
    table: StreamedTable, rows: Tensor, positions: Tensor, variant_indices: Tensor, can_compute: bool
) -> Tensor:
    return table.read_rows(rows.numpy()[positions.numpy()], variant_indices.numpy(), can_compute)


def _gather_rows(table: Table, rows: Tensor, variant_indices: Tensor) -> Tensor:
    """Return a new contiguous tensor on the device of `rows`."""
    if not isinstance(table, Tensor):
        return upload(table.read_rows(rows.cpu().numpy(), variant_indices.cpu().numpy()), rows.device)
    if table.shape[1] == 1:
        return table[:, 0].index_select(0, rows)
    return table[rows, variant_indices].contiguous()
