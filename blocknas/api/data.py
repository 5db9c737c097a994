"""Creating and inspecting stores, and applying a deployed model to data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas.api.result import PathLike
from blocknas.config.job_file import validate_settings

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from blocknas.data.options import ImportOptions
    from blocknas.data.source import DataSource, SubjectData
    from blocknas.data.store_info import StoreInfo


def _expand_optional_path(path: PathLike | None) -> Path | None:
    return Path(path).expanduser() if path else None


def _parse_import_options(values: Mapping[str, Any]) -> "ImportOptions":
    from blocknas.data.options import ImportOptions

    return validate_settings(ImportOptions, {key: value for key, value in values.items() if value is not None})


def _split_subject_option(data: Any, options: Mapping[str, Any]) -> "tuple[Any, ImportOptions]":
    """Return the subject ids and the import options. For files, `subject` names a column and remains an option."""
    options = dict(options)
    subject_ids = None if isinstance(data, str | os.PathLike) else options.pop("subject", None)
    return subject_ids, _parse_import_options(options)


def open_in_memory_data(
    data: Any, y: Any, subject: Any, array_options: dict[str, Any], settings: dict[str, Any]
) -> "tuple[DataSource, dict[str, Any]]":
    """Open `data` with `array_options` and the import options in `settings`. Also return the remaining job keys."""
    from blocknas.config.settings import ExperimentConfig
    from blocknas.data.format_detection import open_data
    from blocknas.data.options import ImportOptions

    import_keys = ImportOptions.model_fields.keys() - ExperimentConfig.model_fields.keys()
    import_settings = {key: value for key, value in settings.items() if key in import_keys}
    job_settings = {key: value for key, value in settings.items() if key not in import_keys}
    return open_data(data, _parse_import_options(array_options | import_settings), y, subject), job_settings


def _open_source(data: Any, y: Any, options: dict[str, Any]) -> "DataSource":
    from blocknas.data.format_detection import open_data

    subject_ids, import_options = _split_subject_option(data, options)
    return open_data(data, import_options, y, subject_ids)


def _read_source(source: "DataSource", store_path: Path | None, plot: PathLike | None, progress: bool) -> "StoreInfo":
    """Read and validate all subjects of `source`, and write them to `store_path` unless it is None."""
    from blocknas.data.store import write_store
    from blocknas.data.store_info import scan_source
    from blocknas.launch.progress_display import track_item_progress
    from blocknas.results.report.sample_windows import WindowPlotter

    plotter = WindowPlotter(_expand_optional_path(plot))
    with track_item_progress("Subjects", source.subject_count, progress) as advance:

        def on_subject(subject: "SubjectData") -> None:
            plotter.add_subject(subject)
            advance()

        if store_path:
            store_info = write_store(source, store_path, on_subject).info
        else:
            store_info = scan_source(source, on_subject)[0]
    plotter.save_plot(store_info)
    return store_info


def import_data(
    source: Any, store: PathLike, *, y: Any = None, plot: PathLike | None = None, progress: bool = False, **options: Any
) -> Path:
    """Create a store from files, arrays or MNE objects.

    Parameters
    ----------
    source : str | Path | array-like | mne.Epochs | mne.io.Raw
        A file or directory that `blocknas import` reads, or data in memory as for `run`. An array has the shape
        (n_windows, n_channels, n_times).
    store : str | Path
        Path of the new store.
    y : array-like, shape (n_windows,), default=None
        Label of each window, for data in memory.
    plot : str | Path | None, default=None
        A `.png`, `.pdf` or `.svg` file, for a plot of a few windows per class.
    progress : bool, default=False
        Show a progress bar.
    **options
        The options of `blocknas import`, such as `label="class"` or `window="2s"`. For data in memory, `subject`
        holds the subject ids, shape (n_windows,).

    Returns
    -------
    path : Path
        Path of the store.
    """
    from blocknas.data.store import check_path_is_unused

    store_path = Path(store).expanduser()
    check_path_is_unused(store_path)
    _read_source(_open_source(source, y, options), store_path, plot, progress)
    return store_path


def preview(
    source: Any, *, y: Any = None, plot: PathLike | None = None, progress: bool = False, **options: Any
) -> "StoreInfo":
    """Read and validate data as `import_data` does, without writing a store.

    Parameters
    ----------
    source : str | Path | array-like | mne.Epochs | mne.io.Raw
        The data, as for `import_data`. An array has the shape (n_windows, n_channels, n_times).
    y : array-like, shape (n_windows,), default=None
        Label of each window, for data in memory.
    plot : str | Path | None, default=None
        Image file for the plot, as for `import_data`.
    progress : bool, default=False
        Show a progress bar.
    **options
        The options of `import_data`.

    Returns
    -------
    store_info : StoreInfo
        What `info` would return for the store.
    """
    return _read_source(_open_source(source, y, options), None, plot, progress)


def info(store: PathLike, *, verify: bool = True, plot: PathLike | None = None) -> "StoreInfo":
    """Describe a store.

    Parameters
    ----------
    store : str | Path
        Path of the store.
    verify : bool, default=True
        Read all subjects and verify their checksums.
    plot : str | Path | None, default=None
        A `.png`, `.pdf` or `.svg` file, for a plot of a few windows per class.

    Returns
    -------
    store_info : StoreInfo
        Has `subjects`, `channels`, `classes`, the `window` length in samples, the sampling rate `rate_hz`, and the
        `notes` of the import.
    """
    from blocknas.data.store import Store
    from blocknas.results.report.sample_windows import WindowPlotter

    opened_store = Store(Path(store).expanduser())
    plotter = WindowPlotter(_expand_optional_path(plot))
    if verify or plot:
        for subject in opened_store.to_source().subjects:  # reading a subject verifies its checksum
            plotter.add_subject(subject)
    plotter.save_plot(opened_store.info)
    return opened_store.info


def simulate(
    store: PathLike,
    *,
    subjects: int = 87,
    windows: int = 40,
    length: int = 1152,
    classes: int = 2,
    seed: int = 0,
    progress: bool = False,
) -> Path:
    """Create a store of simulated subjects with BioVid's channels.

    Parameters
    ----------
    store : str | Path
        Path of the new store.
    subjects : int, default=87
        Number of subjects, at least 2.
    windows : int, default=40
        Number of windows per subject, at least one per class.
    length : int, default=1152
        Window length in samples.
    classes : int, default=2
        Number of classes, from 2 to 5.
    seed : int, default=0
        Non-negative seed of the random number generator.
    progress : bool, default=False
        Show a progress bar.

    Returns
    -------
    path : Path
        Path of the store.
    """
    from blocknas.data.simulate import simulate_source

    store_path = Path(store).expanduser()
    _read_source(simulate_source(subjects, windows, length, classes, seed), store_path, None, progress)
    return store_path


def predict(
    model: PathLike,
    data: Any,
    *,
    y: Any = None,
    out: PathLike | None = None,
    allow_unusual: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Apply a deployed model to new data, which is preprocessed as the training data was.

    Parameters
    ----------
    model : str | Path
        The model directory that `deploy` wrote.
    data : str | Path | array-like | mne.Epochs | mne.io.Raw
        A store, or anything that `import_data` reads, in the units of the training data. An array has the shape
        (n_windows, n_channels, n_times).
    y : array-like, shape (n_windows,), default=None
        Label of each window, for data in memory. Labels are only used for the score.
    out : str | Path | None, default=None
        A CSV file for the predictions. It must be new or hold earlier predictions.
    allow_unusual : bool, default=False
        Accept data whose amplitude or offset suggests other units than those of the training data.
    **options
        The options of `import_data`. They default to those of the training data.

    Returns
    -------
    predictions : pandas.DataFrame
        One row per window, with the columns `window`, `predicted` and a probability `p_<class>` per class. If the data
        has labels, `attrs["score"]` holds `accuracy` and `balanced_accuracy` (0 to 1), or `mae` (in the labels' unit).
    """
    from blocknas.inference.destination import check_destination, write_predictions
    from blocknas.inference.predict import predict_data

    model_directory = Path(model).expanduser()
    subject_ids, user_options = _split_subject_option(data, options)
    output_path = _expand_optional_path(out)
    if output_path:
        data_path = data if isinstance(data, str | os.PathLike) else None
        input_paths = [model_directory, data_path, user_options.events, user_options.labels]
        check_destination(output_path, [Path(path).expanduser() for path in input_paths if path])
    table = predict_data(model_directory, data, user_options, y, subject_ids, allow_unusual)
    if output_path:
        write_predictions(table, output_path)
    return table


def load_network(model: PathLike) -> "torch.nn.Module":
    """Load a deployed model as a torch module.

    Parameters
    ----------
    model : str | Path
        The model directory that `deploy` wrote. If it has a `space.py`, that file is executed.

    Returns
    -------
    network : torch.nn.Module
        Maps float32 windows of shape (n_windows, n_channels, n_times), in the units of the training data, to class
        probabilities of shape (n_windows, n_classes), or in a regression to values of shape (n_windows, 1). It applies
        the model's scaling, but not the filters or the resampling of the import.
    """
    from blocknas.inference.model_card import read_model_card
    from blocknas.inference.network_loader import build_network

    model_directory = Path(model).expanduser()
    return build_network(model_directory, read_model_card(model_directory))
