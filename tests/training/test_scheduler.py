"""Concurrent fits, on the CPU and on a GPU. `make test-gpu` runs the GPU's cases."""

from functools import partial

import pytest
import torch
from helpers import DEVICES, make_dataset, prepare_run, read_fit_log, run_worker

import blocknas
from blocknas.search.fitter import ModelFitter
from blocknas.training.device import configure_device
from blocknas.training.scheduler import FitOutOfMemoryError, FitRequest, FitScheduler, YieldReason

MIXED_FAMILIES = {
    "search.families": "statistics,pyramid,spectrum",
    "search.trials": 4,
    "search.epochs": 2,
    "refit.epochs": 2,
    "training.augment": True,
}


def run_requests(scheduler, coroutine_functions):
    """Return each request's exception, or None where it succeeded."""
    errors = {}
    for index, coroutine_function in enumerate(coroutine_functions):
        scheduler.submit_request(FitRequest(coroutine_function, partial(errors.__setitem__, index)))
    while scheduler.is_busy:
        scheduler.run_until_completion()
    return [errors[index] for index in range(len(coroutine_functions))]


@pytest.mark.parametrize("device", DEVICES)
def test_each_slot_has_its_own_random_state(device):
    def collect_draws(slot_count):
        draws = []

        def draw_numbers(seed, slot):
            torch.manual_seed(seed)
            for _ in range(3):
                draws.append((seed, torch.rand(()).item(), torch.rand((), device=device).item()))
                yield YieldReason.WAIT_FOR_DEVICE

        scheduler = FitScheduler(configure_device(device.index), slot_count)
        assert run_requests(scheduler, [partial(draw_numbers, seed) for seed in range(4)]) == [None] * 4
        return draws

    sequential_draws = collect_draws(1)
    interleaved_draws = collect_draws(3)
    assert sequential_draws != interleaved_draws
    assert sorted(sequential_draws) == sorted(interleaved_draws)


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_is_retried_with_lower_concurrency(device):
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 100
    allocated_fractions = []
    attempted_fractions = []

    def allocate_memory(fraction, slot):
        attempted_fractions.append(fraction)
        if device.type == "cpu" and sum(allocated_fractions) + fraction > 1:
            raise torch.OutOfMemoryError("out of memory")
        memory = torch.empty(int(fraction * free_bytes), dtype=torch.uint8, device=device)
        allocated_fractions.append(fraction)
        yield YieldReason.TIME_SLICE_EXPIRED
        allocated_fractions.remove(fraction)
        del memory

    scheduler = FitScheduler(configure_device(device.index), 4)
    errors = run_requests(scheduler, [partial(allocate_memory, fraction) for fraction in (0.4, 0.4, 0.4, 0.4, 1.5)])
    assert errors[:4] == [None] * 4
    assert attempted_fractions.count(0.4) > 4
    assert isinstance(errors[4], FitOutOfMemoryError)
    assert "with no other fit running" in str(errors[4])


def run_search(run_directory, lane_count):
    """Return the digests of all weights, and the held-out probabilities."""
    results = run_worker(prepare_run(run_directory, make_dataset(), **MIXED_FAMILIES, lanes=lane_count))
    assert results.summary["complete"]
    digests = sorted(fit["weights"] for fit in read_fit_log(run_directory))
    return digests, [result.probabilities.tolist() for result in results.subject_results]


@pytest.fixture(scope="module")
def single_lane_result(tmp_path_factory):
    return run_search(tmp_path_factory.mktemp("single-lane") / "run", lane_count=1)


@pytest.mark.xdist_group("lanes")
def test_lane_count_does_not_change_the_result(tmp_path, monkeypatch, single_lane_result):
    concurrencies = []
    run_until_completion = FitScheduler.run_until_completion

    def record_concurrency(scheduler, *arguments):
        concurrencies.append(len(scheduler.running_requests))
        run_until_completion(scheduler, *arguments)

    monkeypatch.setattr(FitScheduler, "run_until_completion", record_concurrency)
    assert run_search(tmp_path / "run", lane_count=7) == single_lane_result
    assert max(concurrencies) == 7


@pytest.mark.xdist_group("lanes")
def test_out_of_memory_during_a_fit_does_not_change_the_result(tmp_path, monkeypatch, single_lane_result):
    fit = ModelFitter.fit
    running_coroutines = []
    failure_count = 0

    def fit_with_limited_memory(*arguments, **options):
        nonlocal failure_count
        coroutine = fit(*arguments, **options)
        running_coroutines.append(coroutine)
        try:
            yield next(coroutine)
            if len(running_coroutines) > 2:
                failure_count += 1
                raise torch.OutOfMemoryError("CUDA out of memory")
            return (yield from coroutine)
        finally:
            running_coroutines.remove(coroutine)

    monkeypatch.setattr(ModelFitter, "fit", fit_with_limited_memory)
    assert run_search(tmp_path / "run", lane_count=6) == single_lane_result
    assert failure_count > 0


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_run_with_lanes_resumes_and_passes_the_canary(tmp_path, device):
    run = prepare_run(tmp_path / "run", make_dataset(), **MIXED_FAMILIES, lanes=5, device=device.type)
    run_worker(run, ["s1"], device)
    earlier_fits = read_fit_log(run.path)
    result = blocknas.run(out=run.path, workers=1, progress=False)
    fits = read_fit_log(run.path)
    assert fits[: len(earlier_fits)] == earlier_fits
    assert len({fit["seed"] for fit in fits}) == len(fits)
    assert result.mean_accuracy > 0.7
    expected_step = "graph" if device.type == "cuda" else "plain"
    assert {fit["step"] for fit in fits if fit["penalty"] is None} == {expected_step}
    audit = blocknas.audit(run.path, canary="s1")
    assert audit.passed
    assert audit.canaries[0].with_real_data == audit.canaries[0].with_scrambled_data
