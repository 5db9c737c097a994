import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import requires

import pytest
import yaml
from helpers import PROJECT_ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import blocknas
from blocknas.launch.gpus import _TORCH_BUILDS

PROJECT_METADATA = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]


def read_pins(name):
    matches = re.findall(r"^([\w.-]+)==(\S+)", (PROJECT_ROOT / name).read_text(), re.MULTILINE)
    return {canonicalize_name(library): version for library, version in matches}


def test_lock_file_pins_every_dependency_of_the_image():
    """If this fails, run `make lock`."""
    locked = read_pins("container/requirements.lock")
    extras = PROJECT_METADATA["optional-dependencies"]
    assert locked.items() <= read_pins("constraints.txt").items()
    lines = [line for extra in Requirement(extras["all"][0]).extras for line in extras[extra]]
    lines += PROJECT_METADATA["dependencies"] + [line for library in locked for line in requires(library) or []]
    for requirement in map(Requirement, lines):
        if requirement.name != "torch" and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            assert locked.get(canonicalize_name(requirement.name), "0") in requirement.specifier, requirement
            assert canonicalize_name(requirement.name) in locked


def test_recommended_torch_versions_match_the_image():
    older_versions = re.findall(r"torch==([\d.]+\d)", (PROJECT_ROOT / "container/install.sh").read_text())
    assert [build.version for build in _TORCH_BUILDS] == [read_pins("constraints.txt")["torch"], *older_versions]


def test_version_is_consistent():
    assert yaml.safe_load((PROJECT_ROOT / "CITATION.cff").read_text())["version"] == blocknas.__version__
    assert re.search(r"^## (.+)", (PROJECT_ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == blocknas.__version__


@pytest.mark.slow
def test_wheel_contains_every_package_file(tmp_path):
    shutil.copytree(PROJECT_ROOT / "blocknas", tmp_path / "blocknas", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT_ROOT / name, tmp_path)
    files = {str(path.relative_to(tmp_path)) for path in (tmp_path / "blocknas").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("blocknas-*.whl"))) as wheel:
        assert files | {"blocknas/py.typed"} <= set(wheel.namelist())
