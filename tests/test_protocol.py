import itertools
import re

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blocknas import BlocknasError
from blocknas.protocol import (
    TrialCandidate,
    check_subject_count,
    compute_selection_score,
    is_promotable,
    make_block_split,
    make_outer_blocks,
    select_best_candidate,
)

HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=60, deadline=None, database=None)
# Tests that train in this process make it flush subnormal numbers to zero.
SCORES = st.floats(0, 1, allow_subnormal=False)


def test_block_sizes_for_87_subjects_match_the_paper():
    assert [len(block) for block in make_outer_blocks(map(str, range(87)), 5, seed=0)] == [18, 18, 17, 17, 17]


@HYPOTHESIS_SETTINGS
@given(
    subjects=st.lists(st.text(max_size=4), min_size=10, max_size=40, unique=True),
    block_count=st.integers(2, 10),
    fold_count=st.integers(2, 5),
    seed=st.integers(),
)
def test_splits_are_balanced_partitions_independent_of_input_order(subjects, block_count, fold_count, seed):
    blocks = make_outer_blocks(subjects, block_count, seed)
    assert sorted(itertools.chain(*blocks)) == sorted(subjects)
    assert max(map(len, blocks)) - min(map(len, blocks)) <= 1
    assert blocks == make_outer_blocks(reversed(subjects), block_count, seed)
    split = make_block_split(0, blocks[0], subjects, fold_count, seed)
    assert sorted(itertools.chain(split.test_subjects, *split.folds)) == sorted(subjects)
    assert sorted([*split.get_training_subjects(1), *split.folds[1], *split.test_subjects]) == sorted(subjects)


def test_seed_changes_the_blocks():
    assert make_outer_blocks("abcdefghij", 2, seed=0) != make_outer_blocks("abcdefghij", 2, seed=1)


@HYPOTHESIS_SETTINGS
@given(scores=st.lists(SCORES, min_size=2, max_size=50), beta=st.floats(0, 3, allow_subnormal=False))
def test_selection_score_matches_equation_1(scores, beta):
    expected = np.mean(scores) - beta * np.std(scores, ddof=1) / np.sqrt(len(scores))
    assert compute_selection_score(scores, beta) == pytest.approx(expected, abs=1e-9)


def is_feasible(subject_count, block_count, fold_count):
    """Return whether there are at least two folds, and no block or fold is empty."""
    subjects = [str(index) for index in range(subject_count)]
    blocks = make_outer_blocks(subjects, block_count, seed=0)
    splits = [make_block_split(0, block, subjects, fold_count, seed=0) for block in blocks]
    return fold_count > 1 and all(blocks) and all(all(split.folds) for split in splits)


@pytest.mark.parametrize("subject_count", [3, 4, 5, 7])
@pytest.mark.parametrize("block_count", [2, 5])
@pytest.mark.parametrize("fold_count", [2, 3, 6])
def test_subject_count_error_suggests_feasible_settings(subject_count, block_count, fold_count):
    if is_feasible(subject_count, block_count, fold_count):
        check_subject_count(subject_count, block_count, fold_count)
        return
    with pytest.raises(BlocknasError, match=r"need \d+ subjects") as error:
        check_subject_count(subject_count, block_count, fold_count)
    suggested_block_count, suggested_fold_count = map(int, re.findall(r"=(\d+)", str(error.value)))
    assert is_feasible(subject_count, suggested_block_count, suggested_fold_count)


def test_tolerance_selects_smallest_network_within_paired_standard_error():
    best = TrialCandidate(0, 0.80, 9000, [0.9, 0.7, 0.9, 0.7])
    within_tolerance = TrialCandidate(1, 0.79, 500, [0.7, 0.9, 0.86, 0.7])
    consistently_worse = TrialCandidate(2, 0.79, 100, [0.89, 0.69, 0.89, 0.69])
    candidates = [best, within_tolerance, consistently_worse]
    assert select_best_candidate(candidates, tolerance=None) is best
    assert select_best_candidate(candidates, tolerance=0.5) is within_tolerance


@HYPOTHESIS_SETTINGS
@given(scores=st.lists(SCORES, min_size=1, max_size=12), reduction_factor=st.integers(2, 3))
def test_successive_halving_matches_optuna(scores, reduction_factor):
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=reduction_factor)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for trial_number, score in enumerate(scores):
        trial = study.ask()
        trial.report(score, 1)
        assert is_promotable(score, scores[:trial_number], reduction_factor) != trial.should_prune()
        study.tell(trial, score)


@HYPOTHESIS_SETTINGS
@given(
    label_list=st.lists(st.sampled_from("ab"), min_size=10, max_size=40),
    fold_count=st.integers(2, 4),
    seed=st.integers(),
)
def test_folds_are_stratified_and_independent_of_test_subject_labels(label_list, fold_count, seed):
    labels = {f"s{index}": label for index, label in enumerate(label_list)}
    subjects = list(labels)
    test_subjects = make_outer_blocks(subjects, 5, seed)[0]
    split = make_block_split(0, test_subjects, subjects, fold_count, seed, labels)
    for label in "ab":
        subject_counts = [sum(labels[subject] == label for subject in fold) for fold in split.folds]
        assert max(subject_counts) - min(subject_counts) <= 1
    for test_label in ("a", "b", None):
        changed_labels = labels | dict.fromkeys(test_subjects, test_label)
        assert make_block_split(0, test_subjects, subjects, fold_count, seed, changed_labels) == split
