"""Checks that `predictions.csv`, `subjects.csv` and `summary.json` match the records of the refits."""

import csv
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blocknas.errors import format_list
from blocknas.results.formatting import unescape_csv_cell
from blocknas.results.run_results import RunResults


def is_close(stored_value: object, expected: float, tolerance: float = 0) -> bool:
    """Whether `stored_value`, which may be text or None, is a number within `tolerance` of `expected`."""
    try:
        return math.isclose(float(str(stored_value)), expected, abs_tol=1e-9 + tolerance)
    except ValueError:
        return False


def _read_csv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return [list(map(unescape_csv_cell, row)) for row in csv.reader(file)]


def _recompute_subject_scores(prediction_rows: list[list[str]], is_regression: bool) -> dict[str, float]:
    """Return each subject's accuracy or mean absolute error, computed independently of `blocknas.metrics`."""
    window_scores = defaultdict(list)
    for subject, _, label, predicted, *_ in prediction_rows:
        if is_regression:
            window_scores[subject].append(abs(float(label) - float(predicted)))
        else:
            window_scores[subject].append(label == predicted)
    return {subject: statistics.fmean(scores) for subject, scores in window_scores.items()}


def _check_subjects_file(results: RunResults, expected_scores: dict[str, float]) -> Iterator[str]:
    column = "accuracy"
    tolerance = 0.0
    if results.run.data_info.is_regression:
        column = "mae"
        # `expected_scores` come from the rows of predictions.csv, which has the predicted values as float32.
        tolerance = 1e-6 * max(abs(result.probabilities).max() for result in results.subject_results)
    header, *rows = _read_csv(results.run.subjects_file) or [[]]
    records = [dict(zip(header, row, strict=False)) for row in rows]
    stored_scores = {record.get("subject"): record.get(column) for record in records}
    mismatched_subjects = [
        subject
        for subject, score in expected_scores.items()
        if not is_close(stored_scores.get(subject), score, tolerance)
    ]
    if mismatched_subjects:
        yield f"subjects.csv does not match the predictions for subject {format_list(mismatched_subjects)}."
    elif len(rows) != len(expected_scores):
        yield f"subjects.csv has {len(rows)} rows for {len(expected_scores)} subjects."


def _are_budget_scores_equal(stored_budgets: list[dict[str, Any]], expected_budgets: list[dict[str, Any]]) -> bool:
    stored_scores = {budget.get("max_parameters"): budget.get("mean_score") for budget in stored_budgets}
    return all(
        is_close(stored_scores.get(budget["max_parameters"]), budget["mean_score"])
        for budget in expected_budgets
        if budget["mean_score"] is not None
    )


def check_tables(results: RunResults, summary: dict[str, Any] | None) -> Iterator[str]:
    """Yield one message per violation."""
    run = results.run
    if results.missing_subjects:
        return  # the tables of a partial run are outdated as soon as another refit finishes
    if summary is None or not run.predictions_file.exists() or not run.subjects_file.exists():
        yield "The tables are missing. `blocknas report` writes them."
        return

    expected_rows = [list(map(str, row)) for row in results.iter_prediction_rows()]
    row_pairs = itertools.zip_longest(_read_csv(run.predictions_file), expected_rows)
    for line_number, (row, expected_row) in enumerate(row_pairs, 1):
        if row != expected_row:
            yield f"predictions.csv differs from the records of the refits at line {line_number}."
            break

    is_regression = run.data_info.is_regression
    expected_scores = _recompute_subject_scores(expected_rows[1:], is_regression)
    yield from _check_subjects_file(results, expected_scores)

    if not is_regression and not is_close(summary.get("mean_accuracy"), statistics.fmean(expected_scores.values())):
        yield "mean_accuracy in summary.json does not match the predictions."
    score = results.scores.get_overall_score(run.config.resolved_recipe.metric)
    # A summary of release 0.1.0 has no `mean_score`.
    if score is not None and "mean_score" in summary and not is_close(summary["mean_score"], score):
        yield "mean_score in summary.json does not match the predictions."
    if not _are_budget_scores_equal(summary.get("size_budgets") or [], results.budget_summaries):
        yield "size_budgets in summary.json does not match the predictions."
