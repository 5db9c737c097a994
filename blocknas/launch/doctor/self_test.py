"""Checking that the optimized training step agrees with the eager one on a device."""

from functools import partial

import numpy as np
import torch

from blocknas.errors import BlocknasError
from blocknas.models.features.window_statistics import ChannelGroupStatistics
from blocknas.models.modules.layers import RowConv, SamePaddingConv, SeparableConv
from blocknas.models.network import DataShape, Network
from blocknas.models.networks.dense import DenseBranch, DenseSpec
from blocknas.models.networks.paper import PaperCnnSpec
from blocknas.training.loop import TrainingConfig, train_model
from blocknas.training.scheduler import run_to_completion
from blocknas.training.window_dataset import AccessTracker, SubjectWindows, WindowDataset

_SHAPE = DataShape(3, 256, 2)
_WINDOW_COUNT = 64
_RELATIVE_TOLERANCE = 1e-2


def _compute_gradients(network: Network, windows: torch.Tensor, use_fast_convolutions: bool) -> torch.Tensor:
    network.eval()  # makes dropout and batch normalization deterministic
    for module in network.modules():
        if isinstance(module, SamePaddingConv | RowConv | SeparableConv):
            module.train(use_fast_convolutions)  # these use their fast implementation only in training mode
    gradients = torch.autograd.grad(network(windows)[:, 0].sum(), list(network.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def _build_networks(extractor: ChannelGroupStatistics) -> dict[str, Network]:
    channels = range(_SHAPE.channels)
    dense_spec = DenseSpec(64, 1, False, 16, False, 32, 0.3)
    dense_branch = DenseBranch(dense_spec, channels, _SHAPE, extractor.feature_types[0], 0)
    networks = {"dense": Network([dense_branch], extractor)}
    for convolution_type in ("standard", "separable"):
        cnn_spec = PaperCnnSpec((8, 16), (2, 1), 15, "flatten", (32,), convolution_type)
        networks[convolution_type] = Network([cnn_spec.build_branch(channels, _SHAPE)])
    return networks


def check_fast_step(device: torch.device) -> str:
    """Train three small networks on `device`. Return a description of the check, or raise BlocknasError."""
    signals = np.random.default_rng(0).standard_normal((_WINDOW_COUNT, _SHAPE.channels, _SHAPE.samples), np.float32)
    window_indices = np.arange(_WINDOW_COUNT)
    all_windows_mask = np.ones(_WINDOW_COUNT, bool)
    subject = SubjectWindows("probe", signals, window_indices % 2, window_indices, all_windows_mask, all_windows_mask)
    dataset = WindowDataset([subject], _WINDOW_COUNT, (_SHAPE.samples, 1), device)
    extractor = ChannelGroupStatistics([range(_SHAPE.channels)], _SHAPE.samples).to(device)
    subset = AccessTracker(dataset, extractor).create_subset(["probe"], "fit")
    windows = torch.from_numpy(signals).to(device)
    training_config = TrainingConfig(2, 1e-3, 32)

    networks = _build_networks(extractor)
    for name, network in networks.items():
        fit = partial(train_model, model=network.to(device), train_subset=subset, config=training_config, seed=0)
        result = run_to_completion(device, fit)
        if device.type == "cuda" and not result.used_cuda_graph:
            raise BlocknasError(
                f"The {name} network's CUDA graph failed its check. Fits will use the slower eager step."
            )
        fast_gradients = _compute_gradients(network, windows, use_fast_convolutions=True)
        reference_gradients = _compute_gradients(network, windows, use_fast_convolutions=False)
        if (fast_gradients - reference_gradients).norm() > _RELATIVE_TOLERANCE * reference_gradients.norm():
            raise BlocknasError(f"The fast gradients of the {name} network differ from the reference gradients.")
    optimization = "CUDA graphs" if device.type == "cuda" else "the CPU's fast convolutions"
    return f"{optimization} agree with the plain step on {len(networks)} networks"
