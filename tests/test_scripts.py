"""How `make` gets its Python. The installers here are mocks; tests/cluster/test_readme.py uses a real one."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import PROJECT_ROOT

PYTHON = os.path.realpath(sys.executable)
VERSION = (PROJECT_ROOT / ".python-version").read_text().strip()
INSTALL = f'mkdir -p .python/bin && ln -s "{PYTHON}" .python/bin/python{VERSION}'


@pytest.fixture
def checkout(tmp_path):
    """A checkout, with a directory `bin` that holds the whole PATH."""
    root = tmp_path / "my checkout"
    shutil.copytree(PROJECT_ROOT / "scripts", root / "scripts")
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(PROJECT_ROOT / name, root)
    (root / "bin").mkdir()
    for name in ("make", "cat", "tr", "rm", "mkdir", "ln", "dirname", "grep", "cp"):
        (root / "bin" / name).symlink_to(shutil.which(name))
    return root


def add_program(checkout, name, script):
    path = checkout / "bin" / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def run_command(checkout, *command):
    return subprocess.run(command, cwd=checkout, env={"PATH": str(checkout / "bin")}, capture_output=True, text=True)


@pytest.mark.parametrize("installer", ["uv", "micromamba", "mamba", "conda"])
def test_python_is_installed_once_by_whichever_installer_works(checkout, installer):
    add_program(checkout, f"python{VERSION}", "exit 127")  # a pyenv shim of a version that is not selected
    add_program(checkout, "uv", "exit 2")
    add_program(checkout, installer, f"echo called >>calls; {INSTALL}")
    for _ in range(2):
        assert run_command(checkout, "scripts/get-python.sh").stdout == f"{checkout}/.python/bin/python{VERSION}\n"
    assert (checkout / "calls").read_text() == "called\n"


def test_an_old_python_installs_uv_if_there_is_no_installer(checkout):
    add_program(checkout, "mock-uv", INSTALL)
    add_program(checkout, "python3", '[ "$2" = pip ] && mkdir -p .python/uv/bin && cp bin/mock-uv .python/uv/bin/uv')
    assert run_command(checkout, "scripts/get-python.sh").stdout == f"{checkout}/.python/bin/python{VERSION}\n"


def test_the_python_on_the_path_is_used_unless_make_python_has_installed_one(checkout):
    (checkout / f"bin/python{VERSION}").symlink_to(PYTHON)
    add_program(checkout, "uv", INSTALL)
    assert run_command(checkout, "scripts/get-python.sh").stdout == f"{checkout}/bin/python{VERSION}\n"
    run_command(checkout, "make", "python")
    assert run_command(checkout, "scripts/get-python.sh").stdout == f"{checkout}/.python/bin/python{VERSION}\n"


@pytest.mark.parametrize("arguments", [["image"], ["submit", "ARGS=--set=cluster.image=x"], ["demo"], ["test"]])
def test_make_stops_with_the_command_to_run_if_python_cannot_be_installed(checkout, arguments):
    add_program(checkout, "python3", "exit 1")
    entries = set(checkout.iterdir())
    process = run_command(checkout, "make", *arguments)
    assert process.returncode != 0
    assert "uv/install.sh | sh" in process.stderr
    assert set(checkout.iterdir()) == entries


def test_an_old_interpreter_is_refused_by_name_and_in_an_existing_environment(checkout):
    add_program(checkout, "python3", "exit 1")
    assert "PYTHON=python3 is not Python" in run_command(checkout, "make", "image", "PYTHON=python3").stderr
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/python").symlink_to(checkout / "bin/python3")
    assert "rm -r .venv" in run_command(checkout, "make", "test").stderr


def test_make_test_installs_pytest_after_a_plain_installation(checkout):
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/blocknas").touch()
    assert "'.[dev]'" in run_command(checkout, "make", "--dry-run", "test").stdout
