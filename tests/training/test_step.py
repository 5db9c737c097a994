"""The training step, and its replay as a CUDA graph."""

import logging
from functools import partial

import pytest
import torch
from cuda_emulation import CUDA, emulate_cuda
from helpers import DEVICES, make_dataset, make_search_space, make_window_dataset

from blocknas.launch.doctor.self_test import check_fast_step
from blocknas.training import cuda
from blocknas.training.device import configure_device
from blocknas.training.graph_replay import capture_step
from blocknas.training.loop import TrainingConfig, ValidationSet, train_model
from blocknas.training.scheduler import run_to_completion
from blocknas.training.step import StepConfig, TrainingStep
from blocknas.training.transfer import clone_tensors, copy_tensors
from blocknas.training.window_dataset import AccessTracker

CPU = torch.device("cpu")
NETWORKS = {
    "statistics": {"model.params.filters": 16},
    "statistics-late": {"model.fusion": "late"},
    "compact": {"search.families": "compact"},
    "pyramid": {"search.families": "pyramid"},
    "residual": {"search.families": "residual"},
    "paper": {"search.families": "paper"},
    "paper-late": {"search.families": "paper", "model.fusion": "late"},
}


def create_step(tmp_path, device, network_name):
    arrays = make_dataset(windows_per_subject=4)
    space = make_search_space(tmp_path, arrays, **NETWORKS[network_name])
    network = space.get_model_spec(space.initial_trials[0]).build_network().to(device)
    for branch in network.get_branches():
        branch.augmentation_strength = 1
    subset = AccessTracker(make_window_dataset(device, arrays["X"], (32, 1)), network.feature_extractor).create_subset(
        ["a"], "fit"
    )
    step = TrainingStep(network, subset, torch.tensor([1.0, 2.0], device=device), StepConfig(3, 8, 0.01, 0.1))
    positions = torch.arange(24).view(3, 8)
    step.start_epoch(torch.stack([positions, torch.zeros_like(positions)], 1), torch.tensor([1e-3, 2e-3, 3e-3]))
    return step


def test_step_matches_adamw_with_scheduled_learning_rates(tmp_path):
    step = create_step(tmp_path, CPU, "paper")
    expected_weights = [weight.detach().clone() for weight in step.parameters]
    optimizer = torch.optim.AdamW(expected_weights, weight_decay=0.01)
    for learning_rate in (1e-3, 2e-3, 3e-3, 1e-3):
        step()
        for expected, weight in zip(expected_weights, step.parameters, strict=True):
            expected.grad = weight.grad
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
    torch.testing.assert_close(step.parameters, expected_weights)


@pytest.mark.parametrize("network_name", NETWORKS)
def test_replay_matches_eager_steps(tmp_path, network_name, cuda_device):
    def run_both(slot):
        step = create_step(tmp_path, cuda_device, network_name)
        replay = capture_step(step, slot.stream.capture_graph)
        assert replay is not None
        initial_state = clone_tensors(step.get_state_tensors())
        results = []
        for run_step in (replay, step):
            copy_tensors(step.get_state_tensors(), initial_state)
            torch.manual_seed(1)
            for _ in range(4):
                run_step()
            results.append([torch.cat([moment.flatten() for moment in step.exp_avgs]), step.loss_sum.clone()])
        yield from ()
        return results

    for replayed, eager in zip(*run_to_completion(cuda_device, run_both), strict=True):
        assert eager.norm() > 0
        assert (replayed - eager).norm() <= 0.05 * eager.norm()


def capture_stale_batch(step):
    replay = cuda.CudaStream(CUDA).capture_graph(step)

    def replay_first_window():
        batch_indices = step.batch_indices.clone()
        step.batch_indices.zero_()
        replay()
        step.batch_indices.copy_(batch_indices)

    return replay_first_window


def capture_without_update(step):
    replay = cuda.CudaStream(CUDA).capture_graph(step)
    graph = replay.__self__
    graph.calls = [call for call in graph.calls if "adam" not in str(call[0])]
    return replay


def capture_with_synchronization(step):
    return cuda.CudaStream(CUDA).capture_graph(lambda: (step(), step.loss_sum.item()))


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        (capture_stale_batch, "differs from the eager"),
        (capture_without_update, "differs from the eager"),
        (capture_with_synchronization, "synchronises during a graph capture"),
    ],
)
def test_faulty_capture_is_rejected_and_leaves_the_state_unchanged(tmp_path, caplog, capture, cause):
    with emulate_cuda(), caplog.at_level(logging.WARNING):
        step = create_step(tmp_path, CUDA, "statistics")
        initial_state = clone_tensors(step.get_state_tensors())
        random_state = torch.cuda.get_rng_state()
        assert capture_step(step, capture) is None
        assert all(map(torch.equal, step.get_state_tensors(), initial_state))
        assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert cause in caplog.text


def test_fit_below_the_pruning_threshold_stops_half_way(tmp_path):
    step = create_step(tmp_path, CPU, "paper")
    validation = ValidationSet(step.subset, lambda logits: {"a": 0.5})
    schedule = TrainingConfig(4, 1e-4, 64, pruning_threshold=0.9)
    outcome = run_to_completion(
        CPU,
        partial(
            train_model, model=step.model, train_subset=step.subset, config=schedule, seed=0, validation=validation
        ),
    )
    assert (outcome.pruned_early, len(outcome.losses)) == (True, 2)


@pytest.mark.parametrize("device", DEVICES)
def test_doctor_self_test_passes(device):
    assert "agree with the plain step" in check_fast_step(configure_device(device.index))
