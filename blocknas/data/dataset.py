"""Applying a job's selection of classes, channels, subjects and crop to a store."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import Array, SubjectData, find_name_index
from blocknas.data.store import Store
from blocknas.data.store_info import StoreInfo
from blocknas.data.stored_subject import StoredSubject
from blocknas.data.validation.validator import MAX_MAGNITUDE, check_classes
from blocknas.errors import BlocknasError, format_list
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.data_info import DataInfo, SubjectInfo

log = logging.getLogger(__name__)

MAX_SHIFTS = 64


def get_name_indices(key: str, requested_names: Sequence[str], *name_lists: Sequence[str]) -> list[int]:
    """Look up the values of the job key `key`. `name_lists` are parallel lists, such as labels and class names."""
    indices = []
    for name in requested_names:
        candidates = [find_name_index(name, names) for names in name_lists]
        matches = [index for index in candidates if index is not None]
        if not matches:
            choices = [" or ".join(dict.fromkeys(aliases)) for aliases in zip(*name_lists, strict=True)]
            raise BlocknasError(f"{key}: there is no {name!r}, only {format_list(choices, 20)}.")
        if matches[0] in indices:
            raise BlocknasError(f"{key}: {name!r} is given twice.")
        indices.append(matches[0])
    return indices


def _resolve_classes(info: StoreInfo, config: ExperimentConfig) -> tuple[list[str], list[str], dict[str, str]]:
    """Return the classes, their names and, if `config.classes` merges labels, the class of each label."""
    if not isinstance(config.classes, dict):
        indices = sorted(get_name_indices("classes", config.classes or info.classes, info.classes, info.class_names))
        return [info.classes[index] for index in indices], [info.class_names[index] for index in indices], {}
    invalid_names = [repr(name) for name, labels in config.classes.items() if not labels or not name.strip()]
    if invalid_names:
        raise BlocknasError(f"classes: each needs a name and at least one label, unlike {format_list(invalid_names)}.")
    requested_labels: list[str] = []
    class_names: list[str] = []
    for name, labels in config.classes.items():
        requested_labels.extend(labels)
        class_names.extend(name for _ in labels)
    indices = get_name_indices("classes", requested_labels, info.classes, info.class_names)
    class_by_label = {info.classes[index]: name for index, name in zip(indices, class_names, strict=True)}
    return list(config.classes), list(config.classes), class_by_label


def _resolve_channels(info: StoreInfo, config: ExperimentConfig) -> list[str]:
    excluded_indices = get_name_indices("exclude_channels", config.exclude_channels, info.channels)
    indices = get_name_indices("channels", config.channels or info.channels, info.channels)
    channels = [info.channels[index] for index in indices if index not in excluded_indices]
    if not channels:
        raise BlocknasError("exclude_channels leaves no channel.")
    return channels


def _resolve_crop(info: StoreInfo, config: ExperimentConfig) -> tuple[int, int]:
    """Return the length of a crop and the step between crops, in samples."""
    length = config.crop.length or info.window
    step = config.crop.step or info.shift_step
    if length > info.length:
        raise BlocknasError(f"crop.length is {length}, but the windows have {info.length} samples.")
    if config.crop.length and not config.crop.step and info.window == info.length:
        step = max(1, (info.length - length) // 4)
    if (info.length - length) // step >= MAX_SHIFTS:
        raise BlocknasError(f"crop.step {step} gives over {MAX_SHIFTS} crops of each window. Use a larger step.")
    return length, step


def _select_classes(subject: StoredSubject, classes: list[str], class_by_label: Mapping[str, str]) -> StoredSubject:
    """Keep the windows of `classes` (all windows if it is empty), and merge labels by `class_by_label`."""
    if classes:
        is_selected = np.isin(subject.labels, list(class_by_label or classes))
        if not is_selected.all():
            subject = subject.select_windows(is_selected)
    if class_by_label:
        merged_labels = [class_by_label[label] for label in subject.labels.tolist()]
        subject = replace(subject, labels=np.array(merged_labels, str))
    return subject


def split_calibration(test_mask: Array, adapt: str | int) -> tuple[Array | None, Array]:
    """Return the mask of a subject's calibration windows (None without adaptation) and that of its scored windows."""
    if isinstance(adapt, str):
        return (test_mask if adapt == "all" else None), test_mask
    calibration_mask = test_mask & (np.cumsum(test_mask) <= adapt)
    return calibration_mask, test_mask & ~calibration_mask


def _check_regression_labels(labels: list[str]) -> None:
    try:
        values = np.array(labels, float)
    except ValueError as error:
        raise BlocknasError(f'task = "regression" needs numbers as labels: {error}.') from None
    if len(np.unique(values)) < 2 or not (np.abs(values) < MAX_MAGNITUDE).all():
        raise BlocknasError(
            f"A regression needs labels that vary and are below {MAX_MAGNITUDE:g}, not {format_list(labels)}."
        )


