"""The rows of `subjects.csv` and `predictions.csv`, each with the header first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blocknas.results.statistics.scores import HeldOutScores
from blocknas.results.subject_result import SubjectResult
from blocknas.results.window_origins import read_origin_columns
from blocknas.storage.run_directory import RunDirectory

Row = list[Any]


def _iter_table(run: RunDirectory, header: Row, rows: list[Row]) -> Iterator[Row]:
    """Add the column `adapt` if the run uses `protocol.adapt`, since a table may be shared without the report."""
    if run.config.has_adaptation:
        header = [*header, "adapt"]
        rows = [[*row, run.config.protocol.adapt] for row in rows]
    yield header
    yield from rows


def iter_subject_rows(
    run: RunDirectory,
    subject_results: Sequence[SubjectResult],
    scores: HeldOutScores,
    baseline_scores: HeldOutScores | None,
    majority_votes: Mapping[str, list[str]],
) -> Iterator[Row]:
    """Yield one row per subject. The row of an unscored subject has only its id and block."""
    metric = run.config.resolved_recipe.metric
    header = ["subject", "block", *scores.metrics, "windows", "parameters"]
    if baseline_scores:
        header.append(f"baseline_{metric}")
    if majority_votes:
        header += ["label", "vote"]

    result_by_subject = {result.subject: result for result in subject_results}
    block_by_subject = {subject: block.id for block in run.blocks for subject in block.test_subjects}
    rows = []
    for subject in run.subjects:
        row: Row = [subject, block_by_subject[subject]]
        result = result_by_subject.get(subject)
        if result:
            row += scores.metrics_by_subject[subject].values()
            row += [len(result.labels), result.parameter_count]
            if baseline_scores:
                row.append(baseline_scores.metrics_by_subject[subject][metric])
            row += majority_votes.get(subject, [])
        rows.append(row + [None] * (len(header) - len(row)))
    yield from _iter_table(run, header, rows)


def _iter_prediction_cells(result: SubjectResult, classes: list[str]) -> Iterator[Row]:
    """Yield each window's label, prediction and, in a classification, probabilities."""
    # `astype(str)` gives the shortest text that parses back to the same float32.
    probability_rows = result.probabilities.astype(np.float32).astype(str).tolist()
    predicted_indices = result.probabilities.argmax(1).tolist()
    for label, predicted, probabilities in zip(
        result.labels.tolist(), predicted_indices, probability_rows, strict=True
    ):
        if classes:
            yield [classes[label], classes[predicted], *probabilities]
        else:
            yield [label, float(probabilities[0])]


def iter_prediction_rows(run: RunDirectory, subject_results: Sequence[SubjectResult]) -> Iterator[Row]:
    """Yield one row per scored window, ordered by window index."""
    classes = run.data_info.classes
    origin_columns, origin_by_window = read_origin_columns(run)
    header = ["subject", "window", "label", "predicted", *(f"p_{label}" for label in classes), *origin_columns]
    rows = []
    for result in subject_results:
        for index, cells in zip(result.window_indices.tolist(), _iter_prediction_cells(result, classes), strict=True):
            rows.append([result.subject, index, *cells, *origin_by_window.get(index, ())])
    rows.sort(key=lambda row: row[1])
    yield from _iter_table(run, header, rows)
