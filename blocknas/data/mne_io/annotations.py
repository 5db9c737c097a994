"""Converting MNE's `Annotations` to events."""

from typing import Any

import numpy as np

from blocknas.data.windowing.recording import Event


def convert_annotations(annotations: Any, first_time: float) -> list[Event]:
    """`first_time` is the time of the recording's first sample on the annotations' clock."""
    onsets = (annotations.onset - first_time).tolist()
    durations = np.nan_to_num(annotations.duration).tolist()
    return list(map(Event, onsets, durations, map(str, annotations.description)))
