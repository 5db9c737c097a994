"""The importance of hyperparameters and the blocks' agreement, on trials with known effects."""

import itertools

import numpy as np
import pytest

from blocknas.results.statistics.hyperparameters import (
    compute_agreement,
    compute_importance,
    compute_win_rates,
    create_level_maps,
)
from blocknas.storage.records import TrialRecord


def draw_params(rng):
    width = int(rng.choice([8, 16, 32]))
    # `follower` mostly equals `width`, as when a sampler has converged on both.
    follower = width if rng.random() < 0.7 else int(rng.choice([8, 16, 32]))
    return {"width": width, "follower": follower, "lr": 10 ** rng.uniform(-4, -1), "head": str(rng.choice(["a", "b"]))}


def make_block(rng, compute_score, offset=0.0):
    """Later scores are higher, and two thirds of the trials are pruned after the first."""
    all_params = [draw_params(rng) for _ in range(30)]
    scores = [offset + compute_score(params) + rng.normal(0, 0.02) for params in all_params]
    return [
        TrialRecord(trial=number, state="complete", params=params, parameters=1, scores=[score, score + 0.3])
        if score > np.quantile(scores, 2 / 3)
        else TrialRecord(trial=number, state="pruned", params=params, parameters=1, scores=[score])
        for number, (params, score) in enumerate(zip(all_params, scores, strict=True))
    ]


@pytest.mark.parametrize("seed", range(5))
def test_win_rates_compare_each_pair_at_its_last_common_score(seed):
    rng = np.random.default_rng(seed)
    score_lists = [rng.integers(4, size=rng.integers(4)).tolist() for _ in range(12)]
    expected = np.zeros(12)
    for (index, scores), (_, other) in itertools.permutations(enumerate(score_lists), 2):
        length = min(len(scores), len(other))
        difference = scores[length - 1] - other[length - 1] if length else len(scores) - len(other)
        expected[index] += (1 + np.sign(difference)) / 2 / 11
    assert compute_win_rates(score_lists) == pytest.approx(expected)


def test_importance_finds_the_causes_and_not_their_correlate():
    rng = np.random.default_rng(0)

    def compute_score(params):
        return 0.1 * (params["width"] == 16) + 0.05 * (params["lr"] < 1e-3)

    importance = compute_importance([make_block(rng, compute_score, offset=block) for block in range(5)])
    first, second, *others = importance["hyperparameters"]
    assert (first["name"], first["best"], second["name"]) == ("width", "16", "lr")
    assert float(second["best"].split(" to ")[1]) < 2e-3
    assert max(row["importance"] for row in others) < 0.02 < second["importance"]


def test_noise_rarely_has_important_hyperparameters():
    rng = np.random.default_rng(0)
    results = [compute_importance([make_block(rng, lambda _: 0) for _ in range(2)]) for _ in range(40)]
    assert sum(bool(result["hyperparameters"]) for result in results) <= 2


def test_importance_needs_enough_trials():
    assert compute_importance([make_block(np.random.default_rng(0), lambda params: params["width"])[:19]]) is None


def test_agreement_counts_pairs_of_blocks_that_share_a_hyperparameter():
    level_maps = {"width": {8: "8", 16: "16", 32: "32", 64: "64"}, "heads": {1: "1", 2: "2"}}
    agreement = compute_agreement([{"width": 8, "heads": 1}, {"width": 8, "heads": 1}, {"width": 16}], level_maps)
    assert agreement["hyperparameters"] == {"width": 1 / 3, "heads": 1}
    assert (agreement["observed"], agreement["chance"]) == (2 / 4, (3 / 4 + 1 / 2) / 4)
    assert compute_agreement([{"width": 8}], level_maps) is None


def test_kappa_is_zero_for_random_selections_and_one_for_equal_ones():
    trials = make_block(np.random.default_rng(0), lambda _: 0)
    level_maps = create_level_maps(trials)
    assert compute_agreement([trial.params for trial in trials], level_maps)["kappa"] == pytest.approx(0, abs=0.06)
    assert compute_agreement([trials[0].params] * 5, level_maps)["kappa"] == 1
