"""Steps that precede a run: writing an in-memory search space to a file, and archiving an existing run."""

import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blocknas.api.result import PathLike
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.storage.owned_files import BACKUP_DIRECTORY, OwnedFiles
from blocknas.storage.run_directory import MANIFEST_FILENAME, NOTEBOOK_SPACE_FILENAME

log = logging.getLogger(__name__)

FRESH_DRY_RUN_MESSAGE = "--fresh cannot be combined with --dry-run. Omit --fresh, and give the dry run an unused --out."


def save_space(space: Any, file: PathLike) -> str:
    """Write a search space from a notebook to a Python file, with all definitions that it uses.

    `run` and `submit` do this automatically.

    Parameters
    ----------
    space : callable | type | torch.nn.Module
        A function of `(trial, shape)` that returns a torch module, or a torch module, or its class.
    file : str | Path
        A `.py` file. It must be new or have been written by `save_space`.

    Returns
    -------
    reference : str
        `FILE.py:FUNCTION`, the value for the job key `search.space`.
    """
    from blocknas.api.space_export.space_file import SPACE_FUNCTION_NAME, generate_space_source

    path = Path(file).expanduser().resolve()
    source = generate_space_source(space)
    if path.suffix != ".py":
        raise BlocknasError(f"`file` must end in .py, but is {path}.")
    if path.exists() and f"def {SPACE_FUNCTION_NAME}(" not in path.read_text("utf-8"):
        raise BlocknasError(f"{path} holds code that save_space did not write. Pass another `file`.")
    OwnedFiles(path.parent).write_files({path.name: source})
    return f"{path}:{SPACE_FUNCTION_NAME}"


@contextmanager
def materialize_search_space(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `settings` with `search.space` as a string, which worker processes can load.

    A space that is a Python object is written to a temporary file, which the run copies into its directory.
    """
    settings = dict(settings)
    search = settings.get("search")
    if isinstance(search, Mapping) and "space" in search:
        settings["search"] = {key: value for key, value in search.items() if key != "space"}
        settings["search.space"] = search["space"]
    space = settings.get("search.space")
    if space is None:
        yield settings
    elif isinstance(space, str | os.PathLike):
        yield settings | {"search.space": os.fspath(space)}
    else:
        with tempfile.TemporaryDirectory(prefix="blocknas-") as temp_directory:
            yield settings | {"search.space": save_space(space, Path(temp_directory, NOTEBOOK_SPACE_FILENAME))}


def _move_run(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    names = [entry.name for entry in source.iterdir() if entry.name != "locks"]
    # A run that failed to start may have left files of the same names in `destination`.
    OwnedFiles(destination).archive_files(name for name in names if name != BACKUP_DIRECTORY)
    for name in names:
        shutil.move(source / name, destination / name)


def _restore_run(archive_directory: Path, run_directory: Path) -> None:
    _move_run(archive_directory, run_directory)
    archive_directory.rmdir()


@contextmanager
def archive_existing_run(config: ExperimentConfig, enabled: bool, has_data: bool) -> Iterator[None]:
    """Move the run in the output directory to `<directory>.old-<n>`. Restore it on exit if no new run was created.

    `has_data` is true if the new run's data is in memory, so that `config.data` may be None.
    """
    from blocknas.launch.prepare import lock_run_directory
    from blocknas.launch.slurm.commands import check_no_active_jobs

    run_directory = config.output_directory
    if not enabled or not (run_directory / MANIFEST_FILENAME).exists():
        yield
        return
    if not has_data and config.data is None:
        raise BlocknasError("--fresh does not reuse the data of the existing run. Pass the data or the job file.")
    for path in (config.data, config.space_file):
        if path and path.is_relative_to(run_directory):
            raise BlocknasError(f"{path} is inside the run directory, which --fresh moves. Copy it elsewhere.")
    candidates = (run_directory.with_name(f"{run_directory.name}.old-{number}") for number in itertools.count(1))
    with lock_run_directory(run_directory):
        check_no_active_jobs(run_directory)
        archive_directory = next(path for path in candidates if not path.exists())
        try:
            _move_run(run_directory, archive_directory)
        except BaseException:
            _restore_run(archive_directory, run_directory)
            raise
    try:
        yield
    finally:
        if (run_directory / MANIFEST_FILENAME).exists():
            log.warning("The run that was in %s is now in %s.", run_directory, archive_directory)
        else:
            _restore_run(archive_directory, run_directory)
