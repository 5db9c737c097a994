"""`search.size_budgets` and `search.max_macs`: the trials, selections, refits and scores of each limit."""

import json
import shutil

import pandas as pd
import pytest
from helpers import make_dataset, make_search_space, prepare_run, read_fit_log, run_worker

import blocknas
from blocknas import BlocknasError
from blocknas.results.audit.checks import audit_records
from blocknas.results.report.summary_text import iter_headline_rows
from blocknas.results.run_results import RunResults
from blocknas.storage.records import SubjectPredictions
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import read_record, write_record

# With 16, 32 and 64 kernels, these networks have 6,242, 22,722 and 86,402 parameters.
SETTINGS = {
    "search.families": "pyramid",
    "search.members": 1,
    "search.epochs": 2,
    "refit.epochs": 1,
    "search.max_parameters": 30_000,
    "search.size_budgets": [10_000, 100_000, 10_001],
    "search.trials": 7,
}


@pytest.fixture(scope="module")
def budget_run(tmp_path_factory):
    run = prepare_run(tmp_path_factory.mktemp("budgets") / "run", make_dataset(), **SETTINGS)
    run_worker(run)
    return run


@pytest.fixture
def budget_copy(budget_run, tmp_path):
    return RunDirectory(shutil.copytree(budget_run.path, tmp_path / "copy"))


def test_each_limit_selects_its_best_trial(budget_run):
    results = RunResults(budget_run)
    assert audit_records(results).violations == []
    for block_id, selection in results.selections.items():
        complete_trials = [trial for trial in results.trials[block_id] if trial.state == "complete"]
        assert {trial.params["kernels"] for trial in complete_trials} >= {16}
        assert {trial.params["kernels"] for trial in results.trials[block_id]} == {16, 32, 64}
        for limit, limit_selection in {30_000: selection, **selection.size_budgets}.items():
            trial = results.trials[block_id][limit_selection.members[0].trial]
            assert trial.scores[-1] == max(other.scores[-1] for other in complete_trials if other.parameters <= limit)
            assert limit_selection.parameter_count == trial.parameters <= limit
            assert limit_selection.mac_count == trial.macs > 0


def test_summary_has_a_held_out_score_per_budget(budget_run):
    results = RunResults(budget_run)
    summary = results.summary
    assert [budget["max_parameters"] for budget in summary["size_budgets"]] == [10_000, 100_000, 10_001]
    assert all(block["parameters"] <= 30_000 and block["macs"] > 0 for block in summary["blocks"])
    accuracies = []
    for block in budget_run.blocks:
        for _, record in block.iter_subject_predictions(block.read_selection().size_budgets[10_000]):
            assert record.fits[0].parameters <= 10_000
            hits = [
                row.index(max(row)) == label for row, label in zip(record.probabilities, record.labels, strict=True)
            ]
            accuracies.append(sum(hits) / len(hits))
    assert summary["size_budgets"][0]["mean_score"] == pytest.approx(sum(accuracies) / 6)


def test_a_trial_of_several_selections_is_refitted_once(budget_run):
    refits = [(fit["target"], fit["trial"]) for fit in read_fit_log(budget_run.path) if fit["stage"] == "refit"]
    expected = {
        (subject, selection.members[0].trial)
        for block in budget_run.blocks
        for selection in [block.read_selection(), *block.read_selection().size_budgets.values()]
        for subject in block.test_subjects
    }
    assert sorted(refits) == sorted(expected)
    assert len(expected) < 4 * 6


def find_budget_refit(run):
    """Return a test subject, and the file of its refit for a selection that only a size budget has."""
    block = next(block for block in run.blocks if len(block.read_selection().distinct_selections) > 1)
    subject = block.test_subjects[0]
    return subject, block.get_refit_file(block.read_selection().distinct_selections[-1], subject)


