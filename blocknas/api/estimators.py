"""The scikit-learn classifier and regressor. Users' pickles name this module, so the classes must stay in it."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from blocknas.api.estimator_base import BaseSearchEstimator, UnmaskedScoreMixin
from blocknas.api.stored_estimators import register_stored_classes
from blocknas.errors import BlocknasError
from blocknas.metrics import Array

register_stored_classes()


class BlockNASClassifier(UnmaskedScoreMixin, ClassifierMixin, BaseSearchEstimator):  # type: ignore[misc]
    """Search for a classifier of windows and fit it. This gives the model of `deploy`, without the evaluation.

    Parameters
    ----------
    recipe : str, default="default"
        Name of the recipe, such as `"thorough"` or `"paper"`. It supplies `trials`, `families`, `members` and `metric`
        where these are None.
    trials : int | None, default=None
        Number of trials (`search.trials`).
    families : list of str | str | None, default=None
        Model families to search (`search.families`).
    members : int | None, default=None
        Maximum number of ensemble members (`search.members`).
    metric : str | None, default=None
        Metric to optimize (`search.metric`), such as `"accuracy"` or `"balanced_accuracy"`.
    space : callable | type | torch.nn.Module | str | None, default=None
        A custom search space: a function of `(trial, shape)`, a torch module or its class, or `FILE.py:FUNCTION`.
    settings : dict | None, default=None
        Further job keys, such as `{"search.epochs": 10}`.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Device for fitting. Predictions are computed on the CPU.
    random_state : int | numpy.random.RandomState | None, default=0
        The job's seed, or a generator to draw it from.
    n_jobs : int | None, default=None
        Number of worker processes. -1 uses the whole machine, and None only this process. It does not affect the
        result.
    out : str | Path | None, default=None
        A directory that keeps a run directory per fit, so that an identical fit resumes. None keeps nothing.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    classes_ : ndarray, shape (n_classes,)
        The labels, in the order of the columns of `predict_proba`.
    path_ : Path | None
        The fit's run directory within `out`.
    window_shape_ : tuple of int
        `X.shape[1:]` of the training data.
    """

    def _encode_targets(self, y: Array) -> tuple[Array, dict[str, Any]]:
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise BlocknasError("Classification needs two classes or more, and y has one class.")
        return class_indices, {"classes": [str(index) for index in range(len(self.classes_))]}

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities of each window.

        Parameters
        ----------
        X : array-like, shape (n_windows, n_channels, n_times) or (n_windows, n_times) | DataFrame | mne.Epochs
            Windows with the shape and the unit of the training data. A single window may have the shape
            (n_channels, n_times), or be a DataFrame with a column per channel.

        Returns
        -------
        probabilities : ndarray, shape (n_windows, n_classes)
            The columns are in the order of `classes_`.
        """
        probabilities = self._compute_outputs(X)
        class_indices = [int(label) for label in self.model_.data_info.classes]
        return probabilities[:, np.argsort(class_indices)]

    def predict(self, X: Any) -> Array:
        """Predict the most probable class of each window.

        Parameters
        ----------
        X : array-like, shape (n_windows, n_channels, n_times) or (n_windows, n_times) | DataFrame | mne.Epochs
            Windows with the shape and the unit of the training data. A single window may have the shape
            (n_channels, n_times), or be a DataFrame with a column per channel.

        Returns
        -------
        labels : ndarray, shape (n_windows,)
            Elements of `classes_`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])


class BlockNASRegressor(UnmaskedScoreMixin, RegressorMixin, BaseSearchEstimator):  # type: ignore[misc]
    """Search for a regressor of windows and fit it. This gives the model of `deploy`, without the evaluation.

    Parameters
    ----------
    recipe : str, default="default"
        Name of the recipe, which supplies the search parameters that are None.
    trials, members : int | None, default=None
        Number of trials, and maximum number of ensemble members.
    families : list of str | str | None, default=None
        Model families to search.
    metric : {"mae", "rmse"} | None, default=None
        Metric to optimize.
    space : callable | type | torch.nn.Module | str | None, default=None
        A custom search space, as for `BlockNASClassifier`.
    settings : dict | None, default=None
        Further job keys.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Device for fitting.
    random_state : int | numpy.random.RandomState | None, default=0
        The job's seed, or a generator to draw it from.
    n_jobs : int | None, default=None
        Number of worker processes, as for `BlockNASClassifier`.
    out : str | Path | None, default=None
        A directory that keeps a run directory per fit, so that an identical fit resumes.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    path_ : Path | None
        The fit's run directory within `out`.
    window_shape_ : tuple of int
        `X.shape[1:]` of the training data.
    """

    def _encode_targets(self, y: Array) -> tuple[Array, dict[str, Any]]:
        return y.astype(float), {"task": "regression"}

    def predict(self, X: Any) -> Array:
        """Predict the target of each window.

        Parameters
        ----------
        X : array-like, shape (n_windows, n_channels, n_times) or (n_windows, n_times) | DataFrame | mne.Epochs
            Windows with the shape and the unit of the training data. A single window may have the shape
            (n_channels, n_times), or be a DataFrame with a column per channel.

        Returns
        -------
        targets : ndarray, shape (n_windows,)
            In the unit of the `y` that `fit` received.
        """
        return self._compute_outputs(X).reshape(-1)
