"""The docs' `sh` and `python` blocks run, their job files load, and every other command is one that exists."""

import re
import shlex
import shutil
import tomllib

import dataset_writers
import pytest
import typer
from doc_commands import extract_code_blocks, run_doc_command, run_example, write_eegmat_dataset
from helpers import PROJECT_ROOT, make_dataset, save_npz

from blocknas.cli.app import app
from blocknas.config.job_file import make_config
from blocknas.config.settings import ExperimentConfig, flatten_settings

PAGES = [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "(?:sh|python)")], ids=lambda page: page.name
)
def test_page_commands_run(page, tmp_path):
    if page.name == "tutorial.md":
        write_eegmat_dataset(tmp_path / "eegmat")
    if page.name == "paper-recipe.md":
        shutil.copytree(PROJECT_ROOT / "jobs", tmp_path / "jobs")
        (tmp_path / "BioVid").mkdir()
        dataset_writers.write_dataset("biovid-authors", tmp_path / "BioVid/PartA", subject_count=5, duration_seconds=10)
    for script in extract_code_blocks(page, "sh"):
        run_doc_command(tmp_path, "bash", "-e", "-c", script)
    code = extract_code_blocks(page, "python")
    if code:
        save_npz(tmp_path / "arrays.npz", make_dataset())
        arrays = "import numpy\nX, y, subject = numpy.load('arrays.npz').values()\n"
        (tmp_path / "page.py").write_text("\n".join([arrays, *code]))
        run_doc_command(tmp_path, "python", "page.py")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected_output"), [("arrays.py", "p_task"), ("cross_validation.py", "blocknas: ")])
def test_example_runs(name, expected_output, tmp_path):
    assert expected_output in run_example(tmp_path, name)


def test_every_job_key_is_in_the_manual():
    text = (PROJECT_ROOT / "docs/job-file.md").read_text()
    keys = [
        key
        for key, _ in flatten_settings(ExperimentConfig().model_dump(mode="json"))
        if not key.startswith("cluster.cpu.")
    ]
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_job_files_commands_and_links_are_valid(page):
    text = page.read_text()
    commands = typer.main.get_command(app).commands
    makefile = (PROJECT_ROOT / "Makefile").read_text()
    for job in extract_code_blocks(page, "toml"):
        make_config(tomllib.loads(job))
    for line in re.findall(r"^    blocknas ([^#\n]+)", text, re.MULTILINE):
        name, *words = shlex.split(line)
        known_flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known_flags
    for target in re.findall(r"(?:^    |`)make ([a-z-]+)", text, re.MULTILINE):
        assert re.search(rf"^[a-z ]*\b{target}\b[a-z ]*:", makefile, re.MULTILINE), target
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / link).exists(), link
