"""A masked entry is missing, whatever value lies behind the mask."""

import mne
import numpy as np
import pytest
from helpers import make_dataset

import blocknas
from blocknas import BlockNASClassifier, BlocknasError

X, Y, SUBJECT = make_dataset().values()
MASKED_WINDOW = 8


def mask_entry(values):
    masked_values = np.ma.array(values)
    masked_values[(MASKED_WINDOW, *[0 for _ in values.shape[1:]])] = np.ma.masked
    return masked_values


def preview_arrays(X=X, y=Y, subject=SUBJECT, **options):
    return blocknas.preview(X, y=y, subject=subject, **options)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("X", mask_entry(X), "masked value"),
        ("X", mask_entry((1000 * X).astype(np.int16)), "masked value"),
        ("X", list(mask_entry(X)), "masked value"),
        ("X", [tuple(window) for window in mask_entry(X)], "masked value"),
        ("y", mask_entry(Y), "label is missing"),
        ("y", mask_entry(Y.astype(np.float32)), "label is missing"),
        ("y", list(mask_entry(Y.astype(str))), "label is missing"),
        ("y", mask_entry(np.eye(2, dtype=int)[Y]), "label is missing"),
    ],
)
def test_masked_window_raises_or_is_dropped(name, values, message):
    with pytest.raises(BlocknasError, match=f"{message}.* window {MASKED_WINDOW} "):
        preview_arrays(**{name: values})
    info = preview_arrays(**{name: values}, drop_bad=True)
    expected = preview_arrays(*(np.delete(array, MASKED_WINDOW, axis=0) for array in (X, Y, SUBJECT)))
    assert [subject.class_windows for subject in info.subjects] == [
        subject.class_windows for subject in expected.subjects
    ]


@pytest.mark.parametrize("subject_ids", [SUBJECT, 2**60 + np.arange(len(X)) % 6])
def test_masked_subject_raises(subject_ids):
    with pytest.raises(BlocknasError, match=f"subject is missing .* window {MASKED_WINDOW}"):
        preview_arrays(subject=mask_entry(subject_ids))


@pytest.mark.parametrize(("name", "values"), [("y", Y), ("subject", SUBJECT)])
def test_masked_entry_for_epochs_raises(name, values):
    epochs = mne.EpochsArray(X, mne.create_info(2, 32.0, "eeg"), verbose="error")
    with pytest.raises(BlocknasError, match=f"is missing .* window {MASKED_WINDOW}"):
        preview_arrays(epochs, **{name: mask_entry(values)})


def test_mask_without_masked_entries_changes_nothing():
    assert preview_arrays(*(np.ma.array(values, mask=False) for values in (X, Y, SUBJECT))) == preview_arrays()


@pytest.mark.parametrize(("name", "message"), [("X", "X has masked"), ("y", "y has masked"), ("groups", "is missing")])
def test_estimator_rejects_masked_entry(name, message):
    arguments = {"X": X, "y": Y, "groups": SUBJECT}
    with pytest.raises(ValueError, match=message):
        BlockNASClassifier().fit(**arguments | {name: mask_entry(arguments[name])})
