"""Files that a released version stored must open in every later version. The fixtures hold simulated data."""

import json
import shutil

import optuna
import pandas as pd
import pytest
import torch
from helpers import PROJECT_ROOT, read_fit_log, run_worker

import blocknas
from blocknas.config.job_file import make_config
from blocknas.data.store import Store
from blocknas.inference.model_card import read_model_card
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.storage.database import get_study_name
from blocknas.storage.head_version import OUTDATED_SCORE_WARNING, has_outdated_score
from blocknas.storage.run_directory import RunDirectory

FIXTURE_DIRECTORY = PROJECT_ROOT / "tests/fixtures"


@pytest.fixture(params=sorted(FIXTURE_DIRECTORY.glob("format-*")), ids=lambda path: path.name)
def fixture_copy(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def read_json(path):
    return json.loads(path.read_text())


def read_stored_probabilities(directory):
    return pd.read_csv(directory / "predicted.csv").p_T4.to_numpy()


def predict_probabilities(model_path, directory):
    return blocknas.predict(model_path, directory / "store.zarr").p_T4.to_numpy()


def deploy_stored_run(directory):
    return blocknas.deploy(directory / "run", data=directory / "store.zarr", workers=1, progress=False)


def test_stored_run_passes_audit_and_reports_same_result(fixture_copy):
    run_path = fixture_copy / "run"
    stored_summary = read_json(run_path / "summary.json")
    stored_fit_count = len(read_fit_log(run_path))
    assert blocknas.audit(run_path).passed
    summary = blocknas.report(run_path, studies=True).summary
    assert summary["mean_accuracy"] == stored_summary["mean_accuracy"]
    for stored_block, block in zip(stored_summary["blocks"], summary["blocks"], strict=True):
        stored_members = stored_block.pop("members", block["members"])  # format 1 lists none
        for stored_member, member in zip(stored_members, block["members"], strict=True):
            assert stored_member.items() <= member.items()
        assert stored_block.items() <= block.items()
    assert len(read_fit_log(run_path)) == stored_fit_count
    studies = optuna.get_all_study_summaries(f"sqlite:///{run_path}/study.db")
    assert [study.n_trials for study in studies] == [stored_summary["settings"]["search.trials"]] * 3


@pytest.mark.parametrize(
    ("fixture_name", "expected_name"),
    [("format-1", "c63327fd0423a066-block-0"), ("format-2", "3e645ef909ca0b27-block-0")],
)
def test_stored_run_keeps_study_name(fixture_name, expected_name):
    assert get_study_name(RunDirectory(FIXTURE_DIRECTORY / fixture_name / "run"), 0) == expected_name


def test_stored_model_predicts_stored_probabilities(fixture_copy):
    model_path = fixture_copy / "run/model"
    expected = read_stored_probabilities(fixture_copy)
    assert predict_probabilities(model_path, fixture_copy) == pytest.approx(expected, abs=1e-4)
    subjects = Store(fixture_copy / "store.zarr").to_source().subjects
    windows = torch.cat([torch.from_numpy(subject.signals) for subject in subjects])
    assert blocknas.load_network(model_path)(windows)[:, 1].tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_deploy_searches_with_stored_recipe(fixture_copy):
    run_path = fixture_copy / "run"
    expected = read_stored_probabilities(fixture_copy)
    stored_recipe = RunDirectory(run_path).config.resolved_recipe
    stored_card = read_model_card(run_path / "model")
    shutil.rmtree(run_path / "model")
    shutil.rmtree(run_path / "blocks/deploy")
    model_path = deploy_stored_run(fixture_copy)
    card = read_model_card(model_path)
    probabilities = predict_probabilities(model_path, fixture_copy)
    assert card.job.resolved_recipe == stored_recipe
    assert card.job.get_result_settings() == stored_card.job.get_result_settings()
    assert len(probabilities) == len(expected)
    if not has_outdated_score(RunDirectory(run_path)):  # a search with other ridge heads may select other members
        assert [member.params for member in card.members] == [member.params for member in stored_card.members]
        assert probabilities == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_stored_model_warns_of_training_data_until_redeployed(fixture_copy, caplog):
    stored_card = read_model_card(fixture_copy / "run/model")
    stored_weights = (fixture_copy / "run/model/model.safetensors").read_bytes()
    assert "holds training data" in caplog.text
    model_path = deploy_stored_run(fixture_copy)
    caplog.clear()
    has_ridge_head = any(member.penalty for member in stored_card.members)
    assert (OUTDATED_SCORE_WARNING in read_model_card(model_path).warnings) == has_ridge_head
    assert ((model_path / "model.safetensors").read_bytes() != stored_weights) == has_ridge_head
    assert "holds training data" not in caplog.text
    assert not any(b"sim00" in path.read_bytes() for path in model_path.iterdir())


def test_format_3_model_predicts_stored_probabilities(caplog):
    directory = FIXTURE_DIRECTORY / "model-format-3"
    probabilities = predict_probabilities(directory / "model", FIXTURE_DIRECTORY / "format-2")
    assert probabilities == pytest.approx(read_stored_probabilities(directory), abs=1e-4)
    assert "trained on subject sim001" in caplog.text
    assert "holds training data" not in caplog.text


def test_unfinished_stored_run_resumes_with_stored_recipe(fixture_copy):
    run_path = fixture_copy / "run"
    stored_summary = read_json(run_path / "summary.json")
    stored_recipe_fields = read_json(run_path / "run.json")["schedule"]
    had_outdated_score = has_outdated_score(RunDirectory(run_path))
    shutil.rmtree(run_path / "blocks/1")
    budget_keys = ("protocol.blocks", "protocol.inner_folds", "search.trials", "search.epochs", "refit.epochs")
    settings = {
        key: value
        for key, value in stored_summary["settings"].items()
        if key in budget_keys or key.startswith(("search.ranges", "model.params"))
    }
    with lock_run_directory(run_path):
        run = prepare_run_directory(make_config(settings, {"data": fixture_copy / "store.zarr", "out": run_path}))
    run_worker(run)
    summary = blocknas.report(run_path).summary
    assert summary["audit"]["passed"]
    assert stored_recipe_fields.items() <= read_json(run_path / "run.json")["schedule"].items()
    assert not has_outdated_score(RunDirectory(run_path))
    # With other ridge heads, the repeated search of block 1 may select other members.
    compared_block_count = 1 if had_outdated_score else 2
    for index in range(compared_block_count):
        assert summary["blocks"][index]["params"] == stored_summary["blocks"][index]["params"]
