"""Detecting one signal under two subject ids, which would leak a test subject into training."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from blocknas.data.source import Array, SubjectData
from blocknas.data.validation.sketches import Sketch, hash_exact_subsequences, hash_rows, hash_similar_subsequences
from blocknas.errors import BlocknasError

# Two subjects share part of a signal if this many of their subsequences match.
_MIN_SUBSEQUENCE_MATCHES = 3
# The limit on the distance between the projections of matching subsequences, relative to their norm.
_PROJECTION_TOLERANCE = 0.02
WindowDescriber = Callable[[int], str]  # maps a window's index to its location in the input


@dataclass
class _SketchIndex:
    """The sketches of all subjects under one hash function."""

    min_match_count: int
    relation_text: str  # the error message's phrase between the two windows
    hint: str = ""
    subject_ids: list[str] = field(default_factory=list)
    sketches: list[Sketch] = field(default_factory=list)
    describers: list[WindowDescriber] = field(default_factory=list)

    def add_sketch(self, subject_id: str, sketch: Sketch, describe_window: WindowDescriber) -> None:
        self.subject_ids.append(subject_id)
        self.sketches.append(sketch)
        self.describers.append(describe_window)

    def _find_matches(self, subject_codes: Array) -> tuple[Array, Array]:
        """Return the earlier and later indices, into all hashes, of the matches between different subjects."""
        hashes = np.concatenate([sketch.hashes for sketch in self.sketches])
        order = np.argsort(hashes, kind="stable")
        earlier = order[:-1]
        later = order[1:]
        is_match = (hashes[earlier] == hashes[later]) & (subject_codes[earlier] != subject_codes[later])
        earlier = earlier[is_match]
        later = later[is_match]
        projection_parts = [sketch.projections for sketch in self.sketches if sketch.projections is not None]
        if not projection_parts:
            return earlier, later
        projections = np.concatenate(projection_parts)
        distances = np.linalg.norm(projections[earlier] - projections[later], axis=1)
        is_close = distances < _PROJECTION_TOLERANCE * np.linalg.norm(projections[earlier], axis=1)
        return earlier[is_close], later[is_close]

    def check_duplicates(self) -> None:
        """Raise if two subjects have at least `min_match_count` matching hashes."""
        sketch_count = len(self.sketches)
        if sketch_count < 2:
            return
        hash_counts = [len(sketch.hashes) for sketch in self.sketches]
        sketch_indices = np.repeat(np.arange(sketch_count, dtype=np.int32), hash_counts)
        _, code_by_sketch = np.unique(self.subject_ids, return_inverse=True)
        subject_codes = code_by_sketch.astype(np.int32)[sketch_indices]
        earlier, later = self._find_matches(subject_codes)
        subject_pairs = subject_codes[earlier].astype(np.int64) * sketch_count + subject_codes[later]
        _, pair_indices, match_counts = np.unique(subject_pairs, return_inverse=True, return_counts=True)
        duplicates = np.flatnonzero(match_counts[pair_indices] >= self.min_match_count)
        if not len(duplicates):
            return
        window_indices = np.concatenate([sketch.window_indices for sketch in self.sketches])

        def locate_hash(hash_index: int) -> tuple[str, str]:
            sketch_index = sketch_indices[hash_index]
            describe_window = self.describers[sketch_index]
            return self.subject_ids[sketch_index], describe_window(int(window_indices[hash_index]))

        first_duplicate = duplicates[later[duplicates].argmin()]
        copy_subject, copy_window = locate_hash(later[first_duplicate])
        original_subject, original_window = locate_hash(earlier[first_duplicate])
        raise BlocknasError(
            f"{copy_window} of subject {copy_subject} {self.relation_text} {original_window} of subject "
            f"{original_subject}. That would leak a test subject into training. Remove the copy, or make them one "
            f"subject with --same {copy_subject}={original_subject}.{self.hint}"
        )


class DuplicateDetector:
    """Finds identical windows under two subjects and, if `detect_partial` is set, shared subsequences too."""

    def __init__(self, detect_partial: bool) -> None:
        self._window_index = _SketchIndex(1, "is the same as")
        self._subsequence_indexes: dict[Callable[[Array], Sketch], _SketchIndex] = {}
        if detect_partial:
            for compute_sketch in (hash_exact_subsequences, hash_similar_subsequences):
                self._subsequence_indexes[compute_sketch] = _SketchIndex(
                    _MIN_SUBSEQUENCE_MATCHES, "is in part a copy of", " For a shared test signal, give --allow-shared."
                )

    def add_subject(self, subject: SubjectData, has_signal: Array) -> None:
        """Index `subject`. `has_signal` is false for windows that are constant in all channels, which may repeat."""
        hashes = hash_rows(subject.signals.view(np.uint32).reshape(len(has_signal), -1))
        # A method bound to `subject` itself would keep its signals in memory.
        describe_window = replace(subject, signals=np.empty(0), labels=None).describe_window
        window_sketch = Sketch(hashes[has_signal], np.flatnonzero(has_signal))
        self._window_index.add_sketch(subject.id, window_sketch, describe_window)
        for compute_sketch, index in self._subsequence_indexes.items():
            index.add_sketch(subject.id, compute_sketch(subject.signals), describe_window)

    def add_unfiltered_signals(self, subject_id: str, windows: Array, source_name: str) -> None:
        """Index signals before preprocessing, after which two copies would no longer be equal."""
        if not windows.size:
            return
        for compute_sketch, index in self._subsequence_indexes.items():
            with np.errstate(over="ignore"):
                sketch = compute_sketch(np.ascontiguousarray(windows, np.float32))
            index.add_sketch(subject_id, sketch, lambda _: source_name)

    def check_duplicates(self) -> None:
        self._window_index.check_duplicates()
        for index in self._subsequence_indexes.values():
            index.check_duplicates()
