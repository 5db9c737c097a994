"""Stacking: the weights with which an ensemble sums its members' logits, as pure functions.

In a classification the weights minimise the log loss of the ensemble, so they also calibrate each member. In a
regression they minimise the squared error. They are positive and have an L2 penalty, so that they cannot overfit a
small number of subjects.

Array names end in their axes: M for members, K for classes and N for windows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blocknas.metrics import Array

_L2_PENALTY = 0.01
_MIN_RELATIVE_WEIGHT = 0.03
_MIN_WEIGHT = 1e-3  # positive, so that members at chance level still determine the predicted class
_MAX_WINDOWS = 20_000
_MAX_NEWTON_STEPS = 50
_MAX_STEP_HALVINGS = 30
_LOSS_TOLERANCE = 1e-9
_BOUND_TOLERANCE = 1e-6  # a weight this close to `_MIN_WEIGHT` counts as being at the bound


@dataclass(frozen=True)
class EnsembleWeight:
    weight: float  # the factor of the member's logits
    relative_weight: float  # of its standardised logits; these sum to 1 over the members


class _LossExpansion(NamedTuple):
    loss: float
    compute_derivatives: Callable[[], tuple[Tensor, Tensor]]  # the gradient and the Hessian


def _minimize_loss(expand_loss: Callable[[Tensor], _LossExpansion], initial_weights: Array) -> Array:
    """Minimise a strictly convex loss over weights of at least `_MIN_WEIGHT` (projected Newton; Bertsekas, 1982).

    With so few weights, this needs several times fewer passes over the windows than a quasi-Newton method.
    """
    weights = torch.from_numpy(initial_weights).clamp_min(_MIN_WEIGHT)
    expansion = expand_loss(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = expansion.compute_derivatives()
        is_free = (weights > _MIN_WEIGHT + _BOUND_TOLERANCE) | (gradient < 0)
        step = torch.zeros_like(weights)
        step[is_free] = torch.linalg.solve(hessian[is_free][:, is_free], gradient[is_free])
        if step @ gradient < _LOSS_TOLERANCE:
            break
        for _ in range(_MAX_STEP_HALVINGS):
            candidate_weights = (weights - step).clamp_min(_MIN_WEIGHT)
            candidate = expand_loss(candidate_weights)
            if candidate.loss < expansion.loss:
                break
            step /= 2
        else:
            break
        weights = candidate_weights
        expansion = candidate
    return weights.numpy()


def _minimize_log_loss(logits_MKN: Tensor, labels: Tensor, sample_weights: Tensor, initial_weights: Array) -> Array:
    member_count, class_count, window_count = logits_MKN.shape
    label_logits_M = logits_MKN[:, labels.long(), torch.arange(window_count)] @ sample_weights
    penalty_MM = _L2_PENALTY * torch.eye(member_count, dtype=logits_MKN.dtype)

    def expand_loss(weights: Tensor) -> _LossExpansion:
        ensemble_logits_KN = (weights @ logits_MKN.flatten(1)).view(class_count, window_count)
        max_logits_N = ensemble_logits_KN.amax(0)
        odds_KN = ensemble_logits_KN.sub_(max_logits_N).exp_()
        totals_N = odds_KN.sum(0)
        log_loss = (totals_N.log() + max_logits_N) @ sample_weights - weights @ label_logits_M

        def compute_derivatives() -> tuple[Tensor, Tensor]:
            weighted_logits_MKN = logits_MKN * (odds_KN * (sample_weights / totals_N))
            weighted_means_MN = weighted_logits_MKN.sum(1)
            gradient = weighted_means_MN.sum(1) - label_logits_M + _L2_PENALTY * weights
            second_moments_MM = weighted_logits_MKN.flatten(1) @ logits_MKN.flatten(1).T
            mean_products_MM = weighted_means_MN / sample_weights.clamp_min(1e-300) @ weighted_means_MN.T
            return gradient, second_moments_MM - mean_products_MM + penalty_MM

        return _LossExpansion(float(log_loss + _L2_PENALTY / 2 * weights @ weights), compute_derivatives)

    return _minimize_loss(expand_loss, initial_weights)


def _minimize_squared_error(
    logits_MKN: Tensor, labels: Tensor, sample_weights: Tensor, initial_weights: Array
) -> Array:
    """Return weights that sum to 1, so that the ensemble's prediction keeps the unit of the labels."""
    residuals_MN = logits_MKN[:, 0] - labels
    gram_MM = residuals_MN * sample_weights @ residuals_MN.T
    gram_MM /= gram_MM.diagonal().min().clamp_min(1e-300)
    gram_MM.diagonal().add_(_L2_PENALTY)

    # The minimiser of w'Gw / 2 - sum(w) is a multiple of the minimiser of w'Gw subject to sum(w) = 1.
    def expand_loss(weights: Tensor) -> _LossExpansion:
        gradient = gram_MM @ weights - 1
        return _LossExpansion(float((gradient - 1) @ weights) / 2, lambda: (gradient, gram_MM))

    weights = _minimize_loss(expand_loss, initial_weights)
    return np.asarray(weights / weights.sum())


