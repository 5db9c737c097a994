"""What annotations mean, and where their windows start."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recording_writers import Content, list_windows, make_trials
from table_inputs import import_subjects, make_dataframe, write_csv

from blocknas.data.windowing.events import classify_annotation


def list_raw_windows(annotations, **options):
    return list_windows(Content(annotations).make_raw(), subject="s1", **options)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("event", ["edge", "edges", "edge_left", "badminton", "BADGE", "Baden", "boundary effect", "commentary"]),
        ("bad", ["BAD", "bad_blink", "BAD_ACQ_SKIP", "Bad Interval/", "BadSegment", "Comment/BAD_eye", "bad1"]),
        ("pause", ["boundary", "EDGE boundary", "BAD boundary", "New Segment/", "Comment/EDGE boundary"]),
        ("status", ["Time 0/", "SyncStatus/Sync On"]),
    ],
)
def test_reserved_words_are_whole_words(kind, labels):
    assert {classify_annotation(label) for label in labels} == {kind}


def test_bad_is_a_class_beside_good_or_when_renamed():
    windows, _ = list_raw_windows(make_trials(["good", "bad"]))
    assert windows == [(2, "good"), (4, "bad")]
    windows, _ = list_raw_windows(make_trials(["neutral", "bad"]), rename="bad=negative")
    assert windows == [(2, "neutral"), (4, "negative")]


def test_comments_beside_markers_are_counted():
    annotations = [*make_trials(["Stimulus/S  1", "Stimulus/S  2"]), (7, 0, "Comment/coughs"), (9, 0, "Comment/moves")]
    windows, notes = list_raw_windows(annotations)
    assert [time for time, _ in windows] == [2, 4]
    assert "2 events (coughs, moves): a comment" in notes


@pytest.mark.parametrize("sample", [100, 101])
def test_eeglab_boundary_between_two_samples_precedes_the_later(sample):
    windows, _ = list_raw_windows([(0, 4, "rest"), ((sample - 0.5) / 64, 0, "boundary")])
    assert windows[1][0] == pytest.approx(sample / 64)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 2]), min_size=2, max_size=8), st.sampled_from([-0.125, -0.5, -1.5]))
def test_negative_offset_moves_every_window(durations, offset):
    annotations = [(2 * index, duration, f"class {duration}") for index, duration in enumerate(durations, 1)]
    expected = [(time + offset, label) for time, label in list_raw_windows(annotations)[0]]
    assert list_raw_windows(annotations, offset=offset)[0] == expected


def test_negative_offset_moves_the_spans_of_a_label_column(tmp_path):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(time=np.arange(32) / 8))
    (subject,) = import_subjects(path, tmp_path, offset=-0.25)
    assert (subject.times.tolist(), subject.labels.tolist()) == ([0, 1.75, 2.75], ["0", "1", "1"])


def test_events_are_counted_when_the_whole_recording_is_cut(tmp_path):
    Content(make_trials("ab")).make_raw().save(tmp_path / "s1_rest.fif")
    windows, notes = list_windows(tmp_path, pattern="{subject}_{label}.fif")
    assert len(windows) == 20
    assert "2 events (a, b): the whole recording is cut" in notes


def test_span_that_the_end_cuts_short_is_counted():
    windows, notes = list_raw_windows([(2, 1, "rest"), (19.5, 3, "task")])
    assert windows == [(2, "rest")]
    assert "1 event: a gap or the end of the recording" in notes
