"""The tables that a run's feature cache will hold."""

from dataclasses import dataclass

import torch

from blocknas.config.hyperparameters import Params
from blocknas.search.custom_space import create_search_space
from blocknas.search.spaces import SearchSpace, create_teacher_space
from blocknas.search.transfer_dataset import count_transfer_windows
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.feature_tables import (
    ExtractorFingerprint,
    FeatureExtractorProtocol,
    WindowVariant,
    compute_fingerprint,
    list_variants,
)
from blocknas.training.streamed_tables import get_byte_count


@dataclass(frozen=True)
class TableSpec:
    extractor: FeatureExtractorProtocol | None  # None for the windows of a transfer set
    row_count: int  # windows times variants
    row_size: int

    @property
    def byte_count(self) -> int:
        return get_byte_count((self.row_count, self.row_size))


def count_transfer_set(run: RunDirectory) -> int:
    window_size = len(run.data_info.channels) * run.data_info.window
    return sum(
        count_transfer_windows(run.config, window_size, len(run.subjects), subject.fit_windows)
        for subject in run.data_info.subjects.values()
    )


def list_teacher_trials(run: RunDirectory) -> tuple[SearchSpace, list[Params]]:
    space = create_teacher_space(run.config, run.data_info)
    return space, space.initial_trials[: len(run.config.resolved_recipe.teacher_families)]


def _list_feature_tables(
    run: RunDirectory, space: SearchSpace, trials: list[Params], window_count: int
) -> list[TableSpec]:
    data_info = run.data_info
    crop_shape = (len(data_info.channels), data_info.window)
    extractors: dict[ExtractorFingerprint, FeatureExtractorProtocol] = {}
    variants: dict[ExtractorFingerprint, set[WindowVariant]] = {}
    for params in trials:
        network = space.build_network(params)
        if network.feature_extractor is None:
            continue
        fingerprint = compute_fingerprint(network.feature_extractor, crop_shape, torch.device("cpu"))
        extractors[fingerprint] = network.feature_extractor
        is_augmented = any(branch.use_sensor_augmentation for branch in network.get_branches())
        crop_count = 1 if space.is_closed_form(params) else data_info.crop_count
        variants.setdefault(fingerprint, set()).update(list_variants(crop_count, is_augmented))
    return [
        TableSpec(extractor, window_count * len(variants[fingerprint]), fingerprint.feature_count)
        for fingerprint, extractor in extractors.items()
    ]


def list_cached_tables(run: RunDirectory) -> list[TableSpec]:
    """Return the tables that the initial trials need, in the order of first use."""
    data_info = run.data_info
    space = create_search_space(run.config, data_info)
    trials = space.initial_trials[: run.config.trial_count or 1]
    tables = _list_feature_tables(run, space, trials, data_info.window_count)
    if not any(map(space.is_student, trials)):
        return tables
    transfer_count = count_transfer_set(run)
    tables.append(TableSpec(None, transfer_count, len(data_info.channels) * data_info.window))
    if run.config.resolved_recipe.teacher_families:
        for window_count in (data_info.window_count, transfer_count):
            tables += _list_feature_tables(run, *list_teacher_trials(run), window_count)
    return tables


def compute_cache_size(run: RunDirectory) -> int:
    return sum(table.byte_count for table in list_cached_tables(run))
