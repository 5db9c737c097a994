import io
import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from helpers import make_dataset, run_cli, run_cli_checked, save_npz

import blocknas
from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.data.dataset import build_data_info, read_subjects
from blocknas.data.store import Store


def import_arrays(tmp_path, arrays, name="data", **options):
    npz_path = save_npz(tmp_path / f"{name}.npz", arrays)
    return Store(blocknas.import_data(npz_path, tmp_path / f"{name}.zarr", **options))


@pytest.fixture(scope="module")
def reference_store(tmp_path_factory):
    """The store of `make_dataset()`. A test that modifies it must use `store_copy`."""
    return import_arrays(tmp_path_factory.mktemp("reference"), make_dataset())


@pytest.fixture
def store_copy(tmp_path, reference_store):
    return shutil.copytree(reference_store.path, tmp_path / "data.zarr")


def test_store_round_trips(reference_store):
    arrays = make_dataset()
    for subject in reference_store.to_source().subjects:
        assert np.array_equal(subject.signals, arrays["X"][subject.window_indices])
        assert set(arrays["subject"][subject.window_indices]) == {subject.id}


@pytest.mark.parametrize(
    "get_overrides",
    [
        lambda arrays: {"X": arrays["X"].astype(">f8")},
        lambda arrays: {"X": arrays["X"][..., None]},
        lambda arrays: {"X": np.asfortranarray(arrays["X"])},
        lambda arrays: {"X": arrays["X"].swapaxes(1, 2), "channels": np.array(["0", "1"])},
        lambda arrays: {"y": np.eye(2)[arrays["y"]]},
        lambda arrays: {"y": arrays["y"].astype(float)[:, None]},
        lambda arrays: {"y": arrays["y"].astype(str), "subject": arrays["subject"].astype("S")},
    ],
)
def test_equivalent_array_encodings_give_same_store(tmp_path, reference_store, get_overrides):
    arrays = make_dataset()
    store = import_arrays(tmp_path, arrays | get_overrides(arrays))
    assert store.info.subjects == reference_store.info.subjects


def test_memory_mapped_npz_gives_same_store(tmp_path, reference_store, monkeypatch):
    monkeypatch.setattr("blocknas.data.mapped_arrays.MAX_IN_MEMORY_BYTES", 0)
    assert import_arrays(tmp_path, make_dataset()).info.subjects == reference_store.info.subjects


def test_channels_last_npy_requires_axes_option(tmp_path, reference_store):
    arrays = make_dataset()
    (tmp_path / "files").mkdir()
    for name, values in (arrays | {"X": arrays["X"].swapaxes(1, 2)}).items():
        np.save(tmp_path / "files" / name, values)
    with pytest.raises(BlocknasError, match="--axes"):
        blocknas.import_data(tmp_path / "files", tmp_path / "a.zarr")
    store = Store(blocknas.import_data(tmp_path / "files/X.npy", tmp_path / "a.zarr", axes="channels-last"))
    assert store.info.subjects == reference_store.info.subjects


def test_store_preserves_subject_id_strings(tmp_path):
    names = ["01", "1", "a/b", "../x", "A", "a"]
    store = import_arrays(tmp_path, make_dataset() | {"subject": np.resize(names, 144)}, ids="exact")
    assert sorted(subject.id for subject in store.info.subjects) == sorted(names)


def set_signal_values(arrays, index, value):
    arrays["X"][index] = value
    return arrays


@pytest.mark.parametrize(
    ("modify_arrays", "message"),
    [
        (lambda arrays: set_signal_values(arrays, (8, 0, 3), np.nan), "window 8 of subject s2"),
        (lambda arrays: set_signal_values(arrays, (8, 0, 3), -np.inf), "window 8 of subject s2"),
        (
            lambda arrays: set_signal_values(arrays, 1, arrays["X"][0]),
            "window 1 of subject s1 is the same as window 0 of subject s0",
        ),
        (lambda arrays: arrays | {"y": arrays["y"][:-1]}, "144 windows, but y has 143"),
        (lambda arrays: arrays | {"y": np.ones((144, 2))}, "not one-hot"),
        (lambda arrays: arrays | {"X": arrays["X"].astype(complex)}, "real numbers"),
        (lambda arrays: {"X": arrays["X"], "y": arrays["y"]}, "no array `subject`"),
    ],
)
def test_invalid_arrays_raise_and_create_no_store(tmp_path, modify_arrays, message):
    with pytest.raises(BlocknasError, match=message):
        import_arrays(tmp_path, modify_arrays(make_dataset()))
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_drop_bad_removes_nan_windows_and_keeps_constant_duplicates(tmp_path):
    arrays = make_dataset()
    arrays["X"][:6] = 0
    arrays["X"][6:9] = np.nan
    store = import_arrays(tmp_path, arrays, drop_bad=True)
    assert store.info.dropped_windows == 3
    assert store.read_subject(0).window_indices[:2].tolist() == [0, 12]


