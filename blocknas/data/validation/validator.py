"""Validation of a source's windows, whatever its format, and of a job's classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.labels import NUMBER_PATTERN
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, DataSource, SubjectData, make_default_channel_names
from blocknas.data.validation.duplicates import DuplicateDetector
from blocknas.errors import BlocknasError, format_list

MAX_SUBJECTS = 10_000
MAX_CHANNELS = 1024
MAX_LABELS = 1000  # distinct non-numeric labels in a store
MAX_CLASSES = 200  # in a job
# Squares of larger values, summed over a window, overflow float32.
MAX_MAGNITUDE = 1e15
# A subject whose amplitude differs from the median subject's by a larger factor may be in another unit.
_MAX_AMPLITUDE_RATIO = 300


def _fill_defaults(subject: SubjectData, first_window_index: int) -> SubjectData:
    """Convert the signals to float32, and set the masks and window indices that the reader omitted."""
    window_count = len(subject.signals)
    train_mask = np.ones(window_count, bool) if subject.train_mask is None else subject.train_mask
    test_mask = np.ones(window_count, bool) if subject.test_mask is None else subject.test_mask
    window_indices = subject.window_indices
    if window_indices is None:
        window_indices = first_window_index + np.cumsum(test_mask) - 1
    with np.errstate(over="ignore"):
        signals = np.ascontiguousarray(subject.signals, np.float32)
    return replace(subject, signals=signals, window_indices=window_indices, train_mask=train_mask, test_mask=test_mask)


def _make_invalid_value_error(source: DataSource, subject: SubjectData, is_valid: Array) -> BlocknasError:
    """`is_valid` is windows × channels."""
    window_count, channel_count = is_valid.shape
    window_index, channel_index = np.argwhere(~is_valid)[0].tolist()
    channels = source.channels or make_default_channel_names(channel_count)
    location = subject.describe_window(window_index)
    if subject.id:
        location += f" of subject {subject.id}"
    invalid_count = (~is_valid).any(axis=1).sum()
    return BlocknasError(
        f"NaN, infinity, a masked value or one beyond {MAX_MAGNITUDE:g} in {location}, channel "
        f"{channels[channel_index]} ({invalid_count} of {window_count} windows). `blocknas import --drop-bad` leaves "
        "such windows out."
    )


def iter_clean_subjects(source: DataSource) -> Iterator[tuple[SubjectData, Array, Array]]:
    """Yield each subject as float32, with its minima and maxima (windows × channels).

    A window with NaN, infinity or a value beyond `MAX_MAGNITUDE` raises an error, or is dropped with --drop-bad.
    """
    if source.subject_count > MAX_SUBJECTS:
        raise BlocknasError(f"The data has {source.subject_count:,} subjects; the limit is {MAX_SUBJECTS:,}.")
    expected_shape = None
    test_window_count = 0
    has_windows_by_id: dict[str, bool] = {}
    for subject in source.subjects:
        has_windows_by_id.setdefault(subject.id, False)
        if not len(subject.signals):
            continue
        shape = subject.signals.shape[1:]
        expected_shape = expected_shape or shape
        if shape != expected_shape:
            raise BlocknasError(f"Subject {subject.id} has windows of shape {shape}, and others of {expected_shape}.")
        if shape[0] > MAX_CHANNELS:
            raise BlocknasError(f"The data has {shape[0]:,} channels; the limit is {MAX_CHANNELS:,}.")
        subject = _fill_defaults(subject, test_window_count)
        assert subject.test_mask is not None
        test_window_count += int(subject.test_mask.sum())

        minima = subject.signals.min(axis=2)
        maxima = subject.signals.max(axis=2)
        is_valid = (minima > -MAX_MAGNITUDE) & (maxima < MAX_MAGNITUDE)
        if not is_valid.all():
            if not source.options.drop_bad:
                raise _make_invalid_value_error(source, subject, is_valid)
            valid_mask = is_valid.all(axis=1)
            dropped_count = int((~valid_mask).sum())
            source.dropped_window_count += dropped_count
            source.import_log.add_skipped_count(
                dropped_count, "window", "NaN, infinity or a truncated file (--drop-bad)"
            )
            subject = subject.select_windows(valid_mask)
            minima = minima[valid_mask]
            maxima = maxima[valid_mask]
        if len(subject.signals):
            has_windows_by_id[subject.id] = True
            yield subject, minima, maxima
        del subject  # frees the signals before the next subject is read
    for subject_id, has_windows in has_windows_by_id.items():
        if not has_windows:
            source.import_log.add_skipped_item("subject", subject_id, "no usable window")


class DatasetValidator:
    """Runs the checks that need all subjects. It keeps summary statistics of each, and modifies no data."""

    def __init__(self, options: ImportOptions) -> None:
        self.labels: set[str] = set()
        # Skip the partial-duplicate check after preprocessing: a filter's step response is the same in any recording
        # and gives false matches. The unfiltered signals have been checked.
        detect_partial = not options.allow_shared and not options.has_signal_transform
        self._duplicate_detector = DuplicateDetector(detect_partial)
        # Per subject, each channel's median peak-to-peak amplitude within a window.
        self._amplitudes: dict[str, Array] = {}
        # Per channel that is constant within every window so far, its (value, label, subject id) combinations.
        self._constant_channels: dict[int, set[tuple[float, str, str]]] = {}
        # Per label, each channel's minimum and maximum.
        self._label_minima: dict[str, Array] = {}
        self._label_maxima: dict[str, Array] = {}

    def add_subject(self, subject: SubjectData, minima: Array, maxima: Array) -> None:
        """`minima` and `maxima` are windows × channels, as `iter_clean_subjects` yields them."""
        assert subject.labels is not None
        labels = subject.labels.tolist()
        self.labels.update(labels)
        if len(self.labels) > MAX_LABELS and not all(map(NUMBER_PATTERN.fullmatch, labels)):
            raise BlocknasError(
                f"The data has over {MAX_LABELS:,} different labels ({format_list(sorted(self.labels), 3)}). Labels "
                "must be classes or numbers. Name the right column or array with --label."
            )
        self._duplicate_detector.add_subject(subject, (minima != maxima).any(axis=1))

        if not self._amplitudes:  # the first subject
            self._constant_channels = {channel: set() for channel in range(minima.shape[1])}
        self._amplitudes[subject.id] = np.median(maxima - minima, axis=0)
        for channel in np.flatnonzero((minima != maxima).any(axis=0)).tolist():
            self._constant_channels.pop(channel, None)
        for channel, observations in self._constant_channels.items():
            values = minima[:, channel].tolist()
            observations.update((value, label, subject.id) for value, label in zip(values, labels, strict=True))

        if len(self.labels) > MAX_CLASSES:
            return
        for label in set(labels):
            has_label = subject.labels == label
            label_minima = minima[has_label].min(axis=0)
            label_maxima = maxima[has_label].max(axis=0)
            self._label_minima[label] = np.minimum(self._label_minima.get(label, label_minima), label_minima)
            self._label_maxima[label] = np.maximum(self._label_maxima.get(label, label_maxima), label_maxima)

    def validate_dataset(self, source: DataSource, channels: Sequence[str]) -> None:
        self._duplicate_detector.check_duplicates()
        self._check_constant_channels(channels, source.import_log)
        self._log_separating_channels(channels, source.import_log)
        self._log_amplitude_outliers(source.import_log)

    def _check_constant_channels(self, channels: Sequence[str], import_log: ImportLog) -> None:
        """Raise if a channel is constant within each window and its value determines the label."""
        if len(self._constant_channels) == len(channels):
            return
        for channel, observations in self._constant_channels.items():
            labels_by_value = defaultdict(set)
            subjects_by_value = defaultdict(set)
            for value, label, subject_id in observations:
                labels_by_value[value].add(label)
                subjects_by_value[value].add(subject_id)
            if len(labels_by_value) == 1:
                continue
            has_one_value_per_label = len(labels_by_value) == len(self.labels) < len(observations)
            is_shared_by_subjects = any(len(subject_ids) > 1 for subject_ids in subjects_by_value.values())
            determines_label = len(self.labels) > 1 and all(len(labels) == 1 for labels in labels_by_value.values())
            name = channels[channel]
            if determines_label and (has_one_value_per_label or is_shared_by_subjects):
                raise BlocknasError(
                    f"Channel {name!r} is constant within each window, and its value determines the label. "
                    f"Leave it out with `blocknas import --exclude {name}`."
                )
            import_log.add_message(f"Channel {name} never varies within a window. If it is no signal, --exclude it.")

    def _log_separating_channels(self, channels: Sequence[str], import_log: ImportLog) -> None:
        """Report each channel in which the classes' value ranges are disjoint."""
        if len(self._amplitudes) < 2 or not 1 < len(self.labels) <= MAX_CLASSES:
            return
        sorted_minima = np.sort(list(self._label_minima.values()), axis=0)
        sorted_maxima = np.sort(list(self._label_maxima.values()), axis=0)
        is_disjoint = (sorted_maxima[:-1] < sorted_minima[1:]).all(axis=0)
        for channel in np.flatnonzero(is_disjoint).tolist():
            import_log.add_message(
                f"The value of channel {channels[channel]} alone separates all classes. If it records the stimulus "
                "or the time, --exclude it."
            )

    def _log_amplitude_outliers(self, import_log: ImportLog) -> None:
        """Report the subjects whose amplitude is an outlier in most channels."""
        amplitudes = np.array(list(self._amplitudes.values()))
        medians = np.quantile(amplitudes, 0.5, axis=0, method="higher")
        is_extreme = (amplitudes > _MAX_AMPLITUDE_RATIO * medians) | (amplitudes < medians / _MAX_AMPLITUDE_RATIO)
        is_outlier = is_extreme & (amplitudes > 0) & (medians > 0)
        outlier_ids = [
            subject_id for subject_id, flags in zip(self._amplitudes, is_outlier, strict=True) if flags.mean() > 0.5
        ]
        if outlier_ids:
            import_log.add_message(
                f"The signals of subject {format_list(outlier_ids)} are over {_MAX_AMPLITUDE_RATIO} times larger or "
                "smaller than the others'. Are they in other units?"
            )


