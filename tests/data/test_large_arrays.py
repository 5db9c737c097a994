"""Memory-mapped arrays, from NumPy and MATLAB files, must give the store of the same arrays in memory."""

import struct
import tracemalloc

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import blocknas
from blocknas import BlocknasError
from blocknas.data import chunked_array, mapped_arrays, matlab_files

# The odd sizes make MATLAB pad the array.
X = np.random.default_rng(0).normal(size=(601, 3, 401)).astype(np.float32)
ARRAYS = {"X": X, "y": np.arange(601) // 7 % 2, "subject": np.arange(601) % 20}
LAYOUTS = {"windows first": ARRAYS, "windows last": ARRAYS | {"X": np.moveaxis(X, 0, -1)}}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(mapped_arrays, "MAX_IN_MEMORY_BYTES", 2**14)
    monkeypatch.setattr(mapped_arrays, "_MAX_MAPPED_BYTES", 2**18)
    monkeypatch.setattr(chunked_array, "MAX_CHUNK_BYTES", 2**17)
    monkeypatch.setattr(matlab_files, "_BLOCK_BYTES", 2**16)


@pytest.fixture(scope="module")
def expected_subjects():
    return blocknas.preview(X, y=ARRAYS["y"], subject=ARRAYS["subject"], allow_shared=True).subjects


def write_hdf5_matlab_file(path, arrays, struct_name=None):
    with h5py.File(path, "w", userblock_size=512) as file:
        group = file
        if struct_name:
            group = file.create_group(struct_name)
            group.attrs["MATLAB_class"] = np.bytes_("struct")
        for name, values in arrays.items():
            dataset = group.create_dataset(name, data=np.atleast_2d(values).T, chunks=True if struct_name else None)
            dataset.attrs["MATLAB_class"] = np.bytes_("single")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


WRITERS = {
    "plain.mat": savemat,
    "compressed.mat": lambda path, arrays: savemat(path, arrays | {"note": "text"}, do_compression=True),
    "struct.mat": lambda path, arrays: savemat(path, {"data": {"a": []} | arrays, "settings": {"gain": 2}}),
    "compressed_struct.mat": lambda path, arrays: savemat(path, {"study": arrays}, do_compression=True),
    "hdf5.mat": write_hdf5_matlab_file,
    "hdf5_struct.mat": lambda path, arrays: write_hdf5_matlab_file(path, arrays, "study"),
    "row_major.npz": lambda path, arrays: np.savez(path, **arrays | {"X": np.ascontiguousarray(arrays["X"])}),
    "column_major.npz": lambda path, arrays: np.savez(path, **arrays | {"X": np.asfortranarray(arrays["X"])}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITERS)
def test_mapped_file_gives_same_store(tmp_path, expected_subjects, name, layout):
    WRITERS[name](tmp_path / name, LAYOUTS[layout])
    assert blocknas.preview(tmp_path / name, allow_shared=True).subjects == expected_subjects


@pytest.mark.parametrize("name", ["plain.mat", "compressed_struct.mat", "hdf5_struct.mat", "column_major.npz"])
def test_signals_are_never_held_whole(tmp_path, name):
    WRITERS[name](tmp_path / name, ARRAYS)
    blocknas.preview(tmp_path / name, allow_shared=True)  # warms up lazy imports
    tracemalloc.start()
    blocknas.preview(tmp_path / name, allow_shared=True)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 0.9 * X.nbytes


def test_large_cell_array_is_read(tmp_path, expected_subjects):
    cells = np.fromiter(X, object)
    savemat(tmp_path / "cells.mat", ARRAYS | {"X": cells})
    assert blocknas.preview(tmp_path / "cells.mat").subjects == expected_subjects


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("plain.mat", lambda content: content[: len(content) // 2]),
        ("compressed.mat", lambda content: content[: len(content) // 2]),
        ("compressed.mat", lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]),
    ],
)
def test_corrupt_matlab_file_raises(tmp_path, name, corrupt):
    path = tmp_path / name
    WRITERS[name](path, ARRAYS)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(BlocknasError, match="truncated, corrupt"):
        blocknas.preview(path)


def append_matlab_object(path, name, class_name):
    """Append an instance of a class such as `string`, which the file holds as a reference to its subsystem data."""

    def pack(element_type, *parts):
        content = b"".join(parts)
        return struct.pack("<II", element_type, len(content)) + content + bytes(-len(content) % 8)

    ids = np.array([0xDD000000, 2, 1, 1, 1, 1], "<u4").tobytes()
    reference = pack(14, pack(6, struct.pack("<II", 13, 0)), pack(5, struct.pack("<ii", 6, 1)), pack(1), pack(6, ids))
    names = [pack(1, text.encode()) for text in (name, "MCOS", class_name)]
    path.write_bytes(path.read_bytes() + pack(14, pack(6, struct.pack("<II", 17, 0)), *names, reference))


@pytest.mark.parametrize("variables", [ARRAYS, {"study": ARRAYS}], ids=["variables", "struct"])
def test_unrelated_matlab_objects_are_skipped(tmp_path, expected_subjects, variables):
    savemat(tmp_path / "all.mat", variables)
    append_matlab_object(tmp_path / "all.mat", "comment", "string")
    append_matlab_object(tmp_path / "all.mat", "saved", "datetime")
    info = blocknas.preview(tmp_path / "all.mat")
    assert info.subjects == expected_subjects
    assert "Left out MATLAB objects" in info.notes[0]


def test_labels_as_matlab_object_raise_with_conversion(tmp_path):
    savemat(tmp_path / "all.mat", {"X": X, "subject": ARRAYS["subject"]})
    append_matlab_object(tmp_path / "all.mat", "y", "categorical")
    with pytest.raises(BlocknasError, match=r"no array `y`.*convert it with cellstr"):
        blocknas.preview(tmp_path / "all.mat")
