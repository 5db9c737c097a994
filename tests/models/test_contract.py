"""The requirements on every model family. A new family is tested here once it is in the registry."""

from functools import partial

import numpy as np
import optuna
import pytest
import torch
from helpers import make_dataset, make_search_space, prepare_run, read_fit_log, run_worker
from torch.nn import functional as F

from blocknas.config.recipes import RECIPES
from blocknas.inference.onnx_export import export_onnx
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.kernel_ridge import KernelRidgeBranch
from blocknas.models.network import InferenceBatch
from blocknas.models.registry import FAMILIES
from blocknas.results.audit.checks import audit_records
from blocknas.search.final_model import fit_final_network
from blocknas.search.fitter import ModelFitter
from blocknas.search.refit import EnsembleRefitter
from blocknas.search.selection import create_ensemble_member
from blocknas.search.stacking import EnsembleWeight
from blocknas.storage.records import EnsembleMember, EnsembleSpec
from blocknas.training.ridge import DEFAULT_ALPHA
from blocknas.training.scheduler import run_to_completion

CPU = torch.device("cpu")
TEST_SUBJECT = "s1"
ALL_FAMILIES = {"search.families": list(FAMILIES)}
for_each_family = pytest.mark.parametrize("family", FAMILIES)


def make_learnable_dataset(window_length=64):
    """The classes differ in amplitude, in a rhythm, in an evoked waveform and in the correlation of two channels."""
    arrays = make_dataset(channel_count=6, window_length=window_length, windows_per_subject=32)
    sinusoid = 1.5 * np.sin(np.arange(window_length, dtype=np.float32) * 0.6)
    arrays["X"][:, :2] += arrays["y"][:, None, None] * sinusoid
    return arrays


def get_default_params(space, family):
    return next(params for params in space.initial_trials if space.get_family_name(params) == family)


def make_selection(member):
    return EnsembleSpec(budget=0, members=[member])


@pytest.fixture(scope="module")
def search_results(tmp_path_factory):
    """The results of two searches with one trial per family. The test subject's data is corrupted in the second."""
    settings = {
        "model.params": {"consistency": 3.0, "distortion": True},  # further code paths by which data could leak
        "search.trials": len(FAMILIES),
        "search.epochs": 6,
        "refit.epochs": 4,
        "training.batch_size": 16,
        "lanes": 3,
        **ALL_FAMILIES,
    }
    directory = tmp_path_factory.mktemp("search")
    arrays = make_learnable_dataset()
    # The channels' units span 13 orders of magnitude, and one channel is constant.
    arrays["X"] *= np.array([1e-6, 1e-6, 1e4, 1, 1, 1e-9], np.float32)[:, None]
    arrays["X"][:, 3] = 36.6
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BLOCKNAS_DATABASE_URL", raising=False)
        original = run_worker(prepare_run(directory / "original", arrays, **settings), [TEST_SUBJECT])
        rows = np.flatnonzero(arrays["subject"] == TEST_SUBJECT)
        arrays["y"][rows] = 1
        arrays["X"][rows[::2]] = np.random.default_rng(1).normal(30, 50, arrays["X"][rows[::2]].shape)
        # This worker also refits for the block's other subjects, which trains on the corrupted data.
        block_subjects = list(original.run.get_subject_block(TEST_SUBJECT).test_subjects)
        corrupted = run_worker(prepare_run(directory / "corrupted", arrays, **settings), block_subjects)
    return original, corrupted


@pytest.fixture(scope="module")
def search_fitters(search_results):
    return [ModelFitter(results.run, CPU) for results in search_results]


def get_test_subject_result(results):
    return next(result for result in results.subject_results if result.subject == TEST_SUBJECT)


def check_only_corrupted_windows_differ(actual_BK, expected_BK):
    assert np.array_equal(actual_BK[1::2], expected_BK[1::2])
    assert not np.array_equal(actual_BK[::2], expected_BK[::2])


@pytest.mark.xdist_group("contract")
def test_ensemble_of_all_families_learns_and_is_independent_of_test_subject(search_results):
    original, corrupted = search_results
    block_id = original.run.get_subject_block(TEST_SUBJECT).id
    expected = get_test_subject_result(original)
    actual = get_test_subject_result(corrupted)
    assert corrupted.selections[block_id] == original.selections[block_id]
    assert [fit.weights for fit in actual.fits] == [fit.weights for fit in expected.fits]
    check_only_corrupted_windows_differ(actual.probabilities, expected.probabilities)
    assert audit_records(original).passed
    assert audit_records(corrupted).passed
    assert original.scores.metrics_by_subject[TEST_SUBJECT]["accuracy"] > 0.8
    assert expected.parameter_count == original.selections[block_id].parameter_count
    assert len(expected.fits) > 2


