"""Decoding trigger channels, and choosing between triggers and annotations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recording_writers import RATE_HZ, Content, list_windows, make_pulses, make_trials, read_windows, write_edf_signals
from table_inputs import generate_noise

import blocknas
from blocknas import BlocknasError
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.triggers import is_trigger_channel, read_trigger_events
from blocknas.data.windowing.recording import Recording


def decode_runs(runs):
    """Return (sample, label) of the events in a channel that holds each (code, length) in turn."""
    samples = np.repeat(*zip(*runs, strict=True)).astype(float)
    recording = Recording("test", ["Trigger"], samples[None], 100.0)
    events = read_trigger_events([recording], ImportOptions(), ImportLog())
    return [(round(event.onset * 100), event.label) for event in events]


def list_labels(annotations=(), triggers=None, **options):
    windows, notes = list_windows(Content(list(annotations), triggers).make_raw(), subject="s1", **options)
    return [label for _, label in windows], notes


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(0, 200), (1, 200), (3, 200), (1, 200), (0, 200)], [(200, "1"), (400, "3"), (600, "1")]),
        ([(1, 900), (2, 200)], [(0, "1"), (900, "2")]),
        ([(1, 4), (0, 96), (2, 4), (0, 96)], [(0, "1"), (100, "2")]),
        ([(0, 50), (255, 100), (1, 4), (255, 100), (2, 4), (255, 100)], [(150, "1"), (254, "2")]),
        ([(0, 9), (1, 90), (0, 10), (1, 90), (0, 10), (2, 9)], [(9, "1"), (109, "1"), (209, "2")]),
        ([(0, 50), (16, 1), (17, 5), (1, 1), (0, 50)], [(51, "17")]),
        ([(0, 50), (1, 5), (257, 3), (1, 5), (0, 50)], [(50, "1"), (55, "257")]),
        ([(9, 300), (0, 50), (1, 4), (0, 50)], [(350, "1")]),
        ([(0, 50), (-1, 4), (0, 50), (1, 4)], [(50, "-1"), (104, "1")]),
        ([(0, 50), (0.99998, 4), (0, 50), (2.00001, 4)], [(50, "1"), (104, "2")]),
        ([(7, 100)], []),
    ],
    ids=[
        "held",
        "never-idle",
        "first-sample",
        "idle-255",
        "long-pulses",
        "switching",
        "overlap",
        "stale",
        "negative",
        "quantized",
        "constant",
    ],
)
def test_trigger_codes_are_decoded(runs, expected):
    assert decode_runs(runs) == expected


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([0, 255, 65280]),
    st.lists(st.tuples(st.integers(1, 254), st.integers(1, 10), st.integers(30, 200)), min_size=2, max_size=12),
)
def test_each_separate_pulse_is_one_event(idle, pulses):
    runs = [(idle, 50)]
    expected = []
    for code, length, pause in pulses:
        expected.append((sum(run_length for _, run_length in runs), str(code)))
        runs += [(code, length), (idle, pause)]
    assert decode_runs(runs) == expected


def test_trigger_names_are_recognised():
    triggers = ["STI 014", "STI101", "Status", "TRIG", "EEG Trigger", "Event marker", "DIN1", "stim_channel"]
    signals = ["C3", "Sternum", "Trigeminal EMG", "ST1", "Stimulated arm", "Temp"]
    assert [name for name in triggers + signals if is_trigger_channel(name, ImportOptions())] == triggers


@pytest.mark.parametrize("sum_channels", [{"STI101": 1}, {"STI 014": 0, "STI101": 1}, {}])
def test_code_comes_from_sum_channel_or_from_bits(sum_channels):
    codes = make_pulses([1, 4, 5] * 3)
    bits = {f"STI00{bit + 1}": 5.0 * (codes.astype(int) >> bit & 1) for bit in (0, 2)}
    labels, _ = list_labels(triggers=bits | {name: gain * codes for name, gain in sum_channels.items()})
    assert labels == ["1", "4", "5"] * 3


def test_trigger_option_chooses_the_events():
    triggers = {"Stim": make_pulses([1, 2] * 4), "Marker": make_pulses([7, 8] * 2)}
    labels, notes = list_labels(triggers=triggers)
    assert labels == ["1", "2"] * 4
    assert "4 events (7, 8): in a second trigger channel" in notes
    assert list_labels(make_trials("ab" * 4), triggers, trigger="marker")[0] == ["7", "8"] * 2
    assert list_labels([(1, 0, "start")], triggers, trigger="none")[0] == ["start"]
    with pytest.raises(BlocknasError, match="has no 'DC1', only C3"):
        list_labels(triggers=triggers, trigger="DC1")


@pytest.mark.parametrize(
    ("annotations", "expected", "note"),
    [
        ([(0.5, 0, "start"), (1, 0.3, "talks"), (19, 0, "end")], ["1", "2"] * 4, "3 events (start, talks, end)"),
        ([(0, 20, "session")], ["1", "2"] * 4, "1 event (session)"),
        (make_trials("ab"), ["a", "b"], "6 events (1, 2): a trigger without an annotation"),
        ([(0, 10, "rest"), (10, 10, "task")], ["rest"] * 10 + ["task"] * 10, "7 events (1, 2)"),
    ],
)
def test_annotations_replace_triggers_unless_stray(annotations, expected, note):
    labels, notes = list_labels(annotations, {"STI 014": make_pulses([1, 2] * 4)})
    assert labels == expected
    assert note in notes


def test_noisy_marker_channel_gives_no_events():
    labels, notes = list_labels([(1, 0, "start")], {"Event marker": 900 + 20 * generate_noise(20 * RATE_HZ)})
    assert labels == ["start"]
    assert "changes at most of its samples" in notes


def test_biosemi_status_bits_are_masked(tmp_path):
    status = make_pulses([1, 2] * 4) + 2**20 + 2**16 * (np.arange(20 * RATE_HZ) < 100)
    status[:2] = -(2**23), 2**23 - 1  # makes the physical range the digital one
    signals = [("C3", generate_noise(20 * RATE_HZ), "uV", RATE_HZ), ("Status", status, "Boolean", RATE_HZ)]
    (subject,), _, _ = read_windows(write_edf_signals(tmp_path / "s1.bdf", signals), ignore="65535")
    assert subject.labels.tolist() == ["1", "2"] * 4


def test_trigger_channel_of_an_array_is_left_out():
    X = generate_noise(8, 2, 32)
    info = blocknas.preview(X, y=np.arange(8) % 2, subject=np.arange(8) // 4, channels=["C3", "STI 014"])
    assert info.channels == ["C3"]
