"""Search braindecode's EEGNet together with the built-in families, on simulated subjects. Requires braindecode."""

from pathlib import Path

from braindecode.models import EEGNet

import blocknas


def build_eegnet(trial, shape):
    trial.suggest_float("lr", 1e-3, 1e-2, log=True)
    filter_count = trial.suggest_categorical("filters", [4, 8, 16])
    return EEGNet(n_chans=shape.channels, n_outputs=shape.classes, n_times=shape.samples, F1=filter_count)


store = Path("runs/example-cohort.zarr")
if not store.exists():
    blocknas.simulate(store, subjects=6, windows=20, length=128)
result = blocknas.run(store, out="runs/example-eegnet", search={"space": build_eegnet, "families": "all"})
print(result)
print(result.trials.groupby("family").inner_score.max())
