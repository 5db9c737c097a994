"""Opening MNE's `Raw` and `Epochs` objects that are in memory."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.mne_io.conversion import (
    ChannelMetadata,
    convert_raw,
    get_epoch_baseline,
    get_epoch_labels,
    get_event_times,
    get_units,
    log_dropped_epochs,
    read_epoch_subjects,
    read_metadata_column,
    select_channels,
)
from blocknas.data.options import ImportOptions
from blocknas.data.readers.arrays import convert_to_strings, create_source_from_arrays
from blocknas.data.source import Array, DataSource, find_name_index
from blocknas.data.window_arrays import fill_masked_values
from blocknas.data.windowing.epoch_timing import check_same_start, find_window_in_epoch, is_event_locked, is_same_start
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles, assign_subject_ids
from blocknas.errors import BlocknasError, format_list


class EpochWindows(NamedTuple):
    windows: list[Array]  # per Epochs object: epochs × channels × samples
    channels: list[str]
    rate_hz: float
    units: dict[str, str]
    start: float  # the seconds from the event to the first sample


def _is_mne_instance(data: object, class_name: str) -> bool:
    """`isinstance` without importing MNE, which is already loaded if `data` is one of its objects."""
    return "mne" in sys.modules and any(base.__name__ == class_name for base in type(data).__mro__)


def _is_raw(data: object) -> bool:
    return _is_mne_instance(data, "BaseRaw")


def is_epochs(data: object) -> bool:
    return _is_mne_instance(data, "BaseEpochs")


def is_mne_data(data: object) -> bool:
    """Whether `data` is a `Raw` or `Epochs` object, or a list, tuple or mapping whose first item is."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return len(data) > 0 and is_mne_data(data[0])
    return _is_raw(data) or is_epochs(data)


def _flatten_subject_mapping(objects_by_subject: Mapping[Any, Any]) -> tuple[list[Any], list[Any]]:
    """Return all objects and the subject of each."""
    objects: list[Any] = []
    subjects: list[Any] = []
    for subject, value in objects_by_subject.items():
        subject_objects = value if isinstance(value, list | tuple) else [value]
        objects.extend(subject_objects)
        subjects.extend(subject for _ in subject_objects)
    return objects, subjects


def create_source_from_mne(data: Any, y: Any, subject: Any, options: ImportOptions) -> DataSource:
    """Open one MNE object, a list of them, or a mapping from each subject to one or several.

    `y` and `subject` have one entry per object or one per epoch. A single `subject` applies to all objects, unless
    it names a column of the epochs' metadata.
    """
    if isinstance(data, Mapping):
        data, subject = _flatten_subject_mapping(data)
    objects = list(data) if isinstance(data, list | tuple) else [data]
    if len(set(map(_is_raw, objects))) > 1 or not all(map(is_mne_data, objects)):
        raise BlocknasError("Give either Raw or Epochs objects, not a mixture.")
    if _is_raw(objects[0]):
        return _create_source_from_raws(objects, y, _resolve_subjects(objects, subject, options), options)
    return _create_source_from_epochs(objects, y, subject, options)


def _resolve_subjects(objects: list[Any], subject: Any, options: ImportOptions) -> list[Any]:
    """Return one entry per object or one per epoch. A string may name a column of the epochs' metadata."""
    if subject is not None and not np.isscalar(subject):
        return list(subject)
    subjects = []
    for mne_object in objects:
        ids = None
        if is_epochs(mne_object) and subject is None:
            ids = read_epoch_subjects(mne_object, None)
        elif is_epochs(mne_object):
            ids = read_metadata_column(mne_object, str(subject))
        default_id = (mne_object.info["subject_info"] or {}).get("his_id") if subject is None else subject
        subjects.append(default_id if ids is None else ids)
    if all(subject_id is not None for subject_id in subjects):
        return subjects
    if not options.model_input:
        raise BlocknasError("MNE objects need their subjects: give `subject`, or a dict from subjects to objects.")
    return [""] * len(objects)


def _create_source_from_raws(raws: list[Any], y: Any, subjects: list[Any], options: ImportOptions) -> DataSource:
    if len(subjects) != len(raws) or (y is not None and len(y) != len(raws)):
        raise BlocknasError(f"There are {len(raws)} Raw objects. `subject` and `y` need one entry for each.")
    import_log = ImportLog()
    labels = None if y is None else convert_to_strings(y).tolist()
    file_groups = []
    for index, raw in enumerate(raws):
        name = Path(raw.filenames[0]).name if raw.filenames and raw.filenames[0] else f"Raw {index}"
        fields = {"index": str(index)}
        if labels is not None:
            fields["label"] = labels[index]
        file_groups.append(RecordingFiles(name, pattern_fields=fields))
    assign_subject_ids(file_groups, convert_to_strings(subjects).tolist(), options, import_log, "`subject`")

    def load_recordings(file_group: RecordingFiles) -> list[list[Recording]]:
        raw = raws[int(file_group.pattern_fields["index"])]
        return [convert_raw(raw, file_group.name, options, import_log, ChannelMetadata())]

    return create_windowed_source("eeg", file_groups, load_recordings, options, import_log)


