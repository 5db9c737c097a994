"""Converting a WFDB record's annotations to events: its beats, or the spans of its rhythms."""

from pathlib import Path
from types import ModuleType
from typing import Any

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.readers import report_truncation, wrap_read_errors
from blocknas.data.windowing.recording import Event

# All other annotation symbols denote rhythm, signal quality, waves or comments.
BEAT_SYMBOLS = frozenset("NLRBAaJSVrFejnE/fQ?")
_RHYTHM_SYMBOL = "+"
_END_MARKER = b"\0\0"
# The values of --label that select the annotations' `aux_note` field.
_AUX_NOTE_LABELS = ("rhythm", "notes")


def read_wfdb_events(
    wfdb: ModuleType, header_file: Path, metadata: Any, options: ImportOptions, import_log: ImportLog
) -> list[Event]:
    """Return the beats; otherwise the auxiliary notes, each lasting until the next; otherwise all annotations."""
    file = header_file.with_suffix(f".{options.annotator or 'atr'}")
    if not file.exists():
        if not (options.events or options.labels or options.model_input):
            import_log.add_message(
                f"Some records have no {file.suffix} file. --annotator sets the suffix of the annotation files."
            )
        return []
    with wrap_read_errors(file, "a WFDB annotation file"):
        annotations = wfdb.read_annotations(header_file.absolute().with_suffix(""), annotator=file.suffix[1:])
    onsets = (annotations.sample / (annotations.fs or metadata.fs)).tolist()
    events = [Event(onset, 0, symbol) for onset, symbol in zip(onsets, annotations.symbol, strict=True)]
    end_time = metadata.n_frames / metadata.fs
    if onsets and not file.read_bytes().endswith(_END_MARKER):
        report_truncation(file, options, import_log)
        end_time = onsets[-1]

    label = (options.label or "").lower()
    beats = [event for event in events if event.label in BEAT_SYMBOLS]
    if beats and label not in _AUX_NOTE_LABELS:
        reason = "rhythm or signal quality, not a beat (see --label rhythm)"
        import_log.add_skipped_count(len(events) - len(beats), "annotation", reason)
        return beats
    allows_comments = not beats or label == "notes"
    note_by_onset = _select_notes(events, annotations.aux_note, allows_comments)
    if not note_by_onset and label not in _AUX_NOTE_LABELS:
        return events
    ends = [*list(note_by_onset)[1:], end_time]
    spans = zip(note_by_onset.items(), ends, strict=False)
    rhythms = [Event(onset, end - onset, note) for (onset, note), end in spans if end > onset]
    import_log.add_skipped_count(len(events) - len(rhythms), "annotation", "no change of rhythm within the record")
    return rhythms


def _select_notes(events: list[Event], aux_notes: list[str], allows_comments: bool) -> dict[float, str]:
    """Return, by onset, the notes that name rhythms, such as `(AFIB`; or else the comments, such as sleep stages."""
    notes = {}
    for index, aux_note in enumerate(aux_notes):
        note = aux_note.partition("\0")[0].strip()
        if note.lstrip("("):
            notes[index] = note
    indices = [index for index in notes if events[index].label == _RHYTHM_SYMBOL]
    if not indices:
        indices = [index for index, note in notes.items() if note.startswith("(")]
        if allows_comments and len(indices) < len(notes) / 2:
            indices = list(notes)
    return {events[index].onset: notes[index].lstrip("( ") for index in indices}
