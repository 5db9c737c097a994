"""Renders `report.html` and the files in `paper/`: the figures as PDF, LaTeX and CSV tables and a methods paragraph."""

import base64
from collections.abc import Callable, Iterator
from typing import Any

import jinja2

from blocknas.data.options import ImportOptions
from blocknas.errors import escape_control_characters, format_list
from blocknas.metrics import get_metric
from blocknas.results import formatting
from blocknas.results.architectures import group_architectures, iter_layer_rows
from blocknas.results.audit.checks import AuditResult
from blocknas.results.report import figures, summary_text
from blocknas.results.run_results import RunResults
from blocknas.storage.data_info import DataInfo

# Table 1 of Hihn and Schwenker (2026): method, fusion, LOSO accuracy in %, standard deviation.
BIOVID_PUBLISHED_RESULTS = [
    ("Farmani et al. (2025)", "late", 87.52, 11.0),
    ("Thiam et al. (2025)", "late", 85.32, 13.7),
    ("Jiang et al. (2024)", "late", 84.58, 13.3),
    ("Thiam et al. (2019)", "late", 84.40, 14.4),
    ("Steur and Schwenker (2025)", "late", 84.22, 13.2),
    ("Thiam et al. (2021)", "late", 84.20, 13.7),
    ("Hihn and Schwenker (2026)", "early", 83.39, 14.4),
    ("Thiam et al. (2019)", "early", 82.79, 15.2),
    ("Kächele et al. (2015)", "early", 78.9, None),
    ("Werner et al. (2014)", "early", 77.8, None),
    ("Werner et al. (2016)", "early", 72.4, None),
]


def _escape_expression(value: object) -> object:
    """Escape control characters in a template expression. Other values are unchanged, so `Markup` keeps its type."""
    escaped = escape_control_characters(str(value))
    return value if escaped == str(value) else escaped


_TEMPLATE_FILTERS: dict[str, Callable[..., Any]] = {
    "format_percent": formatting.format_percent,
    "format_score": formatting.format_score,
    "format_interval": formatting.format_interval,
    "format_difference": formatting.format_difference,
    "format_difference_interval": formatting.format_difference_interval,
    "format_p_value": formatting.format_p_value,
    "get_metric": get_metric,
    "uncapitalize_title": formatting.uncapitalize_title,
    "format_duration": formatting.format_duration,
    "format_count_range": formatting.format_count_range,
    "format_shape": formatting.format_shape,
    "escape_latex": formatting.escape_latex,
    "format_markdown_code": formatting.format_markdown_code,
    "format_list": format_list,
    "format_count": "{:,}".format,
}


def render_template(template_name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("blocknas.results.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        finalize=_escape_expression,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= _TEMPLATE_FILTERS
    return environment.get_template(template_name).render(variables, summary_text=summary_text)


def _is_biovid_t0_t4(data_info: DataInfo) -> bool:
    return data_info.layout.startswith("biovid") and data_info.class_names == ["T0", "T4"]


def _get_figure_caveats(results: RunResults) -> list[str]:
    caveats = []
    if results.missing_subjects:
        caveats.append("PARTIAL RUN")
    if results.run.data_info.is_simulated:
        caveats.append("simulated data")
    if results.run.config.has_adaptation:
        caveats.append("adapted")
    return caveats


def iter_figures(results: RunResults) -> Iterator[tuple[str, figures.Figure]]:
    """Yield the name and figure of each plot, with the run's caveats. Call this inside `figures.use_report_style`."""
    caveats = _get_figure_caveats(results)
    for name, plot in figures.get_available_plots(results).items():
        figure = plot(results)
        if caveats:
            figure.text(0.005, 0.005, ", ".join(caveats), color="#b3261e", fontsize=7, va="bottom")
        yield name, figure


def _get_enabled_hyperparameters(results: RunResults) -> set[str]:
    """Return the hyperparameters that are true or nonzero in any member, without their family prefix."""
    names = set()
    for member in results.members:
        for name, value in member.params.items():
            if value:
                names.add(name.rpartition(".")[2])
    return names


def _render_architecture_files(results: RunResults, variables: dict[str, Any]) -> dict[str, str]:
    """Return the layer tables of the run's selections, and of each size budget's in files named after its limit."""
    selections_by_limit = {None: results.selections} | {
        budget.max_parameters: budget.selections for budget in results.budgets
    }
    contents = {}
    for max_parameters, selections in selections_by_limit.items():
        architectures = group_architectures(selections)
        if architectures:
            stem = "paper/architectures" if max_parameters is None else f"paper/architectures-{max_parameters}"
            contents[f"{stem}.csv"] = formatting.format_csv(iter_layer_rows(selections))
            contents[f"{stem}.tex"] = render_template(
                "architectures.tex", **variables, architectures=architectures, max_parameters=max_parameters
            )
    return contents


def render_report_files(results: RunResults, audit: AuditResult) -> dict[str, str | bytes]:
    """Return the content of each file, by its path relative to the run directory."""
    run = results.run
    contents: dict[str, str | bytes] = {}
    encoded_figures = {}
    with figures.use_report_style():
        for name, figure in iter_figures(results):
            svg, pdf = figures.render_figure(figure, "svg", "pdf")
            encoded_figures[name] = base64.b64encode(svg).decode()
            contents[f"paper/{name}.pdf"] = pdf

    variables = {
        "run": run,
        "config": run.config,
        "data": run.data_info,
        "results": results,
        "summary": results.summary,
    }
    methods = render_template(
        "methods.txt",
        **variables,
        options=ImportOptions.model_validate(run.data_info.import_options),
        enabled_hyperparameters=_get_enabled_hyperparameters(results),
    )
    methods = " ".join(methods.split())
    contents["paper/methods.txt"] = methods + "\n"
    contents["paper/table.tex"] = render_template("table.tex", **variables)
    contents |= _render_architecture_files(results, variables)
    contents[run.report_file.name] = render_template(
        "report.html",
        **variables,
        audit=audit,
        architectures=group_architectures(results.selections),
        encoded_figures=encoded_figures,
        methods=methods,
        published_results=BIOVID_PUBLISHED_RESULTS if _is_biovid_t0_t4(run.data_info) else [],
    )
    return contents
