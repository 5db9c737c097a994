"""One person must not be imported under two subject ids."""

import json

import numpy as np
import pytest
from helpers import save_npz
from table_inputs import (
    count_subject_windows,
    generate_noise,
    join_import_notes,
    make_dataframe,
    preview_import,
    write_csv,
)

import blocknas
from blocknas import BlocknasError


def write_recordings(directory, names):
    """Write one CSV file for each of the space-separated `names`."""
    for seed, name in enumerate(names.split()):
        write_csv(directory / f"{name}.csv", seed=seed)
    return directory


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [
        ("s1_day1 s1_day2 s2_day1 s2_day2", "s1 s2"),
        ("P01-Session1 P01-Session2 P02-Session1 P02-Session2", "P01 P02"),
        ("sub-01_ses-pre sub-01_ses-post sub-02_ses-pre sub-02_ses-post", "sub-01 sub-02"),
        ("anna_pre anna_post ben_pre ben_post", "anna ben"),
        ("anna_2024-03-01 anna_2024-03-08 ben_2024-03-02 ben_2024-03-09", "anna ben"),
        ("S001R01 S001R02 S002R01 S002R02", "S001 S002"),
        ("07_v1 07_v2 08_v1 08_v2", "07 08"),
        ("p1s1 p1s2 p2s1 p2s2", "p1 p2"),
        ("visit1_s1 visit2_s1 visit1_s2 visit2_s2", "s1 s2"),
        ("s1 s1(2) s2 s2_retest", "s1 s2"),
        ("day1/s1 day1/s2 day2/s1 day2/s2", "s1 s2"),
        ("train/s1 train/s2 test/s1 test/s2", "s1 s2"),
        ("s1_visit1/a s1_visit2/a s2_visit1/a s2_visit2/a", "s1 s2"),
        ("data/s1/a data/s1/b data/s2/a data/s2/b", "s1 s2"),
        ("anna/1 anna/2 ben/1 ben/2", "anna ben"),
    ],
)
def test_sessions_in_paths_merge_into_one_subject(tmp_path, names, expected_ids):
    assert count_subject_windows(write_recordings(tmp_path, names)) == dict.fromkeys(expected_ids.split(), 8)


@pytest.mark.parametrize(
    "names",
    [
        "s1_1 s1_2 s2_1 s2_2",
        "s1a s1b s2a s2b",
        "01a 01b 02",
        "A01T A01E A02T A02E",
        "s1_rest s1_walk s2_rest s2_walk",
        "rest_s1 walk_s1 rest_s2 walk_s2",
        "anna_1 anna_2 ben_1 ben_2",
        "anna anna_2 ben",
        "anna anna2 ben ben2",
        "anna1 anna2 ben1 ben2",
        "s1_001 s1_002 s2_003",
        "anna_240301 anna_240308 ben_240302",
        "01_0301 01_0308 02_0302",
        "walking/s1 walking/s2 running/s1 running/s2",
        "walking/1 walking/2 running/1 running/2 running/3 walking/3",
        "lab1/s1 lab1/s2 lab2/s1 lab2/s2",
        "day1 day2 day3",
        "S01 s1 s2",
        "01 1 2",
    ],
)
def test_ambiguous_file_names_require_ids_option(tmp_path, names):
    with pytest.raises(BlocknasError, match="--ids exact"):
        preview_import(write_recordings(tmp_path, names))
    assert len(count_subject_windows(tmp_path, ids="exact")) == len({name.split("/")[0] for name in names.split()})


@pytest.mark.parametrize(
    "names",
    [
        "s1 s2 s10 s11",
        "1 2 11 12",
        "m01 f01 m02",
        "control_1 control_2 patient_1 patient_2",
        "071309_w_21 071313_m_41 080209_w_21",
        "data_1600_watch data_1601_watch",
        "anna ben dave sean",
        "s1_day1 s2_day1",
        "rec1 rec2",
        "hg_S01 hg_S02 sp_S03",
        "control01 control02 patient01",
        "sub_20190101 sub_20190102",
    ],
)
def test_unambiguous_file_names_become_subject_ids(tmp_path, names):
    assert set(count_subject_windows(write_recordings(tmp_path, names))) == set(names.split())


def test_pattern_extracts_subject_and_label(tmp_path):
    for seed, name in enumerate(["rest/hg_01_a", "rest/hg_01_b", "walk/hg_01_a", "walk/hg_02_a", "other"]):
        write_csv(tmp_path / f"{name}.csv", make_dataframe(seed=seed, label=None))
    info = preview_import(tmp_path, pattern="{label}/{subject}_{session}.csv")
    assert [(subject.id, subject.class_windows) for subject in info.subjects] == [
        ("hg_01", {"rest": 8, "walk": 4}),
        ("hg_02", {"walk": 4}),
    ]
    assert "1 file (other.csv): not named like --pattern" in join_import_notes(info)
    with pytest.raises(BlocknasError, match="matches none"):
        preview_import(tmp_path, pattern="x{subject}.csv")


def test_class_directories_are_rejected_as_subjects(tmp_path):
    for seed, label in enumerate(["calm", "angry"]):
        write_csv(tmp_path / label / "anna.csv", make_dataframe(seed=seed, label=label))
    with pytest.raises(BlocknasError, match="which are the classes"):
        preview_import(tmp_path)


