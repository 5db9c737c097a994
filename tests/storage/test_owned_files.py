import random
from pathlib import Path

import pytest

from blocknas.storage.owned_files import OWNED_FILES_INDEX_FILENAME, OwnedFiles


def read_tree(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != OWNED_FILES_INDEX_FILENAME)
    return {path.relative_to(root).as_posix(): path.read_text() for path in files}


def write_model(root, contents):
    with OwnedFiles(root).replace_directory("model", reserved_names=("weights", "export", "README")) as directory:
        for name, content in contents.items():
            (directory / name).write_text(content)


def test_unmodified_files_need_no_backup(tmp_path):
    OwnedFiles(tmp_path).write_files({"a": "1", "paper/b": b"1"})
    OwnedFiles(tmp_path).write_files({"a": "2"})
    OwnedFiles(tmp_path).remove_files(["paper/b", "absent"])
    assert read_tree(tmp_path) == {"a": "2"}


@pytest.mark.parametrize("index_content", [None, "", "[]", '{"a": 1}', "\0\0"])
def test_unindexed_files_are_backed_up_unless_identical(tmp_path, index_content, caplog):
    for name in "abc":
        (tmp_path / name).write_text("old")
    if index_content is not None:
        (tmp_path / OWNED_FILES_INDEX_FILENAME).write_text(index_content)
    files = OwnedFiles(tmp_path)
    files.write_files({"a": "new", "b": "old"})
    files.remove_files(["c"])
    assert read_tree(tmp_path) == {"a": "new", "b": "old", "backups/1/a": "old", "backups/1/c": "old"}
    assert str(tmp_path / "backups/1") in caplog.text


def test_replace_directory_keeps_added_and_backs_up_edited_files(tmp_path):
    write_model(tmp_path, {"weights": "1", "export": "1", "README": "1"})
    (tmp_path / "model/README").write_text("edited")
    (tmp_path / "model/export").write_text("edited")
    (tmp_path / "model/extra").mkdir()
    (tmp_path / "model/extra/LICENSE").write_text("added")
    write_model(tmp_path, {"weights": "2", "README": "2"})
    assert read_tree(tmp_path) == {
        "model/weights": "2",
        "model/README": "2",
        "model/extra/LICENSE": "added",
        "backups/1/model/README": "edited",
        "backups/1/model/export": "edited",
    }


def test_interrupted_replacement_keeps_old_directory(tmp_path, monkeypatch):
    write_model(tmp_path, {"weights": "1"})
    with pytest.raises(KeyboardInterrupt), OwnedFiles(tmp_path).replace_directory("model") as directory:
        (directory / "weights").write_text("2")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {"model/weights": "1"}

    original_rename = Path.rename

    def interrupt_swap(source, target):
        if source.name == ".staged-model":
            raise KeyboardInterrupt
        return original_rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupt_swap)
    with pytest.raises(KeyboardInterrupt):
        write_model(tmp_path, {"weights": "2"})
    assert read_tree(tmp_path / "model") == {"weights": "1"}


def test_replacement_recovers_from_kill_between_renames(tmp_path):
    write_model(tmp_path, {"weights": "1"})
    (tmp_path / "model/LICENSE").write_text("added")
    (tmp_path / "model").rename(tmp_path / ".previous-model")
    write_model(tmp_path, {"weights": "2"})
    assert read_tree(tmp_path) == {"model/weights": "2", "model/LICENSE": "added"}


@pytest.mark.parametrize("seed", range(5))
def test_random_operations_preserve_user_edits(tmp_path, seed):
    rng = random.Random(seed)
    names = ["a", "model/weights", "model/README", "model/notes"]
    (tmp_path / "model").mkdir()
    edits = set()
    for step in range(30):
        name = rng.choice(names)
        operation = rng.choice(["edit", "edit", "write", "remove", "replace"])
        if operation == "edit":
            edits.discard(read_tree(tmp_path).get(name))
            (tmp_path / name).write_text(f"edit {step}")
            edits.add(f"edit {step}")
        elif operation == "write":
            OwnedFiles(tmp_path).write_files({name: f"output {step}"})
        elif operation == "remove":
            OwnedFiles(tmp_path).remove_files([name])
        else:
            write_model(tmp_path, {"weights": f"output {step}"})
        assert edits <= set(read_tree(tmp_path).values())
    assert not any(content.startswith("output") for content in read_tree(tmp_path / "backups").values())
