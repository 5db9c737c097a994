"""Privacy of a deployed model, protection of user files, and the score and unit checks of `predict`."""

import shutil

import numpy as np
import pytest
import torch
from helpers import REAL_DATA_DIRECTORY, make_dataset, requires_real_data, run_worker, save_npz

import blocknas
from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.inference import export
from blocknas.inference.amplitudes import check_amplitudes, summarize_amplitudes
from blocknas.inference.model_card import read_model_card
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.search.final_model import fit_final_network
from blocknas.storage.run_directory import RunDirectory

pytestmark = pytest.mark.xdist_group("safety")
NEW_DATA = make_dataset(seed=1)


def write_model(run):
    export.write_model(run, *fit_final_network(run, torch.device("cpu")), include_onnx=False)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def deployed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("safety")
    arrays = make_dataset(subject_count=8)
    arrays["subject"] = np.char.add("patient-", arrays["subject"])
    store = blocknas.import_data(
        save_npz(directory / "a.npz", arrays), directory / "a.zarr", same="patient-s6=patient-s5"
    )
    settings = {"data": store, "out": directory / "run", "exclude_subjects": ["patient-s7"], "device": "cpu"}
    with lock_run_directory(directory / "run"):
        run = prepare_run_directory(
            make_config(settings | {"protocol.kind": "fixed", "search.families": "statistics_kernel"})
        )
    run_worker(run)
    blocknas.report(run.path)
    write_model(run)
    return run


@pytest.fixture
def run(deployed_run, tmp_path):
    return RunDirectory(shutil.copytree(deployed_run.path, tmp_path / "run"))


def test_model_contains_no_subject_id_or_digest(run):
    identifiers = [
        "patient-",
        run.data_info.fingerprint,
        *(subject.digest for subject in run.data_info.subjects.values()),
    ]
    content = b"".join(read_files(run.model_directory).values())
    assert [identifier for identifier in identifiers if identifier.encode() in content] == []
    training = read_model_card(run.model_directory).training
    assert (training.subject_count, training.class_window_counts, training.class_priors) == (6, [84, 84], [0.5, 0.5])
    assert "| 84 | 50.0% |" in (run.model_directory / "README.md").read_text()


def test_redeployment_keeps_user_files(run):
    (run.model_directory / "LICENSE.txt").write_text("licence")
    (run.model_directory / "README.md").write_text("edited card")
    write_model(run)
    assert (run.model_directory / "LICENSE.txt").read_text() == "licence"
    assert [path.read_text() for path in run.path.glob("backups/*/model/*")] == ["edited card"]


def test_interrupted_deployment_keeps_previous_model(run, monkeypatch):
    def raise_interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    expected = read_files(run.model_directory)
    monkeypatch.setattr(export, "render_template", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_model(run)
    assert read_files(run.model_directory) == expected


@pytest.mark.parametrize(
    "output_name",
    [
        *("new/a.csv", "symlink.csv", "hard_link.csv", "linked/a.csv", "new", "labels.csv", "notes.txt"),
        *("run/predictions.csv", "run/subjects.csv", "run/run.json", "run/model/model.json", "run/model/STALE.txt"),
        "notes.txt/predictions.csv",
    ],
)
def test_predict_does_not_overwrite_other_files(run, tmp_path, output_name):
    (tmp_path / "new").mkdir()
    # These files have the header of predictions, so they are protected only because they are inputs.
    (tmp_path / "new/a.csv").write_text("window,predicted\n1,2\n")
    (tmp_path / "labels.csv").write_text("window,predicted,subject,label\n0,0,a,1\n")
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "symlink.csv").symlink_to("new/a.csv")
    (tmp_path / "hard_link.csv").hardlink_to(tmp_path / "new/a.csv")
    (tmp_path / "linked").symlink_to("new")
    (run.path / "subjects.csv").unlink()
    expected = read_files(tmp_path)
    with pytest.raises(BlocknasError, match="Name a new CSV file"):
        blocknas.predict(
            run.model_directory, tmp_path / "new", labels=tmp_path / "labels.csv", out=tmp_path / output_name
        )
    assert read_files(tmp_path) == expected


def test_predict_replaces_its_output_and_backs_up_edits(run, tmp_path):
    output_path = tmp_path / "out.csv"
    blocknas.predict(run.model_directory, NEW_DATA["X"][:5], out=output_path)
    blocknas.predict(run.model_directory, NEW_DATA["X"][:9], out=output_path)
    assert len(output_path.read_text().splitlines()) == 10
    assert not (tmp_path / "backups").exists()
    edited = output_path.read_text() + "a note"
    output_path.write_text(edited)
    blocknas.predict(run.model_directory, NEW_DATA["X"][:5], out=output_path)
    assert (tmp_path / "backups/1/out.csv").read_text() == edited


def test_predict_pools_balanced_accuracy_of_single_class_subjects(run):
    controls = NEW_DATA["X"][NEW_DATA["y"] == 0][:20]
    table = blocknas.predict(run.model_directory, controls, y=[0] * 18 + [1] * 2, subject=np.arange(20) // 2)
    assert set(table.predicted) == {"0"}
    assert table.attrs["score"] == {"accuracy": 0.9, "balanced_accuracy": 0.5, "windows": 20, "subjects": 10}


@pytest.mark.parametrize("factor", [9.81, 0.2, np.array([[1], [9.81]])])
@pytest.mark.parametrize("subject", [None, NEW_DATA["subject"], np.arange(len(NEW_DATA["X"]))])
def test_predict_rejects_different_amplitude(run, factor, subject):
    assert len(blocknas.predict(run.model_directory, NEW_DATA["X"], subject=subject)) == len(NEW_DATA["X"])
    with pytest.raises(BlocknasError, match=r"in other units.*--scale"):
        blocknas.predict(run.model_directory, factor * NEW_DATA["X"], subject=subject)
    table = blocknas.predict(run.model_directory, factor * NEW_DATA["X"], subject=subject, allow_unusual=True)
    assert len(table) == len(NEW_DATA["X"])


def test_amplitude_check_skips_flat_channel():
    amplitudes = np.column_stack([np.linspace(1, 2, 10), np.zeros(10)])
    training = summarize_amplitudes([amplitudes, 1.1 * amplitudes])
    assert training[1] is None
    check_amplitudes([amplitudes + np.array([0, 100])], ["a", "b"], training, "The data")
    with pytest.raises(BlocknasError, match="channel 'a'"):
        check_amplitudes([9.81 * amplitudes], ["a", "b"], training, "The data")


@requires_real_data
@pytest.mark.parametrize("name", ["mitbih", "e4_stress", "wisdm_watch", "noneeg"])
def test_amplitude_check_accepts_real_subjects_and_rejects_rescaled_ones(name):
    arrays = np.load(REAL_DATA_DIRECTORY / f"{name}.npz")
    amplitudes = np.ptp(arrays["X"].astype(np.float32), axis=2)
    subjects = arrays["subject"]
    recordings = [amplitudes[subjects == subject] for subject in np.unique(subjects)]
    channels = list(arrays["channels"])
    training = summarize_amplitudes(recordings[::2])
    held_out = recordings[1::2]
    for group in [held_out, *([recording] for recording in held_out)]:
        check_amplitudes(group, channels, training, name)
    for factor in (9.81, 0.2):
        with pytest.raises(BlocknasError, match="amplitude"):
            check_amplitudes([factor * recording for recording in held_out], channels, training, name)
