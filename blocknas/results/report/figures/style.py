"""The colours, sizes and axis formats of all figures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from blocknas.metrics import get_metric

HELD_OUT_COLOR = "#1f5fa8"
INNER_COLOR = "#c77700"
MUTED_COLOR = "#8a929c"
COLUMN_WIDTH_INCHES = 3.5  # of a two-column journal
REFERENCE_LINE_STYLE: Any = {"color": MUTED_COLOR, "linestyle": "--", "linewidth": 0.8}
_MAX_LABEL_LENGTH = 20
_RC_PARAMS: Any = {
    "figure.autolayout": False,  # so that `set_layout_engine(None)` leaves no engine, whatever the user's settings
    "figure.constrained_layout.use": False,
    "font.size": 8,
    "text.parse_math": False,  # a subject id or class name may contain dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "blocknas",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.2,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_figure(figure: Figure, *formats: str) -> Iterator[bytes]:
    """Lay out `figure` once, and yield its content in each of `formats`."""
    layout_engine = figure.get_layout_engine()
    if layout_engine:
        layout_engine.execute(figure)
        figure.set_layout_engine(None)  # with any engine, even "none", `savefig` draws the figure twice
    for file_format in formats:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format)
        yield buffer.getvalue()


def create_figure(height_inches: float = 2.7) -> Figure:
    return Figure((COLUMN_WIDTH_INCHES, height_inches), layout="tight")


def truncate_label(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    if len(printable) <= _MAX_LABEL_LENGTH:
        return printable
    return printable[: _MAX_LABEL_LENGTH - 1] + "…"


def format_score_axis(axis: Axis, label: str, metric: str = "accuracy") -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if get_metric(metric).is_percentage:
        axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 2):g}%"))
    axis.set_label_text(label)


def add_top_legend(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, columnspacing=1, handlelength=1.4)
