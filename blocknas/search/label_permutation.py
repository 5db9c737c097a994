"""Permuted labels, which are independent of the signals, for a permutation test."""

import copy
from collections.abc import Collection

import numpy as np
import torch

from blocknas.data.dataset import read_subjects
from blocknas.data.overlap import has_unordered_overlaps
from blocknas.data.store import Store
from blocknas.metrics import Array
from blocknas.protocol import derive_seed
from blocknas.search.fitter import ModelFitter
from blocknas.storage.run_directory import RunDirectory

# The bits of a window's role.
_TRAIN_ROLE = 1
_TEST_ROLE = 2


def _permute_label_segments(labels: Array, rng: np.random.Generator) -> Array:
    """Permute the labels of whole segments, since adjacent windows with one label overlap or share a slow drift."""
    segment_starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
    segment_lengths = np.diff(segment_starts, append=len(labels))
    return np.repeat(rng.permutation(labels[segment_starts]), segment_lengths)


def _permute_subject_labels(
    labels: Array, roles: Array, is_regression: bool, is_unordered: bool, rng: np.random.Generator
) -> Array:
    permuted_labels = np.empty_like(labels)
    for role in np.unique(roles):
        rows = np.flatnonzero(roles == role)
        if is_unordered:
            rows = rows[np.argsort(labels[rows], kind="stable")]
        if is_regression:
            # A continuous label has no segments. A circular shift preserves its values and its autocorrelation.
            permuted_labels[rows] = np.roll(labels[rows], rng.integers(len(rows)))
        else:
            permuted_labels[rows] = _permute_label_segments(labels[rows], rng)
    return permuted_labels


def find_unordered_subjects(run: RunDirectory) -> set[int]:
    """Return the indices of the subjects whose windows overlap and are not in temporal order."""
    subjects = read_subjects(Store(run.store_path), run.data_info)
    return {index for index, subject in enumerate(subjects) if has_unordered_overlaps(subject.signals)}


def permute_labels(
    labels: list[Array],
    roles: list[Array],
    is_regression: bool,
    rng: np.random.Generator,
    unordered_subjects: Collection[int] = (),
) -> tuple[list[Array], dict[int, int]]:
    """Permute the labels within each subject, and between the subjects that have a single label.

    Args:
        labels: For each subject, the label of each window.
        roles: For each subject, the role of each window, such as "training only". Each role is permuted separately.
        is_regression: Whether the labels are continuous.
        rng: The source of randomness.
        unordered_subjects: The indices of the subjects whose window order does not show which windows overlap. Their
            windows are sorted by label first, so each class is one segment and gets one new label.

    Returns:
        Each subject's new labels, and a map from the index of each single-label subject to the index of the subject
        whose label it received.
    """
    single_label_indices = [index for index, values in enumerate(labels) if (values == values[0]).all()]
    label_sources = dict(zip(single_label_indices, rng.permutation(single_label_indices).tolist(), strict=True))
    permuted_labels = []
    for index, subject_labels in enumerate(labels):
        if index in label_sources:
            new_labels = np.full_like(subject_labels, labels[label_sources[index]][0])
        else:
            is_unordered = index in unordered_subjects
            new_labels = _permute_subject_labels(subject_labels, roles[index], is_regression, is_unordered, rng)
        permuted_labels.append(new_labels)
    return permuted_labels, label_sources


def _reassign_subject_labels(run: RunDirectory, label_sources: dict[int, int]) -> RunDirectory:
    """Return `run` with the permuted label of each single-label subject, by which the inner folds are stratified."""
    subject_infos = list(run.data_info.subjects.values())
    subjects = {}
    for index, (subject, subject_info) in enumerate(run.data_info.subjects.items()):
        source_info = subject_infos[label_sources.get(index, index)]
        subjects[subject] = subject_info.model_copy(update={"label": source_info.label})
    data_info = run.data_info.model_copy(update={"subjects": subjects})
    return RunDirectory(run.path, run.manifest.model_copy(update={"data": data_info}))


def create_permutation_fitter(
    original_fitter: ModelFitter, run: RunDirectory, permutation_index: int, unordered_subjects: Collection[int]
) -> ModelFitter:
    """Return a fitter for `run` with permuted labels. It shares signals, features and space with `original_fitter`."""
    dataset = copy.copy(original_fitter.dataset)
    data_info = run.data_info
    roles = np.zeros(data_info.window_count, int)
    for rows in dataset.subject_rows.values():
        roles[rows["fit"].numpy()] += _TRAIN_ROLE
        roles[rows["score"].numpy()] += _TEST_ROLE
    subject_boundaries = np.cumsum([subject.windows for subject in data_info.subjects.values()])[:-1]
    labels, label_sources = permute_labels(
        np.split(dataset.labels.cpu().numpy(), subject_boundaries),
        np.split(roles, subject_boundaries),
        data_info.is_regression,
        np.random.default_rng(derive_seed(run.config.seed, "labels", permutation_index)),
        unordered_subjects,
    )
    dataset.labels = torch.from_numpy(np.concatenate(labels)).to(dataset.device)
    fitter = ModelFitter(_reassign_subject_labels(run, label_sources), original_fitter.device)
    fitter.space = original_fitter.space
    fitter.dataset = dataset
    fitter.baseline_enabled = False
    fitter.study_persistence_enabled = False
    return fitter
