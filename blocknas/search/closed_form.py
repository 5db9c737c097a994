"""Closed-form fits: ridge regression on fixed features.

The refits of a block share their work. The subjects outside the block determine the scaling and the landmarks, and
give the first normal equations. The block's other test subjects are added to those by recursive halving, so the refits
of a block with n test subjects read each of them about log2(n) times.
"""

import copy
import hashlib
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from blocknas.config.hyperparameters import Params
from blocknas.models.network import Network
from blocknas.search.fitter import FitKey, FitResult, ModelFitter, serialize_weights
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.head_version import HEAD_VERSION
from blocknas.storage.records import EnsembleMember
from blocknas.storage.run_directory import BlockDirectory
from blocknas.training.loop import TrainingResult, move_logits_to_cpu
from blocknas.training.ridge import NormalEquations, RidgeModel, tune_alpha
from blocknas.training.scheduler import FitCoroutine, StreamSlot
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.window_dataset import AccessPurpose, AccessTracker

_RIDGE_WEIGHTS_KEY = "branches.0.weights"
_GPU_CHUNK_SIZE = 2048  # windows
_HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its JSON header


def _get_ridge_model(network: Network) -> RidgeModel:
    return cast(RidgeModel, network.branches[0])


def _create_subset(
    tracker: AccessTracker, network: Network, subjects: Sequence[str], purpose: AccessPurpose
) -> SubjectSubset:
    """Use larger batches on a GPU, where launches dominate, unless the result depends on the batches' boundaries."""
    subset = tracker.create_subset(subjects, purpose)
    if subset.device.type == "cpu" or _get_ridge_model(network).within_subject_covariance:
        return subset
    return replace(subset, chunk_size=_GPU_CHUNK_SIZE)


def prepare_ridge_fit(
    fitter: ModelFitter, params: Params, subjects: Sequence[str]
) -> tuple[Network, NormalEquations, AccessTracker]:
    """Return a network that lacks only its ridge weights, their normal equations, and the fit's access tracker."""
    network = fitter.build_network(params)
    tracker = fitter.create_access_tracker(network, params)
    train_subset = _create_subset(tracker, network, subjects, "fit")
    design_subset = _get_ridge_model(network).fit_design(network.objective.fit_preprocessing(train_subset))
    class_weights = fitter.get_class_weights(train_subset)
    if class_weights is not None:
        # With a mean sample weight of 1, a given alpha regularises equally under every metric.
        class_weights = class_weights / class_weights[train_subset.get_labels()].mean()

    def encode_targets(labels: Tensor) -> tuple[Tensor, Tensor]:
        if class_weights is None:
            sample_weights = torch.ones(len(labels), device=labels.device)
        else:
            sample_weights = class_weights[labels]
        return network.objective.encode_targets(labels, fitter.space.shape.classes), sample_weights

    equations = NormalEquations.create_empty(_get_ridge_model(network), encode_targets)
    return network, equations.accumulate_subset(train_subset, design_subset), tracker


def _serialize_ridge_weights(ridge_weights: Tensor) -> bytes:
    return ridge_weights.cpu().numpy().astype("<f4").tobytes()


def _build_record_fields(
    fitter: ModelFitter, accessed_subjects: dict[str, list[str]], alpha: float, seconds: float
) -> dict[str, Any]:
    return {
        "read": accessed_subjects,
        "penalty": alpha,
        "trained_windows": fitter.run.data_info.count_training_windows(accessed_subjects["fit"]),
        "seconds": seconds,
        "started_from": None,
        "head_version": HEAD_VERSION,
    }


def apply_search_limits(fitter: ModelFitter, params: Params) -> Params:
    """Return the parameters of an inner fold's head. A hyperparameter whose values the job compares is not limited."""
    limited_params = dict(params)
    for qualified_name, value in params.items():
        name = qualified_name.rpartition(".")[2]
        if name in fitter.recipe.search_limits and name not in fitter.run.config.search.ranges:
            limited_params[qualified_name] = min(cast(int, value), fitter.recipe.search_limits[name])
    return limited_params


@torch.no_grad()
def fit_ridge_fold(
    fitter: ModelFitter,
    slot: StreamSlot,
    fit_key: FitKey,
    params: Params,
    train_subjects: Sequence[str],
    validation_subjects: Sequence[str],
) -> FitCoroutine[FitResult]:
    """Fit on `train_subjects`, with the alpha that minimises the error on `validation_subjects`.

    The network is not stored, so the record has the digest of the ridge weights, which depend on all else in it.
    """
    start_time = slot.clock()
    network, equations, tracker = prepare_ridge_fit(fitter, apply_search_limits(fitter, params), train_subjects)
    validation_subset = _create_subset(tracker, network, validation_subjects, "validate")
    alpha, outputs = yield from tune_alpha(equations, validation_subset)
    scorer = fitter.make_scorer(validation_subset)
    logits = move_logits_to_cpu(network.objective(outputs))
    scores = scorer(logits)
    training_result = TrainingResult(
        validation_curve=[statistics.fmean(scores.values())], subject_scores=scores, logits=logits, best_epoch=1
    )
    record_fields = _build_record_fields(fitter, tracker.get_accessed_subjects(), alpha, slot.clock() - start_time)
    digest = compute_sha256(_serialize_ridge_weights(_get_ridge_model(network).weights))
    record = fitter.create_fit_record(fit_key, params, network, training_result, digest, record_fields)
    return FitResult(record, network, validation_logits=logits)


