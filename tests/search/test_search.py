"""The steps of the protocol, unusual data, and failing fits."""

import json
import statistics

import numpy as np
import optuna
import pytest
from helpers import REAL_DATA_DIRECTORY, make_dataset, prepare_run, read_fit_log, requires_real_data, run_worker

import blocknas
from blocknas import BlocknasError
from blocknas.protocol import compute_selection_score
from blocknas.search.custom_space import create_search_space
from blocknas.search.fitter import ModelFitter
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.loop import DivergenceError


def test_predictions_keep_input_order_and_labels(finished_run):
    arrays = make_dataset()
    table = finished_run.predictions
    assert list(table.columns) == ["subject", "window", "label", "predicted", "p_0", "p_1"]
    assert table.window.tolist() == list(range(len(arrays["y"])))
    assert table.subject.tolist() == arrays["subject"].tolist()
    assert table.label.tolist() == arrays["y"].astype(str).tolist()
    subject_accuracies = (table.label == table.predicted).groupby(table.subject).mean()
    assert finished_run.mean_accuracy == pytest.approx(subject_accuracies.mean())


def test_search_selection_and_refit_follow_protocol(tmp_path):
    settings = {"search.families": "statistics,spectrum", "search.trials": 2}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    run_worker(run)
    families = {member.family for block in run.blocks for member in block.read_selection().members}
    assert families == {"statistics", "spectrum"}
    for block in run.blocks:
        for index, member in enumerate(block.read_selection().members):
            fits = [fit for fit in block.read_fold_fits() if fit.trial == member.trial]
            scores = {subject: score for fit in fits for subject, score in fit.by_subject.items()}
            assert set(scores) == set(run.subjects) - set(block.test_subjects)
            expected_score = compute_selection_score(list(scores.values()), beta=1)
            assert block.read_trials()[member.trial].scores[-1] == expected_score
            best_fit = max(fits, key=lambda fit: statistics.fmean(fit.by_subject.values()))
            assert member.checkpoint == (best_fit.weights if member.family == "statistics" else None)
            for test_subject, predictions in block.iter_subject_predictions():
                refit = predictions.fits[index]
                assert refit.started_from == member.checkpoint
                assert (refit.read, refit.unread) == ({}, {"fit": [test_subject]})


@pytest.mark.parametrize("rebuild", [False, True])
def test_each_block_has_one_study_with_distinct_architectures(run_copy, rebuild):
    if rebuild:
        (run_copy / "study.db").unlink()
        blocknas.report(run_copy, studies=True)
    run = RunDirectory(run_copy)
    space = create_search_space(run.config, run.data_info)
    storage = optuna.storages.RDBStorage(f"sqlite:///{run_copy}/study.db")
    study_names = optuna.get_all_study_names(storage)
    assert len(study_names) == 2
    for name in study_names:
        trials = optuna.load_study(study_name=name, storage=storage).trials
        assert [trial.state.is_finished() for trial in trials] == [True] * 6
        assert len({space.get_architecture_key(trial.params) for trial in trials}) == 6


def test_fixed_model_trains_for_search_plus_refit_epochs(tmp_path):
    settings = {"protocol.kind": "fixed", "refit.epochs": 2, "model.params.hidden": 32}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    run_worker(run)
    fits = [(fit["stage"], fit["epochs"], fit["started_from"]) for fit in read_fit_log(run.path)]
    assert fits == [("refit", 5, None)] * 6
    assert run.blocks[0].read_selection().members[0].params["hidden"] == 32


def test_paper_recipe_refits_best_trial_for_median_best_epoch(tmp_path):
    settings = {"recipe": "paper", "search.trials": 3, "protocol.inner_folds": 3, "search.ranges.width": 0.5}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    (result,) = run_worker(run, ["s0"]).subject_results
    block = run.get_subject_block("s0")
    complete_trials = [trial for trial in block.read_trials() if trial.state == "complete"]
    best_trial = max(complete_trials, key=lambda trial: trial.scores[-1])
    best_epochs = [fit.best_epoch for fit in block.read_fold_fits() if fit.trial == best_trial.trial]
    assert result.fits[0].trial == best_trial.trial
    assert result.fits[0].epochs == statistics.median(best_epochs)


def inject_divergence(monkeypatch, should_diverge):
    """Make the fits diverge whose `FitKey` satisfies `should_diverge`."""
    create_fit_record = ModelFitter.create_fit_record

    def create_or_raise(self, fit_key, *args):
        if should_diverge(fit_key):
            raise DivergenceError("the loss is nan")
        return create_fit_record(self, fit_key, *args)

    monkeypatch.setattr(ModelFitter, "create_fit_record", create_or_raise)


