"""The augmented windows and the targets of a distillation."""

import pytest
import torch

from blocknas.training.distillation import compute_label_targets
from blocknas.training.transfer_set import AUGMENTATIONS, generate_transfer_windows


def generate(windows, labels, seed=0):
    indices = torch.arange(len(windows)).repeat_interleave(len(AUGMENTATIONS))
    return indices, generate_transfer_windows(windows, labels, indices, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("labels", [torch.arange(40) % 2, torch.arange(40.0)], ids=["classes", "regression"])
def test_windows_are_combined_only_with_windows_of_a_similar_label(labels):
    windows = torch.randn(40, 2, 64, generator=torch.Generator().manual_seed(0))
    is_silent = labels == 0 if labels.dtype == torch.int64 else labels < 20
    windows[is_silent] = 0
    indices, generated = generate(windows, labels)
    amplitudes = generated.std(2).amax(1)
    assert amplitudes[(is_silent & (labels < 16))[indices]].max() < 1e-6
    assert amplitudes[~is_silent[indices]].min() > 0.1


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_augmentation_does_not_depend_on_the_unit(scale):
    windows = 3 + torch.randn(8, 3, 33, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(8) % 2
    torch.testing.assert_close(generate(scale * windows, labels)[1] / scale, generate(windows, labels)[1])
    assert not torch.allclose(generate(windows, labels, seed=1)[1], generate(windows, labels)[1])


def test_label_targets_are_smoothed_and_give_weighted_classes_equal_totals():
    labels = torch.tensor([0, 0, 0, 1])
    targets = compute_label_targets(labels, 2, torch.tensor([1.0, 3.0]), label_smoothing=0.2)
    torch.testing.assert_close(targets[:3].sum(0), torch.tensor([1.8, 0.2]))
    torch.testing.assert_close(targets[3], torch.tensor([0.2, 1.8]))
