"""Converting MNE's `Raw` and `Epochs` to recordings. Values keep MNE's units, so EEG is in volts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from blocknas.config.host_resources import check_available_memory
from blocknas.data.channels import select_channel_names
from blocknas.data.import_log import ImportLog
from blocknas.data.labels import get_missing_mask
from blocknas.data.mne_io.annotations import convert_annotations
from blocknas.data.mne_io.edf import get_unscaled_units
from blocknas.data.options import EpochBaseline, ImportOptions, is_disabled
from blocknas.data.readers.arrays import convert_to_strings
from blocknas.data.source import Array, find_name_index, group_indices_by_value
from blocknas.data.triggers import is_trigger_channel
from blocknas.data.units import parse_unit
from blocknas.data.windowing.recording import Recording, make_unread_sensor
from blocknas.errors import BlocknasError, format_list

_UNIT_BY_FIFF_CODE = {107: "V", 112: "T", 201: "T/m", 110: "S", 114: "°C", 6: "mol/l"}
# MNE's baseline correction leaves channels of these types as they are.
_TYPES_WITHOUT_BASELINE = (
    "misc",
    "stim",
    "resp",
    "temperature",
    "gsr",
    "eyegaze",
    "pupil",
    "chpi",
    "syst",
    "ias",
    "exci",
)


@dataclass(frozen=True)
class ChannelMetadata:
    """What a header or a sidecar file says about the channels, beyond what MNE reports."""

    units: Mapping[str, str] = field(default_factory=dict)
    rates_hz: Mapping[str, float] = field(default_factory=dict)
    triggers: Collection[str] = ()
    bads: Collection[str] = ()


class ChannelSelection(NamedTuple):
    signals: list[str]
    triggers: list[str]


def select_channels(
    data: Any, metadata: ChannelMetadata, options: ImportOptions, import_log: ImportLog
) -> ChannelSelection:
    """Return the channels to read. A trigger channel is a signal only if --channels, or the model, names it."""
    triggers = [
        name
        for name, channel_type in zip(data.ch_names, data.get_channel_types(), strict=True)
        if channel_type == "stim" or name in metadata.triggers or is_trigger_channel(name, options)
    ]
    selected = select_channel_names(data.ch_names, options)
    signals = [name for name in selected if options.requested_channels or name not in triggers]
    for name in signals:
        if name in data.info["bads"] or name in metadata.bads:
            import_log.add_message(
                f"Channel {name} is marked bad in some recordings, and is kept; --exclude leaves it out."
            )
    return ChannelSelection(signals, triggers)


def get_units(data: Any) -> dict[str, str]:
    """Return the units that MNE reports, of the channels that have one."""
    units = {channel["ch_name"]: _UNIT_BY_FIFF_CODE.get(int(channel["unit"])) for channel in data.info["chs"]}
    return {name: unit for name, unit in units.items() if unit}


def _resolve_raw_units(raw: Any, metadata: ChannelMetadata) -> tuple[dict[str, str], dict[str, float]]:
    """Return the units, and the factors that convert the voltages whose spelling MNE does not know."""
    units = get_units(raw)
    unscaled_units = {}
    if type(raw).__name__ in ("RawEDF", "RawBDF"):
        unscaled_units = get_unscaled_units(raw)
        # MNE reports every channel of these formats in volts, even one that it has not converted.
        units |= {name: raw._orig_units.get(name, "").replace("n/a", "") for name in unscaled_units}
    elif type(raw).__name__ == "RawBrainVision":
        names = [channel["ch_name"] for channel in raw.info["chs"] if channel["range"] == 1]
        unscaled_units = {name: raw._orig_units.get(name, "") for name in names}
    factors = {}
    for name, text in unscaled_units.items():
        if text in ("", "n/a"):
            text = metadata.units.get(name, "")
        unit = parse_unit(text)
        if unit and unit.base == "V":
            units[name] = "V"
            factors[name] = unit.factor
        elif unit:
            units[name] = units.get(name) or text
    return {name: unit for name, unit in units.items() if unit}, factors


def _read_signals(raw: Any, channels: list[str], factors: Mapping[str, float]) -> Array:
    signals = raw.get_data([raw.ch_names.index(name) for name in channels], verbose="error")
    is_bdf = type(raw).__name__ == "RawBDF"
    for values, name in zip(signals, channels, strict=True):
        if is_bdf and raw.get_channel_types([raw.ch_names.index(name)]) == ["stim"]:
            values %= 2**16  # BioSemi stores the device status in the upper bits
        elif factors.get(name, 1) != 1:
            values *= factors[name]
    return np.asarray(signals)


def convert_raw(
    raw: Any,
    source_name: str,
    options: ImportOptions,
    import_log: ImportLog,
    metadata: ChannelMetadata,
    open_channels: Callable[[list[str]], Any] | None = None,
) -> list[Recording]:
    """Return the sensors of `raw`. `open_channels` opens those that have another rate in `metadata`, at that rate."""
    selection = select_channels(raw, metadata, options, import_log)
    names = [name for name in raw.ch_names if name in selection.signals or name in selection.triggers]
    check_available_memory(source_name, 16.0 * len(names) * raw.n_times)
    units, factors = _resolve_raw_units(raw, metadata)
    rate_by_name = {name: metadata.rates_hz.get(name, float(raw.info["sfreq"])) for name in raw.ch_names}
    start = raw.info["meas_date"]
    shared_fields: dict[str, Any] = {
        "events": convert_annotations(raw.annotations, raw.first_time),
        "trigger_channels": selection.triggers,
        "clock_time": start.timestamp() + raw.first_time if start else None,
    }
    recording_by_rate = {}
    for rate_hz in {rate_by_name[name] for name in names}:
        channels = [name for name in names if rate_by_name[name] == rate_hz]
        part = open_channels(channels) if open_channels and rate_hz != raw.info["sfreq"] else raw
        signals = _read_signals(part, channels, factors)
        recording_by_rate[rate_hz] = Recording(source_name, channels, signals, rate_hz, units, **shared_fields)

    # One sensor per sequence of channels with one rate keeps the channels in the order of the file.
    sensors = []
    for rate_hz, sequence in itertools.groupby(names, rate_by_name.__getitem__):
        recording = recording_by_rate[rate_hz]
        sensors.append(recording.pick_channels([recording.channels.index(name) for name in sequence]))
    unread_names = defaultdict(list)
    for name in raw.ch_names:
        if name not in names:
            unread_names[rate_by_name[name]].append(name)
    return sensors + [make_unread_sensor(source_name, unread_names[rate_hz], rate_hz) for rate_hz in unread_names]


def get_metadata_columns(epochs: Any) -> list[str]:
    return [] if epochs.metadata is None else [str(name) for name in epochs.metadata.columns]


def read_metadata_column(epochs: Any, name: str) -> Array | None:
    """Return the column as strings, or None if the epochs' metadata lacks it."""
    index = find_name_index(name, get_metadata_columns(epochs))
    return None if index is None else convert_to_strings(epochs.metadata.iloc[:, index].to_numpy())


