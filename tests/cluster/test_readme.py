"""The README's commands in order, as an ordinary user on a login node whose only Python is 3.6."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, QUICK_SETTINGS
from slurm_site import (
    CLUSTER_MARKS,
    IMAGE_DIRECTORY,
    count_logged_fits,
    create_site,
    format_toml_value,
    wait_for_completion,
)

from blocknas.storage.run_directory import RunDirectory

pytestmark = CLUSTER_MARKS
SMALL_SETTINGS = QUICK_SETTINGS | {"search.trials": 2}
SMALL_NAS_SETTINGS = SMALL_SETTINGS | {
    "search.epochs": 1,
    "training.batch_size": 8,
    "search.ranges.convolutions": "none",
}
SMALL_FLAGS = shlex.join(f"--set={key}={value}" for key, value in SMALL_SETTINGS.items())


def create_symlinks(sources, directory, excluded_pattern):
    directory.mkdir()
    for source in sources:
        link = directory / source.name
        if not re.match(excluded_pattern, source.name) and not link.is_symlink():
            link.symlink_to(source)
    return directory


@pytest.fixture
def site():
    with create_site() as site:
        programs = [path for directory in os.get_exec_path() for path in Path(directory).glob("*")]
        programs = [path for path in programs if path.parent.name != "shims" and ".venv" not in path.parts]
        bin_directory = create_symlinks(programs, site.root / "bin", r"python|pip\b|pip\d|uvx?$|blocknas|pytest")
        (bin_directory / "python3").symlink_to(Path(IMAGE_DIRECTORY, "old-python/bin/python3"))
        site.environment["PATH"] = str(bin_directory)
        site.environment = {name: value for name, value in site.environment.items() if not name.startswith("PYTEST")}
        site.environment.pop("PYTHON", None)
        shutil.copytree(PROJECT_ROOT / "tests", site.root / "tests", ignore=shutil.ignore_patterns("fixtures"))
        yield site


def test_readme_commands_succeed_in_order_with_old_system_python(site):
    assert site.run_command("python3", "--version").startswith("Python 3.6")
    readme_introduction = (PROJECT_ROOT / "README.md").read_text().split("```")[0]
    commands = iter(re.findall(r"^    (\S.*?)(?: +#.*)?$", readme_introduction, re.MULTILINE))

    def run_next_command(expected_start, suffix="", **variables):
        command = next(commands)
        assert command.startswith(expected_start)
        return site.run_command("bash", "-c", f"{command} {suffix}", **variables)

    # pip finds the image's libraries on PYTHONPATH and does not download torch again. It installs the rest.
    libraries = Path(IMAGE_DIRECTORY).glob("docker/opt/blocknas/lib/*/site-packages/*")
    library_path = str(create_symlinks(libraries, site.root / "libraries", r"blocknas|pip\b"))
    run_next_command("make demo", ARGS=SMALL_FLAGS, PYTHONPATH=library_path)
    assert (site.root / "runs/demo/report.html").is_file()
    assert (site.root / ".venv/bin/python").resolve().is_relative_to(site.root / ".python")
    assert " passed" in run_next_command(
        "make test", ARGS="-n 0 tests/storage/test_atomic_files.py", PYTHONPATH=library_path
    )

    # build-images.sh has built the image with this target, so here `apptainer` only reports its arguments.
    mock_runtime = site.root / "mock-apptainer"
    mock_runtime.write_text('#!/bin/sh\necho "apptainer version 1.4.0: $*"\n')
    mock_runtime.chmod(0o755)
    assert "blocknas.sif apptainer.def" in run_next_command("make image", APPTAINER=str(mock_runtime))
    (site.root / "blocknas.sif").symlink_to(Path(IMAGE_DIRECTORY, "recipe"))

    run_next_command("cp jobs/cluster.toml")
    job_file = site.root / "jobs/mine.toml"
    run_directory = site.root / "runs/study"
    settings = "".join(f"{key} = {format_toml_value(value)}\n" for key, value in SMALL_NAS_SETTINGS.items())
    job_file.write_text(settings + job_file.read_text().replace("data/study.zarr", "runs/demo.zarr"))
    run_next_command("make submit")
    wait_for_completion(run_directory)
    assert "runs/study/report.html" in run_next_command("make status")
    assert count_logged_fits(run_directory, "teacher") == 6  # one for each fold and each block, whatever the workers
    expected_predictions = (run_directory / "predictions.csv").read_bytes()

    search_fit_count = count_logged_fits(run_directory, "search")
    shutil.rmtree(run_directory / "blocks")
    run_next_command("make submit")
    wait_for_completion(run_directory)
    assert RunDirectory(run_directory).is_complete()
    # The study holds every result, but no checkpoint, so only those of the selected members are fitted again.
    members = [member for block in RunDirectory(run_directory).blocks for member in block.read_selection().members]
    checkpoint_count = sum(bool(member.checkpoint) for member in members)
    assert count_logged_fits(run_directory, "search") == search_fit_count + checkpoint_count
    assert (run_directory / "predictions.csv").read_bytes() == expected_predictions

    run_next_command("apptainer run", SMALL_FLAGS)
    demo_predictions = (site.root / "runs/demo/predictions.csv").read_bytes()
    assert (site.root / "runs/gpu/predictions.csv").read_bytes() == demo_predictions

    assert "blocknas" in run_next_command(". .venv/bin/activate", "&& blocknas --version", PYTHONPATH=library_path)
    assert list(commands) == []