def write_subjects(directory, input_format, subject_ids):
    """Write two windows for each of `subject_ids`, as a table or as arrays."""
    if input_format == "table":
        table = make_dataframe(16 * len(subject_ids), subject=np.repeat(subject_ids, 16), label=0)
        return write_csv(directory / "all.csv", table)
    window_count = 2 * len(subject_ids)
    arrays = {"X": generate_noise(window_count, 1, 8), "y": [0] * window_count, "subject": np.repeat(subject_ids, 2)}
    return save_npz(directory / "all.npz", arrays)


@pytest.mark.parametrize("input_format", ["table", "arrays"])
@pytest.mark.parametrize(
    "pair",
    [
        ("01", "1"),
        ("007", "07"),
        ("A", "a"),
        ("Mary Ann", "MaryAnn"),
        ("S01", "s01"),
        ("S1", "S01"),
        ("sub-01", "01"),
        ("P 3", "P_3"),
        ("s1_day1", "s1_day2"),
        ("s1_a", "s1_b"),
        ("Jo", "ＪＯ"),
        ("José", "Jose"),
        ("3.1", "3.2"),
    ],
)
def test_similar_ids_require_ids_option(tmp_path, pair, input_format):
    source = write_subjects(tmp_path, input_format, [*pair, "zed"])
    with pytest.raises(BlocknasError, match=r"look like one person.*--ids merge"):
        preview_import(source)
    assert sorted(count_subject_windows(source, ids="merge").values()) == [2, 4]
    assert len(count_subject_windows(source, ids="exact")) == 3
    assert count_subject_windows(source, same={pair[1]: pair[0]}) == {pair[0]: 4, "zed": 2}


@pytest.mark.parametrize("input_format", ["table", "arrays"])
@pytest.mark.parametrize("pair", [("2", "2.0"), ("2", " 2 "), ("2", "2.000000e+00"), ("Zoë", "Zoe\u0308")])
def test_equivalent_ids_are_merged(tmp_path, pair, input_format):
    assert count_subject_windows(write_subjects(tmp_path, input_format, pair)) == {pair[0]: 4}


def test_distinct_array_ids_are_not_modified(tmp_path):
    subject_ids = ["01", "2.0", " anna ", "3_4", "34"]
    source = write_subjects(tmp_path, "arrays", subject_ids)
    assert count_subject_windows(source) == dict.fromkeys(subject_ids, 2)


def test_run_rejects_zero_padded_array_ids(tmp_path):
    source = write_subjects(tmp_path, "arrays", ["01", "1", "02", "2", "3"])
    message = r"'01', '1' look like one person.*--ids merge.*--ids exact.*\['02', '2'\]"
    with pytest.raises(BlocknasError, match=message):
        blocknas.run(source, out=tmp_path / "run")
    with np.load(source) as arrays, pytest.raises(BlocknasError, match=message):
        blocknas.run(arrays["X"], arrays["y"], arrays["subject"], out=tmp_path / "run")


def test_existing_store_with_zero_padded_ids_opens(tmp_path):
    source = write_subjects(tmp_path, "arrays", ["01", "1"])
    store_path = blocknas.import_data(source, tmp_path / "data.zarr", ids="exact")
    # Earlier releases wrote such stores without the option.
    metadata = json.loads((store_path / "zarr.json").read_text())
    del metadata["attributes"]["blocknas"]["import_options"]["ids"]
    (store_path / "zarr.json").write_text(json.dumps(metadata))
    assert count_subject_windows(store_path) == {"01": 2, "1": 2}


@pytest.mark.parametrize("name", ["user", "Patient ID", "subj", "participant_no", "person"])
def test_subject_column_aliases_are_recognized(tmp_path, name):
    for seed, activity in enumerate(["walk", "sit"]):
        table = make_dataframe(seed=seed, label=activity, **{name: np.repeat([7, 8], 16)})
        write_csv(tmp_path / f"{activity}.csv", table)
    assert count_subject_windows(tmp_path) == {"7": 4, "8": 4}


def test_id_column_requires_subject_option(tmp_path):
    path = write_csv(tmp_path / "all.csv", make_dataframe(ID=np.repeat([7, 8], 16)))
    with pytest.raises(BlocknasError, match="--subject ID"):
        preview_import(path)


@pytest.mark.parametrize("partition_columns", [["session", "subject"], ["subject"], ["label", "subject", "session"]])
def test_parquet_partition_keys_are_read_as_columns(tmp_path, partition_columns):
    table = make_dataframe(
        96, subject=np.arange(96) // 32, session=np.arange(96) // 16 % 2, label=np.arange(96) // 8 % 2
    )
    table.to_parquet(tmp_path / "write_recordings", partition_cols=partition_columns)
    assert preview_import(tmp_path / "write_recordings").channels == ["emg"]
    assert count_subject_windows(tmp_path / "write_recordings") == {"0": 4, "1": 4, "2": 4}


def test_id_variant_in_one_row_is_rejected(tmp_path):
    with pytest.raises(BlocknasError, match="look like one person"):
        preview_import(write_csv(tmp_path / "all.csv", make_dataframe(subject=["ANNA"] + ["anna"] * 31)))


def test_numbered_visits_in_column_require_ids_option(tmp_path):
    path = write_csv(tmp_path / "all.csv", make_dataframe(subject=np.repeat(["anna_1", "anna_2", "ben_1", "ben_2"], 8)))
    with pytest.raises(BlocknasError, match="--ids merge"):
        preview_import(path)
    assert count_subject_windows(path, ids="merge") == {"anna": 2, "ben": 2}
