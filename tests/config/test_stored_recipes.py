"""Runs, models and estimators keep the recipe that they were stored with."""

import json
import pickle
from dataclasses import replace

import pytest
from helpers import PROJECT_ROOT, make_dataset, prepare_run

from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.config.recipes import RECIPES
from blocknas.config.stored_recipes import read_stored_recipe
from blocknas.search.custom_space import create_search_space
from blocknas.search.sampler import propose_trial
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import CorruptRecordError

FORMAT_1_RUN = PROJECT_ROOT / "tests/fixtures/format-1/run"


def test_resume_ignores_change_of_current_recipe(tmp_path, monkeypatch):
    original_recipe = RECIPES["default"]
    prepare_run(tmp_path / "run", make_dataset())
    changed_recipe = replace(original_recipe, revision=99, families=("spectrum",), batch_size=7, members=2)
    monkeypatch.setitem(RECIPES, "default", changed_recipe)
    prepare_run(tmp_path / "run", make_dataset())
    config = RunDirectory(tmp_path / "run").config
    assert config.resolved_recipe == original_recipe
    assert pickle.loads(pickle.dumps(config)).resolved_recipe == original_recipe
    assert prepare_run(tmp_path / "new", make_dataset()).config.resolved_recipe == changed_recipe


@pytest.mark.parametrize(
    ("key", "value"), [("search.members", 2), ("search.metric", "accuracy"), ("training.batch_size", 8)]
)
def test_resume_rejects_omitted_recipe_override(tmp_path, key, value):
    prepare_run(tmp_path / "run", make_dataset(), **{key: value})
    prepare_run(tmp_path / "run", make_dataset(), **{key: value})
    with pytest.raises(BlocknasError, match=f"{key} was {value!r}"):
        prepare_run(tmp_path / "run", make_dataset())


@pytest.mark.parametrize("recipe_fields", [None, "default", {"families": 3}])
def test_manifest_with_invalid_recipe_is_corrupt(tmp_path, recipe_fields):
    manifest_file = prepare_run(tmp_path / "run", make_dataset()).path / "run.json"
    manifest = json.loads(manifest_file.read_text())
    manifest_file.write_text(json.dumps(manifest | {"schedule": recipe_fields}))
    with pytest.raises(CorruptRecordError, match=r"run\.json"):
        RunDirectory(tmp_path / "run")


@pytest.mark.parametrize(
    ("recipe_name", "revision", "later_families", "has_robust_head"),
    [
        ("default", 2, "", False),
        ("default", 3, "spectrogram motion", False),
        ("thorough", 1, "residual compact paper", False),
        ("thorough", 2, "scattering lags whitened envelope pyramid compact", True),
        ("thorough", 3, "scattering lags whitened envelope spectrogram motion tones segments pyramid", True),
    ],
)
def test_stored_revision_gives_released_parameter_names(recipe_name, revision, later_families, has_robust_head):
    config = make_config({"recipe": recipe_name}).replace_recipe(read_stored_recipe(recipe_name, revision))
    assert config.family_names[9:] == later_families.split()
    params = create_search_space(config, RunDirectory(FORMAT_1_RUN).data_info).initial_trials[1]
    assert params["family"] == "statistics_kernel"
    assert ("statistics_kernel.consistency" in params) == has_robust_head


@pytest.mark.parametrize(("channel_count", "fusion"), [(3, "early"), (64, "early"), (64, "late")])
def test_format_1_recipe_limits_parameter_count(tmp_path, channel_count, fusion):
    arrays = make_dataset(channel_count=channel_count, window_length=256, windows_per_subject=18, class_count=18)
    run = prepare_run(tmp_path / "run", arrays, **{"model.fusion": fusion})
    space = create_search_space(run.config.inherit_recipe(RunDirectory(FORMAT_1_RUN).config), run.data_info)
    proposals = []
    for trial_number in range(6):
        proposal = propose_trial(space, 0, trial_number, [], proposals)
        proposals.append(proposal)
        assert not proposal.skipped
        assert space.get_model_spec(proposal.params).build_network().count_parameters() <= 61_000
