"""The members of a selection as one module, from raw windows to their combined prediction."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from blocknas.errors import BlocknasError
from blocknas.models.network import InferenceBatch, Network
from blocknas.training.adaptation import AffineScaler, fit_feature_scaler, fit_signal_scaler
from blocknas.training.loop import convert_logits_to_predictions
from blocknas.training.window_dataset import FeatureExtractorProtocol

_VALUES_PER_CHUNK = 2**19


def combine_logits(logits: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Predict from the weighted sum of the members' logits. A weight also acts as its member's inverse temperature."""
    weighted_logits = [weight * logits_BK for weight, logits_BK in zip(weights, logits, strict=True)]
    return convert_logits_to_predictions(torch.stack(weighted_logits).sum(0))


class Ensemble(nn.Module):
    """Weighted networks. Members that share a feature extractor compute its features once."""

    def __init__(self, members: Sequence[Network], weights: Sequence[float]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights = list(weights)
        # For each member, the index of the first member with the same extractor. `forward` cannot compare extractors,
        # because `torch.export` returns a new proxy object for each access to a shared module.
        extractors = [member.feature_extractor for member in members]
        self._input_indices = [extractors.index(extractor) for extractor in extractors]

    def get_members(self) -> list[Network]:
        return cast(list[Network], list(self.members))

    def get_feature_function(self, feature_extractor: FeatureExtractorProtocol) -> Callable[[Tensor], Tensor]:
        return feature_extractor

    def forward(self, windows_BCT: Tensor) -> Tensor:
        inputs: dict[int, InferenceBatch] = {}
        logits = []
        for member, input_index in zip(self.get_members(), self._input_indices, strict=True):
            if input_index not in inputs:
                extractor = member.feature_extractor
                feature_function = None if extractor is None else self.get_feature_function(extractor)
                inputs[input_index] = InferenceBatch(windows_BCT, feature_function)
            logits.append(member.compute_logits(inputs[input_index]))
        return combine_logits(logits, self.weights)


class SubjectAdaptiveEnsemble(Ensemble):
    """The model of `protocol.adapt`. It predicts for the subject whose windows were last passed to `adapt`."""

    _signal_scaler: AffineScaler | None = None
    _feature_scalers: dict[int, AffineScaler]  # by the `id` of the feature extractor

    @torch.no_grad()
    def adapt(self, calibration_BCT: Tensor) -> None:
        """Fit the scaling of signals and features to one subject's raw windows of shape (batch, channels, time)."""
        self._signal_scaler = fit_signal_scaler(calibration_BCT)
        chunks = calibration_BCT.split(max(1, _VALUES_PER_CHUNK // calibration_BCT[0].numel()))
        self._feature_scalers = {}
        for member in self.get_members():
            extractor = member.feature_extractor
            if extractor is None or id(extractor) in self._feature_scalers:
                continue
            features_BF = torch.cat([extractor(self._signal_scaler(chunk)) for chunk in chunks])
            self._feature_scalers[id(extractor)] = fit_feature_scaler(features_BF, extractor.get_amplitude_mask())

    def get_feature_function(self, feature_extractor: FeatureExtractorProtocol) -> Callable[[Tensor], Tensor]:
        scaler = self._feature_scalers[id(feature_extractor)]
        return lambda windows_BCT: scaler(feature_extractor(windows_BCT))

    def forward(self, windows_BCT: Tensor) -> Tensor:
        if self._signal_scaler is None:
            raise BlocknasError(
                "This model was fitted with protocol.adapt. Call `adapt(windows)` with calibration windows of the "
                "subject before predicting."
            )
        return super().forward(self._signal_scaler(windows_BCT))
