import pickle

import mne
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from helpers import make_dataset, read_fit_log
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import blocknas
from blocknas import BlockNASClassifier, BlockNASRegressor

QUICK_PARAMS = {"families": ["statistics_kernel", "spectrum"], "trials": 2, "device": "cpu"}
X, Y, SUBJECT = make_dataset().values()
NEW_DATA = make_dataset(seed=1)
LABELS = np.array(["rest", "pain"])


@pytest.fixture(scope="module")
def classifier():
    return BlockNASClassifier(**QUICK_PARAMS).fit(X, LABELS[Y], groups=np.char.add("patient-", SUBJECT))


def test_classifier_predicts_original_labels(classifier):
    assert classifier.classes_.tolist() == ["pain", "rest"]
    assert classifier.score(NEW_DATA["X"], LABELS[NEW_DATA["y"]]) > 0.85
    assert set(classifier.members_.family) <= set(QUICK_PARAMS["families"])
    with pytest.raises(ValueError, match=r"shape \(2, 20\), and the fit had \(2, 32\)"):
        classifier.predict(X[..., :20])


def test_regressor_predicts_in_target_units():
    targets = 500 + 100 * np.log(X.std((1, 2)))
    model = BlockNASRegressor(**QUICK_PARAMS).fit(X, targets, groups=SUBJECT)
    assert model.score(NEW_DATA["X"], 500 + 100 * np.log(NEW_DATA["X"].std((1, 2)))) > 0.9


def test_column_order_is_numeric_with_more_than_ten_classes():
    y = np.arange(len(X)) // 6 % 12
    offset_windows = X + 8 * y[:, None, None]
    model = BlockNASClassifier(families="statistics_kernel", trials=1).fit(offset_windows, y, groups=SUBJECT)
    assert np.abs(model.predict(offset_windows) - y).mean() < 0.5


def test_fit_requires_groups():
    with pytest.raises(ValueError, match=r"identify subjects.*params="):
        BlockNASClassifier(**QUICK_PARAMS).fit(X, Y)


@pytest.mark.parametrize("settings", [{"channels": "0"}, {"band": "1,8", "rate": 32}, {"protocol": {"adapt": "all"}}])
def test_fit_rejects_settings_that_predict_cannot_apply(settings):
    with pytest.raises(ValueError, match="An estimator"):
        BlockNASClassifier(**QUICK_PARAMS, settings=settings).fit(X, Y, groups=SUBJECT)


def test_cross_val_score_passes_groups_through_pipeline():
    pipeline = make_pipeline(FunctionTransformer(np.negative), BlockNASClassifier(**QUICK_PARAMS))
    options = {"cv": GroupKFold(2), "error_score": "raise"}
    prefixed_scores = cross_val_score(
        pipeline, X, Y, groups=SUBJECT, params={"blocknasclassifier__groups": SUBJECT}, **options
    )
    with sklearn.config_context(enable_metadata_routing=True):
        routed_scores = cross_val_score(pipeline, X, Y, params={"groups": SUBJECT}, **options)
    assert prefixed_scores.tolist() == routed_scores.tolist()
    assert routed_scores.mean() > 0.8


def make_epochs(signals, labels, channels=("C3", "C4"), rate=32):
    """Add a trigger channel that holds each epoch's label."""
    triggers = np.broadcast_to(labels[:, None, None], (len(signals), 1, signals.shape[2]))
    info = mne.create_info(["STI", *channels], rate, ["stim", *["eeg"] * len(channels)])
    return mne.EpochsArray(np.concatenate([triggers, signals], axis=1), info, verbose="error")


def test_trigger_channel_is_excluded_in_cross_val_score():
    noise = make_epochs(make_dataset(effect_size=0)["X"], Y)
    options = {"groups": SUBJECT, "params": {"groups": SUBJECT}, "cv": GroupKFold(2), "error_score": "raise"}
    assert cross_val_score(BlockNASClassifier(**QUICK_PARAMS), noise, Y, **options).mean() < 0.65


def test_predict_matches_epochs_by_channel_name_and_rate(classifier):
    signals = X * np.array([[1], [3]], np.float32)
    model = BlockNASClassifier(**QUICK_PARAMS).fit(make_epochs(signals, Y), Y, groups=SUBJECT)
    model = pickle.loads(pickle.dumps(model))
    reordered = make_epochs(signals[:, [1, 1, 0]], 0 * Y, ("c4", "Pz", "C3"))
    np.testing.assert_allclose(model.predict_proba(reordered), model.predict_proba(signals), atol=1e-6)
    np.testing.assert_allclose(classifier.predict_proba(make_epochs(X, Y)), classifier.predict_proba(X), atol=1e-6)
    frame = pd.DataFrame({"c4": signals[0, 1], "note": "text", "C3": signals[0, 0], "time": np.arange(32) / 32})
    assert np.array_equal(model.predict_proba(frame), model.predict_proba(signals[:1]))
    with pytest.raises(ValueError, match="no column 'C4'"):
        model.predict(frame.drop(columns="c4"))
    with pytest.raises(ValueError, match="at another rate"):
        model.predict(frame.assign(time=frame.time / 2))
    with pytest.raises(ValueError, match="64 Hz, and the fit had 32 Hz"):
        model.predict(make_epochs(signals, Y, rate=64))
    with pytest.raises(ValueError, match=r"start -0\.25 s from their event, and those of the fit 0 s"):
        model.predict(make_epochs(signals, Y).shift_time(-0.25))
    with pytest.raises(ValueError, match="had channel C4"):
        model.predict(make_epochs(signals, Y, ("C3", "Pz")))
    with pytest.raises(ValueError, match="must be MNE's Epochs"):
        model.predict(mne.io.RawArray(X[0], mne.create_info(2, 32), verbose="error"))