def test_augmented_networks_are_independent_of_test_subject(tmp_path):
    families = [name for name, family in FAMILIES.items() if not family.is_closed_form]
    settings = {"recipe": "thorough", "search.families": families, "search.trials": len(families), "search.epochs": 1}
    arrays = make_dataset(windows_per_subject=8)
    digests = []
    for name in ("original", "corrupted"):
        run = prepare_run(tmp_path / name, arrays, **settings, **{"refit.epochs": 1})
        run_worker(run, [TEST_SUBJECT])
        digests.append(sorted(fit["weights"] for fit in read_fit_log(run.path)))
        arrays["X"][arrays["subject"] == TEST_SUBJECT] *= 50
        arrays["y"][arrays["subject"] == TEST_SUBJECT] = 1
    assert len(digests[0]) > 2 * len(families)
    assert digests[0] == digests[1]


def refit_family_trial(fitter, family, test_subjects):
    """Refit the trial of `family` for each of `test_subjects` in turn.

    Return its ensemble member, and the fit record, the labels and the logits of the last test subject.
    """
    block = fitter.run.get_subject_block(TEST_SUBJECT)
    trial = next(trial for trial in block.read_trials() if fitter.space.get_family_name(trial.params) == family)
    member = create_ensemble_member(trial, block.read_fold_fits(), EnsembleWeight(1.0, 1.0), fitter.space)
    refitter = EnsembleRefitter(fitter)
    for subject in test_subjects:
        refit = partial(refitter.fit_members, block=block, selection=make_selection(member), test_subject=subject)
        [result] = run_to_completion(CPU, refit)
        subset, logits_BK = fitter.predict_test_subject(result.network, member.params, subject)
    return member, result.record, subset.get_labels(), logits_BK


@pytest.mark.xdist_group("contract")
@for_each_family
def test_family_learns_in_any_units_and_is_independent_of_test_subject(search_fitters, family):
    original_fitter, corrupted_fitter = search_fitters
    block_subjects = original_fitter.run.get_subject_block(TEST_SUBJECT).test_subjects
    other_subject = next(subject for subject in block_subjects if subject != TEST_SUBJECT)
    member, record, labels_B, logits_BK = refit_family_trial(original_fitter, family, [TEST_SUBJECT])
    # The refit for `other_subject` trains on the corrupted data, and must leave no state behind.
    corrupted_member, corrupted_record, _, corrupted_logits_BK = refit_family_trial(
        corrupted_fitter, family, [other_subject, TEST_SUBJECT]
    )
    assert corrupted_member == member
    assert corrupted_record.weights == record.weights
    check_only_corrupted_windows_differ(corrupted_logits_BK, logits_BK)
    assert record.read["fit"] == [subject for subject in original_fitter.run.subjects if subject != TEST_SUBJECT]
    assert (logits_BK.argmax(1) == labels_B).float().mean() > 0.8
    assert record.parameters == member.parameters


def iter_representations(network, windows_BCT):
    """Yield each intermediate representation of the windows in `network`, with one row per window."""
    yield windows_BCT.flatten(1)
    inputs = InferenceBatch(windows_BCT, network.feature_extractor)
    if network.feature_extractor is not None:
        yield inputs.features
    for module in network.modules():
        if isinstance(module, FeatureScaler):
            yield module(inputs)
        if isinstance(module, KernelRidgeBranch):
            yield module.apply_subject_shrinkage(module.scaler(inputs))


@pytest.fixture(scope="module", params=["classification", "regression"])
def privacy_case(request, tmp_path_factory):
    """A fitter for all families, and its windows, in which subjects and single windows are easy to identify."""
    subject_count = 7
    arrays = make_dataset(subject_count=subject_count, channel_count=6, window_length=64, windows_per_subject=12)
    subject_indices = np.arange(len(arrays["X"])) % subject_count
    arrays["X"] += np.random.default_rng(1).normal(size=(subject_count, 6, 64))[subject_indices].astype(np.float32)
    arrays["X"][9] *= 30  # an outlier
    arrays["y"][subject_indices == 3] = 2  # a class with one subject
    arrays["y"][0] = 3  # a class with one window
    run = prepare_run(tmp_path_factory.mktemp("privacy") / "run", arrays, task=request.param, **ALL_FAMILIES)
    return ModelFitter(run, CPU), torch.from_numpy(arrays["X"])


def fit_deployment_network(fitter, params):
    """Fit the network of `params` on all subjects, as a deployment does, by the ridge solver or for one epoch."""
    penalty = DEFAULT_ALPHA if fitter.space.is_closed_form(params) else None
    member = EnsembleMember(trial=None, params=params, parameters=0, refit_epochs=1, penalty=penalty)
    refitter = EnsembleRefitter(fitter)
    block = fitter.run.deployment_block
    [result] = run_to_completion(CPU, lambda slot: refitter.fit_members(slot, block, make_selection(member), None))
    return result.network.eval()


@for_each_family
def test_model_stores_no_window_and_no_row_per_subject(privacy_case, family):
    fitter, windows_BCT = privacy_case
    subject_count = len(fitter.run.subjects)
    network = fit_deployment_network(fitter, get_default_params(fitter.space, family))
    matrices = {name: tensor.flatten(1) for name, tensor in network.state_dict().items() if tensor.ndim > 1}
    assert subject_count not in map(len, matrices.values())
    for representation_BF in iter_representations(network, windows_BCT):
        subject_means_SF = representation_BF.unflatten(0, (-1, subject_count)).mean(0)
        private_vectors = F.normalize(torch.cat([representation_BF, subject_means_SF]))
        for name, matrix in matrices.items():
            for stored_vectors in (matrix, matrix.T):
                if len(stored_vectors) and stored_vectors.shape[1] == private_vectors.shape[1]:
                    assert (F.normalize(stored_vectors) @ private_vectors.T).abs().max() < 0.95, name


