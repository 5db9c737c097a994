"""The `nas` recipe: teachers, halving over training steps, pretraining, and their independence of a test subject."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import make_dataset, make_search_space, prepare_run, read_fit_log, run_worker

from blocknas import BlocknasError
from blocknas.config.recipes import RECIPES
from blocknas.results.audit.checks import audit_records
from blocknas.search.fitter import ModelFitter
from blocknas.search.fold_fit import get_student_epochs
from blocknas.search.sampler import propose_trial
from blocknas.search.teacher import load_teacher
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.scheduler import run_to_completion

pytestmark = pytest.mark.xdist_group("distillation")

CPU = torch.device("cpu")
TEST_SUBJECT = "s1"
SETTINGS = {
    "recipe": "nas",
    "protocol.inner_folds": 3,
    "search.metric": "accuracy",
    "search.trials": 7,
    "search.epochs": 4,
    "training.batch_size": 16,
    "search.ranges": {"convolutions": "none"},
}


@pytest.fixture(scope="module", autouse=True)
def _use_small_teacher():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BLOCKNAS_DATABASE_URL", raising=False)
        patch.setitem(
            RECIPES, "nas", replace(RECIPES["nas"], teacher_families=("bands", "spectrum"), pretraining_factor=2)
        )
        yield


def make_arrays():
    return make_dataset(subject_count=8, windows_per_subject=12, effect_size=1.0)


def scramble_subject(arrays, subject):
    rows = arrays["subject"] == subject
    arrays["X"][rows] = np.random.default_rng(1).normal(30, 50, arrays["X"][rows].shape)
    arrays["y"][rows] = 1 - arrays["y"][rows]
    return arrays


@pytest.fixture(scope="module")
def results(tmp_path_factory, _use_small_teacher):
    return run_worker(prepare_run(tmp_path_factory.mktemp("nas") / "run", make_arrays(), **SETTINGS), [TEST_SUBJECT])


def get_student_digests(run):
    fits = [fit for fit in read_fit_log(run.path) if fit["stage"] != "teacher"]
    return {fit["seed"]: fit["weights"] for fit in fits if fit["target"] in (None, TEST_SUBJECT)}


def test_selects_one_network_that_learns(results):
    block = results.run.get_subject_block(TEST_SUBJECT)
    (member,) = block.read_selection().members
    assert member.parameters <= 61_000
    assert results.subject_results[0].fits[0].started_from == block.read_pretraining_fits()[0].weights
    assert results.scores.metrics_by_subject[TEST_SUBJECT]["accuracy"] > 0.8
    assert audit_records(results).passed


def test_each_teacher_is_fitted_once_on_its_own_subjects(results):
    block = results.run.get_subject_block(TEST_SUBJECT)
    teachers = [fit for fit in read_fit_log(results.run.path) if fit["stage"] == "teacher"]
    assert Counter(fit["fold"] for fit in teachers) == dict.fromkeys([0, 1, 2, None], 1)
    for fit in block.read_teacher_fits():
        expected = block.search_subjects if fit.fold is None else block.split.get_training_subjects(fit.fold)
        assert fit.read == {"fit": sorted(expected)}


def test_later_folds_train_longer_and_fewer_trials_reach_them(results):
    fits = results.run.get_subject_block(TEST_SUBJECT).read_fold_fits()
    assert {(fit.fold, fit.epochs) for fit in fits} == {(0, 1), (1, 2), (2, 4)}
    fit_counts = Counter(fit.fold for fit in fits)
    assert fit_counts[0] == SETTINGS["search.trials"] > fit_counts[2]


@pytest.mark.parametrize(("fold_count", "expected"), [(2, [4, 8]), (3, [2, 4, 8]), (5, [2, 4, 8, 8, 8])])
def test_epochs_double_over_the_first_folds(fold_count, expected):
    assert [get_student_epochs(8, fold, fold_count) for fold in range(fold_count)] == expected


def test_test_subject_and_lanes_change_no_student(results, tmp_path):
    run = prepare_run(tmp_path / "run", scramble_subject(make_arrays(), TEST_SUBJECT), **SETTINGS, lanes=3)
    # The refits of the block's other subjects train on the scrambled data, and must leave no state behind.
    run_worker(run, list(run.get_subject_block(TEST_SUBJECT).test_subjects))
    assert get_student_digests(run) == get_student_digests(results.run)


def test_validation_subject_changes_only_the_teachers_of_other_folds(results, tmp_path):
    original_block = results.run.get_subject_block(TEST_SUBJECT)
    arrays = scramble_subject(make_arrays(), original_block.split.folds[0][0])
    run = prepare_run(tmp_path / "run", arrays, **SETTINGS)
    fitter = ModelFitter(run, CPU)

    def compute_digest(fold):
        block = run.get_subject_block(TEST_SUBJECT)
        return run_to_completion(CPU, lambda slot: load_teacher(fitter, slot, block, fold)).record.weights

    original_digests = {fit.fold: fit.weights for fit in original_block.read_teacher_fits()}
    assert compute_digest(0) == original_digests[0]
    assert compute_digest(1) != original_digests[1]


def test_damaged_teacher_and_lost_pretraining_are_recomputed(results, tmp_path):
    shutil.copytree(results.run.path, tmp_path / "run")
    run = RunDirectory(tmp_path / "run", results.run.manifest.model_copy(update={"store": str(results.run.store_path)}))
    block = run.get_subject_block(TEST_SUBJECT)
    selection = block.read_selection()
    block.get_teacher_outputs_file(None).write_bytes(safetensors.torch.save({"0": torch.zeros(1, 2)}))
    block.get_pretraining_weights_file(selection.members[0].trial).unlink()
    block.get_refit_file(selection, TEST_SUBJECT).unlink()
    repeated = run_worker(run, [TEST_SUBJECT])
    assert np.array_equal(repeated.subject_results[0].probabilities, results.subject_results[0].probabilities)
    assert audit_records(repeated).passed


@pytest.mark.parametrize(
    "settings",
    [{"model.fusion": "late"}, {"protocol.adapt": 4}, {"crop.length": 24, "crop.step": 4}, {"protocol.kind": "fixed"}],
    ids=lambda settings: next(iter(settings)),
)
def test_student_learns_from_its_teacher_alone(tmp_path, settings):
    arrays = make_dataset(windows_per_subject=20, effect_size=1.5)
    run = prepare_run(tmp_path / "run", arrays, **SETTINGS | {"search.trials": 1, "search.epochs": 2} | settings)
    results = run_worker(run, [TEST_SUBJECT])
    assert results.subject_results[0].fits[0].teacher
    assert results.scores.metrics_by_subject[TEST_SUBJECT]["accuracy"] > 0.8
    assert audit_records(results).passed


def test_student_learns_a_regression_from_its_teacher_alone(tmp_path):
    arrays = make_dataset(effect_size=0)
    intensity = np.random.default_rng(0).uniform(0, 1, len(arrays["y"]))
    arrays["X"] *= 1 + 4 * intensity[:, None, None]
    arrays["y"] = 500 + 100 * intensity
    run = prepare_run(
        tmp_path / "run", arrays, task="regression", **SETTINGS | {"search.trials": 1, "search.metric": "mae"}
    )
    (result,) = run_worker(run, [TEST_SUBJECT]).subject_results
    assert np.abs(result.probabilities[:, 0] - result.labels).mean() < 15  # predicting the mean gives 25


@pytest.mark.parametrize(("channel_count", "window_length"), [(1, 16), (6, 128), (64, 600)])
def test_every_proposal_is_within_its_size_limit(tmp_path, channel_count, window_length):
    arrays = make_dataset(windows_per_subject=2, channel_count=channel_count, window_length=window_length)
    space = make_search_space(tmp_path, arrays, recipe="nas", **{"search.size_budgets": [8000]})
    proposals = []
    for trial_number in range(len(space.initial_trials) + 4):
        proposals.append(propose_trial(space, 0, trial_number, [], proposals))
    assert not any(proposal.skipped for proposal in proposals)
    parameter_counts = [space.count_parameters(proposal.params) for proposal in proposals]
    assert max(parameter_counts) <= 61_000
    assert sum(count <= 8000 for count in parameter_counts) >= 4


def test_recipe_without_a_teacher_rejects_a_teacher_weight(tmp_path):
    with pytest.raises(BlocknasError, match=r"teacher_weight takes 0\.0"):
        make_search_space(tmp_path, make_arrays(), **{"search.families": "composed", "model.params.teacher_weight": 1})
