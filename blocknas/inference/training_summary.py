"""A model's summary of its training data: totals and salted hashes, but nothing per subject."""

from collections.abc import Sequence

import numpy as np

from blocknas.config.cluster import ClusterSettings
from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import Array
from blocknas.data.stored_subject import StoredSubject
from blocknas.metrics import compute_class_weights, get_task_metrics
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.data_info import DataInfo
from blocknas.storage.serialization import Record

_HASHES_PER_SUBJECT = 8
_HASH_LENGTH = 16  # hexadecimal digits


class TrainingSummary(Record):
    subject_count: int
    window_count: int
    # Per class, and empty in a regression: the windows that were fitted on, and their frequency after class weights.
    class_window_counts: list[int]
    class_priors: list[float]
    # Windows are hashed instead of subject ids, because an id can be guessed and tested against its hash.
    salt: str
    window_hashes: list[str]

    def contains_any(self, windows: Array) -> bool:
        """Check whether any of `windows` is one of the training windows that have a hash."""
        return not set(self.window_hashes).isdisjoint(_hash_window(self.salt, window) for window in windows)


def _hash_window(salt: str, window: Array) -> str:
    return compute_sha256(salt.encode() + window.astype("<f4").tobytes())[:_HASH_LENGTH]


def _compute_class_priors(labels: Array, class_count: int, config: ExperimentConfig) -> list[float]:
    recipe = config.resolved_recipe
    imbalance_limit = recipe.max_imbalance
    exponent = 1 if imbalance_limit else get_task_metrics(config.task)[recipe.metric].class_weight_exponent
    weights = compute_class_weights(labels, class_count, exponent or 0, imbalance_limit or 1)
    weighted_counts = np.bincount(labels, minlength=class_count) * weights
    return [float(count) for count in weighted_counts / weighted_counts.sum()]


def summarize_training(
    subjects: Sequence[StoredSubject], amplitudes: Sequence[Array], data_info: DataInfo, config: ExperimentConfig
) -> TrainingSummary:
    """`amplitudes` has the peak-to-peak values of each subject, as windows × channels."""
    salt = compute_sha256(f"salt {data_info.fingerprint}".encode())[:32]
    window_hashes: set[str] = set()
    label_names = []
    for subject, subject_amplitudes in zip(subjects, amplitudes, strict=True):
        label_names += subject.labels[subject.train_mask].tolist()
        is_varying = subject_amplitudes.any(axis=1)  # any subject can have the same flat window
        indices = np.flatnonzero(subject.test_mask & is_varying)
        step = max(1, len(indices) // _HASHES_PER_SUBJECT)
        windows = subject.read_signals(indices[::step][:_HASHES_PER_SUBJECT])[..., -data_info.window :]
        window_hashes.update(_hash_window(salt, window) for window in windows)
    class_window_counts = []
    class_priors = []
    if not data_info.is_regression:
        class_indices = {name: index for index, name in enumerate(data_info.classes)}
        labels = np.array([class_indices[name] for name in label_names])
        class_window_counts = np.bincount(labels, minlength=len(data_info.classes)).tolist()
        class_priors = _compute_class_priors(labels, len(data_info.classes), config)
    return TrainingSummary(
        subject_count=len(data_info.subjects),
        window_count=data_info.window_count,
        class_window_counts=class_window_counts,
        class_priors=class_priors,
        salt=salt,
        window_hashes=sorted(window_hashes),
    )


def anonymize_data(data_info: DataInfo) -> DataInfo:
    """Remove the subjects, and the import options that can name them. Predictions need none of these."""
    options = {key: value for key, value in data_info.import_options.items() if key != "same"}
    options |= {key: f"{key}.csv" for key in ("events", "labels") if key in options}
    return data_info.model_copy(update={"subjects": {}, "fingerprint": "", "import_options": options})


def anonymize_job(config: ExperimentConfig) -> ExperimentConfig:
    """Remove the excluded subjects, the paths of the data and the run, and the cluster settings."""
    return config.model_copy(update={"data": None, "out": None, "exclude_subjects": [], "cluster": ClusterSettings()})
