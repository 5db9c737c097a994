"""The input of a `WindowDataset`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LazyWindows:
    """Windows that are read or computed on demand. It is indexed like an array, with an array of indices."""

    shape: tuple[int, int, int]  # windows, channels, samples
    read_windows: Callable[[NDArray[np.int64]], NDArray[np.float32]]  # thread-safe, unless `is_generated`
    # Whether the windows are expensive to compute. If so, they are cached like features, and only the main thread
    # requests them, in ranges that depend on `shape` alone.
    is_generated: bool = False

    def __getitem__(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.read_windows(indices)


@dataclass(frozen=True)
class SubjectWindows:
    id: str
    signals: NDArray[np.float32] | LazyWindows
    labels: NDArray[Any]
    window_indices: NDArray[Any]
    train_mask: NDArray[np.bool_]
    test_mask: NDArray[np.bool_]
    calibration_mask: NDArray[np.bool_] | None = None  # the windows that `protocol.adapt` fits this subject's scaler on
    digest: str = ""  # identifies `signals` and `calibration_mask` within the namespace of the feature cache