@pytest.fixture(scope="module")
def shape_case(request, tmp_path_factory):
    """A fitter for all families, and its 12 windows of the shape (channels, samples) in `request.param`."""
    channel_count, window_length = request.param
    arrays = make_dataset(windows_per_subject=2, channel_count=channel_count, window_length=window_length)
    run = prepare_run(tmp_path_factory.mktemp("shape") / "run", arrays, recipe="thorough", **ALL_FAMILIES)
    return ModelFitter(run, CPU), torch.from_numpy(arrays["X"])


@torch.no_grad()
def check_probabilities(network, windows_BCT):
    """Assert that the output is a distribution over two classes that depends on the input, even for a zero window."""
    window_count = len(windows_BCT)
    probabilities_BK = network(windows_BCT * torch.arange(window_count)[:, None, None])
    assert probabilities_BK.shape == (window_count, 2)
    torch.testing.assert_close(probabilities_BK.sum(1), torch.ones(window_count))
    if windows_BCT.shape[2] > 1:  # most families remove the mean, which leaves nothing of a single sample
        assert len(probabilities_BK.unique(dim=0)) > 1


@for_each_family
@pytest.mark.parametrize(
    "shape_case",
    [(1, 1), (2, 2), (1, 16), (6, 17), (7, 65), (2, 2500), (130, 130)],
    indirect=True,
    scope="module",
    ids=str,
)
def test_family_fits_and_predicts_any_shape_or_gives_a_reason(shape_case, family):
    fitter, windows_BCT = shape_case
    if family in fitter.space.skipped_families:
        assert fitter.space.skipped_families[family].startswith(("it needs", "it takes"))
        return
    check_probabilities(fit_deployment_network(fitter, get_default_params(fitter.space, family)), windows_BCT)


@for_each_family
@pytest.mark.parametrize("shape_case", [(6, 64)], indirect=True, scope="module", ids=str)
def test_family_fits_and_predicts_with_sampled_hyperparameters(shape_case, family):
    fitter, windows_BCT = shape_case
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=list(FAMILIES).index(family)))
    study.enqueue_trial({"family": family})
    trial = study.ask()
    fitter.space.suggest_model_spec(trial)
    check_probabilities(fit_deployment_network(fitter, trial.params), windows_BCT)


@pytest.mark.parametrize(
    ("recipe", "expected_extra_families"),
    [
        ("default", "spectrogram motion"),
        ("thorough", "scattering lags whitened envelope spectrogram motion tones segments composed"),
    ],
)
def test_recipe_has_a_trial_for_each_of_its_families(tmp_path, recipe, expected_extra_families):
    settings = {"recipe": recipe, "search.epochs": RECIPES[recipe].search_epochs}
    space = make_search_space(tmp_path, make_learnable_dataset(), **settings)
    family_names = list(space.families)
    assert family_names[family_names.index("prototypes") + 1 :] == expected_extra_families.split()
    assert set(map(space.get_family_name, space.initial_trials[: RECIPES[recipe].trials])) == set(family_names)


ONNX_VARIANTS = {
    "learned_filters": {"model.params": {"filters": 16, "levels": True}},
    "shared_filters_late_fusion": {
        "model.params": {"filters": 16, "shared_filters": True},
        "model.fusion": "late",
        "model.groups": ["0,2", "1,3,4,5"],
    },
    "paper_separable": {
        "recipe": "paper",
        "model.params": {"conv": "separable", "norm": "group", "pool": "average", "head": "average"},
    },
    "paper_layer_norm": {"recipe": "paper", "model.params": {"norm": "layer", "pool_size": 4}},
    # One branch with the EDA kernel and one with the standard kernel.
    "paper_late_fusion": {"recipe": "paper", "model.fusion": "late", "model.groups": ["0", "1,2,3,4,5"]},
}
ONNX_CASES = {family: {"search.families": family} for family in FAMILIES} | ONNX_VARIANTS


@pytest.mark.slow
@pytest.mark.parametrize("settings", ONNX_CASES.values(), ids=ONNX_CASES)
def test_onnx_matches_torch(tmp_path, settings):
    arrays = make_learnable_dataset(window_length=150)
    arrays["X"][:, 0] = 30 + arrays["X"][:, 0].cumsum(1).cumsum(1) / 1000  # smooth, with a large offset
    arrays["X"][::5, 1] = 2.5  # constant
    arrays["X"][:, 2] = arrays["X"][:, 2].round()  # quantised
    run = prepare_run(tmp_path / "run", arrays, **{"protocol.kind": "fixed", "refit.epochs": 1}, **settings)
    network, _ = fit_final_network(run, CPU)
    assert export_onnx(network, torch.from_numpy(arrays["X"]), tmp_path / "model.onnx") <= 1e-4
