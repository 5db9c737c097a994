"""BioVid Heat Pain as downloaded: one file per stimulus, with Thiam's preprocessing."""

import csv
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from blocknas.config.host_resources import get_cpu_count
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, DataSource, SubjectData, find_child_path, list_visible_entries
from blocknas.data.windowing.presegmented import preprocess_source
from blocknas.errors import BlocknasError, format_list

CLASS_NAMES = {"BL1": "T0", "PA1": "T1", "PA2": "T2", "PA3": "T3", "PA4": "T4"}
PART_A_CHANNELS = ["gsr", "ecg", "emg_trapezius"]
FACIAL_CHANNELS = ["emg_corrugator", "emg_zygomaticus"]
CHANNELS = PART_A_CHANNELS + FACIAL_CHANNELS
FILE_RATE_HZ = 512
FILE_ROW_COUNT = 2816
RATE_HZ = 256
WINDOW_LENGTH = 1152
SHIFT_STEP = 64
_FILE_NAME_PATTERN = re.compile(r"(?P<subject>.+)-(?P<label>BL1|PA[1-4])-\d+_bio\.csv", re.IGNORECASE)


def find_datasets(path: Path) -> list[Path]:
    signal_directory = find_child_path(path, "biosignals_raw", "biosignals_filtered")
    if signal_directory:
        return [signal_directory]
    if path.is_dir() and next(path.glob("*/*-*-*_bio.csv"), None):
        return [path]
    return [dataset for directory in list_part_directories(path) for dataset in find_datasets(directory)]


def list_part_directories(path: Path) -> list[Path]:
    """Return the subdirectories, such as `PartA`, that enclose the signals in the download."""
    entries = list_visible_entries(path) if path.is_dir() else []
    return [
        entry for entry in entries if entry.is_dir() and entry.name.lower().startswith(("biovid", "parta", "partb"))
    ]


def read_dataset(directory: Path, options: ImportOptions) -> DataSource:
    """`directory` has one subdirectory per subject."""
    import_log = ImportLog()
    if directory.name.lower() == "biosignals_raw" and find_child_path(directory.parent, "biosignals_filtered"):
        import_log.add_message("There are raw and filtered signals; the raw ones are used.")
    # New data for a model is filtered like its training data.
    eda_padding = options.model_input.eda_padding if options.model_input else "constant"

    labels_by_subject = {}
    for subject_directory in filter(Path.is_dir, list_visible_entries(directory)):
        labels_by_file = _find_stimulus_files(subject_directory)
        if labels_by_file:
            labels_by_subject[subject_directory.name] = labels_by_file
    if not labels_by_subject:
        raise BlocknasError(f"{directory} has no files like <subject>/<subject>-BL1-081_bio.csv.")
    file_stems = {file.stem for file in itertools.chain.from_iterable(labels_by_subject.values())}
    _log_missing_files(directory.parent, file_stems, import_log)
    first_files = [next(iter(files)) for files in labels_by_subject.values()]
    channels = CHANNELS if any(map(_has_facial_signals, first_files)) else PART_A_CHANNELS

    def read_subject(subject_id: str) -> SubjectData:
        labels_by_file = labels_by_subject[subject_id]
        signals = np.stack([_read_stimulus_file(file, channels, options.drop_bad) for file in labels_by_file])
        with np.errstate(invalid="ignore"):
            windows = preprocess_signals(signals, channels, eda_padding)
        labels = np.array(list(labels_by_file.values()))
        files = np.array([f"{subject_id}/{file.name}" for file in labels_by_file], object)
        return SubjectData(subject_id, windows, labels, files=files, times=np.zeros(len(windows)))

    def iter_subjects() -> Iterator[SubjectData]:
        # Parsing and filtering release the GIL. Batches limit how many subjects wait in memory to be written.
        thread_count = min(get_cpu_count(), 8)
        with ThreadPoolExecutor(thread_count) as pool:
            for subject_ids in itertools.batched(labels_by_subject, 4 * thread_count):
                yield from pool.map(read_subject, subject_ids)

    source = DataSource(
        "biovid",
        channels,
        RATE_HZ,
        subject_count=len(labels_by_subject),
        subjects=iter_subjects(),
        class_names=CLASS_NAMES,
        window_length=WINDOW_LENGTH,
        shift_step=SHIFT_STEP,
        options=options.copy_with_metadata(eda_padding=eda_padding),
        import_log=import_log,
    )
    return preprocess_source(source, len(channels))


