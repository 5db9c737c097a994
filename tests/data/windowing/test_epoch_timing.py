"""Epochs keep their position relative to the event: among subjects, and between a model and its new data."""

import mne
import numpy as np
import pytest
from recording_writers import RATE_HZ, Content, make_epochs, make_noise, make_trials, read_windows, write_edf_signals
from scipy.io import savemat

import blocknas
from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.data.dataset import build_data_info
from blocknas.data.options import ImportOptions
from blocknas.data.store import Store
from blocknas.inference.input_data import open_inference_data, resolve_import_options


def describe_training_data(source, tmp_path, job=None, **options):
    store_path = blocknas.import_data(source, tmp_path / "train.zarr", **options)
    return build_data_info(Store(store_path), make_config(job or {}))


def read_for_model(data, data_info, **user_options):
    options = resolve_import_options(data_info, ImportOptions(**user_options))
    (subject,) = open_inference_data(data, None, None, data_info, options).subjects
    return subject


def save_epochs(epochs, path):
    epochs.save(path, overwrite=True)
    return path


def assert_windows_start_at(subject, expected_start):
    np.testing.assert_allclose(subject.signals[:, 0, 0], np.full(8, expected_start), atol=0.005)


@pytest.fixture(params=["objects", "file", "raw"])
def data_info(request, tmp_path):
    """Training data with windows of 1 s from -0.25 s."""
    if request.param == "raw":
        raw = Content(make_trials(["left", "right"])).make_raw()
        return describe_training_data(raw, tmp_path, subject="s1", window="1s", offset=-0.25)
    if request.param == "file":
        return describe_training_data(save_epochs(make_epochs(-0.25), tmp_path / "s1-epo.fif"), tmp_path)
    return describe_training_data(make_epochs(-0.25), tmp_path, subject="s1")


def test_recording_is_cut_where_the_models_windows_were(data_info):
    raw = Content(make_trials(["left", "right"])).make_raw()
    assert read_for_model(raw, data_info).times.tolist() == [1.75, 3.75]
    assert read_for_model(raw, data_info, offset=-0.5).times.tolist() == [1.5, 3.5]
    with pytest.raises(BlocknasError, match="windows around events"):
        read_for_model(Content().make_raw(), data_info)


@pytest.mark.parametrize("is_file", [False, True])
def test_new_epochs_are_cropped_to_the_models_window_or_rejected(data_info, is_file, tmp_path):
    def read_epochs(epochs, **options):
        return read_for_model(
            save_epochs(epochs, tmp_path / "new-epo.fif") if is_file else epochs, data_info, **options
        )

    for tmin, sample_count in ((-0.25, 64), (-0.25, 200), (-1, 200)):
        subject = read_epochs(make_epochs(tmin, sample_count))
        assert subject.signals.shape == (8, 2, 64)
        assert_windows_start_at(subject, -0.25)
    for tmin in (0, -0.5):
        with pytest.raises(BlocknasError, match=r"a window from -0\.25 to 0\.75 s"):
            read_epochs(make_epochs(tmin))
    assert_windows_start_at(read_epochs(make_epochs(0), offset=0), 0)


def test_store_with_another_start_is_rejected(data_info, tmp_path):
    raw = Content(make_trials(["left", "right"])).make_raw()
    same = blocknas.import_data(raw, tmp_path / "same.zarr", subject="s2", window="1s", offset=-0.25)
    assert len(read_for_model(same, data_info).signals) == 2
    other = blocknas.import_data(make_epochs(0), tmp_path / "other.zarr", subject="s2")
    with pytest.raises(BlocknasError, match=r"start 0 s from their event, and the model's -0\.25 s"):
        read_for_model(other, data_info)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_unlabelled_matlab_trials_may_come_last(axes, tmp_path):
    data_info = describe_training_data(make_epochs(), tmp_path, subject="s1")
    windows = make_epochs(seed=1).get_data()
    savemat(tmp_path / "new.mat", {"X": windows.transpose(axes)})
    np.testing.assert_allclose(read_for_model(tmp_path / "new.mat", data_info).signals, windows, rtol=1e-6)


def test_epochs_with_other_starts_are_rejected_or_cut_to_one_span(tmp_path):
    epochs = {"s1": make_epochs(-0.5), "s2": make_epochs(0, seed=1)}
    for name, subject_epochs in epochs.items():
        subject_epochs.save(tmp_path / f"{name}-epo.fif")
    for source in (epochs, tmp_path):
        with pytest.raises(BlocknasError, match=r"start 0 s from their event.* -0\.5 s"):
            blocknas.preview(source)
    for subject in read_windows(tmp_path, window="0.25s", offset=0.125, per_event=True)[0]:
        assert_windows_start_at(subject, 0.125)


def test_model_of_tiled_epochs_tiles_the_same_span(tmp_path):
    data_info = describe_training_data(save_epochs(make_epochs(-0.25), tmp_path / "s1-epo.fif"), tmp_path, window=32)
    raw = Content(make_trials(["left", "right"], duration=1.5)).make_raw()
    assert read_for_model(raw, data_info).times.tolist() == [1.75, 2.25, 3.75, 4.25]


@pytest.mark.parametrize("is_file", [False, True])
def test_recording_gets_the_baseline_correction_of_the_models_epochs(is_file, tmp_path):
    raw = Content(make_trials(["left", "right"])).make_raw().set_channel_types({"C4": "misc"}, on_unit_change="ignore")
    epochs = mne.Epochs(raw, tmin=-0.3, tmax=0.7, baseline=(-0.2, 0), preload=True).crop(tmin=-0.1)
    source, options = (save_epochs(epochs, tmp_path / "s1-epo.fif"), {}) if is_file else (epochs, {"subject": "s1"})
    data_info = describe_training_data(source, tmp_path, **options)
    np.testing.assert_allclose(read_for_model(raw, data_info).signals, epochs.get_data(), atol=1e-11)


def test_model_of_fixed_length_epochs_tiles_a_recording(tmp_path):
    epochs = mne.make_fixed_length_epochs(Content().make_raw(), 5)
    data_info = describe_training_data(epochs, tmp_path, subject="s1", y=list("aabb"))
    assert read_for_model(Content().make_raw(), data_info).times.tolist() == [0, 5, 10, 15]


def test_model_without_a_stored_start_takes_any_epochs(tmp_path):
    """Releases up to 0.5.0 stored no start."""
    data_info = describe_training_data(make_epochs(-0.25), tmp_path, subject="s1")
    for key in ("epoch_start", "windows_per_epoch"):
        del data_info.import_options["facts"][key]
    assert_windows_start_at(read_for_model(make_epochs(-0.5), data_info), -0.5)


def test_model_of_spans_and_points_predicts_both(tmp_path):
    raw = Content([(2, 1, "stimulus"), (6, 0, "response")]).make_raw()
    data_info = describe_training_data(raw, tmp_path, subject="s1", window="1s")
    assert read_for_model(raw, data_info).times.tolist() == [2, 6]


def test_model_of_a_slow_channel_gets_the_rate_of_its_import(tmp_path):
    signals = [("C3", make_noise(), "uV", RATE_HZ), ("ECG", make_noise(1, 256), "mV", 256)]
    path = write_edf_signals(tmp_path / "s1.edf", signals, make_trials("ab"))
    data_info = describe_training_data(path, tmp_path, {"channels": ["C3"]}, window="1s")
    stored_signals = Store(tmp_path / "train.zarr").read_subject(0).signals
    np.testing.assert_array_equal(read_for_model(path, data_info).signals, stored_signals[:, :1])
