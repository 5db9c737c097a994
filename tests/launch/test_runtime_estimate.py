import math

import pytest
from helpers import QUICK_SETTINGS, make_dataset

import blocknas
from blocknas.search import timing, timing_sample


@pytest.fixture(autouse=True)
def _shorten_timing(monkeypatch):
    monkeypatch.setattr(timing, "_STEP_TIMING_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_TIMEOUT_SECONDS", 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"protocol.kind": "fixed", "crop.length": 24, "search.families": "statistics"},
        {"protocol.kind": "nested", "protocol.adapt": 4, "task": "regression"},
        {"recipe": "nas", "search.trials": 1},
    ],
    ids=["fixed", "nested", "nas"],
)
def test_forecast_covers_each_kind_of_run(tmp_path, settings):
    estimate = blocknas.dry_run(*make_dataset().values(), out=tmp_path / "run", **QUICK_SETTINGS | settings)
    assert math.isfinite(estimate.seconds) and estimate.seconds > 0
    assert 0 < estimate.cache_bytes < estimate.disk_bytes < estimate.free_disk_bytes
    assert not (tmp_path / "run").exists()


def test_sample_is_bounded_and_sizes_follow_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(timing_sample, "_MAX_WINDOW_COUNT", 60)
    sample_sizes = []
    create_sample_fitter = timing.create_sample_fitter

    def record_sample_size(*arguments):
        fitter, dataset = create_sample_fitter(*arguments)
        sample_sizes.append(len(dataset.labels))
        return fitter, dataset

    monkeypatch.setattr(timing, "create_sample_fitter", record_sample_size)
    small, large = [
        blocknas.dry_run(*make_dataset(windows_per_subject=count).values(), out=tmp_path / "run", **QUICK_SETTINGS)
        for count in (20, 200)
    ]
    assert sample_sizes == [60, 60]
    assert large.cache_bytes == 10 * small.cache_bytes
    assert large.memory_bytes - small.memory_bytes > large.cache_bytes - small.cache_bytes
