"""What MNE does not report of an EDF or BDF file: each channel's rate and unit, missing records, and gaps."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

from blocknas.data.labels import decode_text
from blocknas.data.mne_io.annotations import convert_annotations
from blocknas.data.readers import import_optional_dependency, wrap_read_errors
from blocknas.data.windowing.recording import Event
from blocknas.errors import BlocknasError

EDF_SUFFIXES = (".edf", ".bdf")
# Every byte is valid Latin-1, so annotations are read as that and then decoded by `repair_encoding`.
_ANNOTATION_ENCODING = "latin1"


class EdfSignal(NamedTuple):
    label: str
    unit: str
    physical_max: float
    samples_per_record: int

    @property
    def holds_annotations(self) -> bool:
        return self.label in ("EDF Annotations", "BDF Annotations")


def _parse_number(text: str) -> float:
    return float(text.partition("\0")[0].replace(",", "."))


@dataclass(frozen=True)
class EdfHeader:
    path: Path
    fixed_part: str  # the first 256 bytes
    signals: list[EdfSignal]

    @classmethod
    def read(cls, path: Path) -> "EdfHeader":
        with wrap_read_errors(path, "an EDF or BDF file"), path.open("rb") as stream:
            fixed_part = stream.read(256).decode("latin-1")
            count = int(_parse_number(fixed_part[252:]))
            signal_part = stream.read(256 * count)

            def get_field(offset: int, width: int, index: int) -> str:
                """The signal headers are stored field by field. `offset` is the total width of the earlier fields."""
                start = offset * count + width * index
                return signal_part[start : start + width].strip().decode("latin-1")

            signals = []
            for index in range(count):
                physical_max = _parse_number(get_field(112, 8, index))
                sample_count = int(_parse_number(get_field(216, 8, index)))
                signals.append(EdfSignal(get_field(0, 16, index), get_field(96, 8, index), physical_max, sample_count))
        return cls(path, fixed_part, signals)

    @property
    def data_signals(self) -> list[EdfSignal]:
        return [signal for signal in self.signals if not signal.holds_annotations]

    @property
    def record_seconds(self) -> float:
        return _parse_number(self.fixed_part[244:252]) or 1.0

    @property
    def _is_bdf(self) -> bool:
        return self.path.suffix.lower() == ".bdf"

    def _count_bytes(self, signals: list[EdfSignal]) -> int:
        return (3 if self._is_bdf else 2) * sum(signal.samples_per_record for signal in signals)

    def is_truncated(self) -> bool:
        """A recording that was not closed has a record count of -1, and all its complete records are valid."""
        record_count = _parse_number(self.fixed_part[236:244])
        expected_size = 256 * (1 + len(self.signals)) + record_count * self._count_bytes(self.signals)
        return self.path.stat().st_size < expected_size

    def has_gaps(self) -> bool:
        """Each data record of an EDF+D file has its own onset. MNE ignores the onsets and concatenates the records."""
        if self.fixed_part[195:197] != "+D":
            return False
        leading_signals = itertools.takewhile(lambda signal: not signal.holds_annotations, self.signals)
        annotation_offset = self._count_bytes(list(leading_signals))
        record_bytes = self._count_bytes(self.signals)
        with self.path.open("rb") as stream:
            stream.seek(256 * (1 + len(self.signals)))
            records = iter(lambda: stream.read(record_bytes), b"")
            complete_records = (record for record in records if len(record) == record_bytes)
            onsets = [float(record[annotation_offset:].partition(b"\x14")[0]) for record in complete_records]
        return any(abs(onset - previous - self.record_seconds) > 1e-3 for previous, onset in itertools.pairwise(onsets))

    def open_raw(self, channels: list[str] | None = None) -> Any:
        """Open `channels`, by default all, as MNE's `Raw` at the highest of their rates."""
        import mne

        # MNE truncates a trigger channel's scaled values in EDF, and skips the scaling in BDF. That suits only the
        # bit field of BioSemi's status channel.
        has_status_bits = any(signal.label == "Status" and signal.physical_max > 2**16 for signal in self.signals)
        return mne.io.read_raw(
            self.path,
            include=channels,
            exclude_after_unique=True,
            stim_channel="Status" if self._is_bdf and has_status_bits else None,
            encoding=_ANNOTATION_ENCODING,
        )


def repair_encoding(events: list[Event]) -> list[Event]:
    """Decode the labels of a file that `EdfHeader.open_raw` opened. They should be UTF-8, but are often Latin-1."""
    label_by_text = {text: decode_text(text.encode(_ANNOTATION_ENCODING)) for text in {event.label for event in events}}
    return [Event(onset, duration, label_by_text[text]) for onset, duration, text in events]


def get_unscaled_units(raw: Any) -> dict[str, str]:
    """Return the header's unit of each channel of MNE's `RawEDF` or `RawBDF` that MNE has not converted to volts."""
    extras = raw._raw_extras[0]
    path = raw.filenames[0]
    signals = EdfHeader.read(Path(path)).signals if path and Path(path).exists() else None
    units = {}
    for name, index in zip(raw.ch_names, raw._read_picks[0], strict=True):
        is_from_file = index < len(extras["sel"])
        if is_from_file and extras["units"][index] == 1:
            units[name] = signals[extras["sel"][index]].unit if signals else raw._orig_units.get(name, "")
    return units


def read_annotation_file(path: Path) -> tuple[list[Event], float | None]:
    """Return the events of an EDF+ file without signals, and the Unix time from which they count if it states one."""
    mne = import_optional_dependency("mne", "eeg", path)
    header = EdfHeader.read(path)
    if header.data_signals:
        raise BlocknasError(f"--events takes an EDF+ file that holds only annotations, and {path} has signals.")
    if header.is_truncated():
        raise BlocknasError(f"{path} is truncated. Download it again.")
    with wrap_read_errors(path, "an EDF+ file"):
        annotations = mne.read_annotations(path, encoding=_ANNOTATION_ENCODING)
    events = repair_encoding(convert_annotations(annotations, 0))
    try:
        start = datetime.strptime(header.fixed_part[168:184], "%d.%m.%y%H.%M.%S").replace(tzinfo=UTC)
    except ValueError:
        return events, None
    is_placeholder = start.time() == time(0)
    return events, None if is_placeholder else start.timestamp()
