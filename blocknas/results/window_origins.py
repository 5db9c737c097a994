"""The file, time and row of each scored window. The run keeps a copy, so its tables can be written without a store."""

import math

from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import HashedRecord, read_record, write_record

ORIGINS_FILENAME = "origins.json"


class WindowOrigins(HashedRecord):
    format: int = 1
    files: list[str]
    # By window index: the index into `files`, the time in seconds, and the data row in a table (0 in other formats).
    windows: dict[int, tuple[int, float | None, int]]


def write_origins(run: RunDirectory) -> None:
    from blocknas.data.store import Store

    store = Store(run.store_path)
    if not store.info.files:
        return
    windows = {
        window_index: (int(file_index), None if math.isnan(time) else time, int(row))
        for window_index, (file_index, time, row) in store.get_test_window_origins().items()
    }
    write_record(run.path / ORIGINS_FILENAME, WindowOrigins(files=store.info.files, windows=windows))


def read_origin_columns(run: RunDirectory) -> tuple[list[str], dict[int, list[str | float]]]:
    """Return the column names, and their cells by window index. Both are empty for data imported from arrays."""
    origins = read_record(run.path / ORIGINS_FILENAME, WindowOrigins)
    if origins is None:
        return [], {}
    has_rows = any(row for _, _, row in origins.windows.values())
    cells_by_window: dict[int, list[str | float]] = {}
    for window_index, (file_index, time, row) in origins.windows.items():
        cells_by_window[window_index] = [origins.files[file_index], "" if time is None else time]
        if has_rows:
            cells_by_window[window_index].append(row)
    columns = ["file", "time", "row"] if has_rows else ["file", "time"]
    return columns, cells_by_window
