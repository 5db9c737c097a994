"""Windowing a set of recordings one at a time, and grouping the windows by subject."""

import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import DataSource, SubjectData, get_natural_sort_key
from blocknas.data.validation.subject_ids import resolve_subject_ids
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles
from blocknas.data.windowing.windower import Windower
from blocknas.errors import BlocknasError, format_list

# Yields the recordings in a group of files; a table may hold those of several subjects. Each recording is a list with
# one entry per sensor or rate.
RecordingLoader = Callable[[RecordingFiles], Iterable[list[Recording]]]


def _concatenate_parts(subject_id: str, parts: list[SubjectData]) -> SubjectData:
    """Concatenate the windows of one subject's recordings."""
    parts = [part for part in parts if len(part.signals)] or parts[:1]
    if len(parts) == 1:
        return replace(parts[0], id=subject_id)
    arrays = {}
    for name in ("signals", "labels", "files", "times", "rows"):
        arrays[name] = np.concatenate([getattr(part, name) for part in parts])
    return SubjectData(subject_id, **arrays)


def _group_consecutive(
    parts: Iterator[SubjectData], file_groups: list[RecordingFiles]
) -> tuple[int, Iterator[SubjectData]]:
    """Return the subject count and the subjects, given one part for each of `file_groups`, sorted by subject."""
    part_counts = Counter(file_group.subject or "" for file_group in file_groups)
    # The first part is read now, because it determines the source's channels and rate. It is popped when it is used,
    # so that its memory is released.
    prefetched_parts = [next(parts)]

    def read_part() -> SubjectData:
        return prefetched_parts.pop() if prefetched_parts else next(parts)

    def iter_subjects() -> Iterator[SubjectData]:
        for subject_id, part_count in part_counts.items():
            yield _concatenate_parts(subject_id, [read_part() for _ in range(part_count)])

    return len(part_counts), iter_subjects()


def _group_via_temp_file(
    parts: Iterator[SubjectData], options: ImportOptions, import_log: ImportLog
) -> tuple[int, Iterator[SubjectData]]:
    """Return the subject count and the subjects. Any file may hold any subject, so signals are buffered on disk."""
    # Each entry is the offset of a part's signals in the temporary file, and the part without its signals.
    entries_by_subject: dict[str, list[tuple[int, SubjectData]]] = defaultdict(list)

    def iter_subjects() -> Iterator[SubjectData]:
        with tempfile.TemporaryFile() as file:
            entries = []
            for part in parts:
                entries.append((file.tell(), replace(part, signals=np.empty(0))))
                np.save(file, part.signals)
            names = [part.id for _, part in entries]
            id_by_name = resolve_subject_ids(names, options, import_log, "The subject column")
            for offset, part in entries:
                entries_by_subject[id_by_name[part.id]].append((offset, part))
            yield entries[0][1]  # a sentinel, which signals that `entries_by_subject` is complete

            def load_part(offset: int, part: SubjectData) -> SubjectData:
                file.seek(offset)
                return replace(part, signals=np.load(file))

            for subject_id in sorted(entries_by_subject, key=get_natural_sort_key):
                yield _concatenate_parts(subject_id, [load_part(*entry) for entry in entries_by_subject[subject_id]])

    # The file is opened inside the generator, so that it is closed even if the subjects are never read.
    subjects = iter_subjects()
    next(subjects)
    return len(entries_by_subject), subjects


def _is_named_after_label(subject: SubjectData) -> bool:
    assert subject.labels is not None
    return {label.casefold() for label in set(subject.labels.tolist())} == {subject.id.casefold()}


def create_windowed_source(
    format_name: str,
    file_groups: list[RecordingFiles],
    load_recordings: RecordingLoader,
    options: ImportOptions,
    import_log: ImportLog,
) -> DataSource:
    """Window the recordings in `file_groups`. A group with a subject id must load as exactly one recording."""
    windower = Windower(options, import_log)
    file_groups = sorted(file_groups, key=lambda file_group: get_natural_sort_key(file_group.subject or ""))
    # Unlike a loop variable, `map` keeps no reference to a recording after it has been windowed.
    parts = itertools.chain.from_iterable(
        map(partial(windower.extract_windows, file_group), load_recordings(file_group)) for file_group in file_groups
    )
    if file_groups[0].subject is None:
        subject_count, subjects = _group_via_temp_file(parts, options, import_log)
    else:
        subject_count, subjects = _group_consecutive(parts, file_groups)

    def iter_subjects() -> Iterator[SubjectData]:
        label_like_ids = []
        for subject in subjects:
            if _is_named_after_label(subject):
                label_like_ids.append(subject.id)
            yield subject
        has_inferred_ids = bool(file_groups[0].subject) and not options.ids and not options.model_input
        if has_inferred_ids and len(label_like_ids) == subject_count > 1:
            raise BlocknasError(
                f"The subject ids would be {format_list(label_like_ids)}, which are the classes. Locate the subject "
                'in the path, as in --pattern "{label}/{subject}.csv", or give --ids exact.'
            )
        source.options = windower.finalize_options()

    source = DataSource(
        format_name,
        windower.channels,
        windower.rate_hz,
        subject_count,
        iter_subjects(),
        options=options,
        import_log=import_log,
    )
    return source
