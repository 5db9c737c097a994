"""`predict` reads and preprocesses new data like the training data, or rejects it."""

import mne
import numpy as np
import pandas as pd
import pytest
import torch
from generated_biovid import write_biovid_dataset
from helpers import run_worker
from table_inputs import write_csv
from typer.testing import CliRunner

import blocknas
from blocknas import BlocknasError
from blocknas.cli.app import app
from blocknas.config.job_file import make_config
from blocknas.data.dataset import build_data_info
from blocknas.data.format_detection import open_source
from blocknas.data.options import ImportOptions, ModelInputSpec
from blocknas.data.readers.arrays import create_source_from_arrays
from blocknas.data.source import SubjectData
from blocknas.data.store import Store
from blocknas.inference import predict
from blocknas.inference.export import write_model
from blocknas.inference.input_data import get_channel_order, open_inference_data, resolve_import_options
from blocknas.inference.model_card import read_model_card
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.search.final_model import fit_final_network

pytestmark = pytest.mark.xdist_group("predict")


def make_recording(seed, rate=32):
    """Generate 8 seconds. In the last 4 seconds, `emg` has three times the amplitude."""
    rng = np.random.default_rng(seed)
    seconds = np.arange(8 * rate) / rate
    waves = sum(np.sin(2 * np.pi * frequency * seconds + rng.uniform(0, 7)) for frequency in (2.3, 3.7, 5.1, 6.9))
    emg = 500 + waves * np.where(seconds < 4, 20, 60)
    eda = rng.normal(size=len(seconds))
    return pd.DataFrame({"time": seconds, "emg": emg, "eda": eda, "label": np.where(seconds < 4, "low", "high")})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    for index in range(4):
        write_csv(directory / f"in/s{index}.csv", make_recording(index))
    write_csv(directory / "in/s9.csv", make_recording(9).assign(emg=lambda table: 50 * table.emg))
    store = blocknas.import_data(directory / "in", directory / "a.zarr", window="1s", band="1,12")
    settings = {"protocol.kind": "fixed", "exclude_subjects": ["s9"], "device": "cpu"}
    with lock_run_directory(directory / "run"):
        run = prepare_run_directory(make_config(settings, {"data": store, "out": directory / "run"}))
    run_worker(run)
    blocknas.report(run.path)
    write_model(run, *fit_final_network(run, torch.device("cpu")), include_onnx=False)
    return run


def test_run_predictions_include_file_and_time(run):
    table = blocknas.report(run.path).predictions
    assert table[["file", "time", "row"]].iloc[10].tolist() == ["s1.csv", 2, 65]
    assert blocknas.audit(run.path).passed


def test_card_has_preprocessing_and_range_of_training_subjects_only(run):
    signals = np.concatenate([Store(run.store_path).read_subject(index).signals for index in range(4)])
    assert [channel_range.highest for channel_range in read_model_card(run.model_directory).ranges] == signals.max(
        axis=(0, 2)
    ).tolist()
    assert "band 1 to 12 Hz" in (run.model_directory / "README.md").read_text()


def test_predict_applies_training_preprocessing_and_scores_labels(run, tmp_path):
    path = write_csv(tmp_path / "new.csv", make_recording(20).iloc[:, ::-1])
    arguments = ["predict", str(run.model_directory), str(path), "--out", str(tmp_path / "out.csv")]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    table = pd.read_csv(tmp_path / "out.csv")
    store = blocknas.import_data(path, tmp_path / "new.zarr", window=32, band=(1, 12))
    np.testing.assert_allclose(table.p_high, blocknas.predict(run.model_directory, store).p_high, atol=1e-6)
    assert (table.file.unique().tolist(), table.time.tolist()) == (["new.csv"], list(range(8)))
    assert table.unusual.isna().all()
    assert f"Accuracy {100 * (table.predicted == table.label).mean():.1f}%" in output
    with pytest.raises(BlocknasError, match="--band none"):
        blocknas.predict(run.model_directory, blocknas.import_data(path, tmp_path / "raw.zarr", window=32))


@pytest.mark.parametrize("missing_label", ["", "NaN", None])
def test_unlabelled_windows_are_predicted_but_not_scored(run, tmp_path, missing_label):
    table = make_recording(20)
    partly_labelled = table.assign(label=table.label.where(table.time < 3, missing_label))
    predictions = blocknas.predict(run.model_directory, write_csv(tmp_path / "new.csv", partly_labelled))
    assert (len(predictions), predictions.attrs["score"]["windows"]) == (8, 3)
    predictions = blocknas.predict(
        run.model_directory, write_csv(tmp_path / "new.csv", table.assign(label=missing_label))
    )
    assert (len(predictions), predictions.attrs["score"]) == (8, None)


