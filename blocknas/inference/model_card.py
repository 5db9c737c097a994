"""The files of a model directory, and the model card, which describes the model's input and its score."""

import logging
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.inference.amplitudes import AmplitudeStatistics
from blocknas.inference.training_summary import TrainingSummary
from blocknas.inference.value_ranges import ChannelRange
from blocknas.results.audit.validity import get_stale_warning
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import EnsembleMember, RecordWithConfig
from blocknas.storage.serialization import read_versioned_record

log = logging.getLogger(__name__)

MODEL_FORMAT = 3
CARD_FILENAME = "model.json"
WEIGHTS_FILENAME = "model.safetensors"
ONNX_FILENAME = "model.onnx"
SPACE_FILENAME = "space.py"
README_FILENAME = "README.md"


class ModelCard(RecordWithConfig):
    """The content of `model.json`."""

    format: int = MODEL_FORMAT
    job: ExperimentConfig  # without its paths and cluster settings
    data: DataInfo  # without its subjects, from format 3
    members: list[EnsembleMember]
    parameters: int
    latency_ms: float
    hardware: str
    onnx_error: float | None  # the maximum difference from torch's outputs
    onnx_problem: str | None  # the reason why there is no ONNX file
    # The run's held-out results. Format 1 has only the accuracy and its intervals.
    metric: str = "accuracy"
    score: float | None = Field(validation_alias=AliasChoices("score", "accuracy"))
    chance: float | None = None
    warnings: list[str] = []
    accuracy: float | None
    interval: tuple[float, float] | None = None  # 95%, of the score; formats 1 and 2 have only the two uncorrected ones
    subject_interval: tuple[float, float] | None
    block_interval: tuple[float, float] | None
    versions: dict[str, str]
    files: dict[str, str]  # the SHA-256 of each file
    ranges: list[ChannelRange] = []  # per channel; format 1 has none
    # From format 3.
    amplitudes: list[AmplitudeStatistics | None] = []  # per channel
    training: TrainingSummary | None = None

    @property
    def holds_training_data(self) -> bool:
        return self.format < 3

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, stored: Any) -> Any:
        """Convert the top-level fields of format 1, which has a single network, to a list of one member."""
        if not isinstance(stored, dict) or "params" not in stored:
            return stored
        return stored | {"members": [{"trial": None, "refit_epochs": 0, **stored}]}


def log_model_warnings(model_directory: Path, card: ModelCard) -> None:
    stale_warning = get_stale_warning(model_directory)
    if stale_warning:
        log.warning("%s", stale_warning)
    if card.holds_training_data:
        has_ridge_head = any(member.penalty is not None for member in card.members)
        log.warning(
            "The model %s holds training data: %s. Do not share it. `blocknas deploy RUN` writes a model without it.",
            model_directory,
            "subject ids, and features from which windows can be reconstructed" if has_ridge_head else "subject ids",
        )


def read_model_card(model_directory: Path, suppress_stale_warning: bool = False) -> ModelCard:
    """Read the model card, and verify the checksums of the files that it lists."""
    card = read_versioned_record(model_directory / CARD_FILENAME, ModelCard, MODEL_FORMAT)
    if card is None:
        raise BlocknasError(f"{model_directory} is not a model. `blocknas deploy RUN` writes one to RUN/model.")
    for name, digest in card.files.items():
        path = model_directory / name
        if not path.exists() or compute_sha256(path.read_bytes()) != digest:
            raise BlocknasError(f"{path} is missing or altered.")
    if not suppress_stale_warning:
        log_model_warnings(model_directory, card)
    return card
