"""A test subject cannot influence its own model, and the audit and the canary detect injected leaks."""

import hashlib
import json

import numpy as np
import pytest
from helpers import PROJECT_ROOT, make_dataset, prepare_run, run_cli, run_worker
from injected_leaks import LEAK_INJECTORS

import blocknas
from blocknas.results.audit.checks import audit_run

TEST_SUBJECT = "s1"
TINY_PAPER = {"recipe": "paper", "search.trials": 2, "search.epochs": 2, "search.ranges": {"width": 0.5, "dense0": 128}}
CANARY_VIOLATION = f"scrambling subject {TEST_SUBJECT} changed the weights"


def run_original_and_perturbed(directory, **settings):
    """Run twice. The second dataset has other labels for the test subject, and noise in its even windows."""
    perturbed = make_dataset()
    rows = np.flatnonzero(perturbed["subject"] == TEST_SUBJECT)
    perturbed["y"][rows] = 1
    perturbed["X"][rows[::2]] = np.random.default_rng(1).normal(30, 50, perturbed["X"][rows[::2]].shape)
    return (
        run_worker(prepare_run(directory / "original", make_dataset(), **settings), [TEST_SUBJECT]),
        run_worker(prepare_run(directory / "perturbed", perturbed, **settings), [TEST_SUBJECT]),
    )


def has_model_changed(original_results, perturbed_results):
    """Compare the predictions for the test subject's odd windows, which are the same in both datasets."""
    original = original_results.subject_results[0].probabilities
    perturbed = perturbed_results.subject_results[0].probabilities
    assert not np.array_equal(original[::2], perturbed[::2])
    return not np.array_equal(original[1::2], perturbed[1::2])


@pytest.mark.parametrize(
    "settings",
    [
        {"protocol.kind": "block"},
        {"protocol.kind": "nested"},
        {"protocol.kind": "fixed"},
        {"model.fusion": "late", "search.ranges.filters": 16, "crop.length": 24, "search.trials": 2},
        TINY_PAPER,
        {**TINY_PAPER, "model.fusion": "late"},
    ],
    ids=["block", "nested", "fixed", "late-filters-shifts", "paper", "paper-late"],
)
def test_model_is_independent_of_test_subject(tmp_path, settings):
    assert not has_model_changed(*run_original_and_perturbed(tmp_path, **settings))


def test_refit_is_independent_of_earlier_refits_by_same_worker(tmp_path):
    isolated_run = prepare_run(tmp_path / "isolated", make_dataset())
    expected = run_worker(isolated_run, ["s5"]).subject_results[0]
    block_subjects = list(isolated_run.get_subject_block("s5").test_subjects)
    actual = run_worker(prepare_run(tmp_path / "block", make_dataset()), block_subjects).subject_results[-1]
    assert len(block_subjects) > 1
    assert actual.subject == "s5"
    assert [fit.weights for fit in actual.fits] == [fit.weights for fit in expected.fits]


@pytest.mark.parametrize("leak", LEAK_INJECTORS)
def test_injected_leak_changes_model_and_fails_audit_if_tracked(tmp_path, monkeypatch, leak):
    LEAK_INJECTORS[leak](monkeypatch.setattr)
    original, perturbed = run_original_and_perturbed(tmp_path, **{"search.trials": 2})
    assert has_model_changed(original, perturbed)
    violations = audit_run(original, None).violations
    is_detected = any(violation.startswith("Leak") and TEST_SUBJECT in violation for violation in violations)
    assert is_detected == (leak != "untracked")


def inject_leak_into_subprocesses(leak, directory, monkeypatch):
    code = f"from injected_leaks import LEAK_INJECTORS\nLEAK_INJECTORS[{leak!r}](setattr)\n"
    (directory / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", f"{directory}:{PROJECT_ROOT / 'tests'}:{PROJECT_ROOT}")


@pytest.mark.slow
def test_canary_reproduces_weights_of_run(run_copy):
    audit = blocknas.audit(run_copy, canary=TEST_SUBJECT)
    (canary,) = audit.canaries
    assert audit.passed
    assert canary.with_real_data == canary.with_scrambled_data == canary.in_the_run


def test_canary_detects_untracked_leak(tmp_path, monkeypatch):
    run = prepare_run(tmp_path / "run", make_dataset(), **{"protocol.kind": "fixed"})
    run_worker(run, [TEST_SUBJECT])
    inject_leak_into_subprocesses("untracked", tmp_path, monkeypatch)
    audit = blocknas.audit(run.path, canary=TEST_SUBJECT)
    assert not audit.passed
    assert any(CANARY_VIOLATION in violation for violation in audit.violations)


@pytest.mark.slow
def test_canary_command_fails_on_search_leak(run_copy, tmp_path, monkeypatch):
    inject_leak_into_subprocesses("search", tmp_path, monkeypatch)
    process = run_cli("audit", run_copy, "--canary", TEST_SUBJECT)
    assert process.returncode == 1
    assert CANARY_VIOLATION in process.stdout


def update_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    has_hash = content.pop("record_sha256", None) is not None
    text = json.dumps(content)
    if has_hash:  # the new hash is valid, so that only the audit can detect the change
        body = text[:-1]
        text = f'{body},"record_sha256":"{hashlib.sha256(body.encode()).hexdigest()}"}}'
    path.write_text(text)


def replace_bytes(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def truncate_files(paths):
    for path in paths:
        path.write_bytes(b"")


@pytest.mark.parametrize(
    ("tamper", "expected_text"),
    [
        (lambda run: truncate_files(run.glob("blocks/0/trials/*.predictions-0.*")), "out-of-fold"),
        (lambda run: update_json(run / "blocks/0/selection.json", score=0.123), "selection"),
        (lambda run: replace_bytes(run / "predictions.csv", b"s0,0,0,", b"s0,0,1,"), "predictions.csv"),
        (lambda run: replace_bytes(run / "subjects.csv", b"\ns2,", b"\ns7,"), "subjects.csv"),
        (lambda run: update_json(run / "summary.json", mean_accuracy=0.999), "summary.json"),
        (lambda run: update_json(run / "blocks/0/trials/00000.result.json", scores=[1, 2]), "score"),
        (lambda run: (run / "blocks/0/trials/00000.fold-0.json").unlink(), "record of a fold"),
    ],
)
def test_audit_names_tampered_file(run_copy, tamper, expected_text):
    assert blocknas.audit(run_copy).passed
    tamper(run_copy)
    assert any(expected_text in violation for violation in blocknas.audit(run_copy).violations)


def test_audit_detects_swapped_checkpoint(tmp_path):
    results = run_worker(prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": 1}))
    other_checkpoint = next(results.run.path.glob("blocks/1/trials/*.fold-*.safetensors")).read_bytes()
    for path in results.run.path.glob("blocks/0/trials/*.fold-*.safetensors"):
        path.write_bytes(other_checkpoint)
    assert any("checkpoint" in violation for violation in audit_run(results, None).violations)


def test_shuffled_labels_score_at_chance(tmp_path):
    arrays = make_dataset(subject_count=8, windows_per_subject=100)
    settings = {"search.trials": 3}
    true_score = run_worker(prepare_run(tmp_path / "true", arrays, **settings)).summary["mean_score"]
    arrays["y"] = np.random.default_rng(0).permutation(arrays["y"])
    shuffled_score = run_worker(prepare_run(tmp_path / "shuffled", arrays, **settings)).summary["mean_score"]
    assert true_score > 0.85
    assert abs(shuffled_score - 0.5) < 3 * np.sqrt(0.25 / 800)
