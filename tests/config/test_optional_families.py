"""The default recipe searches its gradient-trained family only if the job has a setting that needs it."""

import pickle
from dataclasses import replace

import pytest
from helpers import make_config

from blocknas.config.recipes import DEFAULT_RECIPE, RECIPES, Recipe
from blocknas.config.settings import ExperimentConfig
from blocknas.config.stored_recipes import read_stored_recipe
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.registry import FAMILIES


@pytest.mark.parametrize(
    "settings",
    [{}, {"search.trials": 30}, {"search.metric": "accuracy"}, {"model.params": {"emphasis": 1.5, "landmarks": 0}}],
    ids=str,
)
def test_default_search_has_only_closed_form_families(settings):
    config = make_config(settings)
    assert config.family_names == config.resolve_defaults().family_names
    assert len(config.family_names) == DEFAULT_RECIPE.trials
    assert all(FAMILIES[name].is_closed_form for name in config.family_names)


@pytest.mark.parametrize(
    "settings",
    [
        {"protocol.kind": "fixed"},
        {"model.fusion": "late"},
        {"model.params": {"hidden": 32}},
        {"search.ranges": {"lr": [0.01]}},
        {"search.epochs": 3},
        {"refit.epochs": 3},
        {"training.augment": 0},
        {"search.families": "all"},
        {"recipe": "thorough"},
    ],
    ids=str,
)
def test_setting_of_a_gradient_fit_adds_the_optional_family(settings):
    assert make_config(settings).family_names[0] == "statistics"


def test_optional_family_lists_the_hyperparameters_that_only_it_has():
    for name, hyperparameter_names in DEFAULT_RECIPE.optional_families.items():
        assert set(hyperparameter_names) == FAMILIES[name].hyperparameters.keys() - KernelRidgeFamily.hyperparameters


def test_model_of_an_earlier_release_keeps_all_families():
    assert make_config({}).replace_recipe(read_stored_recipe("default", 3)).family_names[0] == "statistics"


def test_pickled_job_keeps_its_recipe(monkeypatch):
    content = pickle.dumps(make_config({}))
    monkeypatch.setitem(RECIPES, "default", replace(DEFAULT_RECIPE, optional_families={}))
    assert pickle.loads(content).resolved_recipe == DEFAULT_RECIPE


@pytest.mark.parametrize("was_resumed", [False, True])
def test_pickled_job_of_version_0_5_keeps_all_families(was_resumed):
    stored_recipe = None
    if was_resumed:
        stored_recipe = Recipe.__new__(Recipe)
        vars(stored_recipe).update(vars(read_stored_recipe("default", 3)))
        del vars(stored_recipe)["optional_families"], vars(stored_recipe)["search_limits"]
    config = ExperimentConfig.__new__(ExperimentConfig)
    config.__setstate__(make_config({}).__getstate__() | {"__pydantic_private__": {"_stored_recipe": stored_recipe}})
    assert config.family_names[0] == "statistics"
    assert config.resolved_recipe.references == {}
