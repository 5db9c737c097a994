"""Formatting of numbers for display, and escaping of users' text for CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from blocknas.errors import escape_control_characters
from blocknas.metrics import get_metric

_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "\n": " ",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def format_percent(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:.1f}%"


def format_score(value: float | None, metric: str) -> str:
    return "–" if value is None else format(value, get_metric(metric).format_spec)


def _clip_interval(interval: Sequence[float], min_value: float, max_value: float) -> list[float]:
    return [min(max(bound, min_value), max_value) for bound in interval]


def format_interval(interval: Sequence[float] | None, metric: str) -> str:
    """Format the interval of a score, clipped to the range of `metric`."""
    if not interval:
        return "–"
    definition = get_metric(metric)
    bounds = _clip_interval(interval, definition.min_value, definition.max_value)
    return " to ".join(format_score(bound, metric).removesuffix("%") for bound in bounds)


def format_difference(difference: float, metric: str) -> str:
    return format(difference, "+" + get_metric(metric).format_spec).replace("%", " points")


def format_difference_interval(interval: Sequence[float] | None, metric: str) -> str:
    """Format the interval of a difference, clipped to the largest difference that `metric` allows."""
    if not interval:
        return "–"
    definition = get_metric(metric)
    max_difference = definition.max_value - definition.min_value
    bounds = _clip_interval(interval, -max_difference, max_difference)
    return " to ".join(format_difference(bound, metric).removesuffix(" points") for bound in bounds)


def format_p_value(p_value: float) -> str:
    return "p < 0.0001" if p_value < 1e-4 else f"p = {p_value:.2g}"


def uncapitalize_title(title: str) -> str:
    """Lowercase the first letter, unless `title` is an acronym."""
    return title if title.isupper() else title[0].lower() + title[1:]


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_count_range(counts: Sequence[int]) -> str:
    if not counts:
        return "–"
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def escape_csv_cell(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    if _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text):
        return "'" + text
    return text


def unescape_csv_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_PATTERN.match(cell) else cell


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        writer.writerow([escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row])
    return buffer.getvalue()


def format_markdown_code(text: str) -> str:
    """Return `text` as a code span that is safe inside a Markdown table."""
    text = re.sub(r"`+", "`", text)
    text = re.sub(r"\s", " ", text)
    text = text.replace("|", r"\|")
    return f"`` {text} ``"


def escape_latex(text: object) -> str:
    return escape_control_characters(str(text)).translate(str.maketrans(_LATEX_ESCAPES))