def test_diverging_trial_does_not_stop_run(tmp_path, monkeypatch):
    inject_divergence(monkeypatch, lambda fit_key: fit_key.stage == "search" and fit_key.trial == 0)
    summary = run_worker(prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": 2})).summary
    assert summary["complete"]
    assert [block["trials"]["failed"] for block in summary["blocks"]] == [1, 1]


def test_search_fails_if_all_trials_diverge(tmp_path):
    settings = {"search.ranges.lr": 1e30, "search.trials": 1}
    summary = run_worker(prepare_run(tmp_path / "run", make_dataset(), **settings)).summary
    assert "Every trial of block 0 failed: diverged" in summary["failures"][0]["cause"]


def test_failed_refit_marks_all_outputs_as_partial(tmp_path, monkeypatch):
    inject_divergence(monkeypatch, lambda fit_key: fit_key.test_subject == "s2")
    run = prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": 2})
    run_worker(run)
    result = blocknas.report(run.path)
    assert result.summary["mean_accuracy"] is None
    assert result.summary["missing_subjects"] == ["s2"]
    assert result.subjects.accuracy.isna().tolist() == [False, False, True, False, False, False]
    for filename in ("report.html", "paper/methods.txt", "paper/table.tex"):
        assert "partial run" in (run.path / filename).read_text().lower()
    with pytest.raises(BlocknasError, match="partial"):
        blocknas.compare(result, result)


@pytest.mark.parametrize(
    "settings",
    [{"recipe": "default", "model.params.filters": 16}, {"recipe": "paper", "search.ranges.width": 0.5}],
    ids=["default", "paper"],
)
@pytest.mark.parametrize(("channel_count", "window_length"), [(1, 1), (3, 5)])
def test_short_windows_and_constant_channels_are_supported(tmp_path, settings, channel_count, window_length):
    arrays = make_dataset(channel_count=channel_count, window_length=window_length, windows_per_subject=6)
    arrays["X"][:, 1:2] = 36.6
    results = run_worker(prepare_run(tmp_path / "run", arrays, **settings, **{"search.trials": 2}), ["s0"])
    assert all(trial.state != "failed" for trials in results.trials.values() for trial in trials)
    assert np.isfinite(results.subject_results[0].probabilities).all()


def test_single_label_subjects_get_only_pooled_metrics(tmp_path):
    arrays = make_dataset(subject_count=10, windows_per_subject=10)
    arrays["y"] = np.arange(100) % 2
    summary = run_worker(prepare_run(tmp_path / "run", arrays, **{"search.trials": 2})).summary
    assert summary["metrics"]["auroc"]["mean"] is None
    assert summary["balanced_accuracy"] is not None
    assert summary["balanced_accuracy"] == summary["metrics"]["balanced_accuracy"]["pooled"]
    json.dumps(summary, allow_nan=False)


def test_rare_class_is_learned(tmp_path):
    arrays = make_dataset(subject_count=8, windows_per_subject=100, effect_size=0)
    arrays["y"] = (np.arange(800) // 8 < 6).astype(int)
    arrays["X"] *= 1 + 0.5 * arrays["y"][:, None, None]
    summary = run_worker(prepare_run(tmp_path / "run", arrays, **{"search.epochs": 10, "search.trials": 2})).summary
    assert summary["majority_rate"] == pytest.approx(0.94)
    assert summary["balanced_accuracy"] > 0.8


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_signals_of_any_scale_are_learned(tmp_path, scale):
    arrays = make_dataset(effect_size=1.5)
    arrays["X"] *= scale
    settings = {"protocol.kind": "fixed", "model.params.filters": 16}
    assert run_worker(prepare_run(tmp_path / "run", arrays, **settings)).summary["mean_accuracy"] > 0.9


def test_too_few_subjects_create_no_run_directory(tmp_path):
    with pytest.raises(BlocknasError, match="need 5 subjects, and the data has 4"):
        blocknas.run(*make_dataset(subject_count=4).values(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@requires_real_data
@pytest.mark.slow
def test_default_recipe_learns_real_emg_data(tmp_path):
    result = blocknas.run(REAL_DATA_DIRECTORY / "emg_small.npz", out=tmp_path / "run")
    assert result.mean_accuracy > 0.84
