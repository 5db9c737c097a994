"""Windows that are already arrays: in memory, in an `.npz` file, or in `.npy` files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blocknas.data.chunked_array import iter_chunk_slices
from blocknas.data.import_log import ImportLog
from blocknas.data.labels import get_missing_mask, normalize_text
from blocknas.data.mapped_arrays import iter_row_groups
from blocknas.data.numpy_files import open_npz, read_npy
from blocknas.data.options import ImportOptions
from blocknas.data.source import (
    Array,
    DataSource,
    SubjectData,
    find_child_path,
    find_name_index,
    group_indices_by_value,
    list_visible_entries,
)
from blocknas.data.validation.subject_ids import resolve_subject_ids
from blocknas.data.window_arrays import convert_to_windows, fill_masked_values
from blocknas.data.windowing.presegmented import preprocess_source
from blocknas.errors import BlocknasError, format_list

_DEFAULT_ARRAY_NAMES = {
    "X": ("X", "signals", "data"),
    "y": ("y", "labels", "label"),
    "subject": ("subject", "subjects", "groups"),
    "channels": ("channels",),
    "classes": ("classes",),
    "rate": ("sampling_rate_hz", "fs", "sfreq", "srate"),
}
ArrayLoaders = Mapping[str, Callable[[], Array]]


def has_signal_array(names: Iterable[str]) -> bool:
    available_names = list(names)
    return any(find_name_index(name, available_names) is not None for name in _DEFAULT_ARRAY_NAMES["X"])


def find_datasets(path: Path) -> list[Path]:
    is_numpy_file = path.is_file() and path.suffix.lower() in (".npz", ".npy")
    return [path] if is_numpy_file or find_child_path(path, "X.npy") else []


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    """`path` is an `.npz` file, a directory of `.npy` files, or the signals' `.npy` file in such a directory."""
    is_signal_file = path.is_file() and path.suffix.lower() == ".npy"
    if not is_signal_file and not path.is_dir():
        return create_source_from_named_arrays(path, open_npz(path), options)
    files = list_visible_entries(path.parent if is_signal_file else path)
    loaders = {file.stem: partial(read_npy, file) for file in files if file.suffix.lower() == ".npy"}
    return create_source_from_named_arrays(path, loaders, options, read_npy(path) if is_signal_file else None)


def create_source_from_named_arrays(
    path: Path, loaders: ArrayLoaders, options: ImportOptions, signals: Array | None = None
) -> DataSource:
    """Look up each array by name in `loaders`. `signals` replaces `X` if `path` is the signals' own file."""
    is_training = not options.model_input

    def load_array(role: str, requested_name: str | None = None, required: bool = False) -> Array | None:
        names = list(_DEFAULT_ARRAY_NAMES[role])
        if requested_name:
            if requested_name.endswith(".npy") and Path(requested_name).is_file():
                return read_npy(Path(requested_name))
            # New data for a model need not use the array names of the training data.
            fallback_names = [] if is_training else names
            names = [requested_name.removesuffix(".npy"), *fallback_names]
        for name in names:
            index = find_name_index(name, list(loaders))
            if index is not None:
                return list(loaders.values())[index]()
        if required:
            hint = {"y": " Name it with --label.", "subject": " Name it with --subject."}.get(role, "")
            available_names = format_list(loaders) or "none"
            raise BlocknasError(f"{path} has no array `{requested_name or role}`, only {available_names}.{hint}")
        return None

    labels = None
    subjects = None
    # When predicting from a single `.npy` file, the other files in its directory may describe other data.
    if is_training or signals is None:
        if not options.labels:
            labels = load_array("y", options.label, required=is_training)
        subjects = load_array("subject", options.subject, required=is_training)
    if signals is None:
        signals = load_array("X", required=True)
    assert signals is not None
    window_counts = {len(values) for values in (labels, subjects) if values is not None and values.ndim}
    has_trials_last = signals.ndim > 1 and len(signals) not in window_counts and window_counts == {signals.shape[-1]}
    if not window_counts:
        has_trials_last = _has_model_shape(signals.shape[:-1], options) and not any(
            _has_model_shape(shape, options) for shape in (signals.shape, signals.shape[1:])
        )
    if has_trials_last:
        signals = np.moveaxis(signals, -1, 0)  # MATLAB and EEGLAB store trials on the last axis

    updates: dict[str, Any] = {}
    channels = load_array("channels") if options.channels is None else None
    if channels is not None:
        updates["channels"] = convert_to_strings(channels).reshape(-1).tolist()
    stored_rate = load_array("rate")
    if stored_rate is not None:
        updates["rate"] = _resolve_rate(path, stored_rate, options.rate)
    try:
        return create_source_from_arrays(
            signals, labels, subjects, options.model_copy(update=updates), load_array("classes")
        )
    except BlocknasError as error:
        raise BlocknasError(f"{path}: {error}") from None


