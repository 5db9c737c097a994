"""The deployed network: the selection of a search over all subjects, refitted on all of them."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import nn

from blocknas.errors import BlocknasError
from blocknas.models.ensemble import Ensemble, SubjectAdaptiveEnsemble
from blocknas.models.network import Network
from blocknas.search.fitter import ModelFitter, serialize_weights
from blocknas.search.refit import EnsembleRefitter
from blocknas.search.selection import select_fixed_model
from blocknas.search.spaces import SearchSpace
from blocknas.storage.atomic_files import compute_sha256, has_digest, write_file_atomically
from blocknas.storage.fit_log import append_to_fit_log
from blocknas.storage.head_version import has_outdated_head
from blocknas.storage.records import DeploymentRecord, EnsembleMember, EnsembleSpec
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import write_record
from blocknas.training.scheduler import run_to_completion
from blocknas.training.window_dataset import AccessTracker

_EXAMPLE_WINDOW_COUNT = 64


def _combine_networks(space: SearchSpace, networks: Sequence[Network], members: Sequence[EnsembleMember]) -> nn.Module:
    weights = [member.weight for member in members]
    if space.config.has_adaptation:
        return SubjectAdaptiveEnsemble(networks, weights)
    if weights == [1]:
        return networks[0]
    return Ensemble(networks, weights)


def load_final_network(space: SearchSpace, members: Sequence[EnsembleMember], weights: bytes) -> nn.Module:
    """Return a CPU module that maps raw windows to probabilities. `weights` is the content of a safetensors file."""
    networks = [space.build_network(member.params) for member in members]
    network = _combine_networks(space, networks, members).cpu()
    network.load_state_dict(safetensors.torch.load(weights))
    return network.eval()


def _fit_and_save_members(fitter: ModelFitter, selection: EnsembleSpec) -> None:
    block = fitter.run.deployment_block
    refitter = EnsembleRefitter(fitter)
    results = run_to_completion(fitter.device, lambda slot: refitter.fit_members(slot, block, selection, None))
    network = _combine_networks(fitter.space, [result.network for result in results], selection.members)
    weights = serialize_weights(network)
    write_file_atomically(block.get_final_weights_file(selection), weights)
    fits = [result.record for result in results]
    record = DeploymentRecord(selection=selection.name, fits=fits, weights=compute_sha256(weights))
    write_record(block.final_fit_file, record)
    append_to_fit_log(fitter.run, *fits)


def fit_final_network(run: RunDirectory, device: torch.device) -> tuple[nn.Module, torch.Tensor]:
    """Return the deployed network, fitted unless it is already stored, and real windows to verify its export with."""
    fitter = ModelFitter(run, device)
    block = run.deployment_block
    if not run.config.has_search:
        write_record(block.selection_file, select_fixed_model(block, fitter.space))
    selection = block.read_selection()
    if selection is None:
        raise BlocknasError("No model: the search over all subjects did not finish.")
    weights_file = block.get_final_weights_file(selection)
    record = block.read_deployment_record()
    if record is None or has_outdated_head(record.fits) or not has_digest(weights_file, record.weights_digest):
        _fit_and_save_members(fitter, selection)
    subset = AccessTracker(fitter.dataset).create_subset(run.subjects, "score")
    example_windows = subset.sample_windows(_EXAMPLE_WINDOW_COUNT).windows.cpu()
    return load_final_network(fitter.space, selection.members, weights_file.read_bytes()), example_windows
