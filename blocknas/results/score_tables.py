"""A table of another tool's scores with one row per subject, from a file or a DataFrame."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from blocknas.data.source import find_name_index
from blocknas.data.tables import read_table
from blocknas.data.tables.table import Table
from blocknas.errors import BlocknasError, format_list
from blocknas.metrics import get_metric
from blocknas.results.formatting import unescape_csv_cell


def _resolve_subject_id(cell: str, run_subjects: Sequence[str]) -> str:
    """Return the run's id for the subject in `cell`, or `cell` itself if there is no unique match."""
    index = find_name_index(cell, run_subjects)
    if index is not None:
        return run_subjects[index]
    # Spreadsheets and pandas turn the id 007 into 7 or 7.0.
    match = re.fullmatch(r"(\d+)(\.0)?", cell)
    if match is None:
        return cell
    candidates = [subject for subject in run_subjects if subject.isdecimal() and int(subject) == int(match[1])]
    return candidates[0] if len(candidates) == 1 else cell


def _convert_to_snake_case(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


class ScoreTable:
    def __init__(self, table: Table) -> None:
        self.name = str(table.path)
        self.columns = table.column_names
        self._table = table
        self._column_by_metric = {_convert_to_snake_case(column): column for column in self.columns}

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(read_table(path, "subject"))

    @classmethod
    def from_dataframe(cls, frame: Any, name: str) -> Self:
        """Read a DataFrame or Series that has the subject ids in a column `subject` or as its index."""
        if not hasattr(frame, "reset_index"):
            raise BlocknasError(f"compare takes runs, CSV files and DataFrames, not a {type(frame).__name__}.")
        column_names = [str(column) for column in getattr(frame, "columns", [])]
        if find_name_index("subject", column_names) is None:
            if frame.index.name is None and frame.index.tolist() == list(range(len(frame))):
                raise BlocknasError(f"{name} needs a column `subject`, or the subjects as its index.")
            frame = frame.rename_axis("subject").reset_index()
        text_columns = {}
        for column_name, column in frame.items():
            cells = zip(column, column.isna(), strict=True)
            text_columns[str(column_name)] = ["" if is_missing else str(cell) for cell, is_missing in cells]
        return cls(Table(Path(name), pa.table(text_columns)))

    def has_metric(self, metric: str) -> bool:
        return metric in self._column_by_metric

    def get_subject_scores(self, metric: str, run_subjects: Sequence[str]) -> dict[str, float]:
        """Return the scores of the rows that have one. Percentages are converted to fractions."""
        cells, codes = self._table.factorize_column(self._table.require_column("subject"))
        subjects = [_resolve_subject_id(unescape_csv_cell(cells[code]), run_subjects) for code in codes]
        duplicates = [subject for subject, count in Counter(subjects).items() if count > 1]
        if duplicates:
            raise BlocknasError(f"{self.name} lists {format_list(duplicates)} more than once.")

        values, is_percentage = self._table.parse_percentages(self._column_by_metric[metric])
        rows = zip(subjects, values.tolist(), strict=True)
        scores = {subject: score for subject, score in rows if not math.isnan(score)}
        definition = get_metric(metric)
        if definition.max_value != 1:
            return scores
        min_percentage = 100 * definition.min_value
        out_of_range = [subject for subject, score in scores.items() if not min_percentage <= score <= 100]
        if out_of_range:
            raise BlocknasError(
                f"{self.name}: the {metric} of {format_list(out_of_range)} is outside {min_percentage} to 100%."
            )
        magnitudes = [abs(score) for score in scores.values()]
        if not is_percentage and max(magnitudes, default=0) > 1:
            if statistics.median(magnitudes) <= 1:
                raise BlocknasError(
                    f"{self.name} mixes values of {metric} up to 1 with larger ones. Use only fractions or only "
                    "percentages."
                )
            is_percentage = True
        divisor = 100 if is_percentage else 1
        return {subject: score / divisor for subject, score in scores.items()}
