"""A BIDS directory of EEG, iEEG, MEG or EMG, or a part of one. The paths name the subjects and sessions."""

from dataclasses import replace
from pathlib import Path

from blocknas.data.import_log import ImportLog
from blocknas.data.mne_io.bids_paths import find_bids_recordings, parse_subject_and_session
from blocknas.data.mne_io.bids_sidecars import BidsEventReader, read_channel_metadata
from blocknas.data.mne_io.discovery import index_recordings
from blocknas.data.options import ImportOptions
from blocknas.data.readers import import_optional_dependency
from blocknas.data.source import DataSource
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import (
    RecordingFiles,
    assign_subject_ids,
    format_relative_path,
    match_file_pattern,
)
from blocknas.errors import BlocknasError


def find_datasets(path: Path) -> list[Path]:
    """A part of a BIDS directory is known by a description above it, or by the events beside a recording."""
    files = find_bids_recordings(path)
    has_description = any((parent / "dataset_description.json").exists() for parent in (path, *path.resolve().parents))
    has_events = any(file.with_name(f"{file.name.rpartition('_')[0]}_events.tsv").exists() for file in files)
    return [path] if files and (has_description or has_events) else []


def read_dataset(root: Path, options: ImportOptions) -> DataSource:
    import_optional_dependency("mne_bids", "eeg", f"the BIDS directory {root}")
    files = find_bids_recordings(root)
    if not files:
        raise BlocknasError(f"{root} holds no BIDS recording, such as sub-01/eeg/sub-01_task-rest_eeg.edf.")
    import_log = ImportLog()
    index = index_recordings(root, files, options, import_log)
    file_groups = []
    for file, pattern_fields in match_file_pattern(root, index.files, options, import_log).items():
        entities = parse_subject_and_session(file)
        file_groups.append(RecordingFiles(format_relative_path(root, file), {"": file}, pattern_fields | entities))
    subject_names = [file_group.pattern_fields["subject"] for file_group in file_groups]
    assign_subject_ids(file_groups, subject_names, options, import_log, root)
    event_reader = BidsEventReader(options, import_log)
    file_options = options.model_copy(update={"subject": "none"})

    def read_recordings(file_group: RecordingFiles) -> list[list[Recording]]:
        file = file_group.path
        ((first, *others),) = index.read_file(file, file_options, import_log, read_channel_metadata(file))
        if not first.epoch_length:
            first = replace(first, listed_events=event_reader.read_events(file))
        if first.events and not (first.listed_events or first.epoch_length or options.events):
            import_log.add_message("Recordings that have no rows in an events.tsv keep their own annotations.")
        return [[first, *others]]

    return create_windowed_source("bids", file_groups, read_recordings, options, import_log)
