"""The ensemble weights, compared with those of a general-purpose optimiser."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from blocknas.search import stacking


@pytest.mark.parametrize("seed", range(12))
def test_weights_minimize_the_penalized_log_loss(seed):
    rng = np.random.default_rng(seed)
    class_count = rng.integers(2, 7)
    labels = rng.integers(class_count, size=300)
    sample_weights = rng.uniform(size=300)
    sample_weights /= sample_weights.sum()
    shared_noise = rng.normal(size=(300, class_count))
    # Correlated members, from harmful to nearly perfect.
    logits = {
        number: skill * np.eye(class_count)[labels] + shared_noise + rng.normal(size=shared_noise.shape) / 3
        for number, skill in enumerate(rng.uniform(-1, 1 + seed, size=6))
    }
    weights = stacking.fit_stacking_weights(logits, labels, sample_weights, dict.fromkeys(logits, 0), 6, math.inf)
    logits_MNK = np.stack([logits[number] - logits[number].mean(1, keepdims=True) for number in weights])
    scales = logits_MNK.std((1, 2))

    def compute_loss(standardized_weights):
        log_probabilities = log_softmax(np.tensordot(standardized_weights / scales, logits_MNK, 1), 1)
        penalty = stacking._L2_PENALTY / 2 * standardized_weights @ standardized_weights
        return penalty - log_probabilities[np.arange(300), labels] @ sample_weights

    expected = minimize(compute_loss, np.ones(len(weights)), bounds=[(stacking._MIN_WEIGHT, None)] * len(weights))
    assert compute_loss(scales * [weight.weight for weight in weights.values()]) <= expected.fun + 1e-7