@pytest.mark.parametrize("time_scale", [1, 1000])
def test_different_rate_is_rejected_unless_resampled(run, tmp_path, time_scale):
    table = make_recording(20, rate=64)
    path = write_csv(tmp_path / "fast.csv", table.assign(time=time_scale * table.time))
    with pytest.raises(BlocknasError, match="--resample 32"):
        blocknas.predict(run.model_directory, path)
    assert blocknas.predict(run.model_directory, path, resample=32, rate=64).time.tolist() == list(range(8))
    table = make_recording(20)
    assert len(blocknas.predict(run.model_directory, write_csv(path, table.assign(time=time_scale * table.time)))) == 8


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e3])
def test_different_units_are_rejected_converted_or_flagged(run, tmp_path, factor):
    table = make_recording(20)
    expected = blocknas.predict(run.model_directory, write_csv(tmp_path / "same.csv", table)).p_high
    path = write_csv(tmp_path / "other.csv", table.assign(emg=factor * table.emg))
    with pytest.raises(BlocknasError, match=r"other\.csv: channel 'emg'.*--scale"):
        blocknas.predict(run.model_directory, path)
    np.testing.assert_allclose(
        blocknas.predict(run.model_directory, path, scale={"emg": 1 / factor}).p_high, expected, atol=1e-5
    )
    assert set(blocknas.predict(run.model_directory, path, allow_unusual=True).unusual) == {"emg"}


def test_outlier_window_is_flagged(run, tmp_path, caplog):
    table = make_recording(20)
    table.loc[80, "eda"] = 60
    predictions = blocknas.predict(run.model_directory, write_csv(tmp_path / "new.csv", table))
    assert predictions.unusual.tolist() == ["", "", "eda", "", "", "", "", ""]
    assert "1 of 8 windows lie far outside" in caplog.text


def test_different_channels_are_rejected(run, tmp_path):
    with pytest.raises(BlocknasError, match="no column 'eda'"):
        blocknas.predict(
            run.model_directory, write_csv(tmp_path / "new.csv", make_recording(20).rename(columns={"eda": "ecg"}))
        )
    with pytest.raises(BlocknasError, match="has 3 channels"):
        blocknas.predict(run.model_directory, np.ones((2, 3, 32)))


def test_mne_inputs_give_same_predictions_as_csv(run, tmp_path):
    table = make_recording(20)
    expected = blocknas.predict(run.model_directory, write_csv(tmp_path / "new.csv", table)).p_high
    raw = mne.io.RawArray(table[["eda", "emg"]].T, mne.create_info(["EDA", "EMG"], 32, "misc"), verbose="error")
    raw.save(tmp_path / "new_raw.fif", fmt="double", verbose="error")
    for data in (raw, tmp_path / "new_raw.fif"):
        np.testing.assert_allclose(blocknas.predict(run.model_directory, data).p_high, expected, atol=1e-5)
    assert len(blocknas.predict(run.model_directory, mne.make_fixed_length_epochs(raw, 1, verbose="error"))) == 8


@pytest.mark.parametrize(
    ("imported_channels", "input_channels", "channel_count", "expected_order"),
    [
        (["0", "1"], ["1", "0"], 2, [1, 0]),
        (["0", "1", "2"], ["2", "0"], 3, [2, 0]),
        (["0", "1", "2"], ["2", "0"], 2, [0, 1]),
        (["eda", "ecg"], ["ecg", "eda"], 2, [1, 0]),
        ([], ["1", "0"], 2, [1, 0]),
    ],
)
def test_unnamed_channels_are_indexed_as_in_training_data(
    imported_channels, input_channels, channel_count, expected_order
):
    model_input = ModelInputSpec(channels=imported_channels, input_channels=input_channels, stored_length=4)
    source = create_source_from_arrays(
        np.ones((1, channel_count, 4)), None, None, ImportOptions(model_input=model_input)
    )
    assert get_channel_order(source, channel_count, model_input) == expected_order


def test_event_locked_model_requires_events(run, tmp_path):
    data_info = run.data_info.model_copy(
        update={"import_options": {"window": "32", "offset": -0.5, "facts": {"cut": "points"}}}
    )
    path = write_csv(tmp_path / "new.csv", make_recording(20))
    events = write_csv(tmp_path / "e.csv", "onset,duration\n2,0\n5,0\n")
    with pytest.raises(BlocknasError, match="--events"):
        open_source(path, resolve_import_options(data_info, ImportOptions()))
    (subject,) = open_source(path, resolve_import_options(data_info, ImportOptions(events=events))).subjects
    assert subject.times.tolist() == [1.5, 4.5]


def test_biovid_model_uses_its_training_eda_filter(tmp_path):
    root = write_biovid_dataset(tmp_path / "a", subject_count=1, files_per_class=1)
    store = Store(blocknas.import_data(root, tmp_path / "a.zarr"))
    current_info = build_data_info(store, make_config({}))
    legacy_info = current_info.model_copy(update={"import_options": {}})
    current_subject, legacy_subject = (
        next(iter(open_source(root, resolve_import_options(info, ImportOptions())).subjects))
        for info in (current_info, legacy_info)
    )
    np.testing.assert_array_equal(current_subject.signals, store.read_subject(0).signals)
    assert (legacy_subject.signals != current_subject.signals).any(axis=(0, 2)).tolist() == [True, False, False]
    with pytest.raises(BlocknasError, match="EDA filter"):
        open_inference_data(store.path, None, None, legacy_info, resolve_import_options(legacy_info, ImportOptions()))