def test_import_never_loads_pickles(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    with pytest.raises(BlocknasError, match="pickled"):
        import_arrays(tmp_path, make_dataset() | {"y": np.array([PicklePayload()] * 144)})
    (tmp_path / "data.npz").write_bytes(pickle.dumps(PicklePayload()))
    with pytest.raises(BlocknasError, match="not a NumPy file"):
        blocknas.import_data(tmp_path / "data.npz", tmp_path / "data.zarr")
    assert not (tmp_path / "executed").exists()


def test_oversized_npz_header_raises_with_sizes(tmp_path):
    path = save_npz(tmp_path / "huge.npz", {"y": [0], "subject": [0]})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 3, 1000)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("X.npy", header.getvalue())
    with pytest.raises(BlocknasError, match=r"is truncated: shape .* takes 12,000.0 GB"):
        blocknas.import_data(path, tmp_path / "huge.zarr")


def test_cli_reports_truncated_npz_without_traceback(tmp_path, data_file):
    (tmp_path / "truncated.npz").write_bytes(data_file.read_bytes()[:5000])
    process = run_cli("import", tmp_path / "truncated.npz", tmp_path / "truncated.zarr")
    assert process.returncode == 1
    assert process.stderr.startswith(f"Error: {tmp_path / 'truncated.npz'} is truncated")


def test_import_does_not_overwrite_store(tmp_path, store_copy):
    with pytest.raises(BlocknasError, match="already exists"):
        import_arrays(tmp_path, make_dataset(subject_count=3))
    assert len(Store(store_copy).info.subjects) == 6


@pytest.mark.parametrize("chunk", ["signals/2/c/0/0/0", "windows/c/0/0"])
@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b"\1" + path.read_bytes()[1:]),
        lambda path: path.write_bytes(path.read_bytes()[:-3]),
    ],
)
def test_run_rejects_corrupt_chunk(tmp_path, store_copy, chunk, corrupt_file):
    corrupt_file(store_copy / chunk)
    with pytest.raises(BlocknasError, match="missing or altered"):
        blocknas.run(store_copy, out=tmp_path / "run")


def test_store_rejects_newer_format(store_copy):
    path = store_copy / "zarr.json"
    metadata = json.loads(path.read_text())
    metadata["attributes"]["blocknas"]["format"] = 99
    path.write_text(json.dumps(metadata))
    with pytest.raises(BlocknasError, match="Upgrade blocknas"):
        Store(store_copy)


def test_config_selects_classes_channels_and_subjects(tmp_path):
    arrays = make_dataset(class_count=3) | {"channels": ["EDA", "ECG"], "classes": ["low", "mid", "high"]}
    store = import_arrays(tmp_path, arrays)
    config = make_config({"classes": ["HIGH", 0], "channels": ["ecg"], "exclude_subjects": ["s0"]})
    data_info = build_data_info(store, config)
    assert (data_info.classes, data_info.class_names, data_info.channels) == (["0", "2"], ["low", "high"], ["ECG"])
    subject = next(read_subjects(store, data_info))
    assert np.array_equal(subject.signals, arrays["X"][(arrays["subject"] == "s1") & (arrays["y"] != 1), 1:])
    with pytest.raises(BlocknasError, match="exclude_subjects: there is no 's9'"):
        build_data_info(store, make_config({"exclude_subjects": ["s9"]}))


def test_info_describes_and_plots_simulated_store(tmp_path):
    store = blocknas.simulate(tmp_path / "sim.zarr", subjects=3, windows=4)
    output = run_cli_checked("info", store, "--plot", tmp_path / "sample.png")
    assert "(simulated)" in output
    assert "1152 samples (256 Hz, 4.5 s)" in output
    assert (tmp_path / "sample.png").read_bytes().startswith(b"\x89PNG")
