"""The methods paragraph describes what the run's records contain."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import optuna
import pandas as pd
import pytest
from helpers import make_dataset, prepare_run, read_fit_log, run_worker

import blocknas
from blocknas.config.job_file import make_config
from blocknas.config.recipes import NAS_RECIPE, RECIPES
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.results.progress import describe_fit_count
from blocknas.results.report import figures

FIXED_PROTOCOL = {"protocol.kind": "fixed"}


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    """Figures take most of a report's time, and the methods paragraph does not depend on them."""
    monkeypatch.setattr(figures, "get_available_plots", lambda results: {})


def run_and_report(run_directory, arrays, **settings):
    run_worker(prepare_run(run_directory, arrays, **settings))
    return blocknas.report(run_directory)


def test_methods_omit_unused_settings(tmp_path):
    settings = {"search.families": "spectrum", "exclude_channels": "1", "classes": {"low": [0], "high": [1, 2]}}
    arrays = make_dataset(channel_count=3, class_count=3, window_length=64)
    result = run_and_report(tmp_path / "run", arrays, **FIXED_PROTOCOL, **settings)
    assert not {"batch_size", "weight_decay"} & set(result.summary["schedule"])
    assert not re.search("epoch|Adam|trial|least squares|crosstalk", result.methods)
    for phrase in ("channels 0, 2", "high (labelled 1, 2)", "ridge regression on fine spectra"):
        assert phrase in result.methods


def test_methods_name_ridge_options_of_thorough_recipe(tmp_path):
    settings = {"recipe": "thorough", "search.families": "lags"}
    result = run_and_report(tmp_path / "run", make_dataset(), **FIXED_PROTOCOL, **settings)
    assert "generalised least squares" in result.methods
    assert "copy of each training window" in result.methods


def test_methods_state_the_steps_and_teachers_of_students(tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "default", replace(NAS_RECIPE, teacher_families=("bands",), pretraining_factor=2))
    settings = {"search.trials": 1, "search.epochs": 2, "model.params": {"convolutions": "none"}}
    run = prepare_run(tmp_path / "run", make_dataset(subject_count=8, windows_per_subject=8), **settings)
    max_fit_count = int(re.match(r"At most (\d+) fits", describe_fit_count(run))[1])
    run_worker(run)
    result = blocknas.report(run.path)
    assert result.summary["compute"]["fits"] == max_fit_count
    step_counts = defaultdict(set)
    for fit in read_fit_log(run.path):
        step_counts[fit["stage"], fit["fold"]].add(fit["trained_windows"] // NAS_RECIPE.batch_size)
    (first,), (last,), (pretraining,) = (step_counts[key] for key in [("search", 0), ("search", 1), ("pretrain", None)])
    assert last == 2 * first
    assert f"trained for {first} and {last} steps" in result.methods
    assert f"for {pretraining} steps on the subjects outside its block" in result.methods
    assert "ridge regressions on fixed features (bands)" in result.methods
    assert "epoch" not in result.methods


def test_methods_state_stride_and_filters(tmp_path):
    rng = np.random.default_rng(0)
    for subject in "abc":
        columns = {"eda": rng.normal(size=400), "label": np.repeat(["rest", "pain"], 200)}
        pd.DataFrame(columns).to_csv(tmp_path / f"{subject}.csv", index=False)
    store = tmp_path / "store.zarr"
    blocknas.import_data(tmp_path, store, rate=100, window="0.4s", stride="0.2s", band=(1, 20), resample=50)
    config = make_config(FIXED_PROTOCOL, {"data": store, "out": tmp_path / "run", "search.families": "bands"})
    with lock_run_directory(config.output_directory):
        run_worker(prepare_run_directory(config))
    result = blocknas.report(config.output_directory)
    assert result.summary["data"]["stride"] == 10
    assert "stride of 10 samples, so that neighbours overlapped" in result.methods
    assert "band 1 to 20 Hz" in result.methods


@pytest.mark.parametrize(("trial_count", "expects_tpe"), [(2, False), (12, True)])
def test_methods_mention_tpe_only_if_it_proposed_trials(tmp_path, monkeypatch, trial_count, expects_tpe):
    original_sample = optuna.samplers.TPESampler._sample
    tpe_study_names = set()

    def record_sample(sampler, study, *arguments, **options):
        tpe_study_names.add(study.study_name)
        return original_sample(sampler, study, *arguments, **options)

    monkeypatch.setattr(optuna.samplers.TPESampler, "_sample", record_sample)
    settings = {"search.families": "spectrum", "search.trials": trial_count}
    result = run_and_report(tmp_path / "run", make_dataset(), **settings)
    tpe_count = result.summary["schedule"]["proposals"].get("tpe", 0)
    assert ("TPE" in result.methods) == bool(tpe_study_names) == (tpe_count > 0) == expects_tpe
    assert tpe_count <= len(tpe_study_names)  # each proposal uses a new study


def test_methods_list_both_versions_after_upgrade(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(), **FIXED_PROTOCOL)
    manifest = json.loads((run.path / "run.json").read_text())
    manifest["versions"] |= {"blocknas": "0.3.9", "torch": "2.0.1"}
    (run.path / "run.json").write_text(json.dumps(manifest))
    prepare_run(run.path, make_dataset(), **FIXED_PROTOCOL)
    result = run_and_report(run.path, make_dataset(), **FIXED_PROTOCOL)
    assert "blocknas 0.3.9, PyTorch 2.0.1" in result.methods
    assert f"resumed the run with blocknas {blocknas.__version__}" in result.methods
    assert result.summary["later_versions"] == [run.manifest.versions]
