"""BioVid and PainMonit, on generated files of their layouts."""

import json

import numpy as np
import pandas as pd
import pytest
from generated_biovid import write_biovid_dataset
from helpers import PROJECT_ROOT
from scipy import signal

import blocknas
from blocknas import BlocknasError
from blocknas.data.store import Store


def test_biovid_filters_match_scipy_reference(tmp_path):
    root = write_biovid_dataset(tmp_path / "BioVid/PartA", subject_count=2, files_per_class=1)
    (root / "biosignals_raw/.DS_Store").write_text("x")
    (root / "biosignals_filtered").mkdir()
    store = Store(blocknas.import_data(tmp_path / "BioVid", tmp_path / "a.zarr"))
    assert (store.info.length, store.info.window, store.info.shift_step, store.info.rate_hz) == (1408, 1152, 64, 256)
    assert store.info.class_names == ["T0", "T1", "T2", "T3", "T4"]
    time, _, ecg, emg = np.loadtxt(next(root.glob("*/071309_w_21/*PA4*")), skiprows=1).T[:4]

    def apply_filter(values, order, band, kind):
        return signal.sosfiltfilt(signal.butter(order, band, kind, fs=512, output="sos"), values)

    ecg = apply_filter(ecg, 3, [0.1, 250], "band")
    filtered = [
        ecg - np.polynomial.Polynomial.fit(time, ecg, 5)(time),
        apply_filter(emg, 4, [20, 250], "band"),
    ]
    expected = signal.resample_poly(filtered, 1, 2, axis=1, padtype="line")
    np.testing.assert_allclose(store.read_subject(0).signals[4, 1:], expected, rtol=1e-5, atol=1e-4)


def test_biovid_eda_filter_preserves_late_response(tmp_path):
    seconds = np.arange(-60 * 512, 60 * 512) / 512
    gsr = 5 + np.clip(seconds - 4, 0, 1)
    continuous_response = signal.sosfiltfilt(signal.butter(3, 0.2, fs=512, output="sos"), gsr)[60 * 512 :][:2816]
    root = write_biovid_dataset(tmp_path / "a", subject_count=1, files_per_class=1)
    path = next(root.glob("*/*/*BL1*"))
    table = pd.read_csv(path, sep="\t").assign(gsr=gsr[60 * 512 :][:2816])
    table.to_csv(path, sep="\t", index=False)
    imported = Store(blocknas.import_data(root, tmp_path / "a.zarr")).read_subject(0).signals[0, 0]
    assert np.ptp(continuous_response) > 0.9
    np.testing.assert_allclose(imported, continuous_response[::2], atol=0.02)


def test_store_with_old_eda_filter_opens_with_warning(tmp_path, caplog):
    path = blocknas.import_data(
        write_biovid_dataset(tmp_path / "a", subject_count=1, files_per_class=1), tmp_path / "a.zarr"
    )
    blocknas.info(path)
    assert "again" not in caplog.text
    metadata = json.loads((path / "zarr.json").read_text())
    metadata["attributes"]["blocknas"] |= {"format": 1, "import_options": {}}
    (path / "zarr.json").write_text(json.dumps(metadata))
    assert len(blocknas.info(path).subjects) == 1
    assert "Import the download again" in caplog.text


def test_biovid_part_b_has_facial_channels_in_any_dialect(tmp_path):
    root = write_biovid_dataset(
        tmp_path / "b", subject_count=1, files_per_class=1, part="B", signal_directory="biosignals_filtered"
    )
    original_info = Store(blocknas.import_data(root, tmp_path / "original_info.zarr")).info
    for path in root.glob("*/*/*.csv"):
        path.write_text(path.read_text().replace("\t", ";").replace(".", ",").upper())
    assert len(original_info.channels) == 5
    assert Store(blocknas.import_data(root, tmp_path / "resaved.zarr")).info.subjects == original_info.subjects


def test_truncated_biovid_file_is_rejected_or_dropped(tmp_path):
    root = write_biovid_dataset(tmp_path / "a", subject_count=2, files_per_class=1)
    path = next(root.glob("*/071310_w_21/*PA2*"))
    path.write_bytes(path.read_bytes()[:40_000])
    with pytest.raises(BlocknasError, match=path.name):
        blocknas.import_data(root, tmp_path / "a.zarr")
    assert Store(blocknas.import_data(root, tmp_path / "a.zarr", drop_bad=True)).info.dropped_windows == 1


def write_authors_layout(root):
    rng = np.random.default_rng(0)
    for split, window_count in (("Train", 20), ("Test", 10)):
        for sensor in ("GSR", "ECG", "EMG"):
            (root / split / sensor).mkdir(parents=True)
            for subject in range(6):
                np.save(root / split / sensor / f"p_{subject}_label.npy", np.arange(window_count) % 5)
                np.save(root / split / sensor / f"p_{subject}_data.npy", np.full((window_count, 1152), np.nan))
                np.savez(root / split / sensor / f"p_{subject}_data.npz", data=rng.normal(size=(window_count, 1152, 1)))


@pytest.mark.slow
def test_authors_layout_fits_on_train_and_scores_test(tmp_path):
    write_authors_layout(tmp_path / "BioVid/PartA")
    store = blocknas.import_data(tmp_path / "BioVid", tmp_path / "a.zarr")
    result = blocknas.run(
        store,
        job=PROJECT_ROOT / "jobs/biovid-fixed.toml",
        out=tmp_path / "run",
        workers=1,
        recipe="default",
        search={"epochs": 1},
        refit={"epochs": 1},
    )
    assert result.subjects.windows.tolist() == [4] * 6
    assert result.summary["compute"]["trained_windows"] == 6 * 2 * 5 * 8
    assert "Published accuracy" in (result.path / "report.html").read_text()


def test_authors_layout_rejects_mismatched_labels(tmp_path):
    write_authors_layout(tmp_path / "in")
    np.save(tmp_path / "in/Test/EMG/p_3_label.npy", np.zeros(10))
    with pytest.raises(BlocknasError, match="labels of p_3 differ"):
        blocknas.import_data(tmp_path / "in", tmp_path / "a.zarr")


@pytest.mark.parametrize(("label", "class_count"), [(None, 6), ("covas", 5)])
def test_painmonit_reads_selected_labels(tmp_path, label, class_count):
    X = np.random.default_rng(0).normal(size=(12, 2500, 6, 1))
    rows = np.arange(12)
    arrays = {
        "X": X,
        "y_heater": np.eye(6)[rows % 6],
        "y_covas": np.eye(5)[rows % 5],
        "subjects": rows // 6,
    }
    for name, values in arrays.items():
        np.save(tmp_path / name, values)
    store = Store(blocknas.import_data(tmp_path, tmp_path / "p.zarr", label=label))
    assert (len(store.info.classes), store.info.channels[1], store.info.rate_hz) == (class_count, "Eda_E4", 250)
    np.testing.assert_allclose(store.read_subject(1).signals[0, 4], X[6, :, 4, 0], rtol=1e-6)
