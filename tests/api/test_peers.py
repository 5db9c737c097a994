"""Integration with MOABB and braindecode, which `make test-peers` installs into a separate directory."""

import functools
import importlib.util
import runpy

import numpy as np
import pytest
from doc_commands import run_example
from helpers import PROJECT_ROOT, make_dataset

from blocknas import BlockNASClassifier
from blocknas.storage.run_directory import RunDirectory


@pytest.mark.xdist_group("in this process")
def test_moabb_example_fits_only_on_training_subjects(tmp_path, monkeypatch):
    monkeypatch.setenv("_MNE_FAKE_HOME_DIR", str(tmp_path))
    monkeypatch.setenv("MNE_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("moabb")
    quick_classifier = functools.partial(BlockNASClassifier, families="covariance", trials=1, out="fits")
    monkeypatch.setattr("blocknas.BlockNASClassifier", quick_classifier)
    table = runpy.run_path(str(PROJECT_ROOT / "examples/moabb_evaluation.py"))["table"]
    assert sorted(table.subject.astype(int)) == [1, 2, 3, 4]
    assert table.score.between(0, 1).all()  # the signals are noise
    training_subjects = sorted(RunDirectory(path).subjects for path in (tmp_path / "fits").iterdir())
    assert training_subjects == [["1", "2", "3"], ["1", "2", "4"], ["1", "3", "4"], ["2", "3", "4"]]


@pytest.mark.xdist_group("in this process")
@pytest.mark.parametrize("space_kind", ["class", "module"])
def test_braindecode_model_is_searched_with_and_without_builtin_families(space_kind, tmp_path):
    EEGNet = pytest.importorskip("braindecode.models").EEGNet

    space = {"class": EEGNet, "module": EEGNet(2, 2, 64, F1=4)}[space_kind]
    X, y, subject = make_dataset(window_length=64).values()
    families = "spectrum" if space_kind == "module" else None
    model = BlockNASClassifier(space=space, families=families, trials=2, settings={"search.epochs": 1}, out=tmp_path)
    assert np.isfinite(model.fit(X, y, groups=subject).predict_proba(X)).all()
    trials = RunDirectory(model.path_).deployment_block.read_trials()
    assert [trial.family for trial in trials] == ["own", families or "own"]
    assert trials[0].state == "complete"


@pytest.mark.skipif(not importlib.util.find_spec("braindecode"), reason="braindecode is not installed")
def test_braindecode_example_runs(tmp_path):
    assert "own " in run_example(tmp_path, "braindecode_family.py")
