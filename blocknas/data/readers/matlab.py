"""A MATLAB file that holds the same arrays as an `.npz` file, as variables or as the fields of one struct."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blocknas.data.matlab_files import read_variables
from blocknas.data.options import ImportOptions
from blocknas.data.readers import wrap_read_errors
from blocknas.data.readers.arrays import create_source_from_named_arrays, has_signal_array
from blocknas.data.source import Array, DataSource
from blocknas.errors import BlocknasError, format_list


def find_datasets(path: Path) -> list[Path]:
    return [path] if path.is_file() and path.suffix.lower() == ".mat" else []


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    from scipy.io.matlab import MatlabFunction, MatlabObject, MatlabOpaque

    with wrap_read_errors(path, "a MATLAB file"):
        variables = _unpack_struct(read_variables(path))
    object_names = [
        name for name, value in variables.items() if isinstance(value, MatlabFunction | MatlabObject | MatlabOpaque)
    ]
    object_message = (
        f"Left out MATLAB objects ({format_list(object_names)}), which only MATLAB can read. If one is needed, convert "
        "it with cellstr or double."
    )
    loaders = {name: partial(_convert_to_array, value) for name, value in variables.items() if name not in object_names}
    try:
        source = create_source_from_named_arrays(path, loaders, options)
    except BlocknasError as error:
        if object_names:
            raise BlocknasError(f"{error} {object_message}") from None
        raise
    if object_names:
        source.import_log.add_message(object_message)
    source.format = "matlab"
    return source


def _unpack_struct(variables: dict[str, Any]) -> dict[str, Any]:
    """If the signals are a field of a struct, return its fields with the other variables."""
    variables = {name: value for name, value in variables.items() if not name.startswith("__")}
    structs = {name: value for name, value in variables.items() if isinstance(value, dict)}
    arrays = {name: value for name, value in variables.items() if name not in structs}
    if has_signal_array(arrays):
        return arrays
    candidates = [fields for fields in structs.values() if has_signal_array(fields)] or list(structs.values())
    return arrays | candidates[0] if len(candidates) == 1 else variables


def _convert_to_array(value: Any) -> Array:
    """Stack a cell array whose cells have one shape, and strip the spaces that pad the rows of a char matrix."""
    array = np.asarray(value, object if isinstance(value, list) else None)
    if array.dtype.kind == "O" and len({np.shape(cell) for cell in array.ravel()}) == 1:
        array = np.array(array.tolist())
    return np.char.rstrip(array) if array.dtype.kind == "U" else array
