"""The transfer set of a distillation: augmented windows, which a teacher labels and a student is trained on.

Each subject's transfer windows are computed from that subject's windows alone. So one transfer set, and one
computation of the teacher's features, serves every fold and every block.
"""

import torch
from torch import Tensor

from blocknas.training.augmentation import apply_sensor_augmentation

# Every transfer window gets a sensor augmentation. Window i also gets the operation AUGMENTATIONS[i % 4].
AUGMENTATIONS = ("sensor", "mix", "splice", "shift")
_MAX_MIX_FRACTION = 0.5
_MAX_SENSOR_STRENGTHS = (1.2, 1.2, 0.4, 1.2)  # for each of AUGMENTATIONS
_LEVEL_LOG_GAIN_STD = 0.1
_LEVEL_OFFSET_STD = 0.3  # relative to the standard deviation of the subject's channel
_MAX_LOG_SPEED = 0.2
_SPLICE_SEGMENT_COUNT = 6
_PARTNER_RANK_FRACTION = 0.1


def _draw_partners(labels: Tensor, indices: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random window with the same label for each of `indices`, or in a regression with a similar label."""
    sorted_labels, order = labels.sort(stable=True)
    low = torch.searchsorted(sorted_labels, labels[indices])
    high = torch.searchsorted(sorted_labels, labels[indices], right=True)
    if labels.is_floating_point():
        margin = round(_PARTNER_RANK_FRACTION * len(labels))
        low = (low - margin).clamp_min(0)
        high = (high + margin).clamp_max(len(labels))
    offsets = torch.rand(len(indices), generator=generator, dtype=torch.float64) * (high - low)
    return order[low + offsets.long()]


def _mix_windows(first_BCT: Tensor, second_BCT: Tensor, generator: torch.Generator) -> Tensor:
    """Interpolate the means and the powers of two windows."""
    fractions_B11 = _MAX_MIX_FRACTION * torch.rand(len(first_BCT), 1, 1, generator=generator)
    first_mean = first_BCT.mean(2, keepdim=True)
    second_mean = second_BCT.mean(2, keepdim=True)
    first_part = (1 - fractions_B11).sqrt() * (first_BCT - first_mean)
    second_part = fractions_B11.sqrt() * (second_BCT - second_mean)
    return first_mean.lerp(second_mean, fractions_B11) + first_part + second_part


def _splice_windows(first_BCT: Tensor, second_BCT: Tensor, generator: torch.Generator) -> Tensor:
    """Take random time segments from the second window, with smooth transitions and the mean of the first."""
    choices_B1S = torch.randint(2, (len(first_BCT), 1, _SPLICE_SEGMENT_COUNT), generator=generator).float()
    ramp_B1T = torch.nn.functional.interpolate(choices_B1S, first_BCT.shape[2], mode="linear")
    angles_B1T = torch.pi / 2 * (3 * ramp_B1T - 1).clamp(0, 1)
    first_mean = first_BCT.mean(2, keepdim=True)
    second_mean = second_BCT.mean(2, keepdim=True)
    return first_mean + angles_B1T.cos() * (first_BCT - first_mean) + angles_B1T.sin() * (second_BCT - second_mean)


def _shift_windows(x_BCT: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each window by up to half of its length, and change its speed. It is reflected at its ends."""
    length = x_BCT.shape[2]
    uniform_2B11 = 2 * torch.rand(2, len(x_BCT), 1, 1, generator=generator) - 1
    shifts_B11 = (length / 2 * uniform_2B11[0] ** 3).round()  # mostly small, for windows that are aligned to an event
    speeds_B11 = (_MAX_LOG_SPEED * uniform_2B11[1]).exp()
    positions_B1T = length - 1 - (length - 1 - (speeds_B11 * torch.arange(length) + shifts_B11).abs()).abs()
    indices_BCT = positions_B1T.long().clamp(0, length - 2).expand_as(x_BCT)
    return x_BCT.gather(2, indices_BCT).lerp(x_BCT.gather(2, indices_BCT + 1), positions_B1T - indices_BCT)


def _perturb_sensors(x_BCT: Tensor, std_C1: Tensor, generator: torch.Generator) -> Tensor:
    max_strengths_B = torch.tensor(_MAX_SENSOR_STRENGTHS)[torch.arange(len(x_BCT)) % len(AUGMENTATIONS)]
    strengths_B11 = max_strengths_B[:, None, None] * torch.rand(len(x_BCT), 1, 1, generator=generator)
    mean_BC1 = x_BCT.mean(2, keepdim=True)
    log_gain_BC1, offset_BC1 = strengths_B11 * torch.randn(2, *mean_BC1.shape, generator=generator)
    level_change_BC1: Tensor = (
        mean_BC1 * (_LEVEL_LOG_GAIN_STD * log_gain_BC1).expm1() + _LEVEL_OFFSET_STD * std_C1 * offset_BC1
    )
    return apply_sensor_augmentation(x_BCT, strengths_B11, generator, delay=False) + level_change_BC1


def generate_transfer_windows(
    windows_NCT: Tensor, labels: Tensor, indices: Tensor, generator: torch.Generator
) -> Tensor:
    """Return an augmented copy of `windows_NCT[indices]`, which keeps its labels. All windows are one subject's."""
    x_BCT = windows_NCT[indices]
    partners = _draw_partners(labels, indices, generator)
    count = len(AUGMENTATIONS)
    x_BCT[1::count] = _mix_windows(x_BCT[1::count], windows_NCT[partners[1::count]], generator)
    x_BCT[2::count] = _splice_windows(x_BCT[2::count], windows_NCT[partners[2::count]], generator)
    x_BCT[3::count] = _shift_windows(x_BCT[3::count], generator)
    return _perturb_sensors(x_BCT, windows_NCT.std((0, 2), correction=0)[:, None], generator)
