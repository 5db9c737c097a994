"""One signal must not be imported under two subject ids."""

import numpy as np
import pandas as pd
import pytest
from helpers import REAL_DATA_DIRECTORY, requires_real_data
from hypothesis import given, settings
from hypothesis import strategies as st
from table_inputs import (
    count_subject_windows,
    generate_noise,
    make_dataframe,
    preview_import,
    write_csv,
)

import blocknas
from blocknas import BlocknasError


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([8, 32, 200, 1000]), st.floats(0.01, 0.99), st.integers(1, 4), st.integers(0, 99))
def test_shifted_copy_is_rejected(window_length, shift_fraction, channel_count, seed):
    values = np.random.default_rng(seed).normal(size=(3, channel_count, 41 * window_length))
    start = max(1, int(shift_fraction * window_length))
    values[2, :, : 10 * window_length] = values[0, :, start : start + 10 * window_length]
    X = values.reshape(3, channel_count, 41, window_length).swapaxes(1, 2).reshape(-1, channel_count, window_length)
    with pytest.raises(BlocknasError, match=r"subject c is in part a copy of window \d+ of subject a"):
        blocknas.preview(X, y=np.arange(123) % 2, subject=np.repeat(list("abc"), 41))


@pytest.mark.parametrize("options", [{}, {"band": "1,20"}, {"resample": 25}, {"centre": "all"}])
def test_copy_is_rejected_despite_preprocessing(tmp_path, options):
    values = generate_noise(300)
    for name, start in (("s1", 0), ("s2", 7)):
        write_csv(tmp_path / f"{name}.csv", make_dataframe(256, emg=values[start : start + 256]))
    with pytest.raises(BlocknasError, match=r"s2.csv.* copy of .*s1.csv.*--same s2=s1"):
        preview_import(tmp_path, rate=100, **options)
    assert len(count_subject_windows(tmp_path, rate=100, allow_shared=True, **options)) == 2
    assert list(count_subject_windows(tmp_path, rate=100, same="s2=s1", **options)) == ["s1"]


@pytest.mark.parametrize(
    "transform", [lambda x: x.round(2), lambda x: 1000 * x, lambda x: x + 50], ids=["rounded", "scaled", "offset"]
)
def test_transformed_copy_is_rejected(tmp_path, transform):
    values = generate_noise(300)
    write_csv(tmp_path / "s1.csv", make_dataframe(256, emg=values[:256]))
    write_csv(tmp_path / "s2.csv", make_dataframe(256, emg=transform(values[5:261])))
    with pytest.raises(BlocknasError, match="in part a copy"):
        preview_import(tmp_path, window=64)


def test_quantized_linear_and_periodic_signals_are_not_duplicates():
    rng = np.random.default_rng(0)
    quantized = rng.integers(-1, 2, (4000, 1, 16))
    quantized[:, 0, 0] = 10 + np.arange(4000)
    ramps = np.arange(40)[:, None, None] + np.arange(16.0)
    sinusoids = np.sin(np.arange(640) * np.pi / 4 + 0.3) + 1e-3 * rng.normal(size=(40, 1, 640))
    for X in (quantized, ramps, sinusoids):
        assert len(blocknas.preview(X, y=np.arange(len(X)) % 2, subject=np.arange(len(X)) % 20).subjects) == 20


@requires_real_data
@pytest.mark.parametrize("path", sorted(REAL_DATA_DIRECTORY.glob("*.npz")), ids=lambda path: path.stem)
def test_real_data_passes_validation(path):
    assert len(blocknas.preview(path).subjects) == len(pd.unique(np.load(path)["subject"]))
