"""Statistics of triaxial sensors along and across gravity, which do not depend on how a sensor is oriented.

In tensor names, S is the sensors and 3 their axes.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from blocknas.data.source import make_default_channel_names
from blocknas.models.features.base import (
    DerivedSignalFeatures,
    FeatureExtractor,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.features.window_statistics import WindowStatisticsFeatures
from blocknas.models.modules.functional import (
    EPSILON,
)
from blocknas.training.transfer import upload

# The weight of the previous sensor's gravity vector. It dominates if a sensor's mean is near zero, as for a gyroscope.
_PREVIOUS_SENSOR_WEIGHT = 0.1


def find_triaxial_sensors(channel_names: Sequence[str]) -> list[list[int]]:
    """Return the indices of each three channels whose names differ only in x, y and z.

    Channels with default names are grouped in consecutive triples, if their number is divisible by three.

    >>> find_triaxial_sensors(["EDA", "AccX", "AccY", "AccZ", "x_gyro", "y_gyro", "z_gyro"])
    [[1, 2, 3], [4, 5, 6]]
    """
    channel_count = len(channel_names)
    if list(channel_names) == make_default_channel_names(channel_count):
        if channel_count % 3:
            return []
        return [[index, index + 1, index + 2] for index in range(0, channel_count, 3)]
    name_to_index = {name.lower(): index for index, name in enumerate(channel_names)}
    sensors = []
    for name in name_to_index:
        for match in re.finditer("x", name):
            axis_names = [name[: match.start()] + axis + name[match.end() :] for axis in "xyz"]
            if all(axis_name in name_to_index for axis_name in axis_names):
                sensors.append([name_to_index[axis_name] for axis_name in axis_names])
    return sensors


def _compute_norm(vectors_BS3T: Tensor) -> Tensor:
    return vectors_BS3T.square().sum(2, keepdim=True).sqrt()


class MotionFeatures(DerivedSignalFeatures):
    extractor_classes = (WindowStatisticsFeatures,)

    def __init__(self, channel_count: int, sample_count: int, sensors: list[list[int]]) -> None:
        self.axis_channels = [channel for sensor in sensors for channel in sensor]
        super().__init__(channel_count, sample_count)

    def derive_signal(self, x_BCT: Tensor) -> Tensor:
        """Append the norm, the vertical component and the horizontal norm of each sensor as further channels."""
        axis_channels = upload(torch.tensor(self.axis_channels, dtype=torch.long), x_BCT.device)
        # A sensor at rest varies little beside gravity. In float32, its features would depend on rounding errors.
        vectors_BS3T = x_BCT.index_select(1, axis_channels).double().unflatten(1, (-1, 3))
        norm_BS1T = _compute_norm(vectors_BS3T)
        # The norm of this mean is 1 for an accelerometer at rest, and near 0 for a gyroscope.
        mean_BS31 = vectors_BS3T.mean(3, keepdim=True) / (norm_BS1T.mean(3, keepdim=True) + EPSILON)
        mean_BS31 = mean_BS31 * _compute_norm(mean_BS31) ** 4
        gravity_BS31 = mean_BS31 + _PREVIOUS_SENSOR_WEIGHT * mean_BS31.roll(1, 1)
        gravity_BS31 = gravity_BS31 / (_compute_norm(gravity_BS31) + 1e-6)
        vertical_BS1T = (vectors_BS3T * gravity_BS31).sum(2, keepdim=True)
        horizontal_BS1T = _compute_norm(vectors_BS3T - vertical_BS1T * gravity_BS31)
        derived_BCT = torch.cat([norm_BS1T, vertical_BS1T, horizontal_BS1T], 1).squeeze(2)
        return torch.cat([x_BCT, derived_BCT.to(x_BCT.dtype)], 1)


class MotionFamily(KernelRidgeFamily):
    description = "ridge regression on statistics of motion along and across gravity"

    def get_incompatibility(self) -> str | None:
        if not find_triaxial_sensors(self.channel_groups.names):
            return "it needs a sensor with the axes x, y and z"
        return self.check_input_shape(min_samples=16, max_channels=32)

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        return MotionFeatures(self.shape.channels, self.shape.samples, find_triaxial_sensors(self.channel_groups.names))
