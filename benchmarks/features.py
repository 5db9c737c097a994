"""Times each fixed feature extractor of the default recipe on one thread, in microseconds of CPU time per window.

Usage: python benchmarks/features.py DATA.npz... A batch is as large as in a run: one subject, or 2^18 values.
"""

import sys
import time
import timeit
from pathlib import Path

import numpy as np
import torch

from blocknas.config.recipes import DEFAULT_RECIPE
from blocknas.data.source import make_default_channel_names
from blocknas.models.family import ChannelGroups
from blocknas.models.network import DataShape
from blocknas.models.registry import FAMILIES
from blocknas.training.device import configure_device

FAMILY_NAMES = [name for name in DEFAULT_RECIPE.families if FAMILIES[name].is_closed_form]


@torch.no_grad()
def time_extractor(family_name, windows_BCT, channel_names):
    """Return the least of five timings, or 0 if the family does not suit the data."""
    window_count, channel_count, sample_count = windows_BCT.shape
    groups = ChannelGroups(channel_names, [range(channel_count)])
    family = FAMILIES[family_name](DataShape(channel_count, sample_count, classes=2), groups)
    if family.get_incompatibility():
        return 0
    extractor = family.feature_extractor
    return 1e6 * min(timeit.repeat(lambda: extractor(windows_BCT), timer=time.process_time, number=1)) / window_count


def main():
    configure_device(None)
    print(f"{'':14}", *(f"{name[:11]:>11}" for name in [*FAMILY_NAMES, "total"]))
    for path in map(Path, sys.argv[1:]):
        arrays = np.load(path)
        X = arrays["X"]
        window_count = max(1, min(len(X) // len(set(arrays["subject"])), 2**18 // X[0].size))
        windows_BCT = torch.from_numpy(X[:window_count].astype(np.float32))
        channel_names = arrays["channels"].tolist() if "channels" in arrays else make_default_channel_names(X.shape[1])
        durations = [time_extractor(name, windows_BCT, channel_names) for name in FAMILY_NAMES]
        print(f"{path.stem:14}", *(f"{duration:11.0f}" for duration in [*durations, sum(durations)]), flush=True)


if __name__ == "__main__":
    main()
