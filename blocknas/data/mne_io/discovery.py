"""Finding the recordings among a directory's files, so that none is read twice and no side file is taken for one."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from blocknas.data.import_log import ImportLog
from blocknas.data.mne_io.conversion import ChannelMetadata
from blocknas.data.mne_io.edf import EDF_SUFFIXES, EdfHeader, read_annotation_file
from blocknas.data.mne_io.fif import FIF_SUFFIXES, inspect_fif_file
from blocknas.data.mne_io.files import SUFFIXES, handle_mne_problems, read_mne_file
from blocknas.data.options import ImportOptions
from blocknas.data.windowing.events import shift_to_recording_start
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import format_relative_path, match_file_pattern
from blocknas.errors import BlocknasError

_CONVERSION_WORD_PATTERN = re.compile(r"[-_](raw|epo)$")
_ROLE_WORD_PATTERN = re.compile(r"[-_. ]*(psg|eeg|hypno(gram)?|annot(ations?)?|events|(sleep_?)?(scoring|stages))$")
# The last character of a Sleep-EDF name identifies the scorer of a hypnogram: SC4001E0-PSG and SC4001EC-Hypnogram.
_SLEEP_EDF_PATTERN = re.compile(r"^(s[ct]\d{4}[a-z])\w$")


@dataclass
class RecordingIndex:
    """`files` also has the files that --pattern excludes, which are not opened."""

    files: list[Path]
    fif_epoch_files: set[Path] = field(default_factory=set)
    fif_annotation_counts: dict[Path, int] = field(default_factory=dict)
    annotation_files: dict[Path, Path] = field(default_factory=dict)  # by recording

    def read_file(
        self, file: Path, options: ImportOptions, import_log: ImportLog, metadata: ChannelMetadata
    ) -> list[list[Recording]]:
        """Return the sensors of each subject in `file`, with the events of its annotation file if it has one."""
        recordings = read_mne_file(file, file in self.fif_epoch_files, options, import_log, metadata)
        if file in self.fif_annotation_counts:
            # MNE drops these without a warning in this format.
            dropped_count = self.fif_annotation_counts[file] - len(recordings[0][0].events)
            import_log.add_skipped_count(max(dropped_count, 0), "event", "outside the recording")
        if file in self.annotation_files:
            events, start_time = read_annotation_file(self.annotation_files[file])
            sensor = recordings[0][0]
            events = shift_to_recording_start(events, start_time, sensor.clock_time)
            recordings[0][0] = replace(sensor, listed_events=events)
        return recordings


def _split_name(file: Path) -> tuple[str, str]:
    """Return the stem and the suffix in lower case."""
    name = file.name.lower()
    suffix = next((suffix for suffix in SUFFIXES if name.endswith(suffix)), "")
    return name.removesuffix(suffix), suffix


def _get_pairing_key(file: Path) -> Path:
    stem = _ROLE_WORD_PATTERN.sub("", _split_name(file)[0])
    return file.parent / _SLEEP_EDF_PATTERN.sub(r"\1", stem)


def _pair_annotation_files(recording_files: list[Path], annotation_files: list[Path]) -> dict[Path, Path]:
    """Map a recording to the only annotation file that has its name, apart from words such as PSG and Hypnogram."""
    candidates = defaultdict(list)
    for file in annotation_files:
        candidates[_get_pairing_key(file)].append(file)
    matches = {file: candidates[_get_pairing_key(file)] for file in recording_files}
    return {file: files[0] for file, files in matches.items() if len(files) == 1}


def _find_conversions(files: list[Path], epoch_files: set[Path], prefers_epochs: bool) -> dict[Path, Path]:
    """Map each file that has the name of another, in another format or as its epochs, to the one that is read."""

    def get_priority(file: Path) -> tuple[bool, int]:
        return (file in epoch_files) != prefers_epochs, SUFFIXES.index(_split_name(file)[1])

    original_by_stem: dict[Path, Path] = {}
    conversions = {}
    for file in sorted(files, key=get_priority):
        stem = file.parent / _CONVERSION_WORD_PATTERN.sub("", _split_name(file)[0])
        original = original_by_stem.setdefault(stem, file)
        if get_priority(original) != get_priority(file):
            conversions[file] = original
    return conversions


def index_recordings(root: Path, files: list[Path], options: ImportOptions, import_log: ImportLog) -> RecordingIndex:
    """Leave out of `files` the side files, the conversions, and the later parts of split files, which MNE follows."""
    index = RecordingIndex(files)
    matched_files = match_file_pattern(root, files, options, ImportLog())
    later_parts = set()
    side_files = []
    for file in files:
        if file in matched_files and _split_name(file)[1] in FIF_SUFFIXES:
            with handle_mne_problems(file, options, import_log):
                contents = inspect_fif_file(file)
            later_parts.add(contents.next_part)
            if contents.has_epochs:
                index.fif_epoch_files.add(file)
            elif contents.has_raw:
                index.fif_annotation_counts[file] = contents.annotation_count
            else:
                side_files.append(file)
        elif file.suffix.lower() in EDF_SUFFIXES:
            # A hypnogram need not match --pattern, but a corrupt file that does not is no error.
            try:
                if not EdfHeader.read(file).data_signals:
                    side_files.append(file)
            except BlocknasError:
                if file in matched_files:
                    raise
    recording_files = [file for file in matched_files if file not in later_parts and file not in side_files]
    if not recording_files:
        raise BlocknasError(f"{root} holds no recording: {side_files[0].name} has no signals. See --events.")
    conversions = _find_conversions(recording_files, index.fif_epoch_files, prefers_epochs=not options.window)
    for file in conversions:
        reason = "a file of the same name in another format is read (--pattern chooses)"
        import_log.add_skipped_item("file", format_relative_path(root, file), reason)
    if not options.events:
        annotation_files = [file for file in side_files if file.suffix.lower() in EDF_SUFFIXES]
        index.annotation_files = _pair_annotation_files(recording_files, annotation_files)
    used_side_files = {file.resolve() for file in (*index.annotation_files.values(), options.events) if file}
    for file in side_files:
        if file.resolve() not in used_side_files:
            import_log.add_skipped_item("file", format_relative_path(root, file), "neither a recording nor epochs")
    skipped_files = {*later_parts, *side_files, *conversions}
    index.files = [file for file in files if file not in skipped_files]
    return index
