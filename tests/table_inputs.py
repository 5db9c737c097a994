"""Small tables and import shortcuts for the tests of data import.

Each call creates its own random generator, so no test depends on the tests that ran before it. Equal seeds give equal
signals: pass a different `seed` for each subject, because the import rejects a signal that two subjects share.
"""

import numpy as np
import pandas as pd

import blocknas
from blocknas.data.store import Store


def generate_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).round(6)


def make_dataframe(row_count=32, *, seed=0, **columns):
    """Return a noise channel `emg`, a `label` of 0 in the first half and 1 in the second, and `columns`.

    A column whose value is None is omitted.
    """
    defaults = {"emg": generate_noise(row_count, seed=seed), "label": 2 * np.arange(row_count) // row_count}
    return pd.DataFrame({name: values for name, values in (defaults | columns).items() if values is not None})


def write_csv(path, content=None, *, seed=0):
    """Write `content`, a string or a DataFrame. The default is `make_dataframe(seed=seed)`."""
    if content is None:
        content = make_dataframe(seed=seed)
    if not isinstance(content, str):
        content = content.to_csv(index=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, "utf-8")
    return path


def preview_import(source, **options):
    return blocknas.preview(source, **{"window": 8} | options)


def count_subject_windows(source, **options):
    return {subject.id: subject.windows for subject in preview_import(source, **options).subjects}


def import_subjects(source, output_directory, **options):
    store_path = blocknas.import_data(source, output_directory / "out.zarr", **{"window": 8} | options)
    return list(Store(store_path).to_source().subjects)


def join_import_notes(info):
    return " ".join(info.notes)
