"""Recordings in tables: one row per sample, in delimited text or Parquet."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions, is_disabled
from blocknas.data.source import DataSource, find_files
from blocknas.data.tables import Table, read_table
from blocknas.data.tables.columns import ROLE_PATTERNS, has_subject_column
from blocknas.data.tables.files import PARQUET_SUFFIXES, TEXT_SUFFIXES, read_column_names
from blocknas.data.tables.reader import TableReader
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import (
    RecordingFiles,
    format_relative_path,
    group_recording_files,
    match_file_pattern,
)
from blocknas.errors import BlocknasError

_TABLE_SUFFIXES = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (".zip", ".gz", ".tar", ".7z", ".xlsx", ".xls", ".pkl", ".pt", ".h5")
_METADATA_FILE_PATTERN = re.compile(
    r"(read_?me|licen[cs]e|copying|citation|changes|changelog|(sha\d*|md5|check)sums?)([-_. ].*)?|records|annotators"
    r"|manifest|info|notes|meta_?data|demographics?|participants|subjects"
    r"|(subject|participant)s?[-_ ]?(info|details|list)"
    r"|(.*[-_])?(events|annotations)|labels|.*_key",
    re.IGNORECASE,
)


def find_datasets(path: Path) -> list[Path]:
    if path.is_dir():
        return [path] if find_files(path, *_TABLE_SUFFIXES) else []
    return [] if path.suffix.lower() in _UNSUPPORTED_SUFFIXES else [path]


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    import_log = ImportLog()
    files = _find_recording_files(path, options, import_log) if path.is_dir() else [path]
    file_groups = group_recording_files(
        path,
        files,
        options,
        import_log,
        infer_sensors=not is_disabled(options.sensor),
        has_subject_column=_has_subject_column(path, files[0], options),
    )
    reader = TableReader(options, import_log)

    def load_recordings(file_group: RecordingFiles) -> Iterator[list[Recording]]:
        tables = {
            sensor: _read_recording_table(path, file, options, import_log) for sensor, file in file_group.files.items()
        }
        return reader.read_recordings(file_group, tables)

    return create_windowed_source("recordings", file_groups, load_recordings, options, import_log)


def _get_known_columns(options: ImportOptions) -> list[str]:
    names = [options.label, options.subject, options.time, *(options.requested_channels or [])]
    return [name for name in names if name]


def _has_subject_column(root: Path, file: Path, options: ImportOptions) -> bool:
    names = [*read_column_names(file, _get_known_columns(options), options.columns), *_parse_partitions(root, file)]
    return has_subject_column(names, options)


def _parse_partitions(root: Path, file: Path) -> dict[str, str]:
    """Return the column values that Hive-style directory names, such as `subject=3`, assign to `file`."""
    if not root.is_dir():
        return {}
    partitions = {}
    for directory_name in (root.resolve().name, *file.relative_to(root).parent.parts):
        key, separator, value = directory_name.partition("=")
        if separator:
            partitions[key] = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions


def _find_recording_files(root: Path, options: ImportOptions, import_log: ImportLog) -> list[Path]:
    """Return the tables below `root`, except metadata files and tables whose columns are not those of a recording."""
    label_files = {path.expanduser().resolve() for path in (options.events, options.labels) if path}
    table_files = [file for file in find_files(root, *_TABLE_SUFFIXES) if file.resolve() not in label_files]
    candidates = [file for file in table_files if not _METADATA_FILE_PATTERN.fullmatch(file.stem)]
    files = list(match_file_pattern(root, candidates, options, import_log))
    if not options.pattern and len(files) > 1:
        files = _drop_auxiliary_tables(root, files, options)

    # `match_file_pattern` has already logged the candidates that do not match --pattern.
    accounted_files = set(candidates if options.pattern else files)
    for file in table_files:
        if file not in accounted_files:
            import_log.add_skipped_item("file", format_relative_path(root, file), "no recording")
    for file in find_files(root):
        if file.suffix.lower() not in _TABLE_SUFFIXES:
            import_log.add_skipped_item("file", format_relative_path(root, file), "neither delimited text nor Parquet")
    if not files:
        messages = " ".join(import_log.format_messages())
        raise BlocknasError(f"{root} holds no recordings in delimited text or Parquet. {messages}")
    return files


def _drop_auxiliary_tables(root: Path, files: list[Path], options: ImportOptions) -> list[Path]:
    """Drop each file that has no digit in its path and shares no signal column with the reference file.

    The reference is the file that is most certainly a recording: the largest, preferably with a digit in its path.
    """
    unnumbered_files = {file for file in files if not re.search(r"\d", format_relative_path(root, file))}
    if not unnumbered_files:
        return files
    reference = max(files, key=lambda file: (file not in unnumbered_files, file.stat().st_size))
    reference_columns = _read_signal_column_names(reference, options)

    def is_recording(file: Path) -> bool:
        if file not in unnumbered_files or file == reference:
            return True
        try:
            return bool(_read_signal_column_names(file, options) & reference_columns)
        except BlocknasError:
            # Keep what may be a corrupt recording, so that reading it raises an error that names it.
            resembles_reference = file.suffix == reference.suffix and len(file.parts) == len(reference.parts)
            return reference in unnumbered_files and resembles_reference

    return list(filter(is_recording, files))


def _read_signal_column_names(file: Path, options: ImportOptions) -> set[str]:
    names = {name.casefold() for name in read_column_names(file, _get_known_columns(options), options.columns) if name}
    return {name for name in names if not re.fullmatch(f"{ROLE_PATTERNS['subject']}|{ROLE_PATTERNS['label']}", name)}


def _read_recording_table(root: Path, file: Path, options: ImportOptions, import_log: ImportLog) -> Table:
    string_columns = [name for name in (options.label, options.subject, options.sensor) if name]
    table = read_table(
        file, _get_known_columns(options), options.decimal, options.columns, string_columns=string_columns
    )
    if table.data.num_rows == 0:
        raise BlocknasError(f"{file} has no rows below its header.")
    import_log.add_skipped_count(len(table.skipped_lines), "line", "a title, units or comments above the data")
    for name, value in _parse_partitions(root, file).items():
        if table.find_column(name) is None:
            data = table.data.append_column(name, pa.repeat(value, table.data.num_rows))
            table = replace(table, data=data, unnamed_columns=(*table.unnamed_columns, name))
    return table
