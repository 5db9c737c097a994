"""The job keys that shape the built-in search space."""

import pytest
from helpers import make_dataset, make_search_space, prepare_run, read_fit_log, run_worker

from blocknas import BlocknasError
from blocknas.config.hyperparameters import LogUniformRange


def test_incompatible_family_is_skipped_with_reason(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(channel_count=1), **{"search.trials": 7})
    skipped_families = run_worker(run).summary["left_out"]
    assert skipped_families["covariance"] == "it needs 2 channels or more"
    assert {fit["family"] for fit in read_fit_log(run.path)}.isdisjoint(skipped_families)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search.ranges.hidden": [33]}, "takes 32, 64 in the family statistics"),
        ({"search.ranges.depth": [3]}, "has no depth"),
        ({"model.params.lr": -1}, "positive"),
        ({"search.families": "rocket"}, "there is no 'rocket', only statistics"),
        ({"search.families": "rhythms"}, "rhythms: it needs windows of 64 samples"),
        ({"search.metric": "log_loss"}, "takes accuracy, balanced_accuracy, macro_f1, auroc"),
        ({"search.max_parameters": 5}, "search.max_parameters is too low"),
    ],
)
def test_invalid_settings_are_rejected_before_run_starts(tmp_path, settings, message):
    with pytest.raises(BlocknasError, match=message):
        prepare_run(tmp_path / "run", make_dataset(), **settings)
    assert not (tmp_path / "run").exists()


def test_restricted_range_contains_default(tmp_path):
    ranges = {"stages": {"low": 3, "high": 4}, "lr": {"low": 1e-4, "high": 1e-3}}
    space = make_search_space(tmp_path, make_dataset(), recipe="paper", search={"ranges": ranges})
    hyperparameters = space.hyperparameters["paper"]
    assert hyperparameters["stages"].domain == (3, 4)
    assert hyperparameters["stages"].default == 4
    assert hyperparameters["lr"].domain == LogUniformRange(1e-4, 1e-3)
    assert hyperparameters["lr"].default == 1e-4
