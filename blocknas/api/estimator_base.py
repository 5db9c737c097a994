"""The search as a scikit-learn estimator: the part that the classifier and the regressor share."""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from blocknas.api.data import open_in_memory_data
from blocknas.api.run_setup import materialize_search_space
from blocknas.config.job_file import make_config
from blocknas.config.settings import ExperimentConfig, flatten_settings
from blocknas.data.import_log import ImportLog
from blocknas.data.mne_objects import is_epochs, is_mne_data, read_epochs
from blocknas.data.options import ImportOptions
from blocknas.data.readers.arrays import convert_to_strings
from blocknas.data.source import find_name_index
from blocknas.data.window_arrays import has_masked_values, is_dataframe, is_dataframe_list
from blocknas.data.windowing.epoch_timing import is_same_start
from blocknas.errors import BlocknasError, format_list
from blocknas.inference.fitted_model import FittedModel
from blocknas.inference.input_data import is_same_rate
from blocknas.launch.local.in_process import fit_on_all_subjects, use_worker_settings
from blocknas.metrics import Array

_MISSING_GROUPS_MESSAGE = (
    "fit needs `groups`, the subject id of each window. The search validates on whole subjects; on a random split of "
    "windows it would select models that identify subjects. Call fit(X, y, groups=subject). cross_val_score passes "
    "its `groups` only to the splitter, so also give it params={'groups': subject}."
)
# The estimator sets some of these keys itself. The others select from the data or pool a subject's windows, which
# `predict` does not do.
_UNSUPPORTED_KEYS = ("data", "out", "task", "classes", "channels", "exclude_channels", "protocol.adapt", "cluster")
_SEARCH_PARAMETERS = ("trials", "families", "members", "metric", "space")


class EstimatorError(BlocknasError, ValueError):
    """scikit-learn expects invalid input to raise a ValueError."""


def _check_unmasked(values: Any, name: str) -> None:
    """scikit-learn's validation discards a mask, and uses the values behind it."""
    if has_masked_values(values):
        raise EstimatorError(f"{name} has masked values. Drop those windows, or fill the values.")


class UnmaskedScoreMixin:
    """Precedes scikit-learn's mixin in the base classes."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the predictions for `X`, as scikit-learn's estimators do.

        Parameters
        ----------
        X : array-like, shape (n_windows, n_channels, n_times) or (n_windows, n_times) | mne.Epochs
            Windows with the shape and the unit of the training data.
        y : array-like, shape (n_windows,)
            Class label or regression target of each window.
        sample_weight : array-like, shape (n_windows,), default=None
            Weight of each window.

        Returns
        -------
        score : float
            The accuracy of a classifier, or the R² of a regressor.
        """
        _check_unmasked(y, "y")
        _check_unmasked(sample_weight, "sample_weight")
        return float(super().score(X, y, sample_weight))  # type: ignore[misc]


def _read_windows(X: Any) -> tuple[Any, dict[str, Any]]:
    """Read MNE's `Epochs` as `run` does, into an array and the import options that describe it.

    Other input is passed through. scikit-learn's splitters turn `Epochs` into a list of `Epochs`, with one epoch each.
    """
    _check_unmasked(X, "X")
    if not is_mne_data(X):
        return X, {}
    epoch_sets = list(X) if isinstance(X, list | tuple) else [X]
    if not all(map(is_epochs, epoch_sets)):
        raise EstimatorError("X must be MNE's Epochs or a list of them. blocknas.run also takes Raw objects and dicts.")
    try:
        epochs = read_epochs(epoch_sets, ImportOptions(), ImportLog())
    except BlocknasError as error:
        raise EstimatorError(*error.args) from None
    windows = epochs.windows[0] if len(epochs.windows) == 1 else np.concatenate(epochs.windows)
    return windows, {"channels": epochs.channels, "rate": epochs.rate_hz, "facts": {"epoch_start": epochs.start}}


def _limit_split_counts(config: ExperimentConfig, subject_count: int) -> ExperimentConfig:
    """Reduce `protocol.blocks` and `protocol.inner_folds` to the maximum for a run on `subject_count` subjects."""
    block_count = max(2, min(config.protocol.blocks, subject_count))
    search_subject_count = subject_count - math.ceil(subject_count / block_count)
    fold_count = max(2, min(config.protocol.inner_folds, search_subject_count))
    protocol = config.protocol.model_copy(update={"blocks": block_count, "inner_folds": fold_count})
    return config.model_copy(update={"protocol": protocol})


