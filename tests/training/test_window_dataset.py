import numpy as np
import pytest
import torch
from helpers import DEVICES, make_window_dataset

from blocknas.training.feature_tables import EVALUATION_VARIANT, WindowVariant
from blocknas.training.window_dataset import AccessTracker

CPU = torch.device("cpu")
RAMP = np.arange(40, dtype=np.float32).reshape(4, 1, 10)


def test_subset_reads_only_its_subjects_and_trackers_are_independent():
    dataset = make_window_dataset(CPU, RAMP, crop=(5, 2))
    tracker = AccessTracker(dataset)
    other_tracker = AccessTracker(dataset)
    subset = tracker.create_subset(["a"], "fit")
    tracker.create_subset(["b"], "validate")
    other_tracker.create_subset(["b"], "fit").get_labels()
    assert subset.read_batch(torch.tensor([0, 0, 3]), torch.tensor([0, 2, 1])).windows[:, 0, 0].tolist() == [1, 5, 33]
    assert next(subset.iter_batches()).windows[:, 0, -1].tolist() == [9, 19, 29, 39]
    with pytest.raises(IndexError):
        subset.read_batch(torch.tensor([4]), torch.tensor([0]))
    assert (tracker.get_accessed_subjects(), other_tracker.get_accessed_subjects()) == ({"fit": ["a"]}, {"fit": ["b"]})


@pytest.mark.parametrize("device", DEVICES)
def test_augmented_variant_keeps_units_and_is_not_scored(device):
    signals = np.random.default_rng(0).standard_normal((200, 3, 64), np.float32) * np.float32([[1e-6], [1e4], [0]])
    signals[:, 2] = 36.6
    subset = AccessTracker(
        make_window_dataset(device, signals, (64, 1)), lambda x: x.flatten(1), True, augment=True
    ).create_subset(["a"], "fit")
    augmented = next(subset.iter_batches(0)).features.cpu().view(signals.shape).numpy()
    scored = next(subset.iter_batches()).features.cpu().view(signals.shape).numpy()
    assert np.array_equal(scored, signals) and np.array_equal(augmented[:, 2], signals[:, 2])
    gains = np.log(augmented[:, :2].std(2) / signals[:, :2].std(2))
    assert np.abs(gains.mean(0)).max() < 0.15 and 0.2 < gains.std(0).min() < gains.std(0).max() < 0.6


def test_evaluation_features_share_the_table_of_augmented_features():
    dataset = make_window_dataset(CPU, RAMP, crop=(5, 2))
    extractor = torch.nn.Flatten()
    both_variants = dataset.get_features(extractor, (WindowVariant(-1, is_augmented=True), EVALUATION_VARIANT))
    evaluation_variant = dataset.get_features(extractor)
    assert evaluation_variant.untyped_storage().data_ptr() == both_variants.untyped_storage().data_ptr()
    assert torch.equal(evaluation_variant, make_window_dataset(CPU, RAMP, crop=(5, 2)).get_features(extractor))
