"""Opening EEGLAB's `.set` files, which hold either a continuous recording or epochs."""

from pathlib import Path
from typing import Any

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.readers import import_optional_dependency


def open_eeglab_file(path: Path, import_log: ImportLog) -> Any:
    import mne

    try:
        return mne.io.read_raw_eeglab(path)
    except TypeError:  # MNE raises this for a file that holds epochs
        epochs = mne.read_epochs_eeglab(path)
    # MNE names an epoch after all of its events, joined by slashes.
    if any("/" in name for name in epochs.event_id):
        _label_by_locking_event(epochs, path, import_log)
    return epochs


def _label_by_locking_event(epochs: Any, path: Path, import_log: ImportLog) -> None:
    """Label each epoch, in place, by its event at time 0. An epoch without one gets no label."""
    variables = import_optional_dependency("pymatreader", "eeg", path).read_mat(path, ["EEG", "epoch"])
    fields = variables.get("EEG", variables)["epoch"]
    rate_hz = epochs.info["sfreq"]
    labels = []
    for types, latencies_ms in zip(fields["eventtype"], fields["eventlatency"], strict=True):
        names = [str(name) for name in np.ravel(np.array(types, object))]
        distances = np.abs(np.ravel(latencies_ms)) * rate_hz / 1000
        has_locking_event = len(names) == 1 or (len(names) > 1 and distances.min() < 1.5)
        labels.append(names.pop(distances.argmin()) if has_locking_event else "")
        import_log.add_skipped_events(names, "inside an epoch that is cut at another event")
    label_names, codes = np.unique(labels, return_inverse=True)
    epochs.event_id = {str(name): code for code, name in enumerate(label_names)}
    epochs.events[:, 0] = np.arange(len(labels)) * len(epochs.times) - round(epochs.tmin * rate_hz)
    epochs.events[:, 2] = codes
