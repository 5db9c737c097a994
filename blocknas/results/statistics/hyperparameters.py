"""Which hyperparameters mattered in a run's searches, and how far the blocks' selections agree on them.

Both describe inner scores after the fact. No selection uses them.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from blocknas.config.hyperparameters import Params, ParamValue
from blocknas.metrics import Array
from blocknas.storage.records import TrialRecord

_MIN_TRIALS = 20
_MIN_R_SQUARED = 0.1  # with pure noise, a lower leave-one-out R² is common
_MAX_NUMERIC_LEVELS = 8  # a numeric hyperparameter with more distinct values is binned
_BIN_COUNT = 3
_RIDGE_ALPHA = 2.0

type LevelMap = dict[ParamValue | None, str]  # from a hyperparameter's values to the labels of its levels


def _create_level_map(values: Sequence[ParamValue | None]) -> LevelMap:
    """Return one level per value, or one per tercile if there are many numeric values."""
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(numbers) < len(values) or len(set(numbers)) <= _MAX_NUMERIC_LEVELS:
        return {value: str(value) for value in values}
    sorted_numbers = sorted(set(numbers))
    levels: LevelMap = {}
    for indices in np.array_split(range(len(sorted_numbers)), _BIN_COUNT):
        bin_numbers = [sorted_numbers[index] for index in indices]
        levels.update(dict.fromkeys(bin_numbers, f"{bin_numbers[0]:.3g} to {bin_numbers[-1]:.3g}"))
    return levels


def create_level_maps(trials: Iterable[TrialRecord]) -> dict[str, LevelMap]:
    """Return the levels of each hyperparameter that took more than one value in the fitted `trials`."""
    values_by_name = defaultdict(list)
    for trial in trials:
        if trial.parameters is not None:
            for name, value in trial.params.items():
                values_by_name[name].append(value)
    return {name: _create_level_map(values) for name, values in values_by_name.items() if len(set(values)) > 1}


def compute_win_rates(score_lists: Sequence[Sequence[float]]) -> Array:
    """Return the fraction of the other trials that each trial beats. A tie counts as half.

    A pruned trial has fewer scores, so two trials are compared at the last index that both have. A trial without any
    score loses to all that have one.
    """
    padded_lists = [[min(len(scores), 1), *scores] for scores in score_lists]
    lengths = np.array([len(scores) for scores in padded_lists])
    wins = np.zeros(len(lengths))
    for opponent_length in set(lengths.tolist()):
        opponent_scores = np.sort([scores for scores in padded_lists if len(scores) == opponent_length], axis=0)
        for index, scores in enumerate(padded_lists):
            position = min(len(scores), opponent_length) - 1
            for side in ("left", "right"):
                wins[index] += np.searchsorted(opponent_scores[:, position], scores[position], side) / 2
    return (wins - 0.5) / (len(lengths) - 1)  # each trial has tied with itself


def _encode_levels(all_params: Sequence[Params], name: str, level_map: LevelMap) -> Array:
    """Return centred one-hot columns. A trial without the hyperparameter has zeros, so its absence explains nothing."""
    labels = list(dict.fromkeys(level_map.values()))
    columns = np.zeros((len(all_params), len(labels)))
    for row, params in enumerate(all_params):
        if name in params:
            columns[row, labels.index(level_map[params[name]])] = 1
    is_present = columns.any(1)
    if is_present.any():
        columns[is_present] -= columns[is_present].mean(0)
    return columns


def _fit_additive_model(column_groups: Iterable[Array], targets: Array) -> tuple[float, Array]:
    """Return the leave-one-out R² and the coefficients of a ridge regression. `targets` must be centred."""
    design = np.hstack([np.zeros((len(targets), 0)), *column_groups])
    projection = np.linalg.solve(design.T @ design + _RIDGE_ALPHA * np.eye(design.shape[1]), design.T)
    coefficients = projection @ targets
    leverages = (design * projection.T).sum(1)
    residuals = (targets - design @ coefficients) / (1 - leverages)
    return float(1 - np.square(residuals).sum() / np.square(targets).sum()), coefficients


def compute_importance(trials_by_block: Sequence[Sequence[TrialRecord]]) -> dict[str, Any] | None:
    """Return `hyperparameter_importance` of `summary.json`, or None if there are too few trials.

    An additive model predicts each trial's win rate within its block from its hyperparameters. A hyperparameter's
    importance is the leave-one-out R² that the model loses without it. Unlike a difference of means, that does not
    credit a hyperparameter with the effect of another that the sampler has correlated it with.
    """
    trials: list[TrialRecord] = []
    win_rates: list[float] = []
    for block_trials in trials_by_block:
        fitted_trials = [trial for trial in block_trials if trial.parameters is not None]
        if len(fitted_trials) > 1:
            trials += fitted_trials
            win_rates += compute_win_rates([trial.scores for trial in fitted_trials]).tolist()
    level_maps = create_level_maps(trials)
    if len(trials) < _MIN_TRIALS or not level_maps or len(set(win_rates)) == 1:
        return None
    targets = np.array(win_rates) - statistics.fmean(win_rates)
    all_params = [trial.params for trial in trials]
    columns = {name: _encode_levels(all_params, name, level_map) for name, level_map in level_maps.items()}
    r_squared, coefficients = _fit_additive_model(columns.values(), targets)
    summary: dict[str, Any] = {"trials": len(trials), "r_squared": r_squared}
    if r_squared < _MIN_R_SQUARED:
        return summary | {"hyperparameters": []}
    boundaries = np.cumsum([group.shape[1] for group in columns.values()])[:-1]
    rows: list[dict[str, Any]] = []
    for name, effects in zip(columns, np.split(coefficients, boundaries), strict=True):
        reduced_r_squared, _ = _fit_additive_model((columns[other] for other in columns if other != name), targets)
        labels = list(dict.fromkeys(level_maps[name].values()))
        importance = max(0.0, r_squared - max(0.0, reduced_r_squared))
        rows.append({"name": name, "importance": importance, "best": labels[effects.argmax()]})
    rows.sort(key=lambda row: -row["importance"])
    return summary | {"hyperparameters": rows}


def compute_agreement(selected_params: Sequence[Params], level_maps: Mapping[str, LevelMap]) -> dict[str, Any] | None:
    """Return `agreement` of `summary.json` from one model per block, or None if no two share a varied hyperparameter.

    `observed` is the fraction of equal levels, over all pairs of blocks and the hyperparameters that both have.
    `chance` is that fraction for levels drawn uniformly, and `kappa` is Randolph's free-marginal kappa of the two.
    """
    pair_count = 0
    equal_count = 0
    chance_count = 0.0
    observed_by_name = {}
    for name, level_map in level_maps.items():
        level_counts = Counter(level_map[params[name]] for params in selected_params if name in params)
        name_pair_count = math.comb(level_counts.total(), 2)
        if name_pair_count:
            name_equal_count = sum(math.comb(count, 2) for count in level_counts.values())
            observed_by_name[name] = name_equal_count / name_pair_count
            pair_count += name_pair_count
            equal_count += name_equal_count
            chance_count += name_pair_count / len(set(level_map.values()))
    if pair_count == 0 or chance_count == pair_count:
        return None
    observed = equal_count / pair_count
    chance = chance_count / pair_count
    return {
        "observed": observed,
        "chance": chance,
        "kappa": (observed - chance) / (1 - chance),
        "hyperparameters": observed_by_name,
    }
