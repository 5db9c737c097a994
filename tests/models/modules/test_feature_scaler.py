"""The feature scaler's statistics, which are summed in float32."""

import numpy as np
import pytest
import torch

from blocknas.models.features.base import AMPLITUDE, WINDOW_MEAN
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.training.window_dataset import AccessTracker, SubjectWindows, WindowDataset

WINDOW_COUNT = 1500
FEATURE_TYPES = [AMPLITUDE, WINDOW_MEAN] * 3


def fit_scaler(features_BF, labels_B, class_count):
    mask = np.ones(WINDOW_COUNT, bool)
    subject = SubjectWindows("a", features_BF[:, None], labels_B, np.arange(WINDOW_COUNT), mask, mask)
    dataset = WindowDataset([subject], WINDOW_COUNT, (len(FEATURE_TYPES), 1), torch.device("cpu"))
    subset = AccessTracker(dataset, torch.nn.Flatten(), closed_form=True).create_subset(["a"], "fit")
    scaler = FeatureScaler(FEATURE_TYPES, 0, len(FEATURE_TYPES), 1.0, True, class_count)
    scaler.fit_preprocessing(subset, from_checkpoint=False)
    return scaler


def make_features(labels_B, offset):
    rng = np.random.default_rng(0)
    class_means_KF = rng.normal(size=(labels_B.max() + 1, len(FEATURE_TYPES)))
    return (offset + class_means_KF[labels_B] + rng.normal(size=(WINDOW_COUNT, len(FEATURE_TYPES)))).astype(np.float32)


@pytest.mark.parametrize("offset", [10, 3000])
def test_statistics_match_float64_for_features_with_a_large_offset(offset):
    labels_B = np.arange(WINDOW_COUNT) * 3 // WINDOW_COUNT
    features_BF = make_features(labels_B, offset)
    scaler = fit_scaler(features_BF, labels_B, 3)
    compressed_BF = np.log1p(features_BF[:, scaler.kept].astype(float) * scaler.gain.numpy())
    np.testing.assert_allclose(scaler.mean, compressed_BF.mean(0), rtol=1e-6)
    np.testing.assert_allclose(scaler.scale, 1 / compressed_BF.std(0), rtol=1e-3)


@pytest.mark.parametrize("present_classes", [[0, 8], [1, 2, 7], [0, 3, 4, 5, 8]], ids=str)
def test_absent_classes_do_not_change_the_weights(present_classes):
    labels_B = np.arange(WINDOW_COUNT) % len(present_classes)
    features_BF = make_features(labels_B, offset=10)
    expected = fit_scaler(features_BF, labels_B, len(present_classes))
    actual = fit_scaler(features_BF, np.array(present_classes)[labels_B], 9)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
