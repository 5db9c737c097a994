"""The precision of the closed-form solver, and its search for alpha."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import linalg

from blocknas.models.features.base import SIGNED
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.kernel_ridge import KernelRidgeBranch, KernelRidgeSpec
from blocknas.training import mapped_features, ridge
from blocknas.training.ridge import ALPHA_GRID, NormalEquations, tune_alpha
from blocknas.training.scheduler import run_to_completion
from blocknas.training.window_dataset import AccessTracker, SubjectWindows, WindowDataset

CPU = torch.device("cpu")
SPEC = KernelRidgeSpec(0, 1.0, use_window_mean=True, subject_shrinkage=0.0, landmark_count=256, bandwidth=1.0)


def encode_targets(labels):
    return torch.eye(2)[labels], torch.ones(len(labels))


def fit_equations(features_SBF, labels_SB, **spec_changes):
    """Return the equations of the first subject, its subset, and the subset of the second subject."""
    _, window_count, feature_count = features_SBF.shape
    mask = np.ones(window_count, bool)
    subjects = [
        SubjectWindows(name, features_BF[:, None].astype(np.float32), labels_B, np.arange(window_count), mask, mask)
        for name, features_BF, labels_B in zip("ab", features_SBF, labels_SB, strict=True)
    ]
    dataset = WindowDataset(subjects, 2 * window_count, (feature_count, 1), CPU)
    tracker = AccessTracker(dataset, torch.nn.Flatten(), closed_form=True)
    subset = tracker.create_subset(["a"], "fit")
    scaler = FeatureScaler([SIGNED] * feature_count, 0, feature_count, 1.0, True, 2)
    branch = KernelRidgeBranch(replace(SPEC, feature_count=feature_count, **spec_changes), scaler, 2)
    design_subset = branch.fit_design(subset)
    equations = NormalEquations.create_empty(branch, encode_targets).accumulate_subset(subset, design_subset)
    return equations, subset, tracker.create_subset(["b"], "validate")


def make_noisy_data(window_count, feature_count, noise_scale, seed=0):
    rng = np.random.default_rng(seed)
    features_SBF = rng.normal(size=(2, window_count, feature_count))
    scores_SB = np.sin(2 * features_SBF[..., 0]) + noise_scale * rng.normal(size=(2, window_count))
    return features_SBF, (scores_SB > 0).astype(int)


@pytest.mark.parametrize("feature_count", [1, 3, 50])
@pytest.mark.parametrize("bandwidth", [0.4, 3.0])
@pytest.mark.parametrize("is_binary", [False, True], ids=["continuous", "binary"])
def test_smallest_alpha_matches_a_direct_solution(feature_count, bandwidth, is_binary):
    """Few features, or few distinct windows, make the kernel's columns nearly collinear."""
    features_SBF, labels_SB = make_noisy_data(2000, feature_count, noise_scale=0.5)
    if is_binary:
        features_SBF = np.sign(features_SBF)
    equations, subset, _ = fit_equations(features_SBF, labels_SB, bandwidth=bandwidth)
    design = equations.model.compute_design_matrix(subset.sample_windows(len(subset))).double().numpy()
    targets = np.eye(2)[labels_SB[0]]
    penalty_matrix = ALPHA_GRID[0] * equations.model.compute_penalty_matrix().double().numpy()
    expected_weights = linalg.solve(design.T @ design + penalty_matrix, design.T @ targets)
    actual_error = np.square(design @ equations.solve(ALPHA_GRID[0]).numpy() - targets).mean()
    assert actual_error == pytest.approx(np.square(design @ expected_weights - targets).mean(), rel=1e-3)


def test_constant_features_give_the_class_frequencies():
    labels_SB = np.arange(1200).reshape(2, 600) % 4 // 3
    equations, _, validation = fit_equations(np.full((2, 600, 4), 36.6), labels_SB)
    outputs = equations.model.compute_design_matrix(validation.sample_windows(3)) @ equations.solve(ALPHA_GRID[0])
    np.testing.assert_allclose(outputs, [[0.75, 0.25]] * 3, atol=1e-3)


def test_cached_features_give_the_same_weights(monkeypatch):
    data = make_noisy_data(700, 8, noise_scale=0.5)
    expected = fit_equations(*data)[0].solve(1.0)
    monkeypatch.setattr(mapped_features, "_MAX_CACHED_VALUES", 0)
    assert torch.equal(fit_equations(*data)[0].solve(1.0), expected)


@pytest.mark.parametrize("max_tuning_windows", [300, 100])
def test_tuning_finds_the_best_alpha_and_predicts_every_window(monkeypatch, max_tuning_windows):
    monkeypatch.setattr(ridge, "_MAX_TUNING_WINDOWS", max_tuning_windows)
    alphas = []
    for noise_scale in (0.0, 1.0, 30.0):
        features_SBF, labels_SB = make_noisy_data(300, 2, noise_scale)
        equations, _, validation = fit_equations(features_SBF, labels_SB)
        design = equations.model.compute_design_matrix(validation.sample_windows(300))
        residuals = [design @ equations.solve(alpha) - torch.eye(2)[labels_SB[1]] for alpha in ALPHA_GRID]
        errors = [residual[:: 300 // max_tuning_windows].square().sum() for residual in residuals]
        alpha, logits = run_to_completion(CPU, lambda _, arguments=(equations, validation): tune_alpha(*arguments))
        assert alpha == ALPHA_GRID[np.argmin(errors)]
        expected_logits = equations.model.convert_to_logits(design @ equations.solve(alpha))
        torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
        alphas.append(alpha)
    assert len(set(alphas)) == 3


@pytest.mark.parametrize(("window_count", "expected_count"), [(100, 100), (600, 256), (1200, 300), (2000, 400)])
def test_landmark_count_grows_with_the_training_windows(window_count, expected_count):
    data = make_noisy_data(window_count, 2, noise_scale=0.5)
    equations, _, _ = fit_equations(*data, landmark_count=400, windows_per_landmark=4)
    assert len(equations.model.landmarks) == expected_count
