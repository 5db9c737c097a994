"""Recognising trigger channels, which hold labels and are never signals, and decoding their events."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, find_name_index
from blocknas.data.windowing.recording import Event, Recording
from blocknas.errors import BlocknasError, format_list

_NAME_PATTERN = re.compile(
    r".*(?<![a-z])(trig(ger)?s?|trg)(?![a-z]).*"
    r"|((sti|stim|stimulus|status|trig|trigger|marker|mrk|mkr|event|ttl|din|uppt)s?[ _.-]?)+"
    r"(ch(an(nel)?)?|codes?|line|in|index|value)?[ _.-]?\d*",
    re.IGNORECASE,
)
# MEG systems store each bit of the code in a channel of its own, and the whole code in one of these.
_SUM_CHANNELS = ("STI101", "STI 014")
_BIT_CHANNEL_PATTERN = re.compile(r"STI ?0(\d\d)")
_MAX_PULSE_SECONDS = 1.0
# In a channel that changes at more of its samples than this, the values are measurements.
_MAX_CHANGE_FRACTION = 0.6


def is_trigger_channel(name: str, options: ImportOptions) -> bool:
    """Whether `name` is a usual name for a trigger channel, or that of --trigger."""
    is_requested = options.trigger is not None and find_name_index(options.trigger, [name]) is not None
    return is_requested or bool(_NAME_PATTERN.fullmatch(name.strip()))


def find_trigger_channels(sensors: Sequence[Recording], options: ImportOptions) -> dict[str, Recording]:
    """Map each channel that has the type or the name of a trigger channel to its sensor."""
    typed_names = {name for sensor in sensors for name in sensor.trigger_channels}
    return {
        name: sensor
        for sensor in sensors
        for name in sensor.channels
        if name in typed_names or is_trigger_channel(name, options)
    }


def find_event_copies(sensor: Recording) -> list[str]:
    """Return the channels that step at the onsets of the sensor's events and nowhere else, whatever their names."""
    events = sensor.listed_events or sensor.events
    if len(events) < 4 or not sensor.rate_hz or not len(sensor):
        return []
    onset_indices = sensor.get_sample_indices(np.array([event.onset for event in events]))
    label_count = len({event.label for event in events})
    names = []
    for name, values in zip(sensor.channels, sensor.signals, strict=True):
        if len(np.unique(values[:: len(values) // 1000 + 1])) > label_count + 1:
            continue
        steps = np.flatnonzero(values[1:] != values[:-1]) + 1
        is_at_onset = np.isin(steps, np.add.outer(onset_indices, [-1, 0, 1]))
        # A pulse has a second step at its end.
        if is_at_onset.sum() >= max(3, 0.4 * len(steps)):
            names.append(name)
    return names


def _round_to_codes(values: Array) -> Array:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    # A format without channel types labels the codes as microvolts, which the reader has converted to volts.
    scale = 1e6 if np.ptp(values) < 0.5 else 1
    return np.asarray(np.rint(values * scale), np.int64)


def _find_idle_code(codes: Array, lengths: Array, rate_hz: float) -> int:
    """Return the level between pulses, given each run's code and length. It is 0 unless another dominates."""
    distinct_codes, inverse = np.unique(codes, return_inverse=True)
    longest_code = int(distinct_codes[np.bincount(inverse, lengths).argmax()])
    is_longest = codes == longest_code
    if is_longest.all():
        return longest_code
    is_dominant = lengths[is_longest].sum() > 0.6 * lengths.sum() and is_longest.sum() > (codes == 0).sum()
    has_pulses = np.median(lengths[~is_longest]) <= _MAX_PULSE_SECONDS * rate_hz
    return longest_code if is_dominant and has_pulses else 0


def _find_artifact_runs(codes: Array, lengths: Array, is_idle: Array, rate_hz: float) -> dict[str, Array]:
    """Flag, by reason, the runs of one code that no trigger started."""

    def shift(values: Array, count: int) -> Array:
        return np.roll(np.pad(values, 2), count)[2:-2]

    previous_codes = shift(codes, 1)
    next_codes = shift(codes, -1)
    is_between = (codes & ~(previous_codes | next_codes) == 0) & (previous_codes & next_codes & ~codes == 0)
    pulse_lengths = np.where(is_idle, 0, lengths)
    has_longer_neighbor = np.maximum(shift(pulse_lengths, 1), shift(pulse_lengths, -1)) > 1
    # The sequence idle, A, A | B, A or B, idle.
    is_remainder = (shift(pulse_lengths, 2) > 0) & ((codes | shift(codes, 2)) & ~previous_codes == 0)
    is_remainder &= shift(is_idle, -1) & ~shift(is_idle, 1) & (shift(lengths, 1) < _MAX_PULSE_SECONDS * rate_hz)
    is_stale = np.zeros(len(codes), bool)
    if len(codes) > 2 and is_idle[1] and codes[0] not in codes[1:]:
        is_stale[0] = lengths[0] > 2 * pulse_lengths[1:].max()
    return {
        "one sample in which the bits of a trigger are switching": (lengths == 1) & is_between & has_longer_neighbor,
        "the remainder of two overlapping triggers": is_remainder,
        "the trigger channel held the code before the recording began": is_stale,
    }


def _decode_channel(name: str, sample_codes: Array, sensor: Recording, import_log: ImportLog) -> list[Event]:
    """Return an event wherever the channel changes to a code other than its idle level."""
    assert sensor.rate_hz
    starts = np.flatnonzero(np.diff(sample_codes, prepend=sample_codes[0] - 1))
    if len(starts) > _MAX_CHANGE_FRACTION * len(sample_codes):
        import_log.add_message(f"Channel {name} changes at most of its samples, so it gives no events.")
        return []
    codes = sample_codes[starts]
    lengths = np.diff(starts, append=len(sample_codes))
    is_idle = (codes == 0) | (codes == _find_idle_code(codes, lengths, sensor.rate_hz))
    is_event = ~is_idle
    for reason, is_artifact in _find_artifact_runs(codes, lengths, is_idle, sensor.rate_hz).items():
        import_log.add_skipped_events(map(str, codes[is_event & is_artifact]), reason)
        is_event &= ~is_artifact
    onsets = sensor.get_sample_times(starts[is_event]) - sensor.time_origin
    return [Event(onset, 0, str(code)) for onset, code in zip(onsets.tolist(), codes[is_event].tolist(), strict=True)]


def _combine_bit_channels(codes_by_channel: Mapping[str, Array]) -> Array | None:
    """Return the codes that the channels spell together, or None unless they are several, each either on or off."""
    lengths = {len(codes) for codes in codes_by_channel.values()}
    if not 1 < len(codes_by_channel) < 63 or len(lengths) > 1:
        return None
    combined = np.zeros(lengths.pop(), np.int64)
    for index, (name, codes) in enumerate(codes_by_channel.items()):
        if not np.isin(codes, [0, codes.max()]).all():
            return None
        match = _BIT_CHANNEL_PATTERN.fullmatch(name)
        combined |= (codes != codes.min()).astype(np.int64) << (int(match[1]) - 1 if match else index)
    return combined


def read_trigger_events(sensors: Sequence[Recording], options: ImportOptions, import_log: ImportLog) -> list[Event]:
    """Return the events of the channel of --trigger, or else of the first trigger channel that has any."""
    sensor_by_channel = {
        name: sensor
        for name, sensor in find_trigger_channels(sensors, options).items()
        if sensor.rate_hz and len(sensor)
    }
    names = [name for name in _SUM_CHANNELS if name in sensor_by_channel]
    names += [name for name in sensor_by_channel if name not in names]
    if options.trigger:
        index = find_name_index(options.trigger, names)
        if index is None:
            channels = format_list((name for sensor in sensors for name in sensor.channels), 20)
            raise BlocknasError(f"--trigger: {sensors[0].source_name} has no {options.trigger!r}, only {channels}.")
        names = [names[index]]

    codes_by_channel = {}
    for name in names:
        sensor = sensor_by_channel[name]
        codes = _round_to_codes(sensor.signals[sensor.channels.index(name)])
        if name in _SUM_CHANNELS and np.ptp(codes):
            return _decode_channel(name, codes, sensor, import_log)
        if name not in _SUM_CHANNELS:
            codes_by_channel[name] = codes
    combined_codes = _combine_bit_channels(codes_by_channel)
    if combined_codes is not None:
        import_log.add_message(f"The channels {format_list(codes_by_channel, 4)} are read as the bits of one code.")
        return _decode_channel(names[-1], combined_codes, sensor_by_channel[names[-1]], import_log)

    events: list[Event] = []
    for name, codes in codes_by_channel.items():
        channel_events = _decode_channel(name, codes, sensor_by_channel[name], import_log)
        if events:
            reason = f"in a second trigger channel, which --trigger {name!r} would choose"
            import_log.add_skipped_events((event.label for event in channel_events), reason)
        events = events or channel_events
    return events
