"""Whole runs give the same bits whether their tables are resident or streamed."""

import shutil

import pytest
import torch
from helpers import PROJECT_ROOT, make_dataset, prepare_run, run_worker
from injected_leaks import inject_normal_equations_leak

from blocknas.errors import BlocknasError
from blocknas.results.audit.checks import audit_records
from blocknas.storage.cache_directory import get_cache_directory
from blocknas.training.prefetch import BatchPrefetcher
from blocknas.training.table_storage import MemoryBudget

# The network reads both windows and features, of several crops. An epoch has more steps than are prefetched.
SETTINGS = {
    "search.families": "statistics,spectrum",
    "search.trials": 2,
    "search.epochs": 2,
    "refit.epochs": 1,
    "model.params.filters": 16,
    "crop.length": 24,
    "training.batch_size": 4,
}


def stream_all_tables(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "try_reserve", lambda self, device, byte_count: False)


def run_search(run_directory, device=None, **settings):
    run = prepare_run(run_directory, make_dataset(windows_per_subject=12), **SETTINGS | settings)
    results = run_worker(run, ["s0"], device)
    fits = {fit.seed: (fit.weights, fit.read, fit.step) for fit in results.all_fits}
    return fits, results.subject_results[0].probabilities.tolist()


@pytest.mark.parametrize("settings", [{}, {"protocol.adapt": 4}], ids=["plain", "adapt"])
def test_streamed_run_equals_resident_run_while_its_cache_is_deleted(tmp_path, monkeypatch, settings):
    expected = run_search(tmp_path / "resident", **settings)
    stream_all_tables(monkeypatch)
    load_next_batch = BatchPrefetcher.load_next_batch
    streamed_inputs = set()

    def delete_cache_and_load(prefetcher):
        streamed_inputs.update(prefetcher._buffers)
        if prefetcher._step_index == 0:
            shutil.rmtree(get_cache_directory(tmp_path / "streamed"), ignore_errors=True)
        load_next_batch(prefetcher)

    monkeypatch.setattr(BatchPrefetcher, "load_next_batch", delete_cache_and_load)
    assert run_search(tmp_path / "streamed", **settings) == expected
    assert streamed_inputs == {"windows", "features"}


def test_streamed_fits_replay_and_reuse_a_graph(tmp_path, monkeypatch, cuda_device):
    """The second fold reuses the graph of the first, so it must not read the first one's subjects."""
    settings = {"search.families": "statistics", "search.trials": 1, "lanes": 1, "training.batch_size": 6}
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    expected = run_search(tmp_path / "resident", cuda_device, **settings)
    stream_all_tables(monkeypatch)
    fits, probabilities = run_search(tmp_path / "streamed", cuda_device, **settings)
    assert {step for _, _, step in fits.values()} == {"graph"}
    assert (fits, probabilities) == expected


def test_audit_detects_a_leak_through_the_cache(tmp_path, monkeypatch):
    stream_all_tables(monkeypatch)
    inject_normal_equations_leak(monkeypatch.setattr)
    run = prepare_run(tmp_path / "run", make_dataset(), **{"protocol.kind": "fixed", "search.families": "spectrum"})
    violations = audit_records(run_worker(run, ["s0"])).violations
    assert any("Leak: the refit for subject s0 read test subject s0" in violation for violation in violations)


def test_store_that_is_damaged_during_a_run_fails_no_trial(tmp_path, monkeypatch):
    stream_all_tables(monkeypatch)
    run = prepare_run(tmp_path / "run", make_dataset(), **{"search.space": f"{PROJECT_ROOT}/jobs/own_space.py:build"})
    load_next_batch = BatchPrefetcher.load_next_batch

    def damage_store_and_load(prefetcher):
        for path in run.store_path.glob("signals/*/c/0/0/0"):
            path.write_bytes(b"")
        load_next_batch(prefetcher)

    monkeypatch.setattr(BatchPrefetcher, "load_next_batch", damage_store_and_load)
    with pytest.raises(BlocknasError, match="is damaged"):
        run_worker(run, ["s0"])
    assert not any(block.read_trials() for block in run.blocks)
