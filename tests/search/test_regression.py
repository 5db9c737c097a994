"""`task = "regression"`, from the families to a deployed model."""

import numpy as np
import pytest
import torch
from helpers import make_dataset, prepare_run, run_worker
from scipy import stats
from sklearn import metrics

import blocknas
from blocknas import BlocknasError
from blocknas.inference.export import write_model
from blocknas.metrics import Predictions, compute_subject_metrics
from blocknas.models.registry import FAMILIES
from blocknas.search.final_model import fit_final_network
from blocknas.search.stacking import fit_stacking_weights
from blocknas.search.worker import Worker


def make_regression_dataset(seed=0):
    """A label from 500 to 600 sets a window's amplitude, and that of a sine wave in two of its channels."""
    arrays = make_dataset(6, 32, channel_count=6, window_length=64, effect_size=0, seed=seed)
    intensity = np.random.default_rng(seed).uniform(0, 1, len(arrays["y"]))
    arrays["X"] *= 1 + intensity[:, None, None]
    arrays["X"][:, :2] += 6 * intensity[:, None, None] * np.sin(np.arange(64) * 0.6)
    return arrays | {"y": 500 + 100 * intensity}


@pytest.mark.parametrize(
    "settings",
    [*({"search.families": name} for name in FAMILIES), {"model.fusion": "late"}],
    ids=[*FAMILIES, "late"],
)
def test_family_learns_regression_independently_of_test_labels(tmp_path, settings):
    def predict_test_subject(name, arrays):
        training = {"search.trials": 1, "search.epochs": 6, "refit.epochs": 6, "training.batch_size": 16}
        run = prepare_run(tmp_path / name, arrays, task="regression", **training, **settings)
        return run_worker(run, ["s1"]).subject_results[0]

    arrays = make_regression_dataset()
    result = predict_test_subject("original", arrays)
    arrays["y"][arrays["subject"] == "s1"] = -1e6
    assert np.array_equal(predict_test_subject("relabelled", arrays).probabilities, result.probabilities)
    predicted = result.probabilities[:, 0]
    assert np.corrcoef(predicted, result.labels)[0, 1] > 0.7
    assert np.abs(predicted - result.labels).mean() < 25  # the error of predicting the mean label


def test_stacking_weights_sum_to_one_and_favour_low_noise():
    rng = np.random.default_rng(0)
    labels = rng.normal(1000, 5, 5000)
    outputs = {trial: (labels + rng.normal(0, noise, 5000))[:, None] for trial, noise in enumerate((1, 2, 30))}
    ensemble = fit_stacking_weights(outputs, labels, np.ones(5000), dict.fromkeys(outputs, 1), 6, np.inf)
    weights = {trial: member.weight for trial, member in ensemble.items()}
    assert weights == pytest.approx({0: 0.8, 1: 0.2}, abs=0.02)


def test_metrics_match_sklearn_and_scipy():
    labels, predicted = np.random.default_rng(0).normal(size=(2, 30))
    labels[20:] = 0.1
    varying, constant = compute_subject_metrics(Predictions(labels, predicted[:, None], [20, 10]))
    assert varying["mae"] == pytest.approx(metrics.mean_absolute_error(labels[:20], predicted[:20]))
    assert varying["rmse"] == pytest.approx(metrics.root_mean_squared_error(labels[:20], predicted[:20]))
    assert varying["correlation"] == pytest.approx(stats.pearsonr(labels[:20], predicted[:20]).statistic)
    assert constant["correlation"] is None


@pytest.mark.parametrize(
    ("replaced_arrays", "settings", "message"),
    [
        ({"y": np.resize(["low", "high"], 192)}, {}, "needs numbers as labels.*high"),
        ({"y": np.full(192, 3.5)}, {}, "labels that vary"),
        ({}, {"search.metric": "accuracy"}, "takes mae, rmse"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, replaced_arrays, settings, message):
    with pytest.raises(BlocknasError, match=message):
        prepare_run(tmp_path / "run", make_regression_dataset() | replaced_arrays, task="regression", **settings)


@pytest.mark.slow
def test_regression_is_reported_deployed_and_predicted(tmp_path):
    settings = {"task": "regression", "search.families": "waveform,statistics", "search.trials": 2}
    run = prepare_run(tmp_path / "run", make_regression_dataset(), **settings)
    run_worker(run)
    summary = blocknas.report(run.path).summary
    assert summary["audit"]["passed"]
    assert summary["metric"] == "mae"
    assert summary["mean_score"] < 10
    assert summary["baseline"]["mean_score"] < 10
    assert summary["chance"] > 20

    device = torch.device("cpu")
    Worker(run, device, "test", use_managed_server=False, log_file=None).run_tasks([run.deployment_block], [])
    write_model(run, *fit_final_network(run, device))
    new_data = make_regression_dataset(seed=4)
    table = blocknas.predict(run.model_directory, new_data["X"], y=new_data["y"])
    assert (run.model_directory / "model.onnx").exists()
    assert table.attrs["score"]["mae"] == pytest.approx(np.abs(table.predicted - new_data["y"]).mean(), rel=1e-4)
    assert table.attrs["score"]["mae"] < 10
