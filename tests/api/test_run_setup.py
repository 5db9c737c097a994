import shutil

import pytest
from helpers import make_dataset

import blocknas
from blocknas import BlocknasError
from blocknas.api.run_setup import archive_existing_run
from blocknas.config.job_file import make_config
from blocknas.storage.run_directory import read_manifest


def test_rejected_fresh_start_keeps_existing_run(run_copy):
    expected_files = sorted(run_copy.parent.rglob("*.*"))
    with pytest.raises(BlocknasError, match=r"search\.metric takes"):
        blocknas.run(*make_dataset().values(), out=run_copy, fresh=True, search={"metric": "unknown"})
    with pytest.raises(BlocknasError, match="inside the run directory"):
        blocknas.run(run_copy / "data.zarr", out=run_copy, fresh=True)
    with pytest.raises(BlocknasError, match="does not reuse the data"):
        blocknas.run(out=run_copy, fresh=True)
    assert sorted(run_copy.parent.rglob("*.*")) == expected_files


def test_each_fresh_start_uses_new_archive_directory(run_copy, finished_run, data_file):
    for number in (1, 2):
        with archive_existing_run(make_config({"out": run_copy, "data": data_file}), enabled=True, has_data=False):
            assert read_manifest(run_copy) is None
            run_copy.mkdir(exist_ok=True)
            shutil.copy(finished_run.path / "run.json", run_copy)
        assert read_manifest(run_copy.with_name(f"copy.old-{number}"))
    assert blocknas.status(run_copy.with_name("copy.old-1")).summary["mean_score"] == finished_run.mean_score
