"""Telling what a FIF file holds. Its name does not say: `run-2.fif` may continue `run.fif`, or be a recording."""

from pathlib import Path
from typing import NamedTuple

FIF_SUFFIXES = (".fif", ".fif.gz")


class FifContents(NamedTuple):
    has_raw: bool
    has_epochs: bool
    next_part: Path | None  # of a split file
    annotation_count: int


def inspect_fif_file(path: Path) -> FifContents:
    # MNE's public `what` tries each reader in turn, and cannot tell a corrupt recording from another kind of file.
    from mne._fiff.open import _get_next_fname, fiff_open
    from mne._fiff.tree import dir_tree_find
    from mne.annotations import _read_annotations_fif
    from mne.io.constants import FIFF

    stream, tree, _ = fiff_open(path)
    with stream:
        raw_blocks = (FIFF.FIFFB_RAW_DATA, FIFF.FIFFB_CONTINUOUS_DATA, FIFF.FIFFB_IAS_RAW_DATA)
        has_raw = any(dir_tree_find(tree, block) for block in raw_blocks)
        has_epochs = bool(dir_tree_find(tree, FIFF.FIFFB_MNE_EPOCHS))
        annotations = _read_annotations_fif(stream, tree) or ()
        return FifContents(has_raw, has_epochs, _get_next_fname(stream, path, tree), len(annotations))
