"""Permuted labels keep the structure that a valid permutation test needs."""

import numpy as np
import pytest
import torch
from helpers import prepare_run

from blocknas.data.overlap import has_unordered_overlaps
from blocknas.search.fitter import ModelFitter
from blocknas.search.label_permutation import create_permutation_fitter, find_unordered_subjects, permute_labels


def collect_permutations(labels, roles=None, is_regression=False, unordered_subjects=()):
    """Return the distinct results of 200 seeds, each as one tuple of labels per subject."""
    labels = [np.array(subject_labels) for subject_labels in labels]
    if roles is None:
        roles = [np.zeros(len(subject_labels)) for subject_labels in labels]
    permutations = set()
    for seed in range(200):
        permuted, _ = permute_labels(labels, roles, is_regression, np.random.default_rng(seed), unordered_subjects)
        permutations.add(tuple(tuple(subject_labels.tolist()) for subject_labels in permuted))
    return permutations


def make_overlapping_windows(stride, seed=0):
    recording = np.random.default_rng(seed).normal(size=(2, 60 * stride + 64)).cumsum(1)
    windows = np.stack([recording[:, start : start + 64] for start in range(0, 60 * stride, stride)])
    return (windows - windows.mean(2, keepdims=True)) / windows.std(2, keepdims=True)


def test_label_segment_gets_one_new_label():
    expected = {((0, 0, 0, 1, 1, 0),), ((1, 1, 1, 0, 0, 0),), ((0, 0, 0, 0, 0, 1),)}
    assert collect_permutations([[0, 0, 0, 1, 1, 0]]) == expected


def test_single_label_subjects_exchange_labels():
    assert collect_permutations([[0, 0], [1, 1, 1], [2, 3]]) == {
        ((0, 0), (1, 1, 1), (2, 3)),
        ((0, 0), (1, 1, 1), (3, 2)),
        ((1, 1), (0, 0, 0), (2, 3)),
        ((1, 1), (0, 0, 0), (3, 2)),
    }


def test_roles_are_permuted_separately():
    permutations = collect_permutations([[0, 1, 0, 1]], roles=[np.array([1, 1, 2, 2])])
    assert len(permutations) == 4
    assert all(sorted(labels[2:]) == [0, 1] for (labels,) in permutations)


def test_regression_labels_are_shifted_circularly():
    assert collect_permutations([[1.0, 2.0, 3.0]], is_regression=True) == {((1, 2, 3),), ((2, 3, 1),), ((3, 1, 2),)}


def test_unordered_regression_labels_are_shifted_by_rank():
    permutations = collect_permutations([[3.0, 1.0, 4.0, 2.0]], is_regression=True, unordered_subjects={0})
    assert permutations == {((3, 1, 4, 2),), ((2, 4, 3, 1),), ((1, 3, 2, 4),), ((4, 2, 1, 3),)}


@pytest.mark.parametrize("stride", [4, 16, 32, 48, 64])
def test_shuffled_windows_are_detected_if_they_overlap(stride):
    windows = make_overlapping_windows(stride)
    windows = np.concatenate([windows, np.zeros_like(windows[:, :1])], axis=1)
    assert not has_unordered_overlaps(windows)
    assert not has_unordered_overlaps(windows[::-1])
    assert has_unordered_overlaps(np.random.default_rng(0).permutation(windows)) == (stride < 64)


def test_unordered_windows_of_one_class_get_one_new_label(tmp_path):
    order = np.random.default_rng(0).permutation(360)
    X = np.concatenate([make_overlapping_windows(16, seed) for seed in range(6)]).astype(np.float32)
    arrays = {"X": X[order], "y": (np.arange(360) // 30 % 2)[order], "subject": (np.arange(360) // 60)[order]}
    run = prepare_run(tmp_path / "run", arrays, **{"protocol.kind": "fixed"})
    unordered_subjects = find_unordered_subjects(run)
    assert unordered_subjects == set(range(6))
    fitter = ModelFitter(run, torch.device("cpu"))
    permutation_fitter = create_permutation_fitter(fitter, run, 0, unordered_subjects)
    unchanged_fractions = (permutation_fitter.dataset.labels == fitter.dataset.labels).reshape(6, 60).float().mean(1)
    assert set(unchanged_fractions.tolist()) == {0, 1}
