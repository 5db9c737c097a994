import os
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import PROJECT_ROOT

import blocknas
from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.data import chunked_array
from blocknas.data.dataset import build_data_info, open_subjects
from blocknas.data.store import Store

X = np.random.default_rng(0).normal(size=(202, 3, 500)).astype(np.float32)
Y = np.random.default_rng(1).integers(3, size=202)
SUBJECTS = np.resize(["a", "b"], 202)
CHUNK_BYTES = 8 * X[0].nbytes


def import_store(path):
    return Store(blocknas.import_data(X, path, y=Y, subject=SUBJECTS))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_array, "MAX_CHUNK_BYTES", CHUNK_BYTES)


@pytest.fixture
def chunked_store(tmp_path, small_chunks):
    return import_store(tmp_path / "chunked.zarr")


def test_zarr_reads_chunked_store(chunked_store):
    array = zarr.open_group(chunked_store.path, mode="r")["signals/1"]
    assert array.chunks == (8, 3, 500)
    assert np.array_equal(array[...], X[1::2])


def test_checksums_do_not_depend_on_chunk_size(tmp_path, chunked_store, monkeypatch):
    monkeypatch.undo()
    assert import_store(tmp_path / "whole.zarr").info.subjects == chunked_store.info.subjects


@pytest.mark.parametrize("settings", [{}, {"classes": [0, 2], "channels": ["2", "0"]}])
def test_any_selection_equals_numpy_indexing(chunked_store, settings):
    _, subject = open_subjects(chunked_store, build_data_info(chunked_store, make_config(settings)))
    expected = X[(SUBJECTS == "b") & (Y != 1)][:, [2, 0]] if settings else X[1::2]
    assert subject.shape == expected.shape
    rng = np.random.default_rng(0)
    for size in range(30):
        start, stop = rng.integers(len(expected) + 1, size=2)
        selections = [slice(start, stop), rng.integers(len(expected), size=size), rng.random(len(expected)) < size / 30]
        for selection in selections:
            assert np.array_equal(subject.read_signals(selection), expected[selection])
    chunks = list(subject.iter_chunks())
    assert max(chunk.signals.nbytes for chunk in chunks) <= CHUNK_BYTES
    assert np.array_equal(np.concatenate([chunk.signals for chunk in chunks]), expected)
    assert np.array_equal(np.concatenate([chunk.labels for chunk in chunks]), Y[subject.window_indices].astype(str))


def test_subject_stored_as_one_chunk_is_never_held_whole(tmp_path, monkeypatch):
    store = import_store(tmp_path / "whole.zarr")
    config = make_config({})
    build_data_info(store, config)  # warms up lazy imports
    monkeypatch.setattr(chunked_array, "MAX_CHUNK_BYTES", CHUNK_BYTES)
    tracemalloc.start()
    subjects = open_subjects(store, build_data_info(store, config))
    window_count = sum(len(chunk.signals) for subject in subjects for chunk in subject.iter_chunks())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert window_count == len(X)
    assert peak_bytes < X[::2].nbytes * 0.75


@pytest.mark.parametrize("has_been_read", [False, True])
def test_altered_chunk_raises_on_read(chunked_store, has_been_read):
    subject = chunked_store.open_subject(0)
    path = chunked_store.path / "signals/0/c/3/0/0"
    if has_been_read:
        subject.read_signals(slice(1))
        os.utime(path, (1, 1))
        assert np.array_equal(subject.read_signals(slice(24, 26)), X[48:52:2])
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(BlocknasError, match="subject a is missing or altered"):
        subject.read_signals(slice(24, 26))


def test_labels_are_verified_without_reading_signals(chunked_store):
    shutil.rmtree(chunked_store.path / "signals/1")
    assert np.array_equal(chunked_store.open_subject(1).labels, Y[1::2].astype(str))
    zarr.open_array(chunked_store.path / "windows")[0, 0] = (Y[0] + 1) % 3
    with pytest.raises(BlocknasError, match="subject a is missing or altered"):
        chunked_store.open_subject(0)


def test_store_of_release_0_5_0_opens_whole():
    directory = PROJECT_ROOT / "tests/fixtures/store-0.5.0"
    samples = pd.read_csv(directory / "simulated.csv").query("subject == 'sim002'")
    expected = samples[["a", "b"]].to_numpy().reshape(6, 16, 2).swapaxes(1, 2)
    store = Store(directory / "store.zarr")
    subject = store.read_subject(1)
    assert np.array_equal(subject.signals, expected)
    assert subject.labels.tolist() == samples.label[::16].tolist()
    assert subject.times.tolist() == samples.time[::16].tolist()
    assert np.array_equal(store.open_subject(1).read_signals(np.array([4, 1])), expected[[4, 1]])
