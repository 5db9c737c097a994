"""Finding the recordings of a BIDS directory, and the sidecar files that apply to each."""

import re
from pathlib import Path

from blocknas.data.mne_io.files import SUFFIXES
from blocknas.data.source import find_files, list_visible_entries

_RECORDING_PATTERN = re.compile(r"sub-(?P<subject>[^_]+)(_ses-(?P<session>[^_]+))?(_.*)?_(i?eeg|meg|emg)\.\w+")
_AUXILIARY_FILE_PATTERN = re.compile(r"^sub-emptyroom_|_acq-(calibration|crosstalk)_")
# Other directories, such as `derivatives` and `sourcedata`, hold copies of the same recordings.
_DATA_ENTRY_PATTERN = re.compile(r"(sub|ses)-.*|i?eeg|meg|emg")


def find_bids_recordings(path: Path) -> list[Path]:
    entries = list_visible_entries(path) if path.is_dir() else [path]
    files = []
    for entry in entries:
        if _DATA_ENTRY_PATTERN.fullmatch(entry.name):
            files += find_files(entry, *SUFFIXES)
    return [
        file
        for file in files
        if _RECORDING_PATTERN.fullmatch(file.name) and not _AUXILIARY_FILE_PATTERN.search(file.name)
    ]


def parse_subject_and_session(file: Path) -> dict[str, str]:
    """Unlike MNE-BIDS, keep what follows a hyphen, so that `sub-A-1` and `sub-A-2` remain two subjects."""
    match = _RECORDING_PATTERN.fullmatch(file.name)
    assert match
    return {key: value for key, value in match.groupdict().items() if value}


def parse_entities(file: Path) -> dict[str, str]:
    import mne_bids

    entities = mne_bids.get_entities_from_fname(file.name, on_error="ignore")
    return {key: value for key, value in entities.items() if value}


def find_sidecar(file: Path, suffix: str) -> Path | None:
    """Return the nearest and most specific table whose entities are all those of `file`, as BIDS inherits them."""
    entities = parse_entities(file).items()
    for directory in file.absolute().parents:
        tables = [*directory.glob(f"[!.]*_{suffix}.tsv"), *directory.glob(f"{suffix}.tsv")]
        valid_tables = [table for table in tables if all("-" in part for part in table.name.split("_")[:-1])]
        matches = [table for table in valid_tables if parse_entities(table).items() <= entities]
        if matches:
            return max(matches, key=lambda table: len(table.name))
        is_below_root = any(name.startswith(("sub-", "ses-")) for name in directory.parts[-2:])
        if not is_below_root:
            break
    return None
