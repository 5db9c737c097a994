"""The refits and held-out predictions of each test subject, as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blocknas.metrics import Array
from blocknas.protocol import BlockId
from blocknas.storage.records import EnsembleSpec, FitRecord
from blocknas.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class SubjectResult:
    subject: str
    block: BlockId
    fits: list[FitRecord]  # one per member
    baseline_fit: FitRecord | None
    baseline_probabilities: Array | None
    window_indices: Array
    labels: Array
    probabilities: Array

    @property
    def parameter_count(self) -> int:
        return sum(fit.parameters for fit in self.fits)


def read_subject_results(run: RunDirectory, selections: Mapping[BlockId, EnsembleSpec]) -> dict[str, SubjectResult]:
    """Return the results of the subjects that `selections` have scored, in the order of the run's subjects."""
    results = {}
    for block_id, selection in selections.items():
        for subject, record in run.get_block(block_id).iter_subject_predictions(selection):
            results[subject] = SubjectResult(
                subject=subject,
                block=block_id,
                fits=record.fits,
                baseline_fit=record.baseline_fit,
                baseline_probabilities=None if record.baseline is None else np.array(record.baseline),
                window_indices=np.array(record.windows),
                labels=np.array(record.labels),
                probabilities=np.array(record.probabilities),
            )
    return {subject: results[subject] for subject in run.subjects if subject in results}
