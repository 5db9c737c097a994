"""One sensor's file of an Empatica E4 export: a start time, a rate, and then one row per sample."""

import itertools
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.readers import wrap_read_errors
from blocknas.data.source import Array
from blocknas.data.windowing.recording import Recording
from blocknas.errors import BlocknasError

SENSOR_UNITS = {"ACC": "g/64", "BVP": "", "EDA": "µS", "HR": "bpm", "TEMP": "°C"}
_START_TIME_PATTERN = re.compile(
    r'\s*"?(\d{9,10}([.,]\d*)?|\d[.,]\d+[eE]\+?0?9|\d{4}-\d\d-\d\d[ T][\d:.]+(Z| ?UTC| ?[+-]\d\d(:?\d\d)?)?)'
    r'(?=["\s,;]|$)'
)
_RATE_PATTERN = re.compile(r'\s*"?(\d+([.,]0+|[.,]\d*[eE]\+?\d+)?)(?=["\s,;]|$)')


class SensorHeader(NamedTuple):
    start_time: float  # Unix time in seconds
    rate_hz: float
    line_count: int


def read_sensor_header(file: Path) -> SensorHeader | None:
    """Return None if the file does not begin with a start time and a rate. A title above them is skipped."""
    lines: list[str] = []
    line_numbers = []
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        for line_number, line in enumerate(itertools.islice(stream, 8), 1):
            is_title = not lines and not line.lstrip(' "')[:1].isdecimal()
            if line.strip(",; \t\n") and not is_title:
                lines.append(line)
                line_numbers.append(line_number)
    if len(lines) < 2:
        return None
    start_match = _START_TIME_PATTERN.match(lines[0])
    rate_match = _RATE_PATTERN.match(lines[1])
    if not start_match or not rate_match:
        return None
    if "-" in start_match[1]:
        with wrap_read_errors(file, "an E4 export"):
            start = datetime.fromisoformat(re.sub(r" ?UTC| (?=[+-])", "", start_match[1]))
        start_time = start.replace(tzinfo=start.tzinfo or UTC).timestamp()
    else:
        start_time = float(start_match[1].replace(",", "."))
    rate_hz = float(rate_match[1].replace(",", "."))
    return SensorHeader(start_time, rate_hz, line_numbers[1]) if 0 < rate_hz < 1e5 else None


def _find_sample_indices(file: Path, header: SensorHeader, row_count: int) -> Array | None:
    """Return the index in time of each of the file's `row_count` rows with values, or None if no row is empty.

    A row's position is its time, so an empty row is a lost sample.
    """
    content = file.read_bytes().rstrip(b' \t\r\n,;"\x1a')
    line_count = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1  # faster than `bytes.count`
    if line_count == header.line_count + row_count:
        return None
    lines = content.replace(b"\r\r\n", b"\r\n").decode("utf-8-sig").splitlines()
    first_row = header.line_count if b"\r\r\n" not in content else (header.line_count + 1) // 2
    rows = [line.strip(' \t,;"') for line in lines[first_row:] if not line.startswith("#")]
    indices = np.flatnonzero(list(map(bool, rows)))
    if len(indices) != row_count:
        raise BlocknasError(f"{file} has empty rows whose times cannot be determined. Fill them with NaN.")
    is_double_spaced = (np.diff(indices) == 2).all()
    return None if is_double_spaced or len(rows) == row_count else indices


def read_sensor_file(
    file: Path, header: SensorHeader, channels: list[str], options: ImportOptions, import_log: ImportLog
) -> Recording:
    from blocknas.data.tables import read_table

    table = read_table(file, decimal=options.decimal, columns=channels, skip_rows=header.line_count, string_columns=[])
    signals = np.stack([table.parse_numbers(channel) for channel in channels])
    unit = SENSOR_UNITS[file.stem.upper()]
    units = dict.fromkeys(channels, unit) if unit else {}
    recording = Recording(str(file), channels, signals, header.rate_hz, units, start_time=header.start_time)
    indices = _find_sample_indices(file, header, len(recording))
    if indices is None:
        return recording
    import_log.add_skipped_count(indices[-1] + 1 - len(indices), "sample", "an empty row, which is a gap in time")
    gap_indices = np.flatnonzero(np.diff(indices) > 1) + 1
    return replace(recording, timestamps=recording.get_sample_times(indices), gap_indices=gap_indices)
