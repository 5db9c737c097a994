"""The final network of an estimator, independent of a run directory."""

import logging
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import Array
from blocknas.inference.training_summary import anonymize_data, anonymize_job
from blocknas.search.custom_space import create_search_space
from blocknas.search.final_model import load_final_network
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import EnsembleMember
from blocknas.storage.run_directory import NOTEBOOK_SPACE_FILENAME, RunDirectory

log = logging.getLogger(__name__)

_VALUES_PER_BATCH = 2**17


@dataclass
class FittedModel:
    """A network that is pickled as source code and weights, because a custom space's classes are not importable.

    Users' pickles hold the fields in this order.
    """

    job: ExperimentConfig
    data_info: DataInfo
    members: list[EnsembleMember]
    weights: bytes = field(repr=False)
    space_source: bytes | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.data_info.subjects:
            log.warning("This estimator is from blocknas 0.4.0 or earlier, and holds training data. Fit it again.")
        with tempfile.TemporaryDirectory(prefix="blocknas-") as temp_directory, torch.random.fork_rng(devices=[]):
            space = create_search_space(self._restore_space_file(Path(temp_directory)), self.data_info)
            self.network = load_final_network(space, self.members, self.weights)

    def _restore_space_file(self, directory: Path) -> ExperimentConfig:
        """Return `job`, with a copy of `space_source` in `directory` if its space file is missing or has changed."""
        space_file = self.job.space_file
        if not self.space_source or not space_file:
            return self.job
        if space_file.exists() and space_file.read_bytes() == self.space_source:
            return self.job
        restored_file = directory / NOTEBOOK_SPACE_FILENAME
        restored_file.write_bytes(self.space_source)
        return self.job.replace_space_file(restored_file)

    @classmethod
    def from_run(cls, run: RunDirectory) -> Self:
        selection = run.deployment_block.read_selection()
        assert selection
        weights = run.deployment_block.get_final_weights_file(selection).read_bytes()
        space_source = run.config.space_file.read_bytes() if run.config.space_file else None
        return cls(anonymize_job(run.config), anonymize_data(run.data_info), selection.members, weights, space_source)

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        return type(self), (self.job, self.data_info, self.members, self.weights, self.space_source)

    def __call__(self, windows: Array) -> Array:
        windows = windows[..., -self.data_info.window :]
        batch_count = min(len(windows), math.ceil(windows.size / _VALUES_PER_BATCH))
        batches = np.array_split(windows, batch_count)
        with torch.no_grad():
            return np.concatenate([self.network(torch.from_numpy(np.array(batch, np.float32))) for batch in batches])
