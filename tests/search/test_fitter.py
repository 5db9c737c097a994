"""The seed and the training settings of a fit."""

import json

import pytest
import torch
from helpers import PROJECT_ROOT, make_dataset, prepare_run, run_worker

from blocknas.search import fitter
from blocknas.storage.run_directory import RunDirectory


def test_fit_keys_reproduce_stored_seeds():
    run = RunDirectory(PROJECT_ROOT / "tests/fixtures/format-2/run")
    model_fitter = fitter.ModelFitter(run, torch.device("cpu"))
    fits = [json.loads(line) for line in (run.path / "fits.jsonl").read_text().splitlines()]
    for path in run.path.glob("blocks/*/refits/*/*.json"):
        fits.append(json.loads(path.read_text())["baseline_fit"])
    assert {fit["stage"] for fit in fits} == {"search", "refit", "deploy", "baseline"}
    for fit in fits:
        fit_key = fitter.FitKey(fit["stage"], fit["block"], fit["trial"], fit["fold"], fit["target"])
        assert model_fitter.derive_fit_seed(fit_key) == fit["seed"]


@pytest.fixture
def training_calls(monkeypatch):
    """The batch size, weight decay, label smoothing and augmentation strength of each gradient fit."""
    calls = []
    train_model = fitter.train_model

    def record_call(slot, network, subset, config, *args, **kwargs):
        augmentation_strength = network.branches[0].augmentation_strength
        calls.append((config.batch_size, config.weight_decay, config.label_smoothing, augmentation_strength))
        return train_model(slot, network, subset, config, *args, **kwargs)

    monkeypatch.setattr(fitter, "train_model", record_call)
    return calls


SETTINGS = {
    "search.trials": 1,
    "training": {"batch_size": 9, "weight_decay": 0.3, "label_smoothing": 0.2, "augment": True},
}
OVERRIDING_SPACE = """
from torch import nn

def build(trial, shape):
    trial.suggest_categorical("batch_size", [7])
    trial.suggest_categorical("weight_decay", [0.01])
    return nn.Sequential(nn.Flatten(), nn.Linear(shape.channels * shape.samples, shape.classes))
"""


def test_training_settings_apply_to_every_fit(tmp_path, training_calls):
    run_worker(prepare_run(tmp_path / "run", make_dataset(), **SETTINGS), ["s0"])
    assert training_calls == [(9, 0.3, 0.2, 1)] * 3


def test_custom_space_overrides_training_settings(tmp_path, training_calls):
    (tmp_path / "space.py").write_text(OVERRIDING_SPACE)
    settings = {**SETTINGS, "search.space": f"{tmp_path}/space.py:build"}
    run_worker(prepare_run(tmp_path / "run", make_dataset(), **settings), ["s0"])
    assert training_calls == [(7, 0.01, 0.2, 1)] * 3
