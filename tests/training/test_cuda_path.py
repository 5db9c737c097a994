"""Whole runs on the GPU's code path: under the emulation everywhere, and on a real GPU with `make test-gpu`."""

import numpy as np
import pytest
import torch
from cuda_emulation import CUDA, emulate_cuda
from helpers import REAL_DATA_DIRECTORY, make_dataset, prepare_run, read_fit_log, requires_real_data, run_worker

from blocknas.models.network import ChannelScaler
from blocknas.models.registry import FAMILIES
from blocknas.results.audit.checks import audit_records
from blocknas.training.graph_replay import GraphCache
from blocknas.training.step import TrainingStep

SMALL_PAPER_SEARCH = {
    "recipe": "paper",
    "search.trials": 1,
    "search.epochs": 2,
    "training.batch_size": 32,
    "model.params": {"stages": 3, "width": 0.5, "convs0": 1, "dense_layers": 1, "dense0": 128, "lr": 1e-3},
}


def run_paper_search(run_directory, arrays, **settings):
    """Return the digest of each fit's weights, by the fit's seed, and the emulation's counts."""
    run = prepare_run(run_directory, arrays, **SMALL_PAPER_SEARCH, **settings)
    with emulate_cuda() as counts:
        results = run_worker(run, device=CUDA)
    assert audit_records(results).passed
    return {fit["seed"]: fit["weights"] for fit in read_fit_log(run_directory)}, counts


@pytest.mark.parametrize("channel_count", [1, 6])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_follows_the_rules_of_cuda(tmp_path, cuda_device, family, channel_count):
    arrays = make_dataset(subject_count=3, windows_per_subject=8, channel_count=channel_count, window_length=64)
    settings = {"protocol.kind": "fixed", "refit.epochs": 1, "search.families": list(dict.fromkeys([family, "bands"]))}
    run = prepare_run(tmp_path / "run", arrays, **settings)
    results = run_worker(run, ["s0"], cuda_device)
    (subject_result,) = results.subject_results
    assert np.isfinite(subject_result.probabilities).all()
    assert all(fit.step == "graph" for fit in subject_result.fits if fit.penalty is None)
    assert audit_records(results).passed


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "default", "search.trials": 3},
        {"recipe": "thorough", "search.families": "spectrum,pyramid", "search.trials": 3, "refit.epochs": 1},
        {"recipe": "nas", "search.trials": 3, "training.batch_size": 8},
        {"recipe": "paper", "search.trials": 2, "model.fusion": "late"},
        {"task": "regression", "search.trials": 2},
        {"protocol.adapt": 4, "search.trials": 2},
    ],
    ids=lambda settings: str(next(iter(settings.items()))),
)
def test_search_follows_the_rules_of_cuda(tmp_path, cuda_device, settings):
    run = prepare_run(tmp_path / "run", make_dataset(windows_per_subject=12), **settings, **{"search.epochs": 1})
    results = run_worker(run, ["s0"], cuda_device)
    assert len(results.subject_results) == 1
    assert {fit["step"] for fit in read_fit_log(run.path) if fit["penalty"] is None and fit["trial"] is not None} == {
        "graph"
    }
    assert audit_records(results).passed


def test_emulation_rejects_a_device_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr(ChannelScaler, "forward", lambda self, inputs: inputs.windows * torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="expected all tensors to be on the same device"):
        run_paper_search(tmp_path / "run", make_dataset())


def test_reused_graph_gives_the_bits_of_a_new_one(tmp_path, monkeypatch):
    """Block-mates train on each other's test subjects, so any state that a graph retained would be a leak."""
    arrays = make_dataset(windows_per_subject=12)
    arrays["y"][:12] = 1  # unbalanced classes, so that each fit has class weights
    settings = {"lanes": 2, "search.metric": "balanced_accuracy"}
    with_reuse, counts = run_paper_search(tmp_path / "reused", arrays, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(GraphCache, "is_reusable", False)
        without_reuse, counts_without_reuse = run_paper_search(tmp_path / "new", arrays, **settings)
    assert with_reuse == without_reuse
    assert counts["captures"] < counts_without_reuse["captures"] == 10

    load = TrainingStep.load

    def load_but_keep_momenta(step, *arguments):
        momenta = [moment.clone() for moment in step.exp_avgs]
        load(step, *arguments)
        torch._foreach_copy_(step.exp_avgs, momenta)

    monkeypatch.setattr(TrainingStep, "load", load_but_keep_momenta)
    assert run_paper_search(tmp_path / "stale", arrays, **settings)[0] != without_reuse


def test_epoch_synchronizes_only_to_read_its_loss_and_logits(tmp_path):
    counts = []
    for epoch_count in (1, 3):
        run = prepare_run(
            tmp_path / str(epoch_count), make_dataset(), **SMALL_PAPER_SEARCH | {"search.epochs": epoch_count}
        )
        with emulate_cuda() as run_counts:
            run_worker(run, ["s0"], CUDA)
        run_counts["epochs"] = sum(fit["epochs"] for fit in read_fit_log(run.path))
        counts.append(run_counts)
    added = counts[1] - counts[0]
    assert 0 < added["synchronizations"] <= 2 * added["epochs"]


@pytest.mark.slow
@requires_real_data
def test_paper_recipe_passes_its_audit_on_real_data(tmp_path, cuda_device):
    arrays = dict(np.load(REAL_DATA_DIRECTORY / "emg_small.npz"))
    run = prepare_run(tmp_path / "run", arrays, **SMALL_PAPER_SEARCH | {"search.epochs": 3})
    results = run_worker(run, run.subjects[:4], cuda_device)
    assert audit_records(results).passed
    assert {fit["step"] for fit in read_fit_log(run.path)} == {"graph"}
    assert (
        np.mean([scores["accuracy"] for scores in results.scores.metrics_by_subject.values()]) > 0.25
    )  # chance is 0.17
