"""Commands preserve the user's files and edits, and handle corrupt records and moved stores."""

import shutil

import pytest
from helpers import PROJECT_ROOT, make_dataset, prepare_run, run_worker, save_npz

import blocknas
from blocknas import BlocknasError
from blocknas.storage.owned_files import OWNED_FILES_INDEX_FILENAME
from blocknas.storage.run_directory import RunDirectory

SETTINGS = {"search.families": "bands", "search.trials": 1}
RUN_OPTIONS = {"workers": 1, "progress": False}


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BLOCKNAS_DATABASE_URL", raising=False)
        run = run_worker(prepare_run(tmp_path_factory.mktemp("reference") / "run", make_dataset(), **SETTINGS)).run
    blocknas.report(run.path)
    return run


@pytest.fixture
def run(reference_run, tmp_path):
    return RunDirectory(shutil.copytree(reference_run.path, tmp_path / "run"))


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("trial_count", [1, 2], ids=["resumed", "extended"])
@pytest.mark.slow
def test_user_files_are_kept_and_edited_outputs_backed_up(run, trial_count, has_index):
    added_names = ["paper/manuscript.tex", "paper/user.pdf", "failures/notes.txt"]
    edited_names = ["paper/methods.txt", "paper/table.tex", "paper/subjects.pdf", "report.html", "subjects.csv"]
    (run.path / "failures").mkdir(exist_ok=True)
    for name in added_names + edited_names:
        with (run.path / name).open("a") as file:
            file.write("user text")
    if not has_index:
        (run.path / OWNED_FILES_INDEX_FILENAME).unlink()
    resumed_run = prepare_run(run.path, make_dataset(), **SETTINGS | {"search.trials": trial_count})
    run_worker(resumed_run)
    resumed_run.clear_failures()
    blocknas.report(run.path)
    assert all((run.path / name).read_text() == "user text" for name in added_names)
    for name in edited_names:
        assert (run.path / "backups/1" / name).read_bytes().endswith(b"user text")
        assert b"user text" not in (run.path / name).read_bytes()
    blocknas.report(run.path)
    assert [path.name for path in (run.path / "backups").iterdir()] == ["1"]


def test_extension_backs_up_previous_summary(run):
    summary = run.summary_file.read_bytes()
    prepare_run(run.path, make_dataset(), **SETTINGS | {"search.trials": 2})
    assert not run.summary_file.exists()
    assert (run.path / "backups/1/summary.json").read_bytes() == summary


@pytest.mark.slow
def test_analysis_preserves_unloadable_model(run):
    run.model_directory.mkdir()
    (run.model_directory / "model.json").write_text('{"format": 99}')
    blocknas.permute(run.path, draws=1, **RUN_OPTIONS)
    assert [path.read_text() for path in run.model_directory.iterdir()] == ['{"format": 99}']


@pytest.mark.slow
def test_deploy_repairs_corrupt_and_missing_records(run, reference_run):
    block = run.blocks[0]
    block.get_refit_file(block.read_selection(), block.test_subjects[0]).write_text("{")
    run.blocks[1].get_proposal_file(0).unlink()
    assert (blocknas.deploy(run.path, **RUN_OPTIONS) / "model.json").exists()
    assert run.predictions_file.read_bytes() == reference_run.predictions_file.read_bytes()
    assert blocknas.status(run.path).standing.state == "sound"


@pytest.mark.slow
def test_moved_store_is_reported_missing_and_new_path_is_accepted(tmp_path):
    directory = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2", tmp_path / "stored")
    moved_store = (directory / "store.zarr").rename(tmp_path / "moved.zarr")
    with pytest.raises(BlocknasError, match=r"is missing.*--data NEW_PATH"):
        blocknas.run(out=directory / "run", **RUN_OPTIONS)
    assert blocknas.run(moved_store, out=directory / "run", **RUN_OPTIONS).summary["complete"]
    assert RunDirectory(directory / "run").store_path == moved_store
    with pytest.raises(BlocknasError, match="is missing"):
        blocknas.info(tmp_path / "absent.zarr")


def test_preview_plot_backs_up_existing_file(tmp_path):
    data_file = save_npz(tmp_path / "data.npz", make_dataset())
    plot_file = tmp_path / "figure.png"
    plot_file.write_text("user figure")
    for _ in range(2):
        blocknas.preview(data_file, plot=plot_file)
    assert [path.read_text() for path in tmp_path.glob("backups/*/*")] == ["user figure"]
