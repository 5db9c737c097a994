"""`permute`, `repeat` and `ablate` on small simulated runs."""

import shutil

import numpy as np
import pytest
import torch
from helpers import make_dataset, prepare_run, run_worker
from typer.testing import CliRunner

import blocknas
from blocknas import BlocknasError
from blocknas.analyses.ablate import create_ablation_variants
from blocknas.analyses.permute import create_permutation_variants
from blocknas.analyses.registry import summarize_analyses, write_variant_plan
from blocknas.analyses.repeat import create_seed_variants
from blocknas.cli.app import app
from blocknas.launch.variant_runner import VariantRunner
from blocknas.results.run_results import RunResults
from blocknas.search import label_permutation
from blocknas.storage.analysis_directory import AnalysisDirectory, VariantResult
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import write_record

SETTINGS = {"search.trials": 2, "search.families": "statistics_kernel,quantiles"}


def make_one_informative_channel_dataset():
    arrays = make_dataset(subject_count=8, windows_per_subject=16, effect_size=1.5)
    arrays["X"][:, 1] = make_dataset(subject_count=8, windows_per_subject=16, effect_size=0, seed=1)["X"][:, 1]
    return arrays


def complete_run(run_directory, arrays=None, **overrides):
    arrays = arrays or make_one_informative_channel_dataset()
    return run_worker(prepare_run(run_directory, arrays, **SETTINGS | overrides))


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return complete_run(tmp_path_factory.mktemp("reference") / "run").run


@pytest.fixture
def run(reference_run, tmp_path):
    return RunDirectory(shutil.copytree(reference_run.path, tmp_path / "moved"))


def compute_summary(run):
    return RunResults(run, summarize_analyses).summary


def plan_analysis(run, kind, variants):
    directory = AnalysisDirectory(run, kind)
    return directory, write_variant_plan(directory, variants, compute_summary(run))


def run_analysis(run, kind, variants):
    """Run `variants` in this process, and return the run's new summary."""
    assert VariantRunner(*plan_analysis(run, kind, variants), torch.device("cpu"), "test", None).run_pending_variants()
    return compute_summary(run)


@pytest.mark.parametrize("has_one_label_per_subject", [False, True])
@pytest.mark.slow
def test_permutation_matches_run_on_permuted_labels(run, tmp_path, monkeypatch, has_one_label_per_subject):
    arrays = make_one_informative_channel_dataset()
    if has_one_label_per_subject:
        arrays["y"] = np.arange(128) % 2
        run = complete_run(tmp_path / "run", arrays).run
    permutations = []
    permute_labels = label_permutation.permute_labels

    def record_permutation(*arguments):
        permutations.append(permute_labels(*arguments))
        return permutations[-1]

    monkeypatch.setattr(label_permutation, "permute_labels", record_permutation)
    section = run_analysis(run, "permute", create_permutation_variants(3)[::2])["permutation"]
    # Check the second permutation, because it reuses the features that the first has cached.
    labels = np.column_stack(permutations[1][0]).ravel()
    assert (labels != arrays["y"]).any()
    assert section["scores"][1] == complete_run(tmp_path / "permuted", arrays | {"y": labels}).summary["mean_score"]
    assert section["shuffled"] == ("between subjects" if has_one_label_per_subject else "within subjects")


@pytest.mark.slow
def test_permute_resumes_and_updates_report(run):
    first_section = run_analysis(run, "permute", create_permutation_variants(1))["permutation"]
    first_result_file = run.path / "permute/draw-0.json"
    modification_time = first_result_file.stat().st_mtime_ns
    result = CliRunner().invoke(app, ["permute", str(run.path), "--draws=3", "--workers=2"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "p = 0.25: 0 of 3 draws" in result.stdout
    section = blocknas.status(run.path).summary["permutation"]
    assert (section["p_value"], section["draws"], section["scores"][0]) == (0.25, 3, first_section["scores"][0])
    assert first_result_file.stat().st_mtime_ns == modification_time
    assert not [path for path in (run.path / "permute").iterdir() if path.is_dir()]
    assert (run.path / "paper/permutation.pdf").exists()
    assert "0 of 3 draws" in run.report_file.read_text()


def test_permute_stops_early_regardless_of_completion_order(run):
    directory, plan = plan_analysis(run, "permute", create_permutation_variants(100))

    def finish_permutations(*indices):
        for index in indices:
            result = VariantResult(trials=2, scores={plan.metric: plan.observed - index % 2}, values={}, seconds=0)
            write_record(directory.get_result_file(plan.variants[index]), result)
        section = compute_summary(run)["permutation"]
        return section["p_value"], section["draws"], section["complete"]

    assert finish_permutations(0, 1, *range(3, 50)) == (2 / 3, 2, False)
    directory.get_result_file(plan.variants[2]).write_text("{")
    assert "permute: 51 of 100 runs are left" in blocknas.status(run.path).messages[0]
    assert finish_permutations(2) == (20 / 39, 39, True)
    assert not list(directory.iter_pending_variants(plan))


def test_repeat_matches_run_with_next_seed_and_is_dropped_on_extension(run, tmp_path):
    section = run_analysis(run, "repeat", create_seed_variants(run, 1))["repeat"]
    actual = RunResults(RunDirectory(run.path / "repeat/seed-1"))
    expected = complete_run(tmp_path / "expected", seed=1)
    assert list(actual.iter_prediction_rows()) == list(expected.iter_prediction_rows())
    assert section["seeds"] == [0, 1]
    assert section["scores"][1] == expected.summary["mean_score"]
    extended_run = complete_run(run.path, **{"search.trials": 3}).run
    assert "repeat" not in compute_summary(extended_run)


@pytest.mark.slow
def test_ablate_identifies_informative_channel(run):
    run_analysis(run, "ablate", create_ablation_variants(run, {"noise": ["1"]}))
    noise, informative = blocknas.ablate(run.path, ["0"], workers=2, progress=False).summary["ablation"]["without"]
    assert noise["name"] == "noise"
    assert informative["channels"] == ["0"]
    assert informative["difference"] < -0.3 < -0.05 < noise["difference"]
    assert informative["p_holm"] < 0.05 < noise["p_holm"]
    comparison = blocknas.compare(run.path / "ablate/without-0", run.path)[0]
    assert comparison.interval == pytest.approx(informative["interval"])


def repeat_partial_run(path):
    shutil.rmtree(path / "blocks/0")
    blocknas.repeat(path)


@pytest.mark.parametrize(
    ("start_analysis", "message"),
    [
        (lambda path: blocknas.permute(path, 0), "draws must be from 1"),
        (lambda path: blocknas.ablate(path, ["eda"]), "must hold channels of the run"),
        (lambda path: blocknas.ablate(path, [["0", "1"]]), "no channel is left"),
        (lambda path: blocknas.repeat(path, seed=3), "different experiment"),
        (repeat_partial_run, "partial run"),
    ],
)
def test_invalid_analysis_is_rejected_before_planning(run, start_analysis, message):
    with pytest.raises(BlocknasError, match=message):
        start_analysis(run.path)
    assert not list(run.path.glob("*/plan.json"))