def _crop_to_model_window(windows: Array, epochs: Any, source_name: str, options: ImportOptions) -> Array:
    """Return the part of `windows` that has the position of the model's windows relative to the event."""
    model_input = options.model_input
    start = options.window_start
    if model_input is None or start is None:
        return windows
    rate_hz = epochs.info["sfreq"]
    length = round(model_input.stored_length * rate_hz / (options.resample or model_input.rate_hz or rate_hz))
    # A model with `crop.length` also takes just the end of a window.
    if is_same_start(epochs.tmin + windows.shape[2] / rate_hz, start + length / rate_hz, rate_hz):
        return windows[:, :, -length:]
    index = find_window_in_epoch(epochs.tmin, windows.shape[2], start, length, rate_hz, source_name)
    return windows[:, :, index : index + length]


def read_epochs(epoch_sets: list[Any], options: ImportOptions, import_log: ImportLog) -> EpochWindows:
    """Read the signal channels of each of `epoch_sets`, in the order of the first or of `options.channels`.

    MNE drops the rejected epochs of an object that is not yet loaded only now.
    """
    first = epoch_sets[0]
    # --exclude is applied later, as it is to arrays.
    selection = select_channels(first, ChannelMetadata(), options.model_copy(update={"exclude": []}), import_log)
    channels = selection.signals
    if options.model_input:
        channels = [name for name in first.ch_names if name in channels or name not in selection.triggers]
    elif options.channels:
        channels = options.channels
    for name in selection.triggers:
        if name not in channels:
            import_log.add_skipped_item("channel", name, "holds triggers")
    if not channels:
        raise BlocknasError(f"The epochs have no signal channel, only {format_list(first.ch_names)}.")
    rate_hz = float(first.info["sfreq"])
    expected_rate_hz = options.rate or rate_hz
    expected_length = len(first.times)
    windows = []
    for index, epochs in enumerate(epoch_sets):
        picks = [find_name_index(name, epochs.ch_names) for name in channels]
        missing_channels = [name for name, pick in zip(channels, picks, strict=True) if pick is None]
        if missing_channels:
            raise BlocknasError(f"Epochs {index} lack channel {format_list(missing_channels)}. Choose with `channels`.")
        if epochs.info["sfreq"] != expected_rate_hz or len(epochs.times) != expected_length:
            raise BlocknasError(
                f"Epochs {index} have another rate or length than the first, or than `rate`: {len(epochs.times)} "
                f"samples at {epochs.info['sfreq']:g} Hz, where {expected_length} at {expected_rate_hz:g} Hz are "
                "expected."
            )
        check_same_start(epochs.tmin, f"Epochs {index}", first.tmin, "the first", rate_hz)
        windows.append(_crop_to_model_window(epochs.get_data(picks, verbose="error"), epochs, "The data", options))
    units = {name: unit for name, unit in get_units(first).items() if find_name_index(name, channels) is not None}
    return EpochWindows(windows, channels, rate_hz, units, float(first.tmin))


def _broadcast_to_epochs(values: Any, kept_masks: list[Array]) -> Any:
    """Return one entry per epoch. `values` may have one per `Epochs` object, or one per epoch before rejection."""

    def drop_rejected(entries: Any, is_kept: Array) -> Any:
        return np.asarray(entries)[is_kept] if np.shape(entries)[:1] == is_kept.shape else entries

    values = fill_masked_values(values, None)
    if len(values) != len(kept_masks):
        return drop_rejected(values, np.concatenate(kept_masks))
    parts = [
        np.broadcast_to(convert_to_strings(drop_rejected(value, is_kept)), is_kept.sum())
        for value, is_kept in zip(values, kept_masks, strict=True)
    ]
    return np.concatenate(parts)


def _check_one_subject_per_object(epoch_sets: list[Any], subjects: list[Any]) -> None:
    for index, (epochs, subject) in enumerate(zip(epoch_sets, subjects, strict=True)):
        metadata_ids = read_epoch_subjects(epochs, None)
        if np.isscalar(subject) and metadata_ids is not None and len(set(metadata_ids.tolist())) > 1:
            raise BlocknasError(
                f"Epochs {index} are given as subject {subject!s}, but their metadata names several: "
                f"{format_list(np.unique(metadata_ids), 4)}. Pass them as a list, without `subject`."
            )


def _create_source_from_epochs(epoch_sets: list[Any], y: Any, subject: Any, options: ImportOptions) -> DataSource:
    import_log = ImportLog()
    selections = [epochs.selection.copy() for epochs in epoch_sets]
    windows, channels, rate_hz, units, start = read_epochs(epoch_sets, options, import_log)
    kept_masks = []
    for selection, epochs in zip(selections, epoch_sets, strict=True):
        kept_masks.append(np.isin(selection, epochs.selection))
        log_dropped_epochs(epochs, import_log)
    subjects = _resolve_subjects(epoch_sets, subject, options)
    if len(subjects) == len(epoch_sets) and not options.model_input:
        _check_one_subject_per_object(epoch_sets, subjects)
    if y is None:
        labels = np.concatenate([get_epoch_labels(epochs, options) for epochs in epoch_sets])
    else:
        labels = _broadcast_to_epochs(y, kept_masks)
    subject_ids = _broadcast_to_epochs(subjects, kept_masks)
    is_locked = is_event_locked(start, get_event_times(epoch_sets[0]), windows[0].shape[2], rate_hz)
    options = options.model_copy(update={"channels": channels, "rate": rate_hz, "axes": "channels-first"})
    options = options.copy_with_metadata(
        epoch_start=start, windows_per_epoch=1 if is_locked else None, epoch_baseline=get_epoch_baseline(epoch_sets[0])
    )
    source = create_source_from_arrays(np.concatenate(windows), labels, subject_ids, options, units=units)
    source.format = "eeg"
    for message in import_log.format_messages():
        source.import_log.add_message(message)
    return source