def _is_continuous_variable(classes: Sequence[str], window_counts: Sequence[Mapping[str, int]]) -> bool:
    """Whether `classes` are numbers that few subjects share, as the values of a measurement are."""
    if len(classes) <= 2 or not all(map(NUMBER_PATTERN.fullmatch, classes)):
        return False
    subject_count = len(window_counts)
    subjects_per_label: Counter[str] = Counter()
    for counts in window_counts:
        subjects_per_label.update(counts.keys())
    median_subjects_per_label = sorted(subjects_per_label[label] for label in classes)[len(classes) // 2]
    has_fractions = not all(label.lstrip("+-").isdecimal() for label in classes)
    if median_subjects_per_label == 1 and subject_count > 1 and (has_fractions or len(classes) > 4):
        return True
    has_one_label_per_subject = all(len(counts) == 1 for counts in window_counts)
    has_rare_fractions = has_fractions and median_subjects_per_label < subject_count / 4
    return len(classes) > 10 and (has_one_label_per_subject or has_rare_fractions)


def check_classes(classes: Sequence[str], window_counts: Sequence[Mapping[str, int]], is_explicit: bool) -> None:
    """Raise if `classes` are too many, or look like a measurement and the job does not list them (`is_explicit`).

    `window_counts` holds each subject's number of windows per label.
    """
    if not is_explicit and _is_continuous_variable(classes, window_counts):
        raise BlocknasError(
            f"The labels look like a measurement, not like classes: {len(classes):,} different numbers "
            f"({format_list(classes, 3)}), most of which few subjects share. Group them into classes first. "
            "If they are classes, list them under `classes` in the job."
        )
    if len(classes) > MAX_CLASSES:
        raise BlocknasError(f"The job has {len(classes):,} classes; the limit is {MAX_CLASSES}. Choose with `classes`.")
