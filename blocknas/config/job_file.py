"""Reading a job from its TOML file and from `key=value` overrides."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from blocknas.config.section import SettingsSection
from blocknas.config.settings import ExperimentConfig, flatten_settings
from blocknas.errors import BlocknasError

# Keys whose values stay text. TOML would parse the subject id 1e3 as a number, and 12:00:00 as a time of day.
_TEXT_KEYS = (
    "data",
    "out",
    "classes",
    "channels",
    "exclude_channels",
    "exclude_subjects",
    "cluster.time",
    "cluster.cpu.time",
)
_MAX_DEPTH = 16  # of tables, arrays and dotted keys; a valid job needs fewer than 8
_REVISION_REMOVED_MESSAGE = (
    "The job key revision was removed: delete it from the job. An existing run resumes with the recipe in its "
    "run.json. To start a new run with an earlier recipe, use blocknas 0.4.0."
)


def _make_nesting_error(source_name: object) -> BlocknasError:
    return BlocknasError(f"{source_name} is nested more than {_MAX_DEPTH} levels deep, which no job key allows.")


def _check_depth(value: object, source_name: object, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise _make_nesting_error(source_name)
    if isinstance(value, Mapping):
        for key, item in value.items():
            _check_depth(item, source_name, depth + 1 + str(key).count("."))
    elif isinstance(value, list | tuple):
        for item in value:
            _check_depth(item, source_name, depth + 1)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings. A value is TOML, or else a bare string."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise BlocknasError(f"--set takes key=value, not {assignment!r}.")
        try:
            overrides[key] = _parse_value(text, as_text=key in _TEXT_KEYS)
        except RecursionError:
            raise _make_nesting_error(f"The value of --set {key}") from None
    return overrides


def _parse_value(text: str, as_text: bool) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:  # invalid TOML, or an integer of too many digits
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip(), as_text) for item in text[1:-1].split(",")]
        return text
    return text if as_text and not isinstance(value, str | list | dict) else value


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise _make_nesting_error(path) from None
    except ValueError as error:
        advice = " A data file goes after --data." if path.suffix.lower() in (".npz", ".mat") else ""
        raise BlocknasError(f"{path} is not TOML in UTF-8: {error}.{advice}") from None
    _check_depth(tree, path)
    return tree


def make_config(*layers: Mapping[str, Any]) -> ExperimentConfig:
    """Merge nested or dotted settings; later layers override earlier ones. Resolve paths from the working directory."""
    tree: dict[str, Any] = {}
    for layer in layers:
        _check_depth(layer, "A setting")
        for key, value in flatten_settings(layer):
            _set_dotted_key(tree, key, value)
    config = validate_settings(ExperimentConfig, tree)
    space = config.search.space
    if space:
        space = str(_resolve_path(Path(space)))
    return config.model_copy(
        update={
            "data": _resolve_path(config.data),
            "out": _resolve_path(config.out),
            "search": config.search.model_copy(update={"space": space}),
            "cluster": config.cluster.model_copy(update={"image": _resolve_path(config.cluster.image)}),
        }
    )


def _resolve_path(path: Path | None) -> Path | None:
    return None if path is None else path.expanduser().resolve()


def _split_dotted_key(key: str) -> list[str]:
    """Do not split the name of a user's hyperparameter or class, which may contain dots."""
    if key.startswith("model.params."):
        return key.split(".", 2)
    if key.startswith("classes."):
        return key.split(".", 1)
    return key.split(".")


def _set_dotted_key(tree: dict[str, Any], key: str, value: Any) -> None:
    *table_names, name = _split_dotted_key(key)
    for table_name in table_names:
        if not isinstance(tree.get(table_name), dict):
            tree[table_name] = {}
        tree = tree[table_name]
    tree[name] = value


def validate_settings[S: SettingsSection](section_type: type[S], values: Mapping[str, Any]) -> S:
    try:
        return section_type.model_validate(values)
    except ValidationError as error:
        known_keys = [key for key, _ in flatten_settings(section_type().model_dump())]
        messages = [_format_validation_error(details, known_keys) for details in error.errors()]
        raise BlocknasError("\n".join(messages)) from None


def _format_validation_error(details: Mapping[str, Any], known_keys: list[str]) -> str:
    key = ".".join(map(str, details["loc"]))
    message: str = details["msg"]
    if not key:
        return message.removeprefix("Value error, ") + "."
    if key == "revision":
        return _REVISION_REMOVED_MESSAGE
    if details["type"] == "extra_forbidden":
        return _format_unknown_key(key, details["input"], known_keys)
    return f"{key}: {message}, not {details['input']!r}."


def _format_unknown_key(key: str, value: object, known_keys: list[str]) -> str:
    if isinstance(value, Mapping):  # an unknown table: report its first key
        key, _ = next(flatten_settings(value, f"{key}."), (key, None))
    suggestions = [known_key for known_key in known_keys if known_key.endswith(f".{key}")]
    if not suggestions:
        suggestions = difflib.get_close_matches(key, known_keys, 1)
    if not suggestions:
        return f"Unknown key {key}."
    return f"Unknown key {key}. Did you mean {suggestions[0]}?"