def _has_model_shape(shape: tuple[int, ...], options: ImportOptions) -> bool:
    """Whether `shape` is that of one window for the model, with the channels first or last."""
    model_input = options.model_input
    if model_input is None or len(shape) not in (1, 2):
        return False
    channel_counts = {len(options.channels or model_input.channels), len(model_input.input_channels)}
    lengths = {model_input.stored_length}
    rate_hz = options.rate or model_input.rate_hz
    if options.resample and rate_hz:
        lengths.add(round(model_input.stored_length * rate_hz / options.resample))
    first, second = (1, *shape)[-2:]
    return (first in channel_counts and second in lengths) or (second in channel_counts and first in lengths)


def create_source_from_arrays(
    X: ArrayLike,
    y: ArrayLike | None,
    subject: ArrayLike | None,
    options: ImportOptions,
    class_names: ArrayLike | None = None,
    units: dict[str, str] | None = None,
) -> DataSource:
    """Group the windows of `X` by subject.

    New data for a model (`options.model_input`) may lack `y` and `subject`, and the model checks its shape.
    """
    model_input = options.model_input
    signals = convert_to_windows(X, options)
    # Windows that have the model's stored length are already resampled.
    if model_input and not options.rate and options.resample and signals.shape[2] == model_input.stored_length:
        options = options.model_copy(update={"rate": options.resample})

    labels = None if y is None else convert_labels_to_strings(y)
    subject_ids = convert_to_strings("" if subject is None else subject)
    if (model_input or subject is None) and subject_ids.ndim == 0:
        subject_ids = np.full(len(signals), subject_ids)
    subject_ids = subject_ids.reshape(-1)
    if options.labels:
        from blocknas.data.label_files import SubjectLabelTable

        label_table = SubjectLabelTable(options.labels, options)
        unique_ids, codes = np.unique(subject_ids, return_inverse=True)
        labels = np.array([label_table.get_label(subject_id) for subject_id in unique_ids.tolist()])[codes]
        class_names = None
    for name, values in (("y", labels), ("subject", subject_ids)):
        if values is not None and len(values) != len(signals):
            raise BlocknasError(f"X has {len(signals)} windows, but {name} has {len(values)} entries.")
    if options.channels and len(options.channels) != signals.shape[1]:
        raise BlocknasError(f"X has {signals.shape[1]} channels, but {len(options.channels)} are named.")

    import_log = ImportLog()
    indices_by_subject = _group_by_subject(subject_ids, options, import_log)

    source = DataSource(
        "arrays",
        options.channels,
        options.rate,
        subject_count=len(indices_by_subject),
        subjects=_iter_subjects(signals, labels, indices_by_subject, by_chunk=bool(model_input)),
        class_names={} if class_names is None or labels is None else _map_labels_to_names(labels, class_names),
        options=options,
        import_log=import_log,
    )
    return preprocess_source(source, signals.shape[1], units)


def _iter_subjects(
    signals: Array, labels: Array | None, indices_by_subject: dict[str, Array], by_chunk: bool
) -> Iterator[SubjectData]:
    """Yield each subject whole or, with `by_chunk`, as consecutive chunks."""
    subject_ids = []
    index_groups = []
    for subject_id, indices in indices_by_subject.items():
        for rows in iter_chunk_slices(len(indices), signals[0].nbytes) if by_chunk else [slice(None)]:
            subject_ids.append(subject_id)
            index_groups.append(indices[rows])
    # Unlike a loop variable, `next` keeps no reference to signals that have been yielded.
    signal_groups = iter_row_groups(signals, index_groups)
    for subject_id, indices in zip(subject_ids, index_groups, strict=True):
        yield SubjectData(subject_id, next(signal_groups), None if labels is None else labels[indices], indices)


