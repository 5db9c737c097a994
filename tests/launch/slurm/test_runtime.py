"""Choosing the image's build command and directory, with mock runtimes that only print a version."""

import os
import pwd
import shutil
import tempfile
from types import SimpleNamespace

import pytest

from blocknas import BlocknasError
from blocknas.launch.slurm import runtime


@pytest.fixture
def get_build_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: pwd.getpwnam("nobody").pw_uid)
    monkeypatch.setattr(runtime, "SUBUID_FILE", tmp_path / "subuid")
    monkeypatch.setenv("PATH", str(tmp_path))

    def get_arguments(version, program="singularity"):
        (tmp_path / program).write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / program).chmod(0o755)
        return runtime.make_image_build_command("singularity", ["x.def"])[1:]

    return get_arguments


@pytest.mark.parametrize("version", ["apptainer version 1.1.9-1.el8", "singularity-ce version 3.11.5", "3.8.6", ""])
def test_old_runtime_is_rejected(get_build_arguments, version):
    with pytest.raises(BlocknasError, match=r"Apptainer 1\.2 or SingularityCE 4\.0"):
        get_build_arguments(version)


def test_unprivileged_build_uses_proot_or_fakeroot(get_build_arguments, tmp_path):
    assert get_build_arguments("apptainer version 1.10.0") == ["build", "x.def"]
    with pytest.raises(BlocknasError, match="proot"):
        get_build_arguments("singularity-ce version 4.1.1")
    assert get_build_arguments("", "proot") == ["build", "x.def"]
    (tmp_path / "subuid").write_text("nobody:100000:65536\n")
    assert get_build_arguments("singularity-ce version 4.0.0") == ["build", "--fakeroot", "x.def"]


def test_build_directory_must_have_enough_space(tmp_path, monkeypatch):
    small = tmp_path / "small"
    large = tmp_path / "large"
    small.mkdir()
    large.mkdir()
    free_bytes = {small: 2 * 10**9, large: 20 * 10**9}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes[path]))
    monkeypatch.setattr(tempfile, "tempdir", str(small))
    monkeypatch.delenv("APPTAINER_TMPDIR", raising=False)
    monkeypatch.delenv("SINGULARITY_TMPDIR", raising=False)
    assert runtime.choose_build_directory(large, 10**9) == small
    assert runtime.choose_build_directory(large, 12 * 10**9) == large
    monkeypatch.setenv("APPTAINER_TMPDIR", str(small))
    with pytest.raises(BlocknasError, match=r"needs 12 GB .*small has 2\.0 GB free.*APPTAINER_TMPDIR="):
        runtime.choose_build_directory(large, 12 * 10**9)
    monkeypatch.setenv("APPTAINER_TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(BlocknasError, match="absent is not a writable directory"):
        runtime.choose_build_directory(large, 1)
