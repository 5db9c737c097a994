"""Which hyperparameters of the ridge families a recipe or a job searches."""

import pytest
from helpers import make_dataset, make_search_space

from blocknas.search.sampler import propose_trial


@pytest.mark.parametrize(
    ("settings", "expected_names"),
    [
        ({}, set()),
        ({"recipe": "thorough"}, {"consistency", "distortion"}),
        ({"search.ranges": {"consistency": [0, 3]}}, {"consistency"}),
        ({"model.params": {"distortion": True}}, {"distortion"}),
    ],
)
def test_fixed_by_default_hyperparameter_is_searched_only_if_named(tmp_path, settings, expected_names):
    space = make_search_space(tmp_path, make_dataset(), **{"search.families": "spectrum"}, **settings)
    for trial_number in range(2):
        params = propose_trial(space, 0, trial_number, [], []).params
        assert params.keys() & {"consistency", "distortion"} == expected_names
        assert space.build_network(params).branches[0].use_sensor_augmentation == params.get("distortion", False)


@pytest.mark.parametrize(
    ("ranges", "expected"), [({}, [3, None, 0]), ({"consistency": [3], "distortion": [True]}, [3, None])]
)
def test_initial_trials_of_thorough_include_each_allowed_variant(tmp_path, ranges, expected):
    settings = {"recipe": "thorough", "search.families": "spectrum,compact", "search.ranges": ranges}
    initial_trials = make_search_space(tmp_path, make_dataset(), **settings).initial_trials
    assert [params.get("spectrum.consistency") for params in initial_trials] == expected