def test_resume_repeats_only_the_missing_refit(budget_copy, budget_run):
    subject, path = find_budget_refit(budget_copy)
    path.unlink()
    assert not budget_copy.is_complete()
    assert RunResults(budget_copy).missing_subjects == [subject]
    assert run_worker(budget_copy).budget_summaries == RunResults(budget_run).budget_summaries
    assert len(read_fit_log(budget_copy.path)) == len(read_fit_log(budget_run.path)) + 1


def test_audit_finds_a_leak_in_a_budgets_refit(budget_copy):
    subject, path = find_budget_refit(budget_copy)
    record = read_record(path, SubjectPredictions)
    record.fits[0].unread["fit"].remove(subject)
    write_record(path, record)
    assert f"Leak: the refit for subject {subject}" in audit_records(RunResults(budget_copy)).violations[0]


@pytest.mark.parametrize(("is_removed", "expected_message"), [(False, "does not match"), (True, "is missing")])
def test_audit_finds_an_oversized_or_missing_selection(budget_copy, is_removed, expected_message):
    block = budget_copy.blocks[0]
    selection = block.read_selection()
    small_selection = selection.size_budgets.pop(10_000)
    if not is_removed:
        member = small_selection.members[0].model_copy(update={"parameters": 10_001})
        selection.size_budgets[10_000] = small_selection.model_copy(update={"members": [member]})
    write_record(block.selection_file, selection)
    assert f"size budget 10,000 {expected_message}" in audit_records(RunResults(budget_copy)).violations[0]


def test_outputs_show_each_budget_and_the_audit_checks_its_score(budget_copy):
    result = blocknas.report(budget_copy.path)
    summary = result.summary
    score = f"{summary['size_budgets'][0]['mean_score']:.1%}"
    assert f"with at most 10,000 parameters, the held-out score was {score}" in result.methods
    for text in (result.methods, budget_copy.report_file.read_text(), str(list(iter_headline_rows(summary)))):
        assert "declared first" in text
    layers = pd.read_csv(budget_copy.path / "paper/architectures-10000.csv")
    assert layers.groupby("block").parameters.sum().max() == summary["size_budgets"][0]["parameters"]
    assert blocknas.audit(budget_copy.path).passed
    summary["size_budgets"][0]["mean_score"] += 0.01
    budget_copy.summary_file.write_text(json.dumps(summary))
    assert blocknas.audit(budget_copy.path).violations == [
        "size_budgets in summary.json does not match the predictions."
    ]


def test_only_networks_within_the_same_limits_prune(tmp_path):
    space = make_search_space(tmp_path, make_dataset(), **SETTINGS)
    small, medium, large = (space.initial_trials[0] | {"kernels": count} for count in (16, 32, 64))
    assert space.can_prune(small, medium) and space.can_prune(medium, medium)
    assert not space.can_prune(medium, small) and not space.can_prune(large, medium)


def test_max_macs_limits_trials_and_whole_ensembles(tmp_path):
    settings = {"search.max_macs": 40_000, "search.trials": 9, "search.size_budgets": 900}
    results = run_worker(prepare_run(tmp_path / "run", make_dataset(), **settings))
    assert audit_records(results).violations == []
    assert max(trial.macs or 0 for trial in results.all_trials) <= 40_000
    assert 0 < max(block["macs"] for block in results.summary["blocks"]) <= 40_000
    assert max(len(selection.members) for selection in results.selections.values()) > 1
    assert results.summary["size_budgets"][0]["parameters"] <= 900


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"search.max_macs": 5}, "search.max_macs is too low at 5: the smallest initial network has"),
        ({"search.size_budgets": "5,100000"}, "search.size_budgets is too low at 5"),
        ({"search.size_budgets": [900, 900]}, "lists a limit twice"),
        ({"search.size_budgets": [0]}, "size_budgets"),
        ({"search.size_budgets": [900], "search.trials": 1}, "needs at least 2"),
        ({"search.size_budgets": [900], "protocol.kind": "fixed"}, "drop search.size_budgets"),
    ],
)
def test_impossible_limit_is_refused(tmp_path, settings, expected_message):
    with pytest.raises(BlocknasError, match=expected_message):
        _ = make_search_space(tmp_path, make_dataset(), **settings).initial_trials
