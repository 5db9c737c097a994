"""`protocol.adapt` reads a test subject's signals, and never its labels."""

import numpy as np
import pytest
import torch
from helpers import make_dataset, prepare_run, run_worker

import blocknas
from blocknas import BlocknasError
from blocknas.inference.export import write_model
from blocknas.search.final_model import fit_final_network

SETTINGS = {"search.families": "spectrum,statistics,residual", "search.trials": 3}


def make_heterogeneous_dataset():
    """The amplitude differs far more between subjects than between classes."""
    arrays = make_dataset(subject_count=8, windows_per_subject=40, effect_size=0.5)
    arrays["X"] *= (3.0 ** (np.arange(320) % 8))[:, None, None]
    return arrays


def prepare_adaptive_run(directory, adapt, arrays=None, **settings):
    arrays = arrays or make_heterogeneous_dataset()
    return prepare_run(directory, arrays, **SETTINGS, **settings, **{"protocol.adapt": adapt})


@pytest.fixture(scope="module")
def accuracy_without_adaptation(tmp_path_factory):
    return run_worker(prepare_adaptive_run(tmp_path_factory.mktemp("plain") / "run", "none")).summary["mean_accuracy"]


@pytest.mark.parametrize(("adapt", "scored_count"), [("all", 40), (10, 30)])
def test_adaptation_improves_accuracy_and_skips_calibration_windows(
    tmp_path, accuracy_without_adaptation, adapt, scored_count
):
    results = run_worker(prepare_adaptive_run(tmp_path / "run", adapt))
    assert results.summary["mean_accuracy"] > max(0.9, accuracy_without_adaptation + 0.15)
    assert results.subject_results[0].window_indices.tolist() == list(range(0, 320, 8))[-scored_count:]


def test_only_calibration_signals_affect_other_predictions(tmp_path):
    def predict_last_window(name, arrays):
        run = prepare_adaptive_run(tmp_path / name, 10, arrays)
        return run_worker(run, ["s1"]).subject_results[0].probabilities[-1].tolist()

    original = make_heterogeneous_dataset()
    rows = np.flatnonzero(original["subject"] == "s1")
    expected = predict_last_window("original", original)

    changed = make_heterogeneous_dataset()
    changed["y"][rows] = 1
    changed["X"][rows[10:-1]] *= 7
    assert predict_last_window("labels-and-scored-windows", changed) == expected

    changed = make_heterogeneous_dataset()
    changed["X"][rows[:10]] *= 7
    assert predict_last_window("calibration-windows", changed) != expected


def test_deployed_model_adapts_and_all_outputs_report_it(tmp_path):
    run = prepare_adaptive_run(tmp_path / "run", 10, **{"protocol.kind": "fixed"})
    run_worker(run)
    result = blocknas.report(run.path)
    write_model(run, *fit_final_network(run, torch.device("cpu")))
    new_data = make_dataset(subject_count=2, windows_per_subject=40, effect_size=0.5, seed=3)
    new_data["X"][1::2] *= 1e4

    table = blocknas.predict(run.model_directory, new_data["X"], subject=new_data["subject"])
    assert table.window.tolist() == list(range(20, 80))
    assert (table.predicted.astype(int) == new_data["y"][20:]).mean() > 0.85
    with pytest.raises(BlocknasError, match="first 10 for calibration"):
        blocknas.predict(run.model_directory, new_data["X"][:10])

    assert "first 10" in result.summary["adaptation"]
    assert result.summary["audit"]["passed"]
    assert set(result.subjects["adapt"]) == set(result.predictions["adapt"]) == set(table["adapt"]) == {10}
    for filename in ("report.html", "paper/methods.txt", "paper/table.tex", "model/README.md"):
        text = " ".join((run.path / filename).read_text().split())
        assert "their own first 10 unlabelled windows" in text, filename


@pytest.mark.slow
def test_canary_passes_with_adaptation(tmp_path):
    run = prepare_adaptive_run(tmp_path / "run", "all")
    run_worker(run, ["s1"])
    (canary,) = blocknas.audit(run.path, canary="s1").canaries
    assert canary.with_real_data == canary.with_scrambled_data == canary.in_the_run


def test_subject_without_scored_windows_is_rejected(tmp_path):
    with pytest.raises(BlocknasError, match="takes all 24 windows of subject s0"):
        prepare_run(tmp_path / "run", make_dataset(), **{"protocol.adapt": 24})
