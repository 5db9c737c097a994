"""How often the tests and intervals are wrong, in studies whose truth is known. All data here is simulated.

    python benchmarks/error_rates.py [STUDIES]

A study is a small version of the block protocol: per block, inner folds choose one of several sets of features, and a
nearest-mean classifier is fitted on it for each test subject. So subjects share training data and selections.
"""

import sys

import numpy as np
from scipy import stats

from blocknas.results.statistics.intervals import (
    compute_binomial_interval,
    compute_confidence_intervals,
    compute_corrected_ttest,
    compute_jackknife_pseudovalues,
    compute_score_interval,
)

FEATURE_SET_COUNT = 4
FEATURE_COUNT = 6
WINDOW_COUNT = 20
BLOCK_COUNT = 5
FOLD_COUNT = 3


def simulate_features(rng, labels, effect):
    """Sets × subjects × windows × features. Each subject has a random offset and effect size."""
    subject_shape = (FEATURE_SET_COUNT, len(labels), 1, FEATURE_COUNT)
    response = (effect + rng.normal(0, 0.5, subject_shape)) * (labels - 0.5)[..., None]
    return (
        rng.normal(size=(FEATURE_SET_COUNT, *labels.shape, FEATURE_COUNT))
        + rng.normal(0, 0.7, subject_shape)
        + response
    )


def compute_accuracies(x, labels, train_mask):
    """Return each subject's accuracy, from the class means of the subjects in its row of `train_mask`."""
    members = np.stack([labels == 0, labels == 1])
    sums = np.einsum("ksw,mswf->kmsf", members, x)
    counts = members.sum(2) @ train_mask.T
    low, high = train_mask @ sums / counts.clip(1)[:, None, :, None]
    predicted = np.einsum("mswf,msf->msw", x - ((low + high) / 2)[:, :, None], high - low) > 0
    return (predicted == labels).mean(2)


def simulate_run(rng, x, labels, blocks=None):
    """Each subject's accuracy, and its block."""
    count = len(labels)
    blocks = rng.permutation(count) % BLOCK_COUNT if blocks is None else blocks
    held_out = compute_accuracies(x, labels, 1 - np.eye(count))
    scores = np.empty(count)
    for block in range(BLOCK_COUNT):
        outside = blocks != block
        folds = rng.permutation(count) % FOLD_COUNT
        inner = compute_accuracies(x, labels, 1.0 * (outside & (folds != folds[:, None])))
        scores[~outside] = held_out[inner[:, outside].mean(1).argmax(), ~outside]
    return scores, blocks


def simulate_labels(rng, subject_count, has_subject_labels):
    if has_subject_labels:
        return np.repeat(rng.permutation(subject_count)[:, None] % 2, WINDOW_COUNT, 1)
    return np.tile(np.arange(WINDOW_COUNT) % 2, (subject_count, 1))


def simulate_comparison(rng, subject_count, effect=0.0, has_subject_labels=False, varied="sensor", block_sd=0.0):
    """Whether the plain t test, and `compare`, find a difference between two runs that are equally good."""
    labels = simulate_labels(rng, subject_count, has_subject_labels)
    x = simulate_features(rng, labels, effect)
    scores, blocks = simulate_run(rng, x, labels)
    other_scores, other_blocks = (
        simulate_run(rng, x, labels)
        if varied == "seed"
        else simulate_run(rng, simulate_features(rng, labels, effect), labels, blocks)
    )
    differences = (
        scores
        - other_scores
        + rng.normal(0, block_sd, BLOCK_COUNT)[blocks]
        + rng.normal(0, block_sd, BLOCK_COUNT)[other_blocks]
    )
    plain = stats.ttest_1samp(differences, 0).pvalue if differences.std() else 1.0
    return plain < 0.05, compute_corrected_ttest(
        differences.tolist(), blocks.tolist(), other_blocks.tolist()
    ).p_value < 0.05


