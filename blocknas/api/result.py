"""The result class that `run`, `report` and the analyses return."""

import base64
import math
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas.analyses.registry import summarize_analyses
from blocknas.errors import BlocknasError, escape_control_characters
from blocknas.results.audit.validity import get_stale_warning, get_validity
from blocknas.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


PathLike = str | Path
_NOTEBOOK_FIGURE_COUNT = 2


def _render_png(figure: "Figure") -> bytes:
    from blocknas.results.report.figures import render_figure, use_report_style

    with use_report_style():
        return next(render_figure(figure, "png"))


@dataclass(frozen=True)
class Result:
    """The scores, tables and figures of a run.

    A result is accepted wherever the path of its run directory is, and a notebook displays its scores and figures.
    `blocknas.report(directory)` returns the result of an earlier run, or of one from a cluster.

    Parameters
    ----------
    path : Path
        The run directory.
    summary : dict
        The content of `summary.json`.
    """

    path: Path
    summary: dict[str, Any]

    @property
    def mean_score(self) -> float:
        """The held-out score in the run's metric, averaged over subjects.

        It is a fraction for classification metrics such as the accuracy, and in the labels' unit for an error.
        """
        return self._get_score("mean_score")

    @property
    def mean_accuracy(self) -> float:
        """The held-out accuracy from 0 to 1, averaged over subjects."""
        return self._get_score("mean_accuracy")

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper bound of the 95% confidence interval of `mean_score`, in the same unit."""
        get_validity(self.summary).require_valid(self.path)
        if self.summary["interval"] is None:
            raise BlocknasError(f"This run has no interval: only one subject defines its {self.summary['metric']}.")
        low, high = self.summary["interval"]
        return low, high

    @property
    def scores(self) -> "pd.DataFrame":
        """One row per metric, with its `score`, the 95% interval from `low` to `high`, and its `chance` level.

        `mean` and `sd` are over the `n` subjects that define the metric. The columns `subject_*` and `block_*` are
        uncorrected t intervals, whose coverage is below 95%.
        """
        import pandas as pd

        metrics = self.checked_summary()["metrics"]
        rows = {}
        for name, metric in metrics.items():
            low, high = metric["interval"] or (None, None)
            row = {"score": metric["score"], "low": low, "high": high}
            row |= {key: metric[key] for key in ("chance", "mean", "sd", "pooled")}
            for unit in ("subject", "block"):
                row[f"{unit}_low"], row[f"{unit}_high"] = metric[f"{unit}_interval"] or (None, None)
            rows[name] = row
        table = pd.DataFrame.from_dict(rows, orient="index", dtype=float)
        return table.assign(n=[metric["n"] for metric in metrics.values()])

    @property
    def subjects(self) -> "pd.DataFrame":
        """One row per subject, as in `subjects.csv`."""
        return self._read_table("subjects.csv", ["subject", "label", "vote"])

    @property
    def predictions(self) -> "pd.DataFrame":
        """One row per window, predicted while its subject was held out, as in `predictions.csv`."""
        text_columns = ["subject"]
        if not RunDirectory(self.path).data_info.is_regression:
            text_columns += ["label", "predicted"]
        return self._read_table("predictions.csv", text_columns)

    @property
    def members(self) -> "pd.DataFrame":
        """One row per model that a block's search selected."""
        import pandas as pd

        rows = []
        for block in self.checked_summary()["blocks"]:
            rows += [{"block": block["block"], **member} for member in block["members"]]
        return pd.DataFrame(rows)

    @property
    def trials(self) -> "pd.DataFrame":
        """One row per trial. Its `inner_score` was used for model selection, and is not a test score."""
        import pandas as pd

        rows = []
        for block in RunDirectory(self.path).blocks:
            for trial in block.read_trials():
                fields = trial.model_dump(include={"trial", "family", "state", "parameters", "macs", "params", "note"})
                inner_score = trial.scores[-1] if trial.scores else math.nan
                rows.append({"block": block.id, **fields, "inner_score": inner_score})
        return pd.DataFrame(rows)

    @property
    def figures(self) -> "dict[str, Figure]":
        """The report's matplotlib figures by name. Each access draws new ones, so they can be modified and saved."""
        return self._draw_figures(max_count=None)

    @property
    def methods(self) -> str:
        """A paragraph for the methods section of a paper."""
        self.checked_summary()
        return (self.path / "paper" / "methods.txt").read_text("utf-8")

    def predict(self, data: Any, progress: bool = True, **options: Any) -> "pd.DataFrame":
        """Apply the run's model to new data. The first call deploys the model, without the ONNX export.

        Parameters
        ----------
        data : str | Path | array-like | mne.Epochs | mne.io.Raw
            The data, as for `blocknas.predict`. An array has the shape (n_windows, n_channels, n_times).
        progress : bool, default=True
            Show a progress bar during the deployment.
        **options
            The keyword arguments of `blocknas.predict`.

        Returns
        -------
        predictions : pandas.DataFrame
            One row per window, as from `blocknas.predict`.
        """
        import blocknas

        model_directory = RunDirectory(self.path).model_directory
        if not model_directory.exists() or get_stale_warning(model_directory):
            from blocknas.launch.local.in_process import deploy_without_onnx
            from blocknas.launch.local.recovery import repair_finished_run
            from blocknas.launch.prepare import make_deployment_config

            summary = self.checked_summary()
            seconds_per_block = summary["compute"]["search_seconds"] / len(summary["blocks"])
            config = make_deployment_config(self.path, {})
            repair_finished_run(config, None, progress)
            deploy_without_onnx(config, seconds_per_block, progress)
        return blocknas.predict(model_directory, data, **options)

    def checked_summary(self) -> dict[str, Any]:
        """Return `summary`, unless the run has failed its audit.

        Returns
        -------
        summary : dict
            The summary of a valid or a partial run.

        Raises
        ------
        BlocknasError
            If the audit has failed.
        """
        if self._has_failed_audit():
            get_validity(self.summary).require_valid(self.path)
        return self.summary

    def _has_failed_audit(self) -> bool:
        return get_validity(self.summary).state == "unsound"

    def _get_score(self, key: str) -> float:
        get_validity(self.summary).require_valid(self.path)
        if self.summary.get(key) is None:
            raise BlocknasError(f"This run has no {key}. Its metric is {self.summary['metric']}: see `mean_score`.")
        return float(self.summary[key])

    def _read_table(self, filename: str, text_columns: list[str]) -> "pd.DataFrame":
        import pandas as pd

        from blocknas.results.formatting import unescape_csv_cell

        self.checked_summary()
        converters = dict.fromkeys(text_columns, unescape_csv_cell)
        return pd.read_csv(self.path / filename, converters=converters, keep_default_na=False, na_values=[""])

    def _draw_figures(self, max_count: int | None) -> "dict[str, Figure]":
        from blocknas.results.report.figures import use_report_style
        from blocknas.results.report.writer import iter_figures
        from blocknas.results.run_results import RunResults

        self.checked_summary()
        with use_report_style():
            results = RunResults(RunDirectory(self.path), summarize_analyses)
            figures = dict(islice(iter_figures(results), max_count))
        # IPython registers its own formatter for figures only after pyplot has created one.
        for figure in figures.values():
            vars(figure)["_repr_png_"] = partial(_render_png, figure)
        return figures

    def _list_caveats(self) -> list[str]:
        """List the caveats that must accompany the score."""
        config = RunDirectory(self.path).config
        caveats = []
        if not self.summary["complete"]:
            caveats.append("PARTIAL RUN")
        if self.summary["data"]["simulated"]:
            caveats.append("simulated data")
        if config.has_adaptation:
            caveats.append(config.adaptation_description)
        return [*caveats, *self.summary["warnings"]]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if self._has_failed_audit():
            return f"<Result of {self.path}: it fails its audit>"
        details = [f"{self.summary['subjects']} subjects", *self._list_caveats()]
        if self.summary["complete"]:
            details.insert(0, f"{self.summary['metric']} {self.mean_score:.4g}")
        return escape_control_characters(f"<Result of {self.path}: {', '.join(details)}>")

    def _repr_html_(self) -> str | None:
        from blocknas.results.progress import describe_run
        from blocknas.results.report.summary_text import iter_headline_rows
        from blocknas.results.report.writer import render_template

        if self._has_failed_audit():
            return None
        run = RunDirectory(self.path)
        figures = self._draw_figures(_NOTEBOOK_FIGURE_COUNT)
        images = {name: base64.b64encode(_render_png(figure)).decode() for name, figure in figures.items()}
        rows = [("Run", describe_run(run)), *iter_headline_rows(self.summary), ("Report", run.report_file)]
        return render_template("notebook.html", rows=rows, pictures=images)
