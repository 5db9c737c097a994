"""One module per input format. To add a format, implement the two functions of `Reader` and list it in `FORMATS`."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Protocol, cast

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import DataSource
from blocknas.errors import BlocknasError

# Maps each value of `--layout`, which stores record, to the module of its reader.
# The first reader that recognises a path reads it, so specific formats precede general ones.
FORMATS = {
    "painmonit": "blocknas.data.readers.painmonit",
    "arrays": "blocknas.data.readers.arrays",
    "matlab": "blocknas.data.readers.matlab",
    "biovid": "blocknas.data.readers.biovid",
    "biovid-authors": "blocknas.data.readers.biovid_authors",
    "bids": "blocknas.data.readers.bids",
    "eeg": "blocknas.data.readers.eeg",
    "wfdb": "blocknas.data.readers.wfdb",
    "empatica": "blocknas.data.readers.empatica",
    "recordings": "blocknas.data.readers.recordings",
}


class Reader(Protocol):
    def find_datasets(self, path: Path) -> list[Path]:
        """Return the datasets of this format in a file or directory, without importing a large library."""

    def read_dataset(self, path: Path, options: ImportOptions) -> DataSource:
        """Read one dataset.

        Pass continuous recordings to `windowing.pipeline.create_windowed_source`, and data that is already windowed to
        `windowing.presegmented.preprocess_source`.
        """


def get_reader(layout: str) -> Reader:
    return cast(Reader, importlib.import_module(FORMATS[layout]))


def import_optional_dependency(module_name: str, extra: str, source_name: object) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise BlocknasError(
            f"Reading {source_name} needs {module_name}. Install it with: pip install 'blocknas[{extra}]'"
        ) from None


def report_truncation(file: Path, options: ImportOptions, import_log: ImportLog) -> None:
    if not options.drop_bad:
        raise BlocknasError(
            f"{file} is truncated: its data is cut short. Download it again, or read the intact part with --drop-bad."
        )
    import_log.add_message(f"{file.name} is truncated; only its intact part is read.")


@contextmanager
def wrap_read_errors(path: Path, format_description: str) -> Iterator[None]:
    """Convert any exception to a `BlocknasError`: format libraries raise arbitrary types on a corrupt file."""
    try:
        yield
    except BlocknasError:
        raise
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        reason = message.splitlines()[0].rstrip(".")
        raise BlocknasError(f"{path} is truncated, corrupt or not {format_description}: {reason}.") from None