def read_epoch_subjects(epochs: Any, column: str | None) -> Array | None:
    """Return each epoch's subject from `column` of the metadata, by default from one that is named like a subject."""
    if epochs.metadata is None or is_disabled(column):
        return None
    if column:
        return read_metadata_column(epochs, column)
    from blocknas.data.tables.columns import ROLE_PATTERNS  # imported lazily, since it loads pyarrow

    names = [name for name in get_metadata_columns(epochs) if re.fullmatch(ROLE_PATTERNS["subject"], name.lower())]
    return read_metadata_column(epochs, min(names, key=lambda name: name.lower() != "subject")) if names else None


def get_epoch_labels(epochs: Any, options: ImportOptions) -> Array:
    """Return the metadata column of --label, or else the event names."""
    if options.label and not options.labels:
        labels = read_metadata_column(epochs, options.label)
        if labels is not None:
            return labels
        if options.model_input is None:
            columns = format_list(get_metadata_columns(epochs)) or "no columns"
            raise BlocknasError(f"--label: the epochs' metadata has only {columns}.")
    name_by_code = {code: name for name, code in epochs.event_id.items()}
    return np.array([name_by_code[code] for code in epochs.events[:, 2]], str)


def get_event_times(epochs: Any) -> Array:
    """`epochs.events` counts samples at the rate of the original recording, even after resampling."""
    raw_rate_hz = float(np.ravel(getattr(epochs, "_raw_sfreq", epochs.info["sfreq"]))[0])
    return np.asarray(epochs.events[:, 0] / raw_rate_hz)


def get_epoch_baseline(epochs: Any) -> EpochBaseline | None:
    if epochs.baseline is None:
        return None
    channel_types = zip(epochs.ch_names, epochs.get_channel_types(), strict=True)
    channels = [name for name, channel_type in channel_types if channel_type not in _TYPES_WITHOUT_BASELINE]
    return EpochBaseline(start=epochs.baseline[0], end=epochs.baseline[1], channels=channels)


def log_dropped_epochs(epochs: Any, import_log: ImportLog) -> None:
    """Count the epochs that MNE rejected. `IGNORED` marks an event that was never selected."""
    count = sum(bool(reasons) and "IGNORED" not in reasons for reasons in epochs.drop_log)
    import_log.add_skipped_count(count, "epoch", "already dropped by MNE (see `drop_log`)")


def convert_epochs(
    epochs: Any, source_name: str, options: ImportOptions, import_log: ImportLog, metadata: ChannelMetadata
) -> list[list[Recording]]:
    """Return the sensors of each subject in the metadata. The epochs are concatenated, with a gap after each."""
    selection = select_channels(epochs, metadata, options, import_log)
    channels = selection.signals or epochs.ch_names
    rate_hz = float(epochs.info["sfreq"])
    windows = epochs.get_data([epochs.ch_names.index(name) for name in channels], verbose="error")
    log_dropped_epochs(epochs, import_log)
    epoch_length = windows.shape[2]
    label_names, label_codes = np.unique(get_epoch_labels(epochs, options), return_inverse=True)
    subjects = read_epoch_subjects(epochs, options.subject)
    indices_by_subject: dict[Any, Any] = {None: slice(None)}
    if subjects is not None and len(subjects):
        indices_by_subject = group_indices_by_value(subjects)
        if any(get_missing_mask(list(indices_by_subject))) and not options.model_input:
            raise BlocknasError(f"{source_name}: the subject is missing (NaN) in the metadata of some epochs.")
    unread_sensor = make_unread_sensor(source_name, [name for name in epochs.ch_names if name not in channels], rate_hz)
    recordings = []
    for subject, indices in indices_by_subject.items():
        codes = label_codes[indices]
        recording = Recording(
            source_name,
            channels,
            windows[indices].swapaxes(0, 1).reshape(len(channels), -1),
            rate_hz,
            get_units(epochs),
            subject,
            timestamps=np.add.outer(get_event_times(epochs)[indices], epochs.times).ravel(),
            gap_indices=epoch_length * np.arange(1, len(codes)),
            label_names=label_names.tolist(),
            label_codes=np.repeat(codes, epoch_length),
            trigger_channels=selection.triggers,
            epoch_length=epoch_length,
            epoch_start=float(epochs.tmin),
            epoch_baseline=get_epoch_baseline(epochs),
        )
        recordings.append([recording, unread_sensor])
    return recordings