class BaseSearchEstimator(BaseEstimator):  # type: ignore[misc]
    """Subclasses encode the targets, decode the network's outputs and document the parameters."""

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True, "subjects": True}

    def __init__(
        self,
        *,
        recipe: str = "default",
        trials: int | None = None,
        families: list[str] | str | None = None,
        members: int | None = None,
        metric: str | None = None,
        space: Any = None,
        settings: dict[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = 0,
        n_jobs: int | None = None,
        out: str | Path | None = None,
        verbose: bool = False,
    ) -> None:
        self.recipe = recipe
        self.trials = trials
        self.families = families
        self.members = members
        self.metric = metric
        self.space = space
        self.settings = settings
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.out = out
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, subjects: Any = None) -> Self:
        """Search on folds of whole subjects, then fit the selected models on all subjects.

        Parameters
        ----------
        X : array-like, shape (n_windows, n_channels, n_times) or (n_windows, n_times) | mne.Epochs
            The windows, in any unit. The trigger channels of `Epochs` are excluded.
        y : array-like, shape (n_windows,)
            Class label or regression target of each window.
        groups : array-like, shape (n_windows,), default=None
            Subject id of each window. It is required unless `subjects` is given.
        subjects : array-like, shape (n_windows,), default=None
            Alias of `groups`, which MOABB passes.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, metadata = _read_windows(X)
        _check_unmasked(y, "y")
        X, y = validate_data(self, X, y, allow_nd=True, dtype=[np.float32, np.float64], ensure_min_samples=2)
        if groups is None:
            groups = subjects
        if groups is None:
            raise EstimatorError(_MISSING_GROUPS_MESSAGE)
        subject_ids = convert_to_strings(groups)
        check_consistent_length(X, subject_ids)
        try:
            self._search_and_fit(X, y, subject_ids, metadata)
        except BlocknasError as error:
            raise EstimatorError(*error.args) from None
        self.window_shape_ = X.shape[1:]
        return self

    @property
    def network_(self) -> Any:
        """The torch module, from windows of shape (n_windows, n_channels, n_times) to (n_windows, n_outputs)."""
        return self.model_.network

    @property
    def members_(self) -> Any:
        """A data frame with one row per model that the search selected."""
        import pandas as pd

        fields = {"trial", "family", "share", "parameters"}
        return pd.DataFrame(
            [member.model_dump(include=fields) | {"params": member.family_params} for member in self.model_.members]
        )

    def _encode_targets(self, y: Array) -> tuple[Array, dict[str, Any]]:
        """Return the labels to store, and the job keys that they imply."""
        raise NotImplementedError

    def _build_job_settings(self) -> dict[str, Any]:
        user_settings = dict(flatten_settings(self.settings or {}))
        unsupported_keys = [
            key for key in user_settings if key in _UNSUPPORTED_KEYS or key.partition(".")[0] in _UNSUPPORTED_KEYS
        ]
        if unsupported_keys:
            raise BlocknasError(
                f"An estimator does not support {format_list(unsupported_keys)} in `settings`. Use blocknas.run."
            )
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        settings = {"recipe": self.recipe, "device": self.device, "seed": int(seed)} | user_settings
        for name in _SEARCH_PARAMETERS:
            if getattr(self, name) is not None:
                settings[f"search.{name}"] = getattr(self, name)
        return settings

    def _search_and_fit(self, X: Array, y: Array, subject_ids: Array, metadata: dict[str, Any]) -> None:
        y, task_settings = self._encode_targets(y)
        with ExitStack() as stack:
            settings = stack.enter_context(materialize_search_space(self._build_job_settings() | task_settings))
            source, settings = open_in_memory_data(X, y, subject_ids, {"axes": "channels-first"} | metadata, settings)
            if source.options.has_signal_transform or source.options.scale or source.options.exclude:
                raise BlocknasError("An estimator does not filter or scale. Do that in an earlier pipeline step.")
            config = _limit_split_counts(make_config(settings), source.subject_count)
            if self.out is None:
                run_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blocknas-")))
            else:
                # Clones share `out`, so each fit gets a subdirectory that is named after a hash of its inputs.
                space_source = config.space_file.read_text() if config.space_file else None
                digest = joblib.hash(
                    (X, y, subject_ids, config.get_result_settings(), config.crop, space_source, *metadata.values())
                )
                run_path = Path(self.out).expanduser().resolve() / digest[:16]
            worker_count = None if self.n_jobs == -1 else joblib.effective_n_jobs(self.n_jobs or 1)
            run = fit_on_all_subjects(config.model_copy(update={"out": run_path}), source, worker_count, self.verbose)
            with use_worker_settings():
                self.model_ = FittedModel.from_run(run)
            self.path_ = None if self.out is None else run_path

    def _match_epochs(self, X: Array, channels: list[str], rate: float, facts: dict[str, float]) -> Array:
        """Check `rate` and the epochs' start, and reorder `channels`, as far as the fit's data had them."""
        data_info = self.model_.data_info
        if data_info.rate_hz and not is_same_rate(rate, data_info.rate_hz):
            raise EstimatorError(f"X has a rate of {rate:g} Hz, and the fit had {data_info.rate_hz:g} Hz. Resample it.")
        fit_start = ImportOptions.model_validate(data_info.import_options).window_start
        if fit_start is not None and not is_same_start(facts["epoch_start"], fit_start, rate):
            raise EstimatorError(
                f"The epochs of X start {facts['epoch_start']:g} s from their event, and those of the fit "
                f"{fit_start:g} s. Cut them with the same `tmin`."
            )
        if "channels" not in data_info.import_options:
            return X
        indices = {name: find_name_index(name, channels) for name in data_info.channels}
        missing_channels = [name for name, index in indices.items() if index is None]
        if missing_channels:
            raise EstimatorError(
                f"The fit had channel {format_list(missing_channels)}, and X has only {format_list(channels, 20)}."
            )
        return X[:, [index for index in indices.values() if index is not None]]

    def _match_feature_names(self, frame: Any) -> Any:
        """Select and rename the columns of `frame` as in the fit's DataFrame, if it has all of them."""
        column_names = [str(name) for name in frame.columns]
        indices = [find_name_index(name, column_names) for name in self.feature_names_in_]
        if None in indices or len(set(column_names)) < len(column_names):
            return frame
        return frame.iloc[:, indices].set_axis(self.feature_names_in_, axis=1)

    def _convert_frames(self, X: Any) -> Any:
        """Convert a DataFrame with a column per channel, or a list of them, to an array of windows."""
        from blocknas.data.tables.frames import convert_window_frames

        data_info = self.model_.data_info
        if is_dataframe(X) and len(data_info.channels) == 1 and X.shape[1] == data_info.stored_length:
            return X  # a row per window
        frames = [X] if is_dataframe(X) else X
        try:
            windows = convert_window_frames(frames, data_info.channels, [data_info.stored_length], data_info.rate_hz)
        except BlocknasError as error:
            raise EstimatorError(*error.args) from None
        return windows.signals

    def _add_missing_axes(self, X: Any) -> Any:
        """After a fit on 3-D windows, accept one window, and windows without the axis of their only channel."""
        X = np.asarray(X) if isinstance(X, list | tuple) else X
        shape = np.shape(X)
        if shape == self.window_shape_:
            return np.asarray(X)[None]
        if len(shape) in (1, 2) and (1, shape[-1]) == self.window_shape_:
            return np.asarray(X).reshape(-1, *self.window_shape_)
        return X

    def _compute_outputs(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        X, metadata = _read_windows(X)
        if metadata:
            X = self._match_epochs(X, **metadata)
        elif len(self.window_shape_) == 2:
            X = self._add_missing_axes(self._convert_frames(X) if is_dataframe(X) or is_dataframe_list(X) else X)
        elif is_dataframe(X) and hasattr(self, "feature_names_in_"):
            X = self._match_feature_names(X)
        X = validate_data(self, X, reset=False, allow_nd=True, dtype=[np.float32, np.float64])
        if X.shape[1:] != self.window_shape_:
            raise EstimatorError(f"X has windows of shape {X.shape[1:]}, and the fit had {self.window_shape_}.")
        return self.model_(X[:, None] if X.ndim == 2 else X)