@pytest.mark.slow
def test_run_accepts_raw_objects(tmp_path):
    def make_raw(seed):
        raw = mne.io.RawArray(make_recording(seed)[["emg"]].T, mne.create_info(["emg"], 32, "emg"), verbose="error")
        return raw.set_annotations(mne.Annotations([0, 4], 4, ["low", "high"]))

    raws = {f"s{seed}": make_raw(seed) for seed in range(3)}
    settings = {"protocol.kind": "fixed", "search.families": "statistics_kernel"}
    result = blocknas.run(raws, window="1s", out=tmp_path / "run", workers=1, progress=False, **settings)
    assert result.predictions.time.tolist() == list(range(8)) * 3


def test_single_window_predicts_in_every_form(run, tmp_path):
    frame = make_recording(20)[:32]
    window = frame[["emg", "eda"]].to_numpy().T
    np.save(tmp_path / "window.npy", window)
    expected = blocknas.predict(run.model_directory, window[None])
    changed_frame = frame.iloc[:, ::-1].rename(columns=str.upper).assign(note="text", other=np.nan)
    frames = [frame, changed_frame, frame.convert_dtypes(), frame[["eda", "emg"]].T, pd.DataFrame(window.T), [frame]]
    for data in (window, window.T, window.tolist(), tmp_path / "window.npy", *frames):
        pd.testing.assert_frame_equal(blocknas.predict(run.model_directory, data), expected)


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda frame: frame.iloc[:, ::-1].rename(columns=str.upper).assign(note="text"),
        lambda frame: frame.set_index(pd.to_timedelta(frame.time.to_numpy(), "s")).drop(columns="time"),
        lambda frame: frame.convert_dtypes().astype({"label": "category"}).set_index("time"),
    ],
)
def test_dataframe_of_samples_predicts_like_its_file(run, tmp_path, convert_frame):
    frame = make_recording(20)
    columns = ["p_high", "label", "time"]
    expected = blocknas.predict(run.model_directory, write_csv(tmp_path / "new.csv", frame))[columns]
    pd.testing.assert_frame_equal(blocknas.predict(run.model_directory, convert_frame(frame))[columns], expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_recording(20)[:32].drop(columns="eda"), "no column 'eda'"),
        (make_recording(20).drop(columns="eda"), "no column 'eda'"),
        (make_recording(20, rate=64)[:32], "64 Hz"),
        (make_recording(20)[:20], "no usable window of 32 samples"),
        (np.ma.masked_greater(make_recording(20)[["emg", "eda"]][:32].to_numpy().T, 500), "masked value"),
    ],
)
def test_unsuitable_window_raises(run, data, message):
    with pytest.raises(BlocknasError, match=message):
        blocknas.predict(run.model_directory, data)


def test_predictions_do_not_depend_on_chunk_size(run, tmp_path, monkeypatch):
    frame = make_recording(20)
    store = blocknas.import_data(write_csv(tmp_path / "s20.csv", frame), tmp_path / "a.zarr", window="1s", band="1,12")
    inputs = [store, frame, frame[["emg", "eda"]].to_numpy().reshape(8, 32, 2)]
    expected_tables = [blocknas.predict(run.model_directory, data) for data in inputs]
    batch_sizes = []
    predict_in_batches = predict._predict_in_batches

    def record_batch(model, windows):
        batch_sizes.append(len(windows))
        return predict_in_batches(model, windows)

    monkeypatch.setattr(predict, "_predict_in_batches", record_batch)
    monkeypatch.setattr("blocknas.data.chunked_array.MAX_CHUNK_BYTES", 3 * 2 * 32 * 4)
    for data, expected in zip(inputs, expected_tables, strict=True):
        pd.testing.assert_frame_equal(blocknas.predict(run.model_directory, data), expected, atol=1e-5)
    assert max(batch_sizes) == 3


@pytest.mark.parametrize(
    ("adapt", "calibration_count", "first_index"), [(2, 2, 2), (3, 3, 3), (7, 7, 7), ("all", 9, 0)]
)
def test_calibration_spans_chunks(adapt, calibration_count, first_index):
    chunks = (SubjectData("s1", signals, None) for signals in np.split(np.arange(9), 3))
    calibrations = []
    remaining_chunks = predict._calibrate_model(calibrations.append, chunks, adapt)
    assert calibrations[0].tolist() == list(range(calibration_count))
    assert np.concatenate([chunk.signals for chunk in remaining_chunks]).tolist() == list(range(first_index, 9))
