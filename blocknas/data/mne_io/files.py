"""Reading one file with MNE, and turning what MNE only warns about into errors and counts."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from blocknas.data.import_log import ImportLog
from blocknas.data.mne_io.brainvision import BRAINVISION_SUFFIXES, BrainVisionHeader
from blocknas.data.mne_io.conversion import ChannelMetadata, convert_epochs, convert_raw
from blocknas.data.mne_io.edf import EDF_SUFFIXES, EdfHeader, repair_encoding
from blocknas.data.mne_io.eeglab import open_eeglab_file
from blocknas.data.mne_io.fif import FIF_SUFFIXES
from blocknas.data.options import ImportOptions
from blocknas.data.readers import report_truncation, wrap_read_errors
from blocknas.data.windowing.recording import Recording
from blocknas.errors import BlocknasError

# Of two files with one name, the earlier format is read: the later ones are usually conversions.
SUFFIXES = (".bdf", ".gdf", *BRAINVISION_SUFFIXES, ".edf", ".set", *FIF_SUFFIXES)
_TRUNCATION_WARNING_PATTERN = re.compile("Invalid tag|FIF tag directory missing|raw buffer could not be read")
_DROPPED_EVENT_PATTERNS = {
    "outside the recording": re.compile(r"Omitted (\d+) annotation"),
    "no onset": re.compile(r"(\d+) events have an onset that is NaN"),
}


@contextmanager
def handle_mne_problems(file: Path, options: ImportOptions, import_log: ImportLog) -> Iterator[None]:
    import mne

    with (
        wrap_read_errors(file, "a recording that MNE reads"),
        warnings.catch_warnings(record=True) as caught_warnings,
        mne.use_log_level("warning"),
    ):
        warnings.simplefilter("always")
        yield
    # A file with several rates is opened several times, and warns each time.
    for message in dict.fromkeys(str(warning.message) for warning in caught_warnings):
        if _TRUNCATION_WARNING_PATTERN.search(message):
            report_truncation(file, options, import_log)
        if message.startswith("MarkerFile"):
            import_log.add_message(f"{file.name}: {message}")
        for reason, pattern in _DROPPED_EVENT_PATTERNS.items():
            match = pattern.match(message)
            if match:
                import_log.add_skipped_count(int(match[1]), "event", reason)


def _read_edf(file: Path, options: ImportOptions, import_log: ImportLog, metadata: ChannelMetadata) -> list[Recording]:
    header = EdfHeader.read(file)
    if header.is_truncated():
        report_truncation(file, options, import_log)
    if header.has_gaps():
        raise BlocknasError(f"{file} is an EDF+D file with gaps. Split it at the gaps, or exclude it with --pattern.")
    raw = header.open_raw()
    rates_hz = [signal.samples_per_record / header.record_seconds for signal in header.data_signals]
    metadata = replace(metadata, rates_hz=dict(zip(raw.ch_names, rates_hz, strict=True)))
    first, *others = convert_raw(raw, str(file), options, import_log, metadata, header.open_raw)
    return [replace(first, events=repair_encoding(list(first.events))), *others]


def read_mne_file(
    file: Path, has_fif_epochs: bool, options: ImportOptions, import_log: ImportLog, metadata: ChannelMetadata
) -> list[list[Recording]]:
    """Return the sensors of each subject in `file`. Only a file of epochs can hold several subjects."""
    import mne

    suffix = file.suffix.lower()
    with handle_mne_problems(file, options, import_log):
        if suffix in EDF_SUFFIXES:
            return [_read_edf(file, options, import_log, metadata)]
        if suffix == ".set":
            data = open_eeglab_file(file, import_log)
        elif has_fif_epochs:
            data = mne.read_epochs(file)
        elif file.name.lower().endswith(FIF_SUFFIXES):
            data = mne.io.read_raw_fif(file, allow_maxshield="yes")
        else:
            data = mne.io.read_raw(file)
        if suffix in BRAINVISION_SUFFIXES:
            header = BrainVisionHeader(file)
            metadata = replace(metadata, units={**metadata.units, **header.get_units()})
            if header.is_truncated(data):
                report_truncation(file, options, import_log)
        if isinstance(data, mne.BaseEpochs):
            return convert_epochs(data, str(file), options, import_log, metadata)
        return [convert_raw(data, str(file), options, import_log, metadata)]
