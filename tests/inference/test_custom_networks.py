"""Runs and deployed models with a custom `search.space`."""

import numpy as np
import pytest
import torch
from helpers import PROJECT_ROOT, QUICK_SETTINGS, make_dataset, prepare_run, run_worker

import blocknas
from blocknas import BlocknasError
from blocknas.inference.export import write_model
from blocknas.inference.model_card import read_model_card
from blocknas.search.final_model import fit_final_network
from blocknas.storage.run_directory import RunDirectory


def test_example_space_passes_audit_and_cannot_change_on_resume(tmp_path):
    space = tmp_path / "space.py"
    space.write_text((PROJECT_ROOT / "jobs/own_space.py").read_text())
    run = prepare_run(tmp_path / "run", make_dataset(), **{"search.space": f"{space}:build", "search.trials": 2})
    run_worker(run)
    result = blocknas.report(run.path)
    assert result.summary["audit"]["passed"]
    assert set(result.summary["blocks"][0]["params"]) == {"layers", "filters", "kernel", "lr"}
    assert space.read_text() in (PROJECT_ROOT / "docs/own-networks.md").read_text()
    space.write_text(space.read_text().replace("ReLU", "GELU"))
    with pytest.raises(BlocknasError, match=r"search\.space has changed"):
        blocknas.run(out=tmp_path / "run")


FAULTY_SPACE_SOURCE = """
import os, signal, torch

class Branching(torch.nn.Module):
    def __init__(self, shape, fault):
        super().__init__()
        self.fault = fault
        self.out = torch.nn.LazyLinear(shape.classes)

    def forward(self, x):
        if self.training and self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.training and self.fault == "error":
            raise ValueError("a bug")
        return self.out(x.std(2) if x.isfinite().all().item() else x.mean(2))

def build(trial, shape):
    return Branching(shape, trial.suggest_categorical("fault", ["none", "error"]))

def build_with_sigkill(trial, shape):
    return Branching(shape, "killed")

def build_without_fault(trial, shape):
    return Branching(shape, "none")

def build_with_batch_statistics(trial, shape):
    norm = torch.nn.BatchNorm1d(shape.channels, track_running_stats=False)
    return torch.nn.Sequential(norm, Branching(shape, "none"))
"""


@pytest.fixture
def faulty_space_file(tmp_path):
    (tmp_path / "faulty_space.py").write_text(FAULTY_SPACE_SOURCE)
    return tmp_path / "faulty_space.py"


def test_network_that_raises_fails_only_its_trial(tmp_path, faulty_space_file):
    settings = {"search.space": f"{faulty_space_file}:build", "search.trials": 2}
    results = run_worker(prepare_run(tmp_path / "run", make_dataset(), **settings))
    assert [block["trials"] for block in results.summary["blocks"]] == [{"complete": 1, "pruned": 0, "failed": 1}] * 2


@pytest.mark.slow
def test_network_that_kills_its_worker_stops_the_run(tmp_path, faulty_space_file):
    """The kernel kills a process that lacks memory in the same way, so the trial must not be recorded as failed."""
    settings = {**QUICK_SETTINGS, "search.space": f"{faulty_space_file}:build_with_sigkill"}
    with pytest.raises(BlocknasError, match=r"Trial 0 of block 0 .* killed its worker 3 times"):
        blocknas.run(*make_dataset().values(), out=tmp_path / "run", workers=1, **settings)
    assert not any(block.read_trials() for block in RunDirectory(tmp_path / "run").blocks)


def test_unexportable_network_predicts_with_torch(tmp_path, faulty_space_file):
    settings = {"search.space": f"{faulty_space_file}:build_without_fault", "protocol.kind": "fixed"}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    run_worker(run)
    network, windows = fit_final_network(run, torch.device("cpu"))
    write_model(run, network, windows)
    faulty_space_file.unlink()
    assert "cannot be exported" in read_model_card(run.model_directory).onnx_problem
    table = blocknas.predict(run.model_directory, windows.numpy())
    np.testing.assert_allclose(table.p_0, network(windows)[:, 0].detach(), atol=1e-6)


def test_network_that_uses_batch_statistics_is_rejected(tmp_path, faulty_space_file):
    settings = {"search.space": f"{faulty_space_file}:build_with_batch_statistics"}
    with pytest.raises(BlocknasError, match="other windows of its batch"):
        prepare_run(tmp_path / "run", make_dataset(), **settings)
