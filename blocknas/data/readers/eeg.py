"""EDF, BDF, GDF, BrainVision, EEGLAB and FIF files, read with MNE."""

from pathlib import Path

from blocknas.data.import_log import ImportLog
from blocknas.data.mne_io.conversion import ChannelMetadata, read_epoch_subjects
from blocknas.data.mne_io.discovery import RecordingIndex, index_recordings
from blocknas.data.mne_io.files import SUFFIXES, handle_mne_problems
from blocknas.data.options import ImportOptions, is_disabled
from blocknas.data.readers import import_optional_dependency
from blocknas.data.source import DataSource, find_files
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles, group_recording_files, match_file_pattern
from blocknas.errors import BlocknasError


def find_datasets(path: Path) -> list[Path]:
    """Leave a directory to the WFDB reader if each of its files has a WFDB header and annotations beside it."""
    files = find_files(path, *SUFFIXES)
    are_wfdb_copies = path.is_dir() and all(
        file.with_suffix(suffix).exists() for file in files for suffix in (".hea", ".atr")
    )
    return [path] if files and not are_wfdb_copies else []


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    import_optional_dependency("mne", "eeg", path)
    files = find_files(path, *SUFFIXES)
    if not files:
        raise BlocknasError(f"{path} holds no {', '.join(SUFFIXES)} file.")
    import_log = ImportLog()
    index = index_recordings(path, files, options, import_log)
    if options.label and not (options.events or options.labels or options.model_input or index.fif_epoch_files):
        import_log.add_message("--label had no effect: only epochs and BIDS have columns of labels.")

    def read_recordings(file_group: RecordingFiles) -> list[list[Recording]]:
        sensors: list[Recording] = []
        for file in file_group.files.values():
            recordings = index.read_file(file, options, import_log, ChannelMetadata())
            _check_subjects(file, file_group.subject, [recording[0].subject for recording in recordings])
            if len(recordings) > 1:
                return recordings
            sensors += recordings[0]
        return [sensors]

    has_subject_column = _has_subject_column(path, index, options, import_log)
    file_groups = group_recording_files(path, index.files, options, import_log, has_subject_column=has_subject_column)
    return create_windowed_source("eeg", file_groups, read_recordings, options, import_log)


def _has_subject_column(root: Path, index: RecordingIndex, options: ImportOptions, import_log: ImportLog) -> bool:
    """Whether the first file holds epochs whose metadata names their subjects."""
    import mne

    file = next(iter(match_file_pattern(root, index.files, options, ImportLog())))
    if file in index.fif_epoch_files:
        with handle_mne_problems(file, options, ImportLog()):
            if read_epoch_subjects(mne.read_epochs(file, preload=False), options.subject) is not None:
                return True
    if options.subject and not is_disabled(options.subject) and not options.model_input:
        if file in index.fif_epoch_files or file.suffix.lower() == ".set":
            raise BlocknasError(
                f"--subject: {file} has no metadata column {options.subject!r}. If its path names the subject, omit "
                "--subject or give --pattern."
            )
        import_log.add_message("--subject had no effect: the paths name the subjects of continuous recordings.")
    return False


def _check_subjects(file: Path, path_subject: str | None, metadata_subjects: list[str | None]) -> None:
    if path_subject is None and metadata_subjects == [None]:
        raise BlocknasError(f"{file} has no metadata column of subjects, unlike the first file. See --subject.")
    if path_subject is not None and len(metadata_subjects) > 1:
        raise BlocknasError(
            f"{file} has several subjects in its metadata, and its path names one. Give all files that column and "
            "omit {subject} from --pattern, or give --subject none."
        )