def convert_to_strings(values: ArrayLike) -> Array:
    """Convert labels or ids to strings: 1.0 becomes "1", and None, NaN, infinity and masked entries become ""."""
    array = np.asarray(fill_masked_values(values, None))
    if array.dtype.kind == "O":
        return np.array([_convert_object_to_string(value) for value in array.ravel()], str).reshape(array.shape)
    if array.dtype.kind == "f":
        is_finite = np.isfinite(array)
        is_integer = is_finite & (array == array.round()) & (np.abs(array, dtype=float) < 2.0**63)
        integers = np.where(is_integer, array, 0).astype(np.int64)
        strings = np.where(is_integer, integers.astype(str), array.astype(str))
        return np.where(is_finite, strings, "")
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)


def convert_labels_to_strings(y: ArrayLike, source_name: str = "y") -> Array:
    """Return one string per window. One-hot rows become class indices."""
    labels = np.asarray(fill_masked_values(y, None))
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == labels.shape[1] - 1)
        is_missing = (convert_to_strings(labels) == "").any(1) if labels.dtype.kind in "Of" else False
        is_valid = is_one_hot | is_missing
        if not is_valid.all():
            raise BlocknasError(f"{source_name} has shape {labels.shape}, but row {is_valid.argmin()} is not one-hot.")
        labels = np.where(is_one_hot, (labels == 1).argmax(1), np.nan)
    return convert_to_strings(labels).reshape(-1)


def _convert_object_to_string(value: Any) -> str:
    if value is None:
        return ""
    return str(convert_to_strings(value) if isinstance(value, float | np.floating | bytes) else value)


def _group_by_subject(subject_ids: Array, options: ImportOptions, import_log: ImportLog) -> dict[str, Array]:
    unique_ids, codes = np.unique(subject_ids, return_inverse=True)
    raw_ids = unique_ids.tolist()
    is_missing = get_missing_mask([normalize_text(raw_id) for raw_id in raw_ids])
    if any(is_missing) and not options.model_input:
        raise BlocknasError(f"The subject is missing (NaN) for window {np.array(is_missing)[codes].argmax()}.")
    resolved_ids = resolve_subject_ids(raw_ids, options, import_log, "`subject`")
    return group_indices_by_value(np.array([resolved_ids[raw_id] for raw_id in raw_ids])[codes])


def _map_labels_to_names(labels: Array, class_names: ArrayLike) -> dict[str, str]:
    """The names apply if the labels are 0-based indices into them, or exactly all 1-based ones (MATLAB, R)."""
    names = convert_to_strings(class_names).reshape(-1).tolist()
    distinct_labels = set(np.unique(labels).tolist()) - {""}
    zero_based = {str(index): name for index, name in enumerate(names)}
    if distinct_labels <= set(zero_based):
        return zero_based
    one_based = {str(index): name for index, name in enumerate(names, 1)}
    return one_based if distinct_labels == set(one_based) else {}


def _resolve_rate(path: Path, stored_rate: Array, requested_rate_hz: float | None) -> float:
    """Return the rate in the file. --rate must agree with it, and replaces it only if it is invalid."""
    is_valid = stored_rate.size == 1 and stored_rate.dtype.kind in "iuf" and 0 < stored_rate.item() < np.inf
    if not is_valid:
        if not requested_rate_hz:
            raise BlocknasError(f"sampling_rate_hz in {path} must be one positive number. Give it with --rate.")
        return requested_rate_hz
    rate_hz = float(stored_rate.item())
    if requested_rate_hz and not math.isclose(requested_rate_hz, rate_hz, rel_tol=0.005):
        raise BlocknasError(
            f"{path} has {rate_hz:g} Hz, not the {requested_rate_hz:g} of --rate. --resample changes the rate."
        )
    return rate_hz
