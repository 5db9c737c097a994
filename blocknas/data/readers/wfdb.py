"""PhysioNet's WFDB records, with their annotations."""

from collections import Counter, defaultdict
from pathlib import Path
from types import ModuleType

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.readers import import_optional_dependency, wrap_read_errors
from blocknas.data.source import DataSource, find_files
from blocknas.data.wfdb_annotations import read_wfdb_events
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles, group_recording_files
from blocknas.errors import BlocknasError


def find_datasets(path: Path) -> list[Path]:
    if path.is_file():
        path = path.with_name(f"{path.stem}.hea")
    return [path] if path.exists() and find_files(path, ".hea") else []


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    wfdb = import_optional_dependency("wfdb", "wfdb", f"the WFDB records of {path}")
    header_files = _find_record_headers(wfdb, path)
    if not header_files:
        raise BlocknasError(f"{path} holds no WFDB header (.hea).")
    import_log = ImportLog()

    def read_recordings(file_group: RecordingFiles) -> list[list[Recording]]:
        recordings = []
        for header_file in file_group.files.values():
            recordings += _read_record(wfdb, header_file, options, import_log)
        return [recordings]

    file_groups = group_recording_files(path, header_files, options, import_log)
    return create_windowed_source("wfdb", file_groups, read_recordings, options, import_log)


def _find_record_headers(wfdb: ModuleType, path: Path) -> list[Path]:
    """Omit records without signals, and the segments of a multi-segment record, which are read through its header."""
    header_files = find_files(path, ".hea")
    skipped_files = set()
    for header_file in header_files:
        with wrap_read_errors(header_file, "a WFDB header"):
            header = wfdb.read_header(header_file.absolute())
        skipped_files |= {header_file.with_name(f"{segment.name}.hea") for segment in getattr(header, "segments", ())}
        if not header.n_signals:
            skipped_files.add(header_file)
    return [header_file for header_file in header_files if header_file not in skipped_files]


def _read_record(wfdb: ModuleType, header_file: Path, options: ImportOptions, import_log: ImportLog) -> list[Recording]:
    """Return one recording for each sampling rate among the record's channels."""
    with wrap_read_errors(header_file, "a WFDB record"):
        record = wfdb.read_record(header_file.absolute(), layout="expanded")
        metadata = record.metadata
        values = record.signals.values
    names = _make_names_unique([signal.name or str(index) for index, signal in enumerate(metadata.signals)])
    units = {name: signal.units for name, signal in zip(names, metadata.signals, strict=True) if signal.units}
    events = read_wfdb_events(wfdb, header_file, metadata, options, import_log)

    indices_by_rate = defaultdict(list)
    for index, samples_per_frame in enumerate(record.signals.samples_per_frame):
        indices_by_rate[float(metadata.fs * samples_per_frame)].append(index)
    recordings = []
    for rate_hz, indices in indices_by_rate.items():
        channels = [names[index] for index in indices]
        signals = np.stack([values[index] for index in indices])
        recordings.append(Recording(str(header_file), channels, signals, rate_hz, units, events=events))
    return recordings


def _make_names_unique(names: list[str]) -> list[str]:
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return unique_names
