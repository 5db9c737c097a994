"""PainMonit's arrays: `X.npy`, two one-hot label arrays and `subjects.npy`."""

from pathlib import Path

from blocknas.data.options import ImportOptions
from blocknas.data.readers import arrays
from blocknas.data.source import DataSource, find_child_path

CHANNELS = ["Bvp", "Eda_E4", "Resp", "Eda_RB", "Ecg", "Emg"]


def find_datasets(path: Path) -> list[Path]:
    directory = path.parent if path.suffix.lower() == ".npy" else path
    return [directory] if find_child_path(directory, "y_heater.npy", "y_covas.npy") else []


def read_dataset(directory: Path, options: ImportOptions) -> DataSource:
    label = options.label or "heater"
    if label.lower() in ("heater", "covas"):
        label = f"y_{label}"
    fixed_options = {"label": label, "axes": "channels-last", "channels": CHANNELS, "rate": 250.0}
    source = arrays.read_dataset(directory, options.model_copy(update=fixed_options))
    source.format = "painmonit"
    if label.lower() == "y_heater":
        source.class_names = dict(zip("012345", ["baseline", "not_painful", "P1", "P2", "P3", "P4"], strict=True))
    return source
