"""The summary and its text agree with the run's records."""

import re

import numpy as np
import pytest
from helpers import make_dataset, prepare_run, read_fit_log, run_worker

import blocknas
from blocknas.results.progress import describe_fit_count
from blocknas.results.report.summary_text import iter_headline_rows

FIXED_PROTOCOL = {"protocol.kind": "fixed"}


def test_random_label_per_subject_gives_chance_warning(tmp_path):
    arrays = make_dataset(subject_count=10, windows_per_subject=8, effect_size=0) | {"y": np.arange(80) % 2}
    run = prepare_run(tmp_path / "run", arrays, **{"search.trials": 1})
    run_worker(run)
    result = blocknas.report(run.path)
    summary = result.summary
    _, first_line = next(iter_headline_rows(summary))
    assert first_line.startswith("No better than chance")
    assert summary["interval"][0] < summary["chance"] == 0.5 < summary["interval"][1]
    assert summary["diagnosis"]["accuracy"]["value"] == (result.subjects.label == result.subjects.vote).mean()
    for phrase in ("stratified by label", "No better than chance", "none was sampled"):
        assert phrase in result.methods
    page = run.report_file.read_text()
    assert page.index("No better") < page.index("<img")


def test_figures_have_journal_column_width(finished_run):
    pdf_files = list(finished_run.path.glob("paper/*.pdf"))
    assert pdf_files
    for path in pdf_files:
        assert b"/MediaBox [ 0 0 252 " in path.read_bytes()  # 3.5 inches


def test_unpredicted_class_gives_warning(tmp_path):
    arrays = make_dataset(effect_size=0) | {"y": (np.arange(144) < 6).astype(int)}
    run = prepare_run(tmp_path / "run", arrays, **FIXED_PROTOCOL, **{"search.metric": "accuracy"})
    summary = run_worker(run).summary
    assert "predicted to be of class 1" in summary["warnings"][1]
    assert summary["chance"] == summary["mean_score"] == pytest.approx(23 / 24)


def test_accurate_run_has_no_warning_and_is_compared_with_baseline(finished_run):
    summary = finished_run.summary
    row_labels = [label for label, _ in iter_headline_rows(summary)]
    assert row_labels == ["Balanced accuracy", "95% interval", "Held-out accuracy", "Baseline"]
    baseline = summary["baseline"]
    assert baseline["mean_score"] == pytest.approx(finished_run.subjects.baseline_balanced_accuracy.mean())
    assert baseline["difference"] == pytest.approx(summary["mean_score"] - baseline["mean_score"])


def test_schedule_counts_gradient_fits_and_their_epochs(tmp_path):
    settings = {"search.families": "pyramid", "search.trials": 1, "search.epochs": 3}
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    schedule = run_worker(run).summary["schedule"]
    assert schedule["gradient_fits"] == 10  # 2 blocks × 2 inner folds, and 6 refits
    assert schedule["closed_form_fits"] == 0
    assert schedule["search_epochs"] == [3, 3]
    refit_epochs = [fit["epochs"] for fit in read_fit_log(run.path) if fit["stage"] == "refit"]
    assert schedule["refit_epochs"] == [min(refit_epochs), max(refit_epochs)]


def test_partial_run_has_report_without_score(tmp_path):
    arrays = make_dataset() | {"y": np.arange(144) % 2}
    run = prepare_run(tmp_path / "run", arrays, **FIXED_PROTOCOL, **{"search.families": "bands"})
    for test_subjects in ([], ["s0"]):
        run_worker(run, test_subjects)
        summary = blocknas.report(run.path).summary
        assert (summary["mean_score"], summary["chance"], summary["baseline"]) == (None, None, None)
        assert list(iter_headline_rows(summary)) == [("PARTIAL RUN", f"{len(test_subjects)} of 6 subjects are scored")]


def test_regression_is_reported_in_label_units(tmp_path):
    arrays = make_dataset(class_count=4, effect_size=1)
    arrays["y"] = 500 + 2.5 * arrays["y"]
    run = prepare_run(tmp_path / "run", arrays, task="regression", **FIXED_PROTOCOL)
    run_worker(run)
    result = blocknas.report(run.path)
    summary = result.summary
    errors = result.predictions.label - result.predictions.predicted
    assert blocknas.audit(result).passed
    assert summary["mean_score"] == pytest.approx(errors.abs().mean(), abs=1e-3)
    assert summary["chance"] == 2.5
    assert summary["warnings"] == []
    assert "accuracy" not in result.methods.lower()
    assert "accuracy" not in str(list(iter_headline_rows(summary))).lower()


def test_dry_run_fit_count_is_upper_bound(tmp_path):
    for trial_count in (3, 6):
        run = prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": trial_count})
        upper_bound = int(re.match(r"At most (\d+) fits", describe_fit_count(run))[1])
        single_member_fit_count = len(run.blocks) * trial_count * 2 + len(run.subjects)
        assert single_member_fit_count < run_worker(run).resource_usage["fits"] <= upper_bound


def test_calibration_that_consumes_class_is_rejected_or_warned_about(tmp_path):
    arrays = make_dataset(windows_per_subject=12)
    arrays["y"] = np.arange(72) // 24  # four consecutive windows per subject and class
    settings = FIXED_PROTOCOL | {"protocol.adapt": 4, "search.families": "bands"}
    with pytest.raises(blocknas.BlocknasError, match="adapt = 4 takes every window of class 0"):
        prepare_run(tmp_path / "rejected", arrays, **settings)

    arrays["y"][-1] = 0
    run = prepare_run(tmp_path / "run", arrays, **settings)
    run_worker(run)
    result = blocknas.report(run.path)
    expected_warning = "In 5 of 6 subjects, calibration (protocol.adapt = 4) took every window of class 0"
    assert expected_warning in result.summary["warnings"][-1]
    assert expected_warning in result.methods