def preprocess_signals(signals: Array, channels: list[str], eda_padding: str | None) -> Array:
    """Filter windows × channels × samples forwards and backwards at 512 Hz, then resample to 256 Hz."""
    from scipy import signal

    filtered = np.empty_like(signals)
    for index, channel in enumerate(channels):
        padding = {}
        if channel == "gsr":
            # The impulse response is longer than a file, so the padding determines how much of a late response remains.
            padding = {"padtype": eda_padding, "padlen": FILE_ROW_COUNT - 1} if eda_padding else {}
            sections = signal.butter(3, 0.2, "lowpass", fs=FILE_RATE_HZ, output="sos")
        elif channel == "ecg":
            sections = signal.butter(3, (0.1, 250), "bandpass", fs=FILE_RATE_HZ, output="sos")
        else:
            sections = signal.butter(4, (20, 250), "bandpass", fs=FILE_RATE_HZ, output="sos")
        filtered[:, index] = signal.sosfiltfilt(sections, signals[:, index], **padding)
        if channel == "ecg":
            filtered[:, index] -= _fit_polynomial_trend(filtered[:, index], degree=5)
    return np.asarray(signal.resample_poly(filtered, RATE_HZ, FILE_RATE_HZ, axis=2, padtype="line"), np.float32)


def _fit_polynomial_trend(windows: Array, degree: int) -> Array:
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, windows.shape[1]), degree + 1)).Q
    # einsum avoids BLAS, whose idle threads would busy-wait on the cores that parse files.
    coefficients = np.einsum("wt,tk->wk", windows, basis)
    return np.asarray(np.einsum("wk,tk->wt", coefficients, basis))


def _find_stimulus_files(subject_directory: Path) -> dict[Path, str]:
    """Map each file of a subject to its label."""
    subject_id = subject_directory.name
    labels_by_file = {}
    for file in list_visible_entries(subject_directory):
        if file.suffix.lower() != ".csv":
            continue
        match = _FILE_NAME_PATTERN.fullmatch(file.name)
        if not match or match["subject"].lower() != subject_id.lower():
            raise BlocknasError(f"{file} is not named {subject_id}-<class>-<number>_bio.csv. Rename or remove it.")
        labels_by_file[file] = match["label"].upper()
    return labels_by_file


def _log_missing_files(root: Path, file_stems: set[str], import_log: ImportLog) -> None:
    index_file = find_child_path(find_child_path(root, "starting_point") or root, "samples.csv")
    if not index_file:
        return
    rows = csv.DictReader(index_file.read_text("utf-8-sig").splitlines(), delimiter="\t")
    sample_names = [row.get("sample_name") for row in rows]
    missing_names = [name for name in sample_names if name and f"{name}_bio" not in file_stems]
    if missing_names:
        import_log.add_message(
            f"{index_file.name} lists {len(missing_names):,} files that are missing: {format_list(missing_names, 3)}."
        )


def _has_facial_signals(file: Path) -> bool:
    return bool(np.nan_to_num(_read_stimulus_file(file, FACIAL_CHANNELS, drop_bad=True)).any())


def _read_stimulus_file(file: Path, channels: list[str], drop_bad: bool) -> Array:
    try:
        signals = _read_columns(file, channels)
        if signals.shape[1] != FILE_ROW_COUNT:
            raise BlocknasError(f"{file} has {signals.shape[1]} rows, not {FILE_ROW_COUNT}.")
    except BlocknasError as error:
        if not drop_bad:
            raise BlocknasError(f"{error} Download it again, or skip such files with --drop-bad.") from None
        return np.full((len(channels), FILE_ROW_COUNT), np.nan)  # dropped and counted with the other NaN windows
    return signals


def _read_columns(file: Path, channels: list[str]) -> Array:
    import pyarrow as pa
    import pyarrow.csv

    from blocknas.data.tables import read_table

    # The published dialect is known, so it needs no detection.
    with suppress(pa.ArrowException, UnicodeError):
        data = pa.csv.read_csv(
            file,
            pa.csv.ReadOptions(use_threads=False),
            pa.csv.ParseOptions(delimiter="\t", quote_char=False),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(channels, pa.float64()), include_columns=channels),
        )
        if data.num_rows == FILE_ROW_COUNT:
            return np.stack([column.to_numpy() for column in data.columns])
    # The general reader is slower, but accepts a file that was saved in another dialect, or reports what is wrong.
    table = read_table(file, channels[0])
    return np.stack([table.parse_numbers(table.require_column(channel)) for channel in channels])