def test_pickle_contains_no_subject_id_or_window(classifier):
    content = pickle.dumps(classifier)
    assert b"patient-" not in content
    assert not any(window[0, :4].tobytes() in content for window in X)


def test_fit_restores_torch_state_and_resumes_from_out(tmp_path):
    model = BlockNASClassifier(families="statistics", trials=1, settings={"search.epochs": 1}, out=tmp_path)
    initial_state = torch.get_num_threads(), torch.get_rng_state().tolist()
    fits = read_fit_log(model.fit(X, Y, groups=SUBJECT).path_)
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == initial_state
    assert {fit["block"] for fit in fits} == {"deploy"}
    assert read_fit_log(clone(model).fit(X, Y, groups=SUBJECT).path_) == fits
    assert clone(model).fit(X, 1 - Y, groups=SUBJECT).path_ != model.path_


@pytest.mark.slow
def test_fit_equals_deployed_model_for_any_n_jobs(tmp_path):
    search = {"families": ["statistics", "spectrum"], "trials": 2}
    result = blocknas.run(X, Y, SUBJECT, out=tmp_path, workers=1, search=search | {"epochs": 2}, protocol={"blocks": 2})
    table = result.predict(NEW_DATA["X"])
    deployed_weights = blocknas.load_network(tmp_path / "model").state_dict()
    for n_jobs in (None, 2):
        model = BlockNASClassifier(**search, settings={"search.epochs": 2}, n_jobs=n_jobs).fit(X, Y, groups=SUBJECT)
        torch.testing.assert_close(model.network_.state_dict(), deployed_weights, rtol=0, atol=0)
    np.testing.assert_allclose(table[["p_0", "p_1"]], model.predict_proba(NEW_DATA["X"]), atol=1e-4)


def test_custom_module_is_searched_and_picklable():
    class StdNetwork(torch.nn.Module):
        def __init__(self, n_chans, n_outputs, trial):
            super().__init__()
            self.power = trial.suggest_int("power", 1, 2)
            self.out = torch.nn.Linear(n_chans, n_outputs)

        def forward(self, x):
            return self.out(x.std(2) ** self.power)

    settings = {"search.epochs": 2, "model.params": {"own.power": 2}}
    model = BlockNASClassifier(space=StdNetwork, families="spectrum", trials=1, settings=settings).fit(X, Y, SUBJECT)
    assert (model.members_.family[0], model.members_.params[0]["power"]) == ("own", 2)
    restored = pickle.loads(pickle.dumps(model.model_))
    np.testing.assert_array_equal(restored(X), model.model_(X))


class GroupsMixin:
    """Adds `groups`, which scikit-learn's checks omit. Equal rows share a subject, or they count as a leak."""

    def fit(self, X, y):
        try:
            groups = np.unique(np.asarray(X, float), axis=0, return_inverse=True)[1] % 3
        except (TypeError, ValueError):
            groups = []
        return super().fit(X, y, groups)


class Classifier(GroupsMixin, BlockNASClassifier):
    pass


class Regressor(GroupsMixin, BlockNASRegressor):
    pass


CHECK_PARAMS = {"families": "statistics_kernel", "settings": {"protocol.kind": "fixed"}}  # one fit per check


@pytest.mark.slow
@parametrize_with_checks([Classifier(**CHECK_PARAMS), Regressor(**CHECK_PARAMS)])
def test_sklearn_estimator_check_passes(estimator, check):
    check(estimator)


def test_single_window_predicts_as_array_or_dataframe(classifier):
    windows = NEW_DATA["X"][:2]
    expected = classifier.predict_proba(windows[:1])
    frames = [pd.DataFrame(window.T) for window in windows]
    named_frame = pd.DataFrame({"time": np.arange(32), "left": windows[0, 0], "right": windows[0, 1]})
    for window in (windows[0], windows[0].tolist(), frames[0], frames[0][[1, 0]], frames[0].T, named_frame):
        assert np.array_equal(classifier.predict_proba(window), expected)
    assert np.array_equal(classifier.predict_proba(frames), classifier.predict_proba(windows))
    with pytest.raises(ValueError, match="one window: 32 samples"):
        classifier.predict(frames[0][:20])
    with pytest.raises(ValueError, match="masked"):
        classifier.predict(np.ma.masked_greater(windows, 0))
    with pytest.raises(ValueError, match="y has masked"):
        classifier.score(windows, np.ma.array(LABELS, mask=[True, False]))


def test_dataframe_columns_match_fit_by_name():
    frame = pd.DataFrame(X[:, 0]).add_prefix("t")
    model = BlockNASClassifier(families="spectrum", trials=1).fit(frame, Y, groups=SUBJECT)
    changed_frame = frame.iloc[:, ::-1].rename(columns=str.upper).assign(note="text")
    assert np.array_equal(model.predict_proba(changed_frame), model.predict_proba(frame))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame.drop(columns="t3"))
