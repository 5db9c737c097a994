"""A store's metadata, which is computed by reading and validating a source. The field names are stored keys."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, DataSource, SubjectData, get_natural_sort_key, make_default_channel_names
from blocknas.data.validation.validator import DatasetValidator, iter_clean_subjects
from blocknas.errors import BlocknasError, format_list
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.serialization import Record

log = logging.getLogger(__name__)

STORE_FORMAT = 2


class StoredSubjectInfo(Record):
    id: str
    windows: int
    class_windows: dict[str, int]
    scored_windows: int
    sha256: str
    labels_sha256: str | None = None  # covers all but the signals; absent in stores of 0.5.0 and earlier


class StoreInfo(Record):
    format: int = STORE_FORMAT
    layout: str
    channels: list[str]
    classes: list[str]
    class_names: list[str]
    length: int  # samples per stored window
    window: int  # samples per default crop
    shift_step: int
    rate_hz: float | None
    dropped_windows: int
    import_options: dict[str, Any]
    subjects: list[StoredSubjectInfo]
    # Format 1 lacks the following fields.
    notes: list[str] = []
    files: list[str] = []
    origins_sha256: str | None = None

    @property
    def options(self) -> ImportOptions:
        return ImportOptions.model_validate(self.import_options)


def compute_subject_digest(subject: SubjectData, signal_chunks: Iterable[Array]) -> str:
    """Return the SHA-256 of `signal_chunks` and of the id, labels, window indices and masks of `subject`."""
    assert subject.labels is not None and subject.window_indices is not None
    digest = hashlib.sha256()
    for signals in signal_chunks:
        digest.update(signals.data)
    digest.update(json.dumps([subject.id, subject.labels.tolist(), subject.window_indices.tolist()]).encode())
    digest.update(np.array([subject.train_mask, subject.test_mask], bool).data)
    return digest.hexdigest()


def compute_label_digest(subject: SubjectData) -> str:
    return compute_subject_digest(subject, signal_chunks=[])


def _sort_labels(labels: set[str]) -> list[str]:
    if all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels):
        return sorted(labels, key=lambda label: (float(label), label))
    return sorted(labels, key=get_natural_sort_key)


def _build_origin_rows(subject: SubjectData, index_by_file: dict[str, int]) -> Array:
    """Return each window's file index, time and data row. New files are added to `index_by_file`."""
    assert subject.files is not None
    window_count = len(subject.files)
    file_starts = np.flatnonzero(np.append(True, subject.files[1:] != subject.files[:-1]))
    file_indices = []
    for file_name in subject.files[file_starts]:
        file_indices.append(index_by_file.setdefault(file_name, len(index_by_file)))
    windows_per_file = np.diff([*file_starts, window_count])
    times = np.full(window_count, np.nan) if subject.times is None else subject.times
    data_rows = np.zeros(window_count) if subject.rows is None else subject.rows
    return np.array([np.repeat(file_indices, windows_per_file), times, data_rows], float).T


def _build_window_rows(subject: SubjectData, index_by_label: dict[str, int]) -> Array:
    """Return each window's class index, index in the input, train flag and test flag."""
    assert subject.labels is not None
    class_indices = [index_by_label[label] for label in subject.labels.tolist()]
    return np.array([class_indices, subject.window_indices, subject.train_mask, subject.test_mask], np.int64).T


def _build_stored_subject_info(subject: SubjectData) -> StoredSubjectInfo:
    assert subject.labels is not None and subject.test_mask is not None
    labels, window_counts = np.unique(subject.labels, return_counts=True)
    return StoredSubjectInfo(
        id=subject.id,
        windows=len(subject.signals),
        class_windows=dict(zip(labels.tolist(), window_counts.tolist(), strict=True)),
        scored_windows=int(subject.test_mask.sum()),
        sha256=compute_subject_digest(subject, [subject.signals]),
        labels_sha256=compute_label_digest(subject),
    )


def scan_source(source: DataSource, on_subject: Callable[[SubjectData], object]) -> tuple[StoreInfo, dict[str, Array]]:
    """Read and validate `source` one subject at a time. Return its store's metadata, and its tables by name."""
    if source.channels and len(set(source.channels)) < len(source.channels):
        raise BlocknasError(f"Channel names must be unique, but they are {format_list(source.channels)}.")
    validator = DatasetValidator(source.options)
    subject_infos = []
    subjects_without_signals = []
    origin_rows = []
    index_by_file: dict[str, int] = {}
    for subject, minima, maxima in iter_clean_subjects(source):
        validator.add_subject(subject, minima, maxima)
        subject_infos.append(_build_stored_subject_info(subject))
        subjects_without_signals.append(replace(subject, signals=np.empty(0)))
        if subject.files is not None:
            origin_rows.append(_build_origin_rows(subject, index_by_file))
        channel_count, stored_length = subject.signals.shape[1:]
        on_subject(subject)
        del subject  # frees the signals before the next subject is read
    if not subject_infos:
        messages = ["The data holds no usable window. Is --window too long?", *source.import_log.format_messages()]
        raise BlocknasError(" ".join(messages))
    channels = source.channels or make_default_channel_names(channel_count)
    classes = _sort_labels(validator.labels)
    validator.validate_dataset(source, channels)

    index_by_label = {label: index for index, label in enumerate(classes)}
    window_rows = [_build_window_rows(subject, index_by_label) for subject in subjects_without_signals]
    tables = {"windows": np.concatenate(window_rows)}
    if origin_rows:
        tables["origins"] = np.concatenate(origin_rows)
    info = StoreInfo(
        layout=source.format,
        channels=channels,
        classes=classes,
        class_names=[source.class_names.get(label, label) for label in classes],
        length=stored_length,
        window=source.window_length or stored_length,
        shift_step=source.shift_step,
        rate_hz=source.rate_hz,
        dropped_windows=source.dropped_window_count,
        import_options=source.options.dump_for_store(),
        subjects=subject_infos,
        notes=source.import_log.format_messages(),
        files=list(index_by_file),
        origins_sha256=compute_sha256(tables["origins"].tobytes()) if origin_rows else None,
    )
    for message in info.notes:
        log.warning("%s", message)
    return info, tables
