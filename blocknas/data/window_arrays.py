"""Converting the array-likes that users pass to plain arrays of windows × channels × time."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blocknas.data.options import ImportOptions, ModelInputSpec
from blocknas.data.source import Array
from blocknas.errors import BlocknasError

# If axis 1 of X is longer than this and than axis 2, it may be the time axis.
_MAX_UNAMBIGUOUS_CHANNEL_COUNT = 16


def is_dataframe(data: Any) -> bool:
    pandas = sys.modules.get("pandas")  # a caller who has a DataFrame has imported it
    return pandas is not None and isinstance(data, pandas.DataFrame)


def is_dataframe_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(map(is_dataframe, data))


def has_masked_values(values: Any) -> bool:
    """Whether a masked array, or any masked array in nested lists, has a masked entry."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "O" and not np.ma.isMaskedArray(values):
        values = values.ravel().tolist()
    if not isinstance(values, list | tuple):
        return bool(np.ma.is_masked(values))
    # Comparing the types is much faster than a call for each number.
    has_containers = any(issubclass(item_type, list | tuple | np.ndarray) for item_type in set(map(type, values)))
    return has_containers and any(map(has_masked_values, values))


def fill_masked_values(values: Any, fill_value: Any = np.nan) -> Any:
    """Replace masked entries, which `np.asarray` would expose as data. Input without any is returned as it is.

    With None as `fill_value`, the other entries become Python objects, which keeps large integers and strings exact.
    """
    if not has_masked_values(values):
        return values
    if not np.ma.isMaskedArray(values):
        return [fill_masked_values(item, fill_value) for item in values]
    if fill_value is None or values.dtype.kind not in "biufc":
        values = values.astype(object)
    return np.where(np.ma.getmaskarray(values), fill_value, values.data)[()]


def _get_single_window_axes(shape: tuple[int, ...], options: ImportOptions, model_input: ModelInputSpec) -> str | None:
    """Return the axes of a 2-D array that is one window, or None if its rows are windows."""
    if options.channels:
        channel_counts = {len(options.channels)}
    else:
        channel_counts = {len(model_input.input_channels), len(model_input.channels)}
    row_count, column_count = shape
    if 1 in channel_counts:
        return "channels-last" if column_count == 1 < model_input.stored_length else None
    if options.axes:
        channel_count = row_count if options.axes == "channels-first" else column_count
        return options.axes if channel_count in channel_counts else None
    if row_count in channel_counts and (column_count not in channel_counts or column_count >= row_count):
        return "channels-first"
    return "channels-last" if column_count in channel_counts and column_count != model_input.stored_length else None


def convert_to_windows(X: ArrayLike, options: ImportOptions) -> Array:
    """Return a view of `X` with the shape windows × channels × time. New data for a model may be a single window."""
    model_input = options.model_input
    try:
        signals = np.asarray(fill_masked_values(X))
    except ValueError:
        raise BlocknasError("The windows of X differ in length. Crop them to one length.") from None
    if signals.dtype.kind not in "biuf":
        raise BlocknasError(f"X must hold real numbers, not {signals.dtype}.")
    if signals.ndim == 4 and 1 in (signals.shape[1], signals.shape[3]):
        signals = signals.squeeze(3 if signals.shape[3] == 1 else 1)
    if signals.ndim == 1 and model_input and signals.size:
        return signals[None, None]
    if signals.ndim not in (2, 3) or signals.size == 0:
        raise BlocknasError(f"X has shape {signals.shape}. It must be windows × channels × time, and not empty.")
    if signals.ndim == 2:
        window_axes = _get_single_window_axes(signals.shape, options, model_input) if model_input else None
        if window_axes is None:
            return signals[:, None]
        return signals.T[None] if window_axes == "channels-last" else signals[None]

    row_count, column_count = signals.shape[1:]
    axes = options.axes
    channels = options.channels or (model_input.channels if model_input else None)
    if axes is None and channels:
        axes = "channels-last" if len(channels) == column_count != row_count else "channels-first"
    if not model_input and axes is None and row_count > max(column_count, _MAX_UNAMBIGUOUS_CHANNEL_COUNT):
        raise BlocknasError(
            f"X has shape {signals.shape}, which is either {row_count} channels of {column_count} samples or "
            f"{column_count} channels of {row_count} samples. Give `blocknas import --axes channels-first` or "
            "`channels-last` (`axes=` in Python)."
        )
    return signals.swapaxes(1, 2) if axes == "channels-last" else signals
