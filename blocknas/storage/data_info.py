"""The metadata of a run's data. The field names are stored keys, and are hashed into study names."""

from collections.abc import Iterable
from typing import Any

from blocknas.storage.serialization import Record


class SubjectInfo(Record):
    digest: str
    windows: int
    fit_windows: int
    score_windows: int
    # Set if all windows of the subject have the same label. Unlike the other fields it is not public: a block must not
    # read the label of its test subjects.
    label: str | None = None

    def drop_label(self) -> "SubjectInfo":
        return self.model_copy(update={"label": None})


class DataInfo(Record):
    """The data of a run, after the job's selection of classes, channels and subjects."""

    subjects: dict[str, SubjectInfo]
    classes: list[str]
    class_names: list[str]
    merged: dict[str, str] = {}  # store label to class, if the job's `classes` is a table
    channels: list[str]
    stored_length: int
    window: int
    shift_step: int
    rate_hz: float | None
    layout: str
    import_options: dict[str, Any]
    fingerprint: str

    @property
    def window_count(self) -> int:
        return sum(subject.windows for subject in self.subjects.values())

    def count_training_windows(self, subjects: Iterable[str]) -> int:
        return sum(self.subjects[subject].fit_windows for subject in subjects)

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def crop_count(self) -> int:
        return (self.stored_length - self.window) // self.shift_step + 1

    @property
    def is_simulated(self) -> bool:
        return self.layout == "simulated"
