import re

import pytest
from helpers import PROJECT_ROOT

from blocknas import BlocknasError
from blocknas.config.job_file import make_config, parse_overrides
from blocknas.config.settings import ExperimentConfig, flatten_settings
from blocknas.storage.stored_job import load_config


def parse_config(*assignments):
    return make_config(parse_overrides(assignments))


def test_overrides_accept_bare_strings_and_toml():
    config = parse_config(
        "recipe=Paper", "classes=[T0,T4]", "exclude_subjects=1e3,007", "cluster.time=12:00:00", "cluster.gpus=0"
    )
    assert (config.recipe, config.classes, config.exclude_subjects) == ("paper", ["T0", "T4"], ["1e3", "007"])
    assert (config.cluster.time, config.cluster.gpus) == ("12:00:00", "0")
    assert parse_config("classes=[0, 4]").classes == ["0", "4"]


@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("search.trails=3", "Unknown key search.trails. Did you mean search.trials?"),
        ("trials=3", "Did you mean search.trials?"),
        ("serach.trials=3", "Unknown key serach.trials"),
        ("search.trials=0", "search.trials"),
        ("protocol.beta=nan", "protocol.beta"),
        ("training.batch_size=1", "training.batch_size"),
        ("revision=2", "revision was removed: delete it from the job"),
        ("model.groups=[[0]]", "late"),
        ('cluster.partition="gpu\\nrm -rf ~"', "cluster.partition"),
        ("seed", "key=value"),
    ],
)
def test_invalid_override_error_names_key(assignment, expected_message):
    with pytest.raises(BlocknasError, match=re.escape(expected_message)):
        parse_config(assignment)


def test_job_file_with_bom_and_crlf_loads(tmp_path):
    (tmp_path / "job.toml").write_bytes(b"\xef\xbb\xbfseed = 3\r\n[search]\r\ntrials = 4\r\nepochs = 2\r\n")
    config = load_config(tmp_path / "job.toml", {"search": {"trials": 5}})
    assert (config.seed, config.trial_count, config.search_epochs) == (3, 5, 2)


@pytest.mark.parametrize("path", sorted(PROJECT_ROOT.glob("jobs/*.toml")), ids=lambda path: path.name)
def test_shipped_job_file_loads(path):
    assert load_config(path, {}).data


def test_every_key_is_documented():
    page = (PROJECT_ROOT / "docs/job-file.md").read_text()
    keys = [key for key, _ in flatten_settings(ExperimentConfig().model_dump()) if not key.startswith("cluster.cpu.")]
    assert [key for key in keys if f"`{key}`" not in page] == []
