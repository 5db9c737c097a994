"""Loading a model directory for prediction. Models are cached, because loading takes far longer than predicting."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from blocknas.config.garbage_collection import pause_garbage_collection
from blocknas.data.source import Array
from blocknas.errors import BlocknasError
from blocknas.inference.model_card import ONNX_FILENAME, ModelCard, log_model_warnings, read_model_card
from blocknas.inference.onnx_runtime import INSTALL_COMMAND, PredictFunction, is_installed, load_onnx_predictor


class LoadedModel(NamedTuple):
    card: ModelCard
    predict: PredictFunction
    adapt: Callable[[Array], object] | None  # takes one subject's calibration windows; None without `protocol.adapt`


def _load_torch_model(model_directory: Path, card: ModelCard) -> LoadedModel:
    with pause_garbage_collection():
        import torch

        from blocknas.inference.network_loader import build_network

    network: Any = build_network(model_directory, card).requires_grad_(False)

    @torch.inference_mode()
    def predict(windows: Array) -> Any:
        return network(torch.tensor(windows)).numpy()

    def adapt(windows: Array) -> None:
        network.adapt(torch.tensor(windows))

    return LoadedModel(card, predict, adapt if card.job.has_adaptation else None)


@lru_cache(maxsize=4)
def _load_cached_model(model_directory: Path, file_states: object) -> LoadedModel:
    """`file_states` only serves as part of the cache key."""
    card = read_model_card(model_directory, suppress_stale_warning=True)
    if ONNX_FILENAME in card.files:
        if is_installed("onnxruntime"):
            return LoadedModel(card, load_onnx_predictor(model_directory / ONNX_FILENAME), None)
        if card.job.search.space:
            raise BlocknasError(
                f"The model at {model_directory} uses a custom `search.space`, and onnxruntime is not installed. "
                f"Loading it with torch would execute its space.py. Run: {INSTALL_COMMAND}"
            )
    return _load_torch_model(model_directory, card)


def load_model(model_directory: Path) -> LoadedModel:
    """Return the cached model. It is loaded and verified again after any change to a file in `model_directory`."""
    file_states = []
    for path in sorted(model_directory.glob("*")):
        stat = path.stat()
        file_states.append((path.name, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    model = _load_cached_model(model_directory.resolve(), tuple(file_states))
    log_model_warnings(model_directory, model.card)
    if model.adapt:  # adaptation stores a subject's scaling in the network, so callers must not share one
        return _load_torch_model(model_directory, model.card)
    return model