def simulate_chance_test(rng, subject_count, has_subject_labels=True):
    """Whether the plain interval, the run's own, and that of a class's recall miss chance, on random labels."""
    labels = simulate_labels(rng, subject_count, has_subject_labels)
    scores, blocks = simulate_run(rng, simulate_features(rng, labels, 0.0), labels)
    groups = labels[:, 0]
    leave_one_out_masks = ~np.eye(subject_count, dtype=bool)

    def compute_balanced_accuracy(mask):
        return np.mean([scores[mask & (groups == group)].mean() for group in set(groups)])

    values = compute_jackknife_pseudovalues(
        compute_balanced_accuracy(np.ones(subject_count, bool)),
        [compute_balanced_accuracy(mask) for mask in leave_one_out_masks],
    )
    votes = scores[groups == groups[0]] + rng.normal(0, 1e-6, (groups == groups[0]).sum()) > 0.5
    intervals = (
        stats.ttest_1samp(scores, 0.5).confidence_interval(),
        compute_score_interval(values, blocks.tolist(), 0.5, "balanced_accuracy"),
        compute_binomial_interval(int(votes.sum()), len(votes)),
    )
    return tuple(not low <= 0.5 <= high for low, high in intervals)


def simulate_scores(rng, subject_count, effect=0.0, block_sd=0.0, nonresponder_fraction=0.0):
    """Each subject's accuracy, and its block. A nonresponder's signals say nothing about its labels."""
    labels = simulate_labels(rng, subject_count, has_subject_labels=False)
    x = simulate_features(rng, labels, effect)
    is_nonresponder = rng.random(subject_count) < nonresponder_fraction
    x[:, is_nonresponder] = simulate_features(rng, labels, 0.0)[:, is_nonresponder]
    scores, blocks = simulate_run(rng, x, labels)
    return (scores + rng.normal(0, block_sd, BLOCK_COUNT)[blocks]).clip(0, 1).tolist(), blocks.tolist()


def measure_coverage(study_count, subject_count, **options):
    """How often `subject_interval`, `block_interval` and `interval` hold the true score, the mean of all studies."""
    rng = np.random.default_rng(0)
    studies = [simulate_scores(rng, subject_count, **options) for _ in range(study_count)]
    true_score = np.mean([scores for scores, _ in studies])
    hits = []
    for scores, blocks in studies:
        plain = compute_confidence_intervals(scores, blocks)
        interval = compute_score_interval(scores, blocks, 0.5, "accuracy")
        intervals = (plain["subject_interval"], plain["block_interval"], interval)
        hits.append([low <= true_score <= high for low, high in intervals])
    return np.mean(hits, axis=0)


COVERAGE_CASES = {
    "no signal": {},
    "a signal": {"effect": 0.6},
    "strong block effects": {"effect": 0.6, "block_sd": 0.04},
    "nearly perfect": {"effect": 4.0},
    "nearly perfect, 5% nonresponders": {"effect": 4.0, "nonresponder_fraction": 0.05},
}
COMPARISON_SCENARIOS = {
    "no signal, other sensor": {},
    "no signal, other seed": {"varied": "seed"},
    "a signal, other sensor": {"effect": 0.6},
    "a signal, other seed": {"effect": 0.6, "varied": "seed"},
    "one label per subject": {"has_subject_labels": True},
    "strong block effects, same blocks": {"effect": 0.6, "block_sd": 0.04},
    "strong block effects, other blocks": {"effect": 0.6, "block_sd": 0.04, "varied": "seed"},
}


def estimate_error_rates(simulate_study, studies, *arguments, **options):
    rng = np.random.default_rng(0)
    return np.mean([simulate_study(rng, *arguments, **options) for _ in range(studies)], axis=0)


if __name__ == "__main__":
    studies = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for subject_count in (10, 33, 87):
        print(f"{subject_count} subjects. Differences found by the plain t test, and by compare:")
        for name, options in COMPARISON_SCENARIOS.items():
            print(
                f"  {name:36}",
                *(
                    f"{rate:6.1%}"
                    for rate in estimate_error_rates(simulate_comparison, studies, subject_count, **options)
                ),
            )
        print("  Coverage of the plain intervals over subjects and over blocks, and of the run's interval:")
        for name, options in COVERAGE_CASES.items():
            print(f"  {name:36}", *(f"{rate:6.1%}" for rate in measure_coverage(studies, subject_count, **options)))
        print("  Chance missed by the plain interval, the run's, and that of a class's recall:")
        print(
            f"  {'one label per subject':36}",
            *(f"{rate:6.1%}" for rate in estimate_error_rates(simulate_chance_test, studies, subject_count)),
        )
        miss_rates = estimate_error_rates(simulate_chance_test, studies, subject_count, has_subject_labels=False)[:2]
        print(f"  {'labels within subjects':36}", *(f"{rate:6.1%}" for rate in miss_rates), flush=True)
