"""The splits, seeds, selection score and pruning rules, as pure functions."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from blocknas.errors import BlocknasError

DEPLOYMENT_BLOCK_ID: Final = "deploy"
BlockId = int | Literal["deploy"]


@dataclass(frozen=True)
class BlockSplit:
    """The test subjects that share one search, and the inner folds of all other subjects."""

    id: BlockId
    test_subjects: tuple[str, ...]
    folds: tuple[tuple[str, ...], ...]

    def get_training_subjects(self, fold: int) -> list[str]:
        """Return the subjects of every inner fold except the validation fold `fold`."""
        return [subject for index, subjects in enumerate(self.folds) if index != fold for subject in subjects]


def derive_seed(seed: int, *keys: object) -> int:
    """Hash `seed` and the JSON-serialisable `keys`, such as a block or a trial, into a 32-bit seed."""
    digest = hashlib.sha256(json.dumps([seed, *keys]).encode()).digest()
    return int.from_bytes(digest[:4])


def partition_subjects(
    subjects: Iterable[str], part_count: int, seed: int, labels: Mapping[str, str | None] = {}
) -> tuple[tuple[str, ...], ...]:
    """Shuffle `subjects` and assign them round-robin to parts, stratified by `labels`. Larger parts come first.

    The shuffle sorts by a hash, so it does not depend on the version of any library's random number generator.
    """
    shuffled = sorted(subjects, key=lambda subject: (labels.get(subject) or "", derive_seed(seed, subject), subject))
    return tuple(tuple(sorted(shuffled[index::part_count])) for index in range(part_count))


def make_outer_blocks(subjects: Iterable[str], block_count: int, seed: int) -> tuple[tuple[str, ...], ...]:
    """Partition `subjects` without stratification, so that a test subject's label cannot affect its search."""
    return partition_subjects(subjects, block_count, derive_seed(seed, "blocks"))


def make_block_split(
    block_id: BlockId,
    test_subjects: Sequence[str],
    subjects: Iterable[str],
    fold_count: int,
    seed: int,
    labels: Mapping[str, str | None] = {},
) -> BlockSplit:
    """Split the subjects outside the block into `fold_count` stratified inner folds.

    `labels` maps each subject whose windows all have one label to that label. Those of `test_subjects` are not read.
    """
    search_subjects = set(subjects) - set(test_subjects)
    folds = partition_subjects(search_subjects, fold_count, derive_seed(seed, "folds", block_id), labels)
    return BlockSplit(block_id, tuple(test_subjects), folds)


def get_min_subject_count(block_count: int, fold_count: int) -> int:
    """Return the number of subjects that gives each block one, and each fold one outside the largest block."""
    return max(block_count, math.ceil(fold_count * block_count / (block_count - 1)))


def check_subject_count(subject_count: int, block_count: int, fold_count: int) -> None:
    """Raise an error that suggests valid settings if there are too few subjects for the blocks and folds."""
    min_subject_count = get_min_subject_count(max(block_count, 2), fold_count)
    if subject_count >= min_subject_count:
        return
    if subject_count < 3:
        advice = "A search needs at least 3; protocol.kind=fixed works with 2"
    else:
        valid_block_count = subject_count
        if block_count <= subject_count and get_min_subject_count(block_count, 2) <= subject_count:
            valid_block_count = block_count
        valid_fold_count = min(fold_count, subject_count - math.ceil(subject_count / valid_block_count))
        advice = f"protocol.blocks={valid_block_count} with protocol.inner_folds={valid_fold_count} would work"
    raise BlocknasError(
        f"{block_count} blocks with {fold_count} inner folds need {min_subject_count} subjects, "
        f"and the data has {subject_count}. {advice}."
    )


def compute_standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def compute_selection_score(subject_scores: Sequence[float], beta: float) -> float:
    """Compute the mean of `subject_scores` minus `beta` standard errors (equation 1 of the paper).

    >>> round(compute_selection_score([0.5, 0.75, 1.0, 0.75], beta=1.0), 6)
    0.647938
    """
    return statistics.fmean(subject_scores) - beta * compute_standard_error(subject_scores)


@dataclass(frozen=True)
class SizeLimit:
    """The bounds on a trial and on a whole selection. None is no bound."""

    max_parameters: int | None = None
    max_macs: int | None = None

    def admits(self, parameter_count: int, mac_count: int | None = None) -> bool:
        """If `mac_count` is None, only `parameter_count` is checked."""
        if self.max_parameters is not None and parameter_count > self.max_parameters:
            return False
        return self.max_macs is None or mac_count is None or mac_count <= self.max_macs


@dataclass(frozen=True)
class TrialCandidate:
    trial_number: int
    score: float
    cost: int  # among tied candidates, the lowest is preferred
    subject_scores: Sequence[float]  # in the same order of subjects for every candidate


def count_differences(params: Mapping[str, object], reference_params: Mapping[str, object]) -> int:
    """Count the hyperparameters that have different values, or that only one of the two has."""
    return len({name for name, _ in params.items() ^ reference_params.items()})


def select_best_candidate(candidates: Sequence[TrialCandidate], tolerance: float | None) -> TrialCandidate:
    """Select the highest score, or the lowest cost within `tolerance` paired standard errors of that score."""
    best = max(candidates, key=lambda candidate: (candidate.score, -candidate.trial_number))
    if tolerance is None:
        return best

    def is_within_tolerance(candidate: TrialCandidate) -> bool:
        score_pairs = zip(best.subject_scores, candidate.subject_scores, strict=True)
        differences = [best_score - candidate_score for best_score, candidate_score in score_pairs]
        return best.score - candidate.score <= tolerance * compute_standard_error(differences)

    return min(
        filter(is_within_tolerance, candidates),
        key=lambda candidate: (candidate.cost, -candidate.score, candidate.trial_number),
    )


def is_rung(finished_fold_count: int, reduction_factor: int) -> bool:
    """Return whether `finished_fold_count` is a power of `reduction_factor`, where successive halving prunes."""
    return finished_fold_count in {reduction_factor**rung for rung in range(finished_fold_count)}


def is_promotable(score: float, competing_scores: Sequence[float], reduction_factor: int) -> bool:
    """Apply successive halving: at each rung, only the best `1 / reduction_factor` of the trials continue."""
    promotable_count = max(1, (len(competing_scores) + 1) // reduction_factor)
    better_count = sum(competing_score > score for competing_score in competing_scores)
    return better_count < promotable_count


def get_trial_batch_start(trial_number: int, batch_size: int, initial_trial_count: int = 1) -> int:
    """Return the first trial number of the trial's batch. Its sampler and pruner see only the trials before that.

    The first batch is extended to hold all initial trials.
    """
    first_batch_size = max(batch_size, initial_trial_count)
    if trial_number < first_batch_size:
        return 0
    return trial_number - (trial_number - first_batch_size) % batch_size
