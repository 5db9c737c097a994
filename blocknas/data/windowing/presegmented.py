"""Preprocessing data that is already cut into windows. Each window is processed independently."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from blocknas.data.channels import (
    compute_scale_factors,
    get_included_channel_indices,
    resolve_channel_names,
    stack_channels_as_float32,
)
from blocknas.data.filters import ZeroPhaseFilter, compute_resampling_ratio, require_sampling_rate, resample_signals
from blocknas.data.labels import LabelResolver
from blocknas.data.source import Array, DataSource, SubjectData, make_default_channel_names
from blocknas.data.triggers import is_trigger_channel
from blocknas.data.validation.duplicates import DuplicateDetector
from blocknas.errors import BlocknasError

_RECORDING_OPTIONS = ("window", "stride", "offset", "events", "pattern", "columns")
_SOURCE_NAME = "The data"


def _resolve_subject_labels(subject: SubjectData, label_resolver: LabelResolver, source: DataSource) -> SubjectData:
    """Apply --rename, and drop the windows whose label is ignored or, except in inference, missing."""
    if subject.labels is None:
        return subject
    options = source.options
    texts, codes = np.unique(subject.labels, return_inverse=True)
    labels = label_resolver.resolve_labels(texts.tolist(), f"Subject {subject.id}", in_table=False)
    is_ignored = np.array([label is None for label in labels])[codes]
    is_missing = np.array([label == "" and not options.model_input for label in labels])[codes]
    if is_missing.any() and not (options.drop_bad or options.labels):
        location = subject.describe_window(int(is_missing.argmax()))
        raise BlocknasError(
            f"The label is missing (NaN) for {location} of subject {subject.id}. "
            "`blocknas import --drop-bad` leaves such windows out."
        )
    source.import_log.add_skipped_count(is_ignored.sum(), "window", "the label is one of --ignore")
    source.import_log.add_skipped_count(is_missing.sum(), "window", "no label")
    subject = replace(subject, labels=np.array([label or "" for label in labels])[codes])
    is_dropped = is_ignored | is_missing
    return subject.select_windows(~is_dropped) if is_dropped.any() else subject


def _get_channel_names(source: DataSource, channel_count: int) -> list[str]:
    model_input = source.options.model_input
    if model_input is None:
        return source.channels or make_default_channel_names(channel_count)
    names = resolve_channel_names(source.channels, channel_count, model_input)
    is_permutation = names != model_input.input_channels and sorted(names) == sorted(model_input.input_channels)
    if not source.channels and is_permutation:
        source.import_log.add_message(
            f"The data's channels are assumed to be in the order of the training data: {', '.join(names)}."
        )
    return names


def _select_channel_indices(source: DataSource, channel_names: list[str]) -> list[int]:
    """Apply --exclude, and leave out the trigger channels unless a model takes them or there are no others."""
    indices = get_included_channel_indices(channel_names, source.options)
    signal_indices = [index for index in indices if not is_trigger_channel(channel_names[index], source.options)]
    if source.options.model_input or not signal_indices:
        return indices
    for index in indices:
        if index not in signal_indices:
            source.import_log.add_skipped_item("channel", channel_names[index], "holds triggers")
    return signal_indices


def _log_option_warnings(source: DataSource) -> None:
    options = source.options
    if options.model_input is None:
        unused_options = [f"--{name}" for name in _RECORDING_OPTIONS if getattr(options, name) is not None]
        if unused_options:
            source.import_log.add_message(
                f"The data is cut into windows already, so {' and '.join(unused_options)} had no effect."
            )
    elif options.model_input.cut and options.has_filter:
        source.import_log.add_message(
            "The training recordings were filtered before windowing. Windows that are filtered separately differ at "
            "their edges."
        )


def preprocess_source(source: DataSource, channel_count: int, units: dict[str, str] | None = None) -> DataSource:
    """Apply the label, channel and signal options of `source.options`, lazily for each subject."""
    options = source.options
    model_input = options.model_input
    units = units or {}
    all_channels = _get_channel_names(source, channel_count)
    _log_option_warnings(source)
    channel_indices = _select_channel_indices(source, all_channels)
    channels = [all_channels[index] for index in channel_indices]
    expected_units = model_input.units if model_input else {}
    scale_factors = compute_scale_factors(channels, units, expected_units, options, _SOURCE_NAME)
    rate_hz = source.rate_hz
    if not rate_hz and model_input:
        rate_hz = model_input.rate_hz
    apply_filter = ZeroPhaseFilter(options, rate_hz, _SOURCE_NAME) if options.has_filter else None
    ratio = Fraction(1)
    if options.resample:
        ratio = compute_resampling_ratio(require_sampling_rate(rate_hz, _SOURCE_NAME, "--resample"), options.resample)
    drops_channels = len(channels) < channel_count
    changes_values = (scale_factors != 1).any() or options.has_filter or ratio != 1 or bool(options.centre)
    label_resolver = LabelResolver(options)
    detect_partial = options.has_signal_transform and not options.allow_shared and not model_input
    duplicate_detector = DuplicateDetector(detect_partial)

    def preprocess_subject(subject: SubjectData) -> SubjectData:
        subject = _resolve_subject_labels(subject, label_resolver, source)
        duplicate_detector.add_unfiltered_signals(subject.id, subject.signals, "a window")
        is_unchanged = not drops_channels and not changes_values and np.can_cast(subject.signals.dtype, np.float32)
        if is_unchanged or not len(subject.signals):
            return subject

        def preprocess_channel(index: int) -> Array:
            windows = subject.signals[:, channel_indices[index]]
            if scale_factors[index] != 1:
                windows = windows * scale_factors[index]
            if apply_filter:
                windows = apply_filter(windows.astype(float))
            return resample_signals(windows, ratio)

        signals = stack_channels_as_float32(preprocess_channel, channels, options, f"Subject {subject.id}".strip())
        return replace(subject, signals=signals)

    def iter_subjects() -> Iterator[SubjectData]:
        yield from map(preprocess_subject, source.subjects)
        label_resolver.log_unused_options(source.import_log)
        duplicate_detector.check_duplicates()

    return replace(
        source,
        channels=channels if source.channels or model_input or drops_channels else None,
        rate_hz=options.resample or source.rate_hz,
        subjects=iter_subjects(),
        class_names={options.rename.get(label, label): name for label, name in source.class_names.items()},
        window_length=round(source.window_length * ratio) if source.window_length else None,
        shift_step=max(1, round(source.shift_step * ratio)) if source.window_length else 1,
        options=options.copy_with_metadata(channels=all_channels, units=units, rate_hz=source.rate_hz),
    )
