"""Every mean that a ridge head stores is pooled, and its landmarks cannot be reproduced without the training data."""

import numpy as np
import pytest
import torch
from helpers import make_dataset, prepare_run
from torch.nn import functional as F

from blocknas.models.modules.landmarks import draw_landmarks
from blocknas.models.modules.pooling import get_pooled_class_mask
from blocknas.models.network import InferenceBatch
from blocknas.search.final_model import fit_final_network


def fit_network(run_directory, arrays, family):
    run = prepare_run(run_directory, arrays, **{"search.families": family, "protocol.kind": "fixed"})
    network, _ = fit_final_network(run, torch.device("cpu"))
    return network


def test_pooled_class_needs_enough_windows_and_no_dominant_subject():
    counts_SK = torch.tensor([[5, 3, 20, 0], [5, 3, 1, 0], [0, 3, 1, 0]])
    assert get_pooled_class_mask(counts_SK).tolist() == [True, False, False, False]


def test_landmarks_have_the_covariance_of_the_residuals():
    generator = torch.Generator().manual_seed(0)
    factors_RF = torch.randn(3, 20, generator=generator)
    residuals_BF = 10 * F.normalize(torch.randn(500, 3, generator=generator) @ factors_RF)
    landmarks_LF = draw_landmarks(torch.full((20_000, 20), 2.0), residuals_BF, np.random.PCG64(0))
    torch.testing.assert_close(landmarks_LF.mean(0), torch.full((20,), 2.0), atol=0.15, rtol=0)
    torch.testing.assert_close(landmarks_LF.T.cov(), residuals_BF.T @ residuals_BF / 500, atol=0.3, rtol=0.05)


def test_outlier_is_not_a_principal_component_of_the_landmarks():
    residuals_BF = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    residuals_BF[0] *= 4
    landmarks_LF = draw_landmarks(torch.zeros(1024, 256), residuals_BF, np.random.PCG64(0))
    components_RF = torch.linalg.svd(landmarks_LF, full_matrices=False).Vh
    assert (components_RF @ F.normalize(residuals_BF[0], dim=0)).abs().max() < 0.5


def test_landmark_seed_depends_on_the_training_values(tmp_path):
    def fit_landmarks(run_name, arrays):
        return fit_network(tmp_path / run_name, arrays, "waveform").branches[0].landmarks

    arrays = make_dataset()
    landmarks_LF = fit_landmarks("original", arrays)
    assert torch.equal(landmarks_LF, fit_landmarks("repeated", arrays))
    arrays["X"][0, 0, 0] += 1e-4
    assert F.cosine_similarity(landmarks_LF, fit_landmarks("perturbed", arrays)).mean() < 0.3


@pytest.mark.parametrize("subject_count", [2, 5, 6, 12])
def test_directions_do_not_span_the_offset_of_a_subject(tmp_path, subject_count):
    arrays = make_dataset(subject_count=subject_count, channel_count=4)
    offsets_SCT = np.random.default_rng(1).normal(size=(subject_count, 4, 32)).astype(np.float32)
    arrays["X"] += 3 * offsets_SCT[np.arange(len(arrays["X"])) % subject_count]
    network = fit_network(tmp_path / "run", arrays, "waveform")
    branch = network.branches[0]
    assert len(branch.directions) == max(0, subject_count // 3 - 1)
    features_BF = branch.scaler(InferenceBatch(torch.from_numpy(arrays["X"]), network.feature_extractor))
    subject_means_SF = F.normalize(features_BF.unflatten(0, (-1, subject_count)).mean(0))
    assert (subject_means_SF @ F.normalize(branch.directions).T).square().sum(1).max() < 0.6


def test_xdawn_stores_no_response_for_a_class_with_one_window_or_one_subject(tmp_path):
    arrays = make_dataset(channel_count=6)
    arrays["y"][arrays["subject"] == "s1"] = 2
    arrays["y"][0] = 3
    responses = fit_network(tmp_path / "run", arrays, "prototypes").branches[0].scaler.responses
    assert responses.reshape(4, -1).any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("window_count", [2, 6])
def test_head_learns_if_every_class_is_rare(tmp_path, window_count):
    train_arrays = make_dataset(subject_count=3, windows_per_subject=window_count, effect_size=2)
    network = fit_network(tmp_path / "run", train_arrays, "statistics_kernel")
    test_arrays = make_dataset(effect_size=2, seed=1)
    predictions = network(torch.from_numpy(test_arrays["X"])).argmax(1).numpy()
    assert (predictions == test_arrays["y"]).mean() > 0.9
