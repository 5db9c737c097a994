"""The baseline: a cheap model with fixed hyperparameters that also scores each test subject."""

from torch import Tensor

from blocknas.config.settings import ExperimentConfig
from blocknas.search.closed_form import RidgeRefitter
from blocknas.search.fitter import FitKey, ModelFitter
from blocknas.search.selection import select_fixed_model
from blocknas.search.spaces import BuiltinSearchSpace
from blocknas.storage.records import EnsembleSpec, FitRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.training.scheduler import StreamSlot

_BASELINE_SETTINGS = {"search": {"families": ["bands"]}, "protocol": {"kind": "fixed"}}


class BaselineEvaluator:
    def __init__(self, fitter: ModelFitter) -> None:
        config = ExperimentConfig.model_validate(_BASELINE_SETTINGS)
        self._fitter = fitter.copy_with_space(BuiltinSearchSpace(config, fitter.run.data_info))
        self._refitter = RidgeRefitter(self._fitter)
        self._selections: dict[BlockDirectory, EnsembleSpec] = {}

    def predict_test_subject(
        self, slot: StreamSlot, block: BlockDirectory, test_subject: str
    ) -> tuple[FitRecord, Tensor]:
        """Fit the baseline on all other subjects. Return the fit's record and the logits of `test_subject`."""
        if block not in self._selections:
            self._selections[block] = select_fixed_model(block, self._fitter.space)
        (member,) = self._selections[block].members
        fit_key = FitKey("baseline", block.id, trial=None, test_subject=test_subject)
        result = self._refitter.refit_member(slot, fit_key, block, member)
        _, logits = self._fitter.predict_test_subject(result.network, member.params, test_subject)
        return result.record, logits