def fit_stacking_weights(
    logits: dict[int, Array],
    labels: Array,
    sample_weights: Array,
    parameter_counts: dict[int, int],
    max_members: int,
    max_parameters: float,
) -> dict[int, EnsembleWeight]:
    """Fit weights by backward elimination, and return them by trial number in descending order of relative weight.

    Args:
        logits: Each trial's logits, of shape (windows, classes). A regression has one column.
        labels: The label of each window.
        sample_weights: The weight of each window in the loss, on any scale.
        parameter_counts: Each trial's model size.
        max_members: The maximum number of members.
        max_parameters: The maximum total size of the members. The last member is never removed.
    """
    window_count = min(len(labels), _MAX_WINDOWS)
    rows = np.arange(window_count) * len(labels) // window_count
    labels = labels[rows]
    sample_weights = sample_weights[rows].astype(float)
    sample_weights /= sample_weights.sum()
    trial_numbers = list(logits)
    logits_MKN = np.array([trial_logits[rows].T for trial_logits in logits.values()], float, order="C")
    if logits_MKN.shape[1] == 1:
        fit_weights = _minimize_squared_error
        scales = np.ones(len(trial_numbers))
    else:
        fit_weights = _minimize_log_loss
        logits_MKN -= logits_MKN.mean(1, keepdims=True)
        scales = logits_MKN.std((1, 2)).clip(1e-6)
        logits_MKN /= scales[:, None, None]

    min_relative_weight = min(_MIN_RELATIVE_WEIGHT, 0.5 / max_members)
    member_indices = np.arange(len(trial_numbers))
    weights = np.full(len(trial_numbers), 1 / len(trial_numbers))
    while True:
        member_logits_MKN = torch.from_numpy(logits_MKN[member_indices])
        weights = fit_weights(member_logits_MKN, torch.from_numpy(labels), torch.from_numpy(sample_weights), weights)
        relative_weights = weights / weights.sum()
        ranking = np.argsort(-relative_weights, kind="stable")
        parameter_count = sum(parameter_counts[trial_numbers[index]] for index in member_indices)
        is_too_large = len(member_indices) > max_members or parameter_count > max_parameters
        has_negligible_member = relative_weights.min() < min_relative_weight
        if len(member_indices) == 1 or not (is_too_large or has_negligible_member):
            break
        # Remove the member with the lowest weight, and every member whose weight is near the lower bound.
        active_count = int((weights > 2 * _MIN_WEIGHT).sum())
        remaining = ranking[: max(1, min(len(ranking) - 1, active_count))]
        member_indices = member_indices[remaining]
        weights = weights[remaining]

    ensemble = {}
    for position in ranking:
        index = member_indices[position]
        weight = float(weights[position] / scales[index])
        ensemble[trial_numbers[index]] = EnsembleWeight(weight, float(relative_weights[position]))
    return ensemble
