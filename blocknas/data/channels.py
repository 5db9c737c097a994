"""Channel selection by name, unit conversion, and conversion to float32."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from blocknas.data.options import ALL_CHANNELS, ImportOptions, ModelInputSpec
from blocknas.data.source import Array, find_name_index, make_default_channel_names
from blocknas.data.units import compute_conversion_factor
from blocknas.errors import BlocknasError, format_list

SENSOR_NAME_PATTERN = re.compile(
    r"(?<![a-z])(acc(el(erometer)?)?|gyr(o(scope)?)?|mag(n(etometer)?)?|eda|gsr|ecg|ekg|emg|eeg|eog|ppg|bvp|hr|spo2"
    r"|temp(erature)?|resp(iration)?|wrist|ankle|chest|hip|thigh|waist|phone|watch)(?![a-z])",
    re.IGNORECASE,
)
# Rounding destroys the waveform of a window whose peak-to-peak range spans fewer float32 steps than this.
_MIN_FLOAT32_STEPS = 32


def get_channel_indices(
    option_name: str, requested_names: Iterable[str], channel_names: Sequence[str], ignore_missing: bool = False
) -> list[int]:
    """Look up `requested_names` in `channel_names`. The name `all` selects every channel."""
    indices = []
    for name in requested_names:
        index = find_name_index(name, channel_names)
        if index is not None:
            indices.append(index)
        elif name.lower() == ALL_CHANNELS:
            indices.extend(range(len(channel_names)))
        elif not ignore_missing:
            raise BlocknasError(
                f"--{option_name}: there is no channel {name!r}, only {format_list(channel_names, 20)}."
            )
    return indices


def expand_sensor_names(requested_names: Sequence[str], channel_names: Sequence[str]) -> list[str]:
    """Replace each sensor name with that sensor's channels: ACC becomes ACC_x, ACC_y and ACC_z."""
    expanded_names = []
    for name in requested_names:
        prefix = f"{name.casefold()}_"
        sensor_channels = [channel for channel in channel_names if channel.casefold().startswith(prefix)]
        if sensor_channels and find_name_index(name, channel_names) is None:
            expanded_names.extend(sensor_channels)
        else:
            expanded_names.append(name)
    return expanded_names


def select_channel_names(channel_names: Sequence[str], options: ImportOptions) -> list[str]:
    """Return those of `channel_names` that --channels, or the model, and --exclude select."""
    requested = expand_sensor_names(options.requested_channels or channel_names, channel_names)
    excluded = expand_sensor_names(options.exclude, channel_names)
    return [
        name
        for name in channel_names
        if find_name_index(name, requested) is not None and find_name_index(name, excluded) is None
    ]


def get_included_channel_indices(channel_names: Sequence[str], options: ImportOptions) -> list[int]:
    excluded = get_channel_indices("exclude", options.exclude, channel_names, ignore_missing=bool(options.model_input))
    if len(set(excluded)) == len(channel_names):
        raise BlocknasError("--exclude leaves no channel.")
    return [index for index in range(len(channel_names)) if index not in excluded]


def resolve_channel_names(
    channel_names: list[str] | None, channel_count: int, model_input: ModelInputSpec
) -> list[str]:
    """Name the channels of inference data. If the data or the model has no names, channels match by position."""
    input_channels = model_input.input_channels
    imported_channels = model_input.channels
    has_default_names = all(name.isdecimal() for name in input_channels)
    if channel_names and (not has_default_names or set(input_channels) <= set(channel_names)):
        return channel_names
    if channel_count == len(imported_channels):
        return imported_channels
    # A model of format 1 records its input channels, but not the channels of the imported data.
    if not imported_channels and has_default_names and max(map(int, input_channels)) < channel_count:
        return make_default_channel_names(channel_count)
    if channel_count == len(input_channels):
        return input_channels
    raise BlocknasError(
        f"The data has {channel_count} channels, and the model takes {len(input_channels)}: "
        f"{format_list(input_channels)}. Name them with --channels."
    )


def compute_scale_factors(
    channel_names: Sequence[str],
    units: Mapping[str, str],
    expected_units: Mapping[str, str],
    options: ImportOptions,
    source_name: object,
) -> Array:
    """Return each channel's multiplier: its --scale times the conversion from `units` to `expected_units`."""
    factors = np.ones(len(channel_names))
    scaled_indices = set()
    for name, factor in options.scale.items():
        indices = get_channel_indices("scale", [name], channel_names, ignore_missing=bool(options.model_input))
        factors[indices] = factor
        scaled_indices.update(indices)

    units = {name.casefold(): unit for name, unit in units.items()}
    expected_units = {name.casefold(): unit for name, unit in expected_units.items()}
    for index, name in enumerate(channel_names):
        unit = units.get(name.casefold())
        expected_unit = expected_units.get(name.casefold())
        if not unit or not expected_unit:
            continue
        conversion_factor = compute_conversion_factor(unit, expected_unit)
        if conversion_factor is not None:
            factors[index] *= conversion_factor
        elif not (options.model_input and index in scaled_indices):
            hint = f"Convert it with --scale {name}=FACTOR" if options.model_input else "Omit it with --exclude"
            raise BlocknasError(
                f"{source_name}: channel {name!r} is in {unit}, where {expected_unit} is expected. {hint}."
            )
    return factors


def _loses_waveform_in_float32(windows: Array) -> bool:
    """Whether most of `windows` (windows × samples) vary too little around their offset for float32."""
    if np.can_cast(windows.dtype, np.float32):
        return False
    subsample = windows[:: max(1, len(windows) // 16)].astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        relative_range = np.ptp(subsample, axis=1) / np.maximum(np.abs(subsample).max(axis=1), 1e-300)
        is_rounded = (subsample.astype(np.float32) != subsample).any(axis=1)
    is_small = (relative_range > 1e-14) & (relative_range < _MIN_FLOAT32_STEPS * np.finfo(np.float32).eps)
    return bool((is_rounded & is_small).mean() > 0.5)


def stack_channels_as_float32(
    get_channel_windows: Callable[[int], Array],
    channel_names: Sequence[str],
    options: ImportOptions,
    source_name: object,
) -> Array:
    """Apply --centre and return windows × channels × samples as float32.

    `get_channel_windows` maps a channel index to that channel's windows × samples, in their original dtype.
    """
    model_input = options.model_input
    centred_indices = get_channel_indices("centre", options.centre, channel_names, ignore_missing=bool(model_input))
    signals = None
    for index, name in enumerate(channel_names):
        windows = get_channel_windows(index)
        if signals is None:
            signals = np.empty((len(windows), len(channel_names), windows.shape[1]), np.float32)
        is_used = model_input is None or name in model_input.input_channels
        with np.errstate(invalid="ignore", over="ignore"):
            if index in centred_indices:
                windows = windows - windows.mean(axis=1, keepdims=True, dtype=float)
            elif is_used and _loses_waveform_in_float32(windows):
                raise BlocknasError(
                    f"{source_name}: channel {name!r} varies too little around {float(windows[0, 0]):.6g} to be "
                    f"stored as float32. Subtract the offset, or each window's mean with --centre {name}."
                )
            signals[:, index] = windows
    assert signals is not None
    return signals
