"""Ensemble members, their weights, and the job keys that limit them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_dataset, prepare_run, run_worker
from scipy.special import softmax

from blocknas.config.recipes import PAPER_RECIPE
from blocknas.config.settings import ExperimentConfig
from blocknas.search.stacking import fit_stacking_weights
from blocknas.storage.records import TrialRecord, select_best_trial

WINDOW_COUNT = 4000


def make_member_logits():
    """Trials 0 and 1 are independent and differ in scale, trial 2 duplicates trial 0, and trial 3 is pure noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=WINDOW_COUNT)
    first = np.eye(3)[labels] + rng.normal(size=(WINDOW_COUNT, 3))
    second = np.eye(3)[labels] + rng.normal(size=(WINDOW_COUNT, 3))
    noise = rng.normal(size=(WINDOW_COUNT, 3))
    return {0: 100 * first, 1: second / 100, 2: 100 * first, 3: noise}, labels


def test_stacking_calibrates_and_discounts_duplicates_and_noise():
    logits, labels = make_member_logits()
    ensemble = fit_stacking_weights(logits, labels, np.ones(WINDOW_COUNT), dict.fromkeys(logits, 1), 6, np.inf)
    assert set(ensemble) == {0, 1, 2}
    # With unit noise, the true log odds are the sum of the two unscaled logits.
    assert 100 * (ensemble[0].weight + ensemble[2].weight) == pytest.approx(1, abs=0.1)
    assert ensemble[1].weight / 100 == pytest.approx(1, abs=0.1)
    probabilities = softmax(sum(member.weight * logits[trial] for trial, member in ensemble.items()), 1)
    accuracy = (probabilities.argmax(1) == labels).mean()
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.02)


@pytest.mark.parametrize(("max_members", "max_parameters"), [(2, np.inf), (6, 25)])
def test_size_limit_keeps_independent_members(max_members, max_parameters):
    logits, labels = make_member_logits()
    parameter_counts = dict.fromkeys(logits, 10)
    ensemble = fit_stacking_weights(
        logits, labels, np.ones(WINDOW_COUNT), parameter_counts, max_members, max_parameters
    )
    assert set(ensemble) in ({0, 1}, {1, 2})


def test_single_member_is_best_trial(tmp_path):
    results = run_worker(prepare_run(tmp_path / "run", make_dataset(), **{"search.members": 1}))
    for block_id, selection in results.selections.items():
        (member,) = selection.members
        trials = results.trials[block_id]
        assert trials[member.trial].scores[-1] == max(trial.scores[-1] for trial in trials)


@pytest.mark.parametrize(("tie_tolerance", "expected_trial"), [(None, 1), (0.5, 2), (100, 0)])
def test_tie_is_broken_towards_the_default_network(tie_tolerance, expected_trial):
    config = ExperimentConfig().replace_recipe(replace(PAPER_RECIPE, tie_tolerance=tie_tolerance))
    rows = [
        ({"width": 1, "depth": 1}, [0.5, 0.5, 0.5, 0.5]),
        ({"width": 2, "depth": 2}, [0.9, 0.7, 0.9, 0.7]),
        ({"width": 2, "depth": 1}, [0.7, 0.9, 0.86, 0.7]),
        ({"width": 3, "depth": 1}, [0.895, 0.695, 0.895, 0.695]),  # a higher mean, but behind trial 1 in every subject
    ]
    trials = [
        TrialRecord(
            trial=number,
            state="complete",
            params=params,
            scores=[np.mean(scores)],
            by_subject=dict(zip("abcd", scores, strict=True)),
        )
        for number, (params, scores) in enumerate(rows)
    ]
    assert select_best_trial(trials, config, config.size_limit).trial == expected_trial


def test_max_parameters_limits_whole_ensemble(tmp_path):
    settings = {"search.max_parameters": 900, "search.trials": 9}
    subject_results = run_worker(prepare_run(tmp_path / "run", make_dataset(), **settings)).subject_results
    assert 0 < max(result.parameter_count for result in subject_results) <= 900
    assert max(len(result.fits) for result in subject_results) > 1


def test_default_metric_avoids_constant_prediction_on_imbalanced_classes(tmp_path):
    arrays = make_dataset(subject_count=8, windows_per_subject=100, effect_size=0)
    arrays["y"] = (np.arange(800) // 8 < 8).astype(int)
    arrays["X"] *= 1 + 0.15 * arrays["y"][:, None, None]
    settings = {"search.trials": 3}

    summary = run_worker(
        prepare_run(tmp_path / "accuracy", arrays, **settings, **{"search.metric": "accuracy"})
    ).summary
    assert summary["metric"] == "accuracy"
    assert summary["mean_score"] == summary["mean_accuracy"] > 0.9
    assert summary["balanced_accuracy"] < 0.6

    summary = run_worker(prepare_run(tmp_path / "default", arrays, **settings)).summary
    assert summary["metric"] == "balanced_accuracy"
    assert summary["mean_score"] == summary["balanced_accuracy"] > 0.65
