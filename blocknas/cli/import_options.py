"""The command-line form of `ImportOptions`, which `import` and `predict` share."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Command = Callable[..., None]


def _define_option(name: str, value_type: Any, help_text: str, metavar: str | None = None) -> inspect.Parameter:
    # With an explicit flag, Typer adds no `--no-...` form to a boolean option.
    option = Option(f"--{name.replace('_', '-')}", help=help_text, metavar=metavar)
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_IMPORT_OPTIONS = (
    _define_option("subject", str, "The column or array of subject ids; `none` for directory or file names."),
    _define_option("pattern", str, "Path pattern with {subject}, {session}, {label}, {sensor} and the wildcard *."),
    _define_option("ids", str, "How to treat similar subject ids: `merge` them, or keep them `exact`."),
    _define_option("same", list[str], "Merge two ids into one subject: 202=201.", "A=B"),
    _define_option("allow_shared", bool, "Accept signal segments that occur in several subjects."),
    _define_option("label", str, "The labels' column or array. PainMonit: heater or covas. WFDB: rhythm."),
    _define_option("events", Path, "A table of onset and duration in seconds, label, and subject or file; or EDF+."),
    _define_option("labels", Path, "A table with one label per subject."),
    _define_option("annotator", str, "The extension of WFDB annotation files, if not atr."),
    _define_option("trigger", str, "The channel whose codes are the events, or `none` for annotations only."),
    _define_option("ignore", list[str], "Labels to exclude, comma-separated or repeated.", "A,B"),
    _define_option("rename", list[str], "Rename labels: 1=rest,2=task.", "OLD=NEW"),
    _define_option("window", str, "Window length: samples (200) or a duration (2s, 500ms)."),
    _define_option("stride", str, "Distance between the starts of two windows; by default the window length."),
    _define_option("offset", float, "Seconds from an event to the start of its window; may be negative."),
    _define_option("per_event", bool, "Extract one window per event, regardless of its duration."),
    _define_option("channels", str, "Comma-separated: the channels to read, or names for an array's channels."),
    _define_option("exclude", list[str], "Channels to exclude.", "A,B"),
    _define_option("scale", list[str], "Multiply all channels (1e6), or named ones (eda=1000).", "[NAME=]FACTOR"),
    _define_option("band", str, "Cutoff frequencies of a band-pass filter, in Hz; 0 disables a cutoff.", "LOW,HIGH"),
    _define_option("notch", str, "Remove line noise at these comma-separated frequencies.", "HZ"),
    _define_option("resample", float, "Resample every recording to this rate.", "HZ"),
    _define_option("centre", list[str], "Subtract each window's mean in these channels, or in `all`.", "A,B"),
    _define_option("drop_bad", bool, "Drop and count windows that contain NaN or are truncated."),
    _define_option("rate", float, "Sampling rate in Hz, if the files do not state it."),
    _define_option("time", str, "The timestamp column, or `none`."),
    _define_option("time_unit", str, "The unit of the timestamps: min, s, ms, us or ns."),
    _define_option("max_gap", float, "The largest step between timestamps that does not count as a gap."),
    _define_option("columns", str, "Column names for tables that have no header; _ skips a column."),
    _define_option("sensor", str, "The column that names each row's sensor, or `none`."),
    _define_option("decimal", str, "The decimal separator, . or , if it is ambiguous."),
    _define_option("axes", str, "channels-first or channels-last, if an array's shape is ambiguous."),
    _define_option("layout", str, "The format to read if a directory holds several, such as eeg or recordings."),
)


def add_import_options(excluded: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**options` with the import options in the signature that Typer reads."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [parameter for name, parameter in signature.parameters.items() if name != "options"]
        parameters += [parameter for parameter in _IMPORT_OPTIONS if parameter.name not in excluded]
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        return command

    return decorate


def join_repeated_options(options: dict[str, Any]) -> dict[str, Any]:
    """Join the values of each repeated option with commas, so that `--ignore a --ignore b` equals `--ignore a,b`."""
    repeated_options = {name: ",".join(value) or None for name, value in options.items() if isinstance(value, list)}
    return options | repeated_options
