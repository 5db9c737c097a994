"""Selecting classes and channels, and refusing to resume a run with different data or code."""

import json

import numpy as np
import pytest
from helpers import make_dataset, prepare_run, run_worker

from blocknas import BlocknasError
from blocknas.config.job_file import make_config, parse_overrides
from blocknas.data.dataset import read_subjects
from blocknas.data.store import Store


def test_classes_are_merged_and_channels_excluded(tmp_path):
    arrays = make_dataset(class_count=4, channel_count=3)
    run = prepare_run(tmp_path / "run", arrays, classes={"over 0.5": [3, 2], "rest": "0"}, exclude_channels=["1"])
    assert run.data_info.classes == ["over 0.5", "rest"]
    assert run.data_info.channels == ["0", "2"]
    class_by_label = {0: "rest", 2: "over 0.5", 3: "over 0.5"}
    for subject in read_subjects(Store(run.store_path), run.data_info):
        assert subject.labels.tolist() == [class_by_label[label] for label in arrays["y"][subject.window_indices]]
        assert np.array_equal(subject.signals, arrays["X"][subject.window_indices][:, [0, 2]])
    with pytest.raises(BlocknasError, match="merged was"):
        prepare_run(tmp_path / "run", arrays, classes={"over 0.5": [3, 0], "rest": [2]}, exclude_channels=["1"])
    assert make_config(parse_overrides(["classes={a=[0, 1], b=[2]}"])).classes == {"a": ["0", "1"], "b": ["2"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": {"a": [0], "b": [0, 1]}}, "given twice"),
        ({"classes": {"a": [0], "b": []}}, "at least one label"),
        ({"classes": {"a": [0, 1]}}, "two classes or more"),
        ({"exclude_channels": "0,1"}, "leaves no channel"),
        ({"exclude_channels": "eda"}, "there is no 'eda'"),
    ],
)
def test_invalid_classes_and_channels_are_rejected(tmp_path, settings, message):
    with pytest.raises(BlocknasError, match=message):
        prepare_run(tmp_path / "run", make_dataset(), **settings)


def test_test_subject_label_does_not_affect_its_model_through_stratification(tmp_path):
    arrays = make_dataset(subject_count=12, windows_per_subject=6)
    settings = {"search.trials": 1, "search.families": "quantiles"}

    def predict_test_subject(name, labels):
        run = prepare_run(tmp_path / name, arrays | {"y": labels}, **settings)
        return run_worker(run, ["s3"]).subject_results[0]

    labels = np.arange(72) % 12 // 6
    original = predict_test_subject("original", labels)
    flipped = predict_test_subject("flipped", np.where(arrays["subject"] == "s3", 1, labels))
    assert (original.labels != flipped.labels).all()
    assert np.array_equal(original.probabilities, flipped.probabilities)


def test_manifest_without_subject_labels_keeps_unstratified_folds(tmp_path):
    def prepare_splits(name, arrays):
        return [block.split for block in prepare_run(tmp_path / name, arrays).blocks]

    mixed_label_arrays = make_dataset(subject_count=16, windows_per_subject=2)
    subject_label_arrays = mixed_label_arrays | {"y": np.arange(32) % 16 // 8}
    unstratified_splits = prepare_splits("unstratified", mixed_label_arrays)
    assert prepare_splits("run", subject_label_arrays) != unstratified_splits

    manifest_file = tmp_path / "run/run.json"
    manifest = json.loads(manifest_file.read_text())
    for subject in manifest["data"]["subjects"].values():
        del subject["label"]
    manifest_file.write_text(json.dumps(manifest))
    assert prepare_splits("run", subject_label_arrays) == unstratified_splits


@pytest.mark.parametrize("edited_name", ["user_package/__init__.py", "user_package/sizes.py", "user_lazy.py"])
def test_resume_rejects_edited_module_of_search_space(tmp_path, monkeypatch, edited_name):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "user_package").mkdir()
    sources = {
        "user_package/__init__.py": "from .sizes import WIDTH\n",
        "user_package/sizes.py": "WIDTH = 4\n",
        "user_lazy.py": "",
        "unrelated.py": "",
        "space.py": "import torch\nimport user_package\ndef space(trial, shape):\n    import user_lazy\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(shape.classes))\n",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    settings = {"search.space": f"{tmp_path}/space.py:space"}
    prepare_run(tmp_path / "run", make_dataset(), **settings)
    (tmp_path / "unrelated.py").write_text("# edited\n")
    prepare_run(tmp_path / "run", make_dataset(), **settings)
    (tmp_path / edited_name).write_text(sources[edited_name] + "# edited\n")
    with pytest.raises(BlocknasError, match=r"module user_\S+, which search.space imports, has changed"):
        prepare_run(tmp_path / "run", make_dataset(), **settings)
