"""The ridge head and its solver, compared with reference implementations."""

import numpy as np
import torch
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

from blocknas.models.features.base import SIGNED
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.kernel_ridge import KernelRidgeBranch, KernelRidgeSpec
from blocknas.training.ridge import NormalEquations
from blocknas.training.window_dataset import AccessTracker, SubjectWindows, WindowDataset

FEATURE_COUNT = 5
CLASS_COUNT = 3
SUBJECT_LABELS = np.arange(30) % CLASS_COUNT
WINDOW_COUNT = 2 * len(SUBJECT_LABELS)
ALPHA = 0.5


def make_access_tracker():
    """Return a tracker of the subjects `a` and `b`, whose features are the samples of their only channel."""
    rng = np.random.default_rng(0)
    indices = np.arange(len(SUBJECT_LABELS))
    mask = np.ones(len(indices), bool)
    subjects = []
    for subject_id in "ab":
        signals = rng.normal(size=(len(indices), 1, FEATURE_COUNT)).astype(np.float32)
        subjects.append(SubjectWindows(subject_id, signals, SUBJECT_LABELS, indices, mask, mask))
    dataset = WindowDataset(subjects, WINDOW_COUNT, (FEATURE_COUNT, 1), torch.device("cpu"))
    return AccessTracker(dataset, torch.nn.Flatten(), closed_form=True)


def fit_branch_preprocessing(subset, **options):
    spec = KernelRidgeSpec(FEATURE_COUNT, feature_weight_exponent=1.0, use_window_mean=True, bandwidth=1.0, **options)
    scaler = FeatureScaler([SIGNED] * FEATURE_COUNT, 0, FEATURE_COUNT, 1.0, True, CLASS_COUNT)
    branch = KernelRidgeBranch(spec, scaler, CLASS_COUNT)
    branch.fit_preprocessing(subset, from_checkpoint=False)
    return branch


def create_normal_equations(branch, class_weights):
    return NormalEquations.create_empty(branch, lambda labels: (torch.eye(CLASS_COUNT)[labels], class_weights[labels]))


def test_solver_with_within_subject_covariance_matches_generalized_least_squares():
    subset = make_access_tracker().create_subset(["a", "b"], "fit")
    branch = fit_branch_preprocessing(subset, subject_shrinkage=0.0, landmark_count=0, within_subject_covariance=3.0)
    actual = create_normal_equations(branch, torch.ones(CLASS_COUNT)).accumulate_subset(subset).solve(ALPHA)

    design_matrix = branch.compute_design_matrix(subset.sample_windows(WINDOW_COUNT)).numpy()
    targets = np.eye(CLASS_COUNT)[subset.get_labels()]
    is_same_label = SUBJECT_LABELS[:, None] == SUBJECT_LABELS
    error_covariance = np.eye(WINDOW_COUNT) + 0.1 * linalg.block_diag(is_same_label, is_same_label)
    weighted_design = design_matrix.T @ np.linalg.inv(error_covariance)
    gram_matrix = weighted_design @ design_matrix + ALPHA * branch.compute_penalty_matrix().numpy()
    np.testing.assert_allclose(actual, np.linalg.solve(gram_matrix, weighted_design @ targets), atol=1e-4)


def test_solver_with_every_window_as_landmark_matches_kernel_ridge():
    tracker = make_access_tracker()
    subset = tracker.create_subset(["a", "b"], "fit")
    batch = subset.sample_windows(WINDOW_COUNT)
    class_weights = torch.tensor([1.0, 2.0, 0.5])
    branch = fit_branch_preprocessing(subset, subject_shrinkage=100.0, landmark_count=512)
    # Nyström's approximation is exact if the training windows replace the synthetic landmarks.
    features_BF = branch.apply_subject_shrinkage(branch.scaler(batch)) * branch.gain
    branch.landmarks = features_BF
    equations = create_normal_equations(branch, class_weights)
    for subject_id in "ab":
        equations = equations.accumulate_subset(tracker.create_subset([subject_id], "fit"))
    actual = branch.compute_design_matrix(batch) @ equations.solve(ALPHA)

    # Adding 1000 to the Gaussian kernel is equivalent to an intercept with a penalty of 1/1000.
    kernel_BB = np.exp(-0.5 * cdist(features_BF, features_BF, "sqeuclidean")) + 1000
    reference = KernelRidge(ALPHA, kernel="precomputed")
    reference.fit(kernel_BB, np.eye(CLASS_COUNT)[batch.labels], class_weights[batch.labels].numpy())
    np.testing.assert_allclose(actual, reference.predict(kernel_BB), atol=0.02)
