"""MkDocs hooks that add the README as the home page, and reference pages generated from the code."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer
from mkdocs.structure.files import File, Files

import blocknas
from blocknas.cli.app import app
from blocknas.config.section import SettingsSection
from blocknas.config.settings import ExperimentConfig

PROJECT_ROOT = Path(__file__).parents[1]
_TYPE_NAMES = {"array": "list", "object": "table", "string": "text"}
_BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "&lt;"}


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    table = ""
    for row in [header, ["---"] * len(header), *rows]:
        single_line_cells = [" ".join(cell.split()) for cell in row]
        table += f"| {' | '.join(single_line_cells)} |\n"
    return table


def _escape_markdown(text: str | None) -> str:
    return (text or "").replace("<", "&lt;").replace("|", r"\|").replace("*", r"\*").replace("[", r"\[")


def _format_parameter_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.default is None or parameter.default is False:
        return ""
    return f"`{parameter.default}`"


def render_commands_page() -> str:
    page = "# Commands\n\n`blocknas COMMAND --help` prints the same.\n"
    for name, command in typer.main.get_command(app).commands.items():
        arguments = []
        rows = []
        for parameter in command.params:
            if parameter.opts[0].startswith("-"):
                label = parameter.opts[0]
            else:
                label = parameter.metavar or parameter.name.upper()
                arguments.append(label)
            rows.append([f"`{label}`", _format_parameter_default(parameter), _escape_markdown(parameter.help)])
        usage = " ".join(["blocknas", name, *arguments, "[OPTIONS]"])
        table = _format_table(["", "Default", "Meaning"], rows)
        page += f"\n## {name}\n\n{_escape_markdown(command.help)}\n\n    {usage}\n\n{table}"
    return page


def _read_field_docstrings(section: type[SettingsSection]) -> dict[str, str]:
    """Return the docstring of each field of `section`, including inherited fields, by field name."""
    docstrings = {}
    for section_class in reversed(section.__mro__[: section.__mro__.index(SettingsSection)]):
        class_definition = ast.parse(inspect.getsource(section_class)).body[0]
        for statement, next_statement in pairwise(class_definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
                docstrings[statement.target.id] = next_statement.value.value
    return docstrings


def _describe_type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        alternatives = [_describe_type(option) for option in schema["anyOf"] if option.get("type") != "null"]
        return " or ".join(dict.fromkeys(alternatives))
    if "enum" in schema:
        return ", ".join(f"`{json.dumps(value)}`" for value in schema["enum"])
    json_type = schema.get("type", "object")
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUND_SIGNS.items() if key in schema]
    return ", ".join([_TYPE_NAMES.get(json_type, json_type), *bounds])


def _iter_job_key_rows(section: type[SettingsSection], prefix: str = "") -> Iterator[list[str]]:
    """Yield the name, type, default and docstring of each job key in `section`."""
    docstrings = _read_field_docstrings(section)
    schemas = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        if isinstance(field.default, SettingsSection):
            yield from _iter_job_key_rows(type(field.default), f"{prefix}{name}.")
        else:
            default = "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
            yield [f"`{prefix}{name}`", _describe_type(schemas[name]), default, docstrings.get(name, "")]


def render_job_keys_page() -> str:
    introduction = (
        "# Job keys\n\n[The job file](../job-file.md) says more about each key, and about empty defaults.\n\n"
    )
    rows = list(_iter_job_key_rows(ExperimentConfig))
    return introduction + _format_table(["Key", "Type", "Default", "Meaning"], rows)


def render_python_page() -> str:
    page = "# Python interface\n\nEach name is exported by the top-level package, as in `blocknas.run`.\n\n"
    for name in blocknas.__all__:
        exported_object = getattr(blocknas, name)
        page += f"::: {exported_object.__module__}.{exported_object.__name__}\n\n"
    return page


def _read_root_page(filename: str) -> str:
    """Read a Markdown file in the project root, and make its links relative to `docs/`."""
    markdown = (PROJECT_ROOT / filename).read_text("utf-8")
    return markdown.replace("](docs/", "](").replace("](CHANGELOG.md", "](changes.md")


def on_files(files: Files, config: Any) -> Files:
    pages = {
        "index.md": _read_root_page("README.md"),
        "changes.md": _read_root_page("CHANGELOG.md"),
        "reference/commands.md": render_commands_page(),
        "reference/job-keys.md": render_job_keys_page(),
        "reference/python.md": render_python_page(),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../README.md", "](index.md").replace("](../CHANGELOG.md", "](changes.md")