def _build_subject_info(subject: StoredSubject, digest: str, adapt: str | int) -> SubjectInfo:
    if not subject.test_mask.any() or not subject.train_mask.any():
        raise BlocknasError(f"Subject {subject.id} lacks windows to fit on or to score. Add it to exclude_subjects.")
    _, scored_mask = split_calibration(subject.test_mask, adapt)
    if not scored_mask.any():
        raise BlocknasError(
            f"protocol.adapt takes all {subject.test_mask.sum()} windows of subject {subject.id}. Lower it."
        )
    has_single_label = (subject.labels == subject.labels[0]).all()
    return SubjectInfo(
        digest=digest,
        windows=subject.window_count,
        fit_windows=int(subject.train_mask.sum()),
        score_windows=int(scored_mask.sum()),
        label=str(subject.labels[0]) if has_single_label else None,
    )


def build_data_info(store: Store, config: ExperimentConfig) -> DataInfo:
    """Apply the selection in `config` to `store`. Verifies every included subject, one chunk at a time."""
    store.warn_if_outdated()
    info = store.info
    classes, class_names, class_by_label = _resolve_classes(info, config)
    if config.task == "regression":
        _check_regression_labels(classes)
        classes = []
        class_names = []
    elif len(classes) < 2:
        raise BlocknasError(f"Classification needs two classes or more, and there is only {format_list(classes)}.")
    else:
        check_classes(classes, [subject.class_windows for subject in info.subjects], bool(config.classes))
    channels = _resolve_channels(info, config)
    subject_ids = [subject.id for subject in info.subjects]
    excluded_indices = get_name_indices("exclude_subjects", config.exclude_subjects, subject_ids)
    crop_length, crop_step = _resolve_crop(info, config)

    subjects = {}
    for index, stored_subject in enumerate(info.subjects):
        if index in excluded_indices:
            continue
        subject = _select_classes(store.open_subject(index), classes, class_by_label)
        subject.stored_signals.verify_checksum()
        if subject.window_count:
            subjects[subject.id] = _build_subject_info(subject, stored_subject.sha256, config.protocol.adapt)
        else:
            log.warning("Subject %s has none of the selected classes and is left out.", subject.id)

    digests = sorted(subject_info.digest for subject_info in subjects.values())
    return DataInfo(
        subjects=subjects,
        classes=classes,
        class_names=class_names,
        merged=class_by_label,
        channels=channels,
        stored_length=info.length,
        window=crop_length,
        shift_step=crop_step,
        rate_hz=info.rate_hz,
        layout=info.layout,
        import_options=info.import_options,
        fingerprint=compute_sha256(json.dumps([classes, digests, *sorted(class_by_label.items())]).encode()),
    )


def open_subjects(store: Store, data_info: DataInfo) -> Iterator[StoredSubject]:
    """Yield a run's subjects in the run's order, with its classes and channels. Their signals are read on demand.

    Raises if a checksum differs from the one in `data_info`.
    """
    index_by_id = {subject.id: index for index, subject in enumerate(store.info.subjects)}
    for subject_id, expected in data_info.subjects.items():
        index = index_by_id.get(subject_id)
        if index is None or store.info.subjects[index].sha256 != expected.digest:
            raise BlocknasError(f"Subject {subject_id} in {store.path} is not the one that this run began with.")
        subject = _select_classes(store.open_subject(index), data_info.classes, data_info.merged)
        if data_info.channels != store.info.channels:
            channel_indices = get_name_indices("channels", data_info.channels, store.info.channels)
            subject = replace(subject, channel_indices=channel_indices)
        yield subject


def read_subjects(store: Store, data_info: DataInfo) -> Iterator[SubjectData]:
    """Like `open_subjects`, but read each subject whole."""
    return (subject.read_windows() for subject in open_subjects(store, data_info))


def count_unscored_classes(store: Store, data_info: DataInfo, adapt: str | int, allow_absent: bool) -> dict[str, int]:
    """Count, by class name, the subjects whose windows of that class are all among their first `adapt` windows.

    Raises if that leaves a class without any scored window, unless `allow_absent` is set.
    """
    if isinstance(adapt, str) or data_info.is_regression:
        return {}
    subject_counts: Counter[str] = Counter()
    scored_labels: set[str] = set()
    for subject in open_subjects(store, data_info):
        _, scored_mask = split_calibration(subject.test_mask, adapt)
        labels = set(subject.labels[scored_mask].tolist())
        subject_counts.update(set(subject.labels[subject.test_mask].tolist()) - labels)
        scored_labels |= labels
    class_names = dict(zip(data_info.classes, data_info.class_names, strict=True))
    affected_labels = [label for label in data_info.classes if label in subject_counts]
    absent_names = [class_names[label] for label in affected_labels if label not in scored_labels]
    if absent_names and not allow_absent:
        raise BlocknasError(
            f"protocol.adapt = {adapt} takes every window of class {format_list(absent_names)} for calibration, so "
            'that class would never be scored. Lower protocol.adapt, or set it to "all", which scores every window.'
        )
    return {class_names[label]: subject_counts[label] for label in affected_labels}
