"""The continuous recording that readers pass to the `Windower`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from blocknas.data.options import EpochBaseline
from blocknas.data.source import Array
from blocknas.data.windowing.sampling_info import SamplingInfo


class Event(NamedTuple):
    onset: float  # seconds from the recording's start
    duration: float
    label: str


@dataclass(frozen=True)
class Recording:
    source_name: str  # identifies the recording in messages
    channels: list[str]
    signals: Array  # channels × samples
    rate_hz: float | None
    units: dict[str, str] = field(default_factory=dict)
    subject: str | None = None  # set if the file's content identifies the subject
    timestamps: Array | None = None  # per sample, in seconds if the rate is known; None if uniform from `start_time`
    sampling_info: SamplingInfo | None = None  # set if the timestamps were read from the file
    start_time: float = 0.0
    time_origin: float = 0.0  # event onsets are relative to this time
    gap_indices: Sequence[int] | Array = ()  # the first sample after each gap
    label_names: Sequence[str] = ()
    label_codes: Array | None = None  # per sample, an index into `label_names`
    events: Sequence[Event] = ()  # a reader gives all annotations of the file, which `events.py` interprets
    listed_events: Sequence[Event] = ()  # from a separate file, such as BIDS's events.tsv; they replace `events`
    trigger_channels: Sequence[str] = ()  # the channels to which the format gives that type
    clock_time: float | None = None  # the Unix time of the start, if the file states it
    bad_spans: Sequence[Event] = ()  # spans that no window may overlap
    row_numbers: Array | None = None  # per sample, the table's data row
    epoch_length: int | None = None  # in samples; set if the file is already cut into epochs
    epoch_start: float = 0.0  # the seconds from an epoch's event to its first sample
    epoch_baseline: EpochBaseline | None = None

    def __len__(self) -> int:
        return int(self.signals.shape[1])

    def get_sample_times(self, sample_indices: Array) -> Array:
        if self.timestamps is not None:
            return np.asarray(self.timestamps[sample_indices])
        return np.asarray(self.start_time + sample_indices / (self.rate_hz or np.nan))

    def get_sample_indices(self, onsets: Array) -> Array:
        """Return the sample nearest to each onset, extrapolated beyond both ends. In a gap, the sample after it."""
        assert self.rate_hz
        times = onsets + self.time_origin
        if self.timestamps is None:
            indices = np.rint((times - self.start_time) * self.rate_hz)
        else:
            clipped_times = np.clip(times, self.timestamps[0], self.timestamps[-1])
            extrapolated_samples = np.rint((times - clipped_times) * self.rate_hz)
            indices = np.searchsorted(self.timestamps, clipped_times - 0.5 / self.rate_hz) + extrapolated_samples
        return np.asarray(np.clip(indices, -(2**40), 2**40), np.int64)

    def iter_segments(self) -> Iterator[slice]:
        """Yield the sample range of each gap-free segment."""
        boundaries = [0, *map(int, self.gap_indices), len(self)]
        for start, stop in itertools.pairwise(boundaries):
            yield slice(start, stop)

    def pick_channels(self, channel_indices: Sequence[int]) -> "Recording":
        indices = list(channel_indices)
        if indices == list(range(len(self.channels))):
            return self
        if indices and indices == list(range(indices[0], indices[-1] + 1)):
            signals = self.signals[indices[0] : indices[-1] + 1]  # a view
        else:
            signals = self.signals[indices]
        return replace(self, channels=[self.channels[index] for index in indices], signals=signals)


def make_unread_sensor(source_name: str, channels: list[str], rate_hz: float | None) -> Recording:
    """Describe channels that are not selected, so that messages can name them although they were not read."""
    return Recording(source_name, channels, np.empty((len(channels), 0)), rate_hz)