def iter_complement_groups(test_subjects: Sequence[str], excluded_subject: str | None) -> Iterator[tuple[str, ...]]:
    """Yield disjoint groups that cover `test_subjects` except `excluded_subject`, each about half the previous size.

    Adjacent excluded subjects have their first groups in common.
    """
    remaining = test_subjects
    while len(remaining) > 1:
        middle = len(remaining) // 2
        if excluded_subject in remaining[:middle]:
            yield tuple(remaining[middle:])
            remaining = remaining[:middle]
        else:
            yield tuple(remaining[:middle])
            remaining = remaining[middle:]


class _RefitHasher:
    """Computes the SHA-256 of `serialize_weights` for networks that differ from `network` only in the ridge weights.

    The landmarks are most of the file and precede the ridge weights, so they are serialised and hashed only once.
    """

    def __init__(self, network: Network) -> None:
        content = memoryview(serialize_weights(network))
        data_start = _HEADER_SIZE_BYTES + int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
        header = json.loads(bytes(content[_HEADER_SIZE_BYTES:data_start]))
        start, end = header[_RIDGE_WEIGHTS_KEY]["data_offsets"]
        self._prefix_hash = hashlib.sha256(content[: data_start + start])
        self._suffix = bytes(content[data_start + end :])

    def compute_digest(self, ridge_weights: Tensor) -> str:
        file_hash = self._prefix_hash.copy()
        file_hash.update(_serialize_ridge_weights(ridge_weights))
        file_hash.update(self._suffix)
        return file_hash.hexdigest()


@dataclass(frozen=True)
class _PartialFit:
    """The normal equations after one more group of subjects has been added."""

    added_subjects: tuple[str, ...]
    network: Network
    equations: NormalEquations
    accessed_subjects: dict[str, list[str]]  # by purpose, for this group and all earlier ones


@dataclass
class _MemberCache:
    partial_fits: list[_PartialFit] = field(default_factory=list)  # of the groups of the member's latest refit
    hasher: _RefitHasher | None = None


class RidgeRefitter:
    """Refits closed-form members. It caches intermediate results of the current block, which changes no result."""

    def __init__(self, fitter: ModelFitter) -> None:
        self._fitter = fitter
        self._block: BlockDirectory | None = None
        self._caches: dict[int | None, _MemberCache] = {}  # by trial number

    def _add_subjects(self, params: Params, subjects: tuple[str, ...], previous: _PartialFit | None) -> _PartialFit:
        if previous is None:
            network, equations, tracker = prepare_ridge_fit(self._fitter, params, subjects)
            return _PartialFit(subjects, network, equations, tracker.get_accessed_subjects())
        tracker = self._fitter.create_access_tracker(previous.network, params)
        equations = previous.equations.accumulate_subset(_create_subset(tracker, previous.network, subjects, "fit"))
        accessed_subjects = dict(previous.accessed_subjects)
        for purpose, new_subjects in tracker.get_accessed_subjects().items():
            union = {*accessed_subjects.get(purpose, ()), *new_subjects}
            accessed_subjects[purpose] = sorted(union, key=self._fitter.run.subject_to_index.__getitem__)
        return _PartialFit(subjects, previous.network, equations, accessed_subjects)

    def _accumulate_groups(
        self, partial_fits: list[_PartialFit], params: Params, groups: list[tuple[str, ...]]
    ) -> _PartialFit:
        """Return the partial fit of all `groups`. The common prefix of `partial_fits` is reused, the rest replaced."""
        for depth, subjects in enumerate(groups):
            if depth == len(partial_fits) or partial_fits[depth].added_subjects != subjects:
                del partial_fits[depth:]
                previous = partial_fits[-1] if partial_fits else None
                partial_fits.append(self._add_subjects(params, subjects, previous))
        result = partial_fits[len(groups) - 1]
        if len(groups) > 1:
            del partial_fits[len(groups) - 1 :]  # the last group is that of one test subject alone
        return result

    @torch.no_grad()
    def refit_member(
        self, slot: StreamSlot, fit_key: FitKey, block: BlockDirectory, member: EnsembleMember
    ) -> FitResult:
        """Fit `member` on all subjects except `fit_key.test_subject`."""
        assert member.penalty is not None
        start_time = slot.clock()
        if block is not self._block:
            self._block = block
            self._caches = {}
        cache = self._caches.setdefault(member.trial, _MemberCache())
        groups = [tuple(block.search_subjects), *iter_complement_groups(block.test_subjects, fit_key.test_subject)]
        partial_fit = self._accumulate_groups(cache.partial_fits, member.params, groups)

        shared_objects = [partial_fit.network.feature_extractor, *partial_fit.network.buffers()]
        network = copy.deepcopy(partial_fit.network, memo={id(item): item for item in shared_objects})
        ridge_weights = partial_fit.equations.solve(member.penalty)
        _get_ridge_model(network).weights = ridge_weights
        seconds = slot.clock() - start_time

        if cache.hasher is None:
            cache.hasher = _RefitHasher(network)
        digest = cache.hasher.compute_digest(ridge_weights)
        record_fields = _build_record_fields(self._fitter, partial_fit.accessed_subjects, member.penalty, seconds)
        record = self._fitter.create_fit_record(
            fit_key, member.params, network, TrainingResult(best_epoch=1), digest, record_fields
        )
        return FitResult(record, network)
