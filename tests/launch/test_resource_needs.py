import shutil
from types import SimpleNamespace

import pytest
from helpers import QUICK_SETTINGS, make_dataset, prepare_run, run_worker

import blocknas
from blocknas.launch.resource_needs import check_cache_space
from blocknas.search.cache_size import compute_cache_size
from blocknas.storage.cache_directory import get_cache_directory, get_cache_size, remove_feature_cache


def set_free_space(monkeypatch, byte_count):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=byte_count))


def test_forecast_cache_size_matches_the_files(tmp_path, monkeypatch):
    settings = {"search.families": "statistics,statistics_kernel,spectrum", "search.trials": 3, "crop.length": 24}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings, **{"model.params.distortion": True})
    run_worker(run, ["s0"])
    assert compute_cache_size(run) == pytest.approx(get_cache_size(run.path), rel=0.02)
    set_free_space(monkeypatch, 0)
    check_cache_space(run, uses_gpu=False)  # the cache is complete
    remove_feature_cache(run.path)
    with pytest.raises(blocknas.BlocknasError, match=r"need \d\.\d MB in .*feature-cache, and 0\.0 MB is free"):
        check_cache_space(run, uses_gpu=False)


def test_run_without_space_for_its_cache_does_not_start(tmp_path, monkeypatch, data_file):
    set_free_space(monkeypatch, 10**5)
    with pytest.raises(blocknas.BlocknasError, match="The features of this run need"):
        blocknas.run(data_file, out=tmp_path / "run", **QUICK_SETTINGS)
    assert not (tmp_path / "run" / "logs").exists()


def test_finished_run_has_no_cache(finished_run):
    assert not get_cache_directory(finished_run.path).exists()


def test_linked_cache_loses_only_its_own_files(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(), **{"protocol.kind": "fixed", "search.families": "spectrum"})
    scratch_directory = tmp_path / "scratch"
    get_cache_directory(run.path).symlink_to(scratch_directory)
    run_worker(run, ["s0"])
    assert get_cache_size(run.path) > 0
    (scratch_directory / "notes.txt").touch()
    remove_feature_cache(run.path)
    assert [path.name for path in get_cache_directory(run.path).iterdir()] == ["notes.txt"]
