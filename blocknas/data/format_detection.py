"""Detecting the format of an input and opening it with the matching reader."""

import os
from pathlib import Path
from typing import Any

from blocknas.data.options import ImportOptions
from blocknas.data.readers import FORMATS, get_reader
from blocknas.data.source import DataSource, find_files
from blocknas.data.store import Store, is_store
from blocknas.errors import BlocknasError, format_list


def open_source(path: Path, options: ImportOptions) -> DataSource:
    """Open a store, or read `path` with the reader of `options.layout` or else the first that recognises it."""
    if not path.exists():
        raise BlocknasError(f"{path} does not exist.")
    if is_store(path):
        return Store(path).to_source()
    if options.layout and options.layout not in FORMATS:
        raise BlocknasError(f"--layout takes {format_list(FORMATS, 20)}, not {options.layout!r}.")
    format_names = [options.layout] if options.layout else list(FORMATS)
    if options.annotator and not options.layout and find_files(path, ".hea"):
        format_names = ["wfdb"]  # even if there are EDF copies of the records
    for format_name in format_names:
        reader = get_reader(format_name)
        dataset_paths = reader.find_datasets(path)
        if len(dataset_paths) > 1:
            raise BlocknasError(f"{path} holds several data sets. Name one of {format_list(dataset_paths)}.")
        if dataset_paths:
            return reader.read_dataset(dataset_paths[0], options)
        if options.layout:
            return reader.read_dataset(path, options)

    array_file_names = [file.name for file in find_files(path, ".npz", ".mat")]
    if array_file_names:
        raise BlocknasError(f"{path} holds {format_list(array_file_names, 3)}. Name one file with all subjects.")
    problem = "holds no file of a supported format" if path.is_dir() else f"has the unsupported format {path.suffix!r}"
    raise BlocknasError(f"{path} {problem}. Unpack it, or save it as CSV, Parquet, .npz, .mat, EDF or WFDB.")


def open_data(data: Any, options: ImportOptions, y: Any = None, subject: Any = None) -> DataSource:
    """Open a path, an array of windows, or MNE objects. `y` and `subject` apply to the last two."""
    if isinstance(data, str | os.PathLike):
        return open_source(Path(data).expanduser(), options)
    from blocknas.data.mne_objects import create_source_from_mne, is_mne_data
    from blocknas.data.readers.arrays import create_source_from_arrays

    if is_mne_data(data):
        return create_source_from_mne(data, y, subject, options)
    lacks_labels = y is None and not options.labels
    if not options.model_input and (subject is None or lacks_labels):
        raise BlocknasError("Windows need their labels and subjects: run(X, y, subject).")
    return create_source_from_arrays(data, y, subject, options)
