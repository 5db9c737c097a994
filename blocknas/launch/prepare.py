"""Validating a config, and creating or resuming its run directory."""

import logging
import platform
import secrets
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas import __version__
from blocknas.config.job_file import make_config
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError, format_list
from blocknas.launch.resume import make_resumed_manifest
from blocknas.launch.space_imports import compute_module_digests
from blocknas.protocol import check_subject_count
from blocknas.results.audit.validity import audit_validity, delete_outputs, update_stale_marker, write_stale_note
from blocknas.results.window_origins import write_origins
from blocknas.storage.atomic_files import TEMP_FILE_PREFIX, compute_sha256, get_temp_file_prefix, write_file_atomically
from blocknas.storage.cache_directory import get_cache_directory
from blocknas.storage.cleanup import remove_run_temp_files
from blocknas.storage.data_info import DataInfo
from blocknas.storage.head_version import archive_outdated_refits
from blocknas.storage.locks import acquire_lock, acquire_lock_or_raise
from blocknas.storage.owned_files import BACKUP_DIRECTORY, OwnedFiles
from blocknas.storage.records import RunManifest
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import (
    MANIFEST_FILENAME,
    NOTEBOOK_SPACE_FILENAME,
    RunDirectory,
    WorkDirectory,
    has_notebook_space,
    read_manifest,
)

if TYPE_CHECKING:
    from blocknas.data.source import DataSource
    from blocknas.data.store import Store

log = logging.getLogger(__name__)

INTERNAL_STORE_NAME = "data.zarr"


def make_deployment_config(run_directory: Path, settings: dict[str, Any]) -> ExperimentConfig:
    """Return the run's config with `settings` applied, for `deploy` or an analysis."""
    run = RunDirectory(run_directory)
    stored_settings = run.config.model_dump(exclude_defaults=True, exclude={"data"})
    config = make_config(stored_settings, settings, {"out": run.path}).inherit_recipe(run.config)
    if config.trial_count != run.config.trial_count:
        raise BlocknasError(
            f"This command repeats the run's search of {run.config.trial_count} trials, not {config.trial_count}. "
            "Extend the run first to use more trials."
        )
    return config


def check_deployable(run: RunDirectory) -> None:
    """Require a finished run that passes its audit, because a model card and each analysis quote its result."""
    from blocknas.results.run_results import RunResults

    audit_validity(RunResults(run)).require_valid(run.path)


def mark_damaged_model(run: RunDirectory) -> None:
    """Mark a model that does not load or holds training data as stale, so that a submission queues its replacement."""
    from blocknas.inference.model_card import read_model_card

    try:
        card = read_model_card(run.model_directory, suppress_stale_warning=True)
    except BlocknasError:
        if run.model_directory.is_dir():
            write_stale_note(run, "One of its files is missing or altered. `blocknas deploy` makes the model again.")
        return
    if card.holds_training_data:
        write_stale_note(run, "It holds training data. `blocknas deploy` makes one that holds none.")


def check_store_exists(run: RunDirectory, data_path: Path) -> None:
    if not data_path.exists():
        raise BlocknasError(
            f"The data of {run.path} is missing: {data_path} does not exist. If it was moved, give its new path once "
            f"with `blocknas run --out {shlex.quote(str(run.path))} --data NEW_PATH` (or with `submit`), or as `data` "
            "in the job file."
        )


def _can_create_run_in(directory: Path) -> bool:
    """Return whether `directory` is absent, is empty, or holds only what an unfinished preparation has written."""
    if not directory.exists():
        return True
    if not directory.is_dir():
        return False
    names = [entry.name for entry in directory.iterdir() if entry != get_cache_directory(directory)]
    if not (directory / "locks").is_dir():
        return not names
    prefixes = ("locks", INTERNAL_STORE_NAME, NOTEBOOK_SPACE_FILENAME, BACKUP_DIRECTORY, TEMP_FILE_PREFIX)
    return all(name.startswith(prefixes) for name in names)


@contextmanager
def lock_run_directory(directory: Path, is_submission: bool = False) -> Iterator[None]:
    """Hold the lock for preparing or driving the run. On exit, remove `directory` if nothing was written to it.

    A submission waits for any concurrent submission, and then finds its jobs queued. Otherwise a lock that is held
    raises BlocknasError.
    """
    manifest_file = directory / MANIFEST_FILENAME
    if not manifest_file.exists() and not _can_create_run_in(directory):
        raise BlocknasError(f"{directory} holds other files and is not a run directory. Choose another --out.")
    work_directory = WorkDirectory(directory)
    submit_lock = acquire_lock(work_directory.get_lock_file("submit")) if is_submission else nullcontext()
    try:
        with submit_lock, acquire_lock_or_raise(work_directory.get_lock_file("run"), str(directory)):
            yield
    finally:
        if not manifest_file.exists():
            with suppress(OSError):
                (directory / "locks").rmdir()
                directory.rmdir()


def _open_store(
    config: ExperimentConfig, source: "DataSource | None", previous_run: RunDirectory | None, scratch_directory: Path
) -> "Store":
    """Return the store of `source`, `config.data` or `previous_run`. Arrays are imported into `scratch_directory`."""
    from blocknas.data.format_detection import open_source
    from blocknas.data.source import ImportOptions
    from blocknas.data.store import Store, is_store, write_store

    if source is None:
        if previous_run:
            check_store_exists(previous_run, config.data or previous_run.store_path)
        if config.data is None:
            if previous_run is None:
                raise BlocknasError("No data is given. Use --data PATH, or `data` in the job file.")
            return Store(previous_run.store_path)
        if is_store(config.data):
            return Store(config.data)
        if config.data.exists() and config.data.suffix.lower() not in (".npz", ".mat"):
            raise BlocknasError(
                f"{config.data} is not a store, .npz or .mat file. Make a store with `blocknas import`."
            )
        source = open_source(config.data, ImportOptions())
    return write_store(source, scratch_directory / INTERNAL_STORE_NAME)


def _check_protocol(config: ExperimentConfig, subject_count: int) -> None:
    if config.has_search:
        block_count = subject_count if config.protocol.kind == "nested" else config.protocol.blocks
        check_subject_count(subject_count, block_count, config.protocol.inner_folds)
    elif subject_count < 2:
        raise BlocknasError(f"Leaving one subject out needs at least 2 subjects, and the data has {subject_count}.")


def _check_search_metric(config: ExperimentConfig) -> None:
    from blocknas.metrics import get_task_metrics

    metrics = get_task_metrics(config.task)
    allowed_names = [name for name, metric in metrics.items() if metric.class_weight_exponent is not None]
    if config.search.metric and config.search.metric not in allowed_names:
        raise BlocknasError(f"search.metric takes {format_list(allowed_names)}, not {config.search.metric!r}.")


def _check_search_space(config: ExperimentConfig, data_info: DataInfo) -> None:
    search = config.search
    model = config.model
    # Building the space imports torch, so it is skipped without any of the settings that can make it fail.
    limits = (config.max_parameters, search.max_macs, search.size_budgets)
    if not any((search.space, search.ranges, search.families, *limits, model.params, model.groups)):
        return
    from blocknas.search.custom_space import create_search_space

    try:
        _ = create_search_space(config, data_info).initial_trials
    except Exception as error:
        if isinstance(error, BlocknasError) or not search.space:
            raise
        space_name = "The space" if has_notebook_space(config) else search.space
        raise BlocknasError(f"{space_name} fails on its first network: {error!r}") from error


def _validate_run(config: ExperimentConfig, source: "DataSource | None", scratch_directory: Path) -> RunDirectory:
    """Run all checks, and return the run with its new manifest. Only `scratch_directory` is written to."""
    from blocknas.data.dataset import build_data_info, count_unscored_classes

    directory = config.output_directory
    previous_manifest = read_manifest(directory)
    previous_run = None
    if previous_manifest:
        previous_run = RunDirectory(directory, previous_manifest)
        config = config.inherit_recipe(previous_manifest.job)  # a resumed run keeps the recipe that it started with
    store = _open_store(config, source, previous_run, scratch_directory)
    data_info = build_data_info(store, config)
    space_digest = compute_sha256(config.space_file.read_bytes()) if config.space_file else None
    _check_protocol(config, len(data_info.subjects))
    _check_search_metric(config)
    _check_search_space(config, data_info)
    is_resumed = previous_manifest is not None
    unscored_classes = count_unscored_classes(store, data_info, config.protocol.adapt, allow_absent=is_resumed)
    library_versions = {name: version(name) for name in ("torch", "optuna", "numpy", "zarr")}
    manifest = RunManifest(
        id=secrets.token_hex(4),
        created=datetime.now(UTC),
        job=config.resolve_defaults(),
        space_digest=space_digest,
        space_modules=compute_module_digests(config.space_file) if config.space_file else {},
        store=str(store.path),
        data=data_info,
        unscored_classes=unscored_classes,
        versions={"blocknas": __version__, "python": platform.python_version(), **library_versions},
    )
    if previous_manifest:
        manifest = make_resumed_manifest(previous_manifest, manifest, directory)
    return RunDirectory(directory, manifest)


@contextmanager
def prepare_dry_run(config: ExperimentConfig, source: "DataSource | None" = None) -> Iterator[RunDirectory]:
    """Yield the run that `prepare_run_directory` would return, without writing to its directory."""
    with tempfile.TemporaryDirectory(prefix="blocknas-") as scratch_directory:
        yield _validate_run(config, source, Path(scratch_directory))


def _is_store_intact(run: RunDirectory) -> bool:
    from blocknas.data.dataset import open_subjects
    from blocknas.data.store import Store

    try:
        for subject in open_subjects(Store(run.store_path), run.data_info):
            subject.stored_signals.verify_checksum()
    except BlocknasError:
        return False
    return True


def _install_store(new_store_path: Path, directory: Path, previous_manifest: RunManifest | None) -> None:
    """Move a newly imported store into the run's `directory`, unless the run's existing copy is intact."""
    has_internal_store = previous_manifest is not None and previous_manifest.store == INTERNAL_STORE_NAME
    if has_internal_store and _is_store_intact(RunDirectory(directory, previous_manifest)):
        return
    owned_files = OwnedFiles(directory)
    if owned_files.archive_files([INTERNAL_STORE_NAME]):
        log.warning("The previous %s is now in %s.", INTERNAL_STORE_NAME, owned_files.backup_directory)
    new_store_path.rename(directory / INTERNAL_STORE_NAME)


def prepare_run_directory(
    config: ExperimentConfig, source: "DataSource | None" = None, has_exclusive_access: bool = True
) -> RunDirectory:
    """Validate `config`, then create or update its run directory. The caller must hold `lock_run_directory`.

    `source` replaces `config.data`. `has_exclusive_access` is False while the run has Slurm jobs, and then no record
    is repaired or archived.
    """
    directory = config.output_directory
    remove_run_temp_files(directory, has_exclusive_access)
    previous_manifest = read_manifest(directory)
    with tempfile.TemporaryDirectory(prefix=get_temp_file_prefix(), dir=directory) as scratch_directory:
        run = _validate_run(config, source, Path(scratch_directory))
        store_path = run.store_path
        if store_path.parent == Path(scratch_directory):
            _install_store(store_path, directory, previous_manifest)
            store_path = directory / INTERNAL_STORE_NAME
    # A store inside the run directory is recorded by its relative path, so that the directory can be moved.
    store_reference = store_path.name if store_path.parent == directory else str(store_path)
    manifest = run.manifest.model_copy(update={"store": store_reference})
    if config.space_file and has_notebook_space(config):
        space_copy = directory / NOTEBOOK_SPACE_FILENAME
        write_file_atomically(space_copy, config.space_file.read_bytes())
        manifest = manifest.model_copy(update={"job": manifest.job.replace_space_file(space_copy)})
    run = RunDirectory(directory, manifest)
    if previous_manifest and manifest.extensions != previous_manifest.extensions:
        previous_trial_count = previous_manifest.job.trial_count
        log.info("Extending every block's search from %d to %d trials.", previous_trial_count, config.trial_count)
        delete_outputs(run)
        update_stale_marker(run, is_valid=True)
    write_file_atomically(directory / MANIFEST_FILENAME, manifest.model_dump_json(indent=1))
    write_origins(run)
    if previous_manifest and has_exclusive_access:
        repair_run(run)
        archive_outdated_refits(run)
    return run


def reopen_searches(run: RunDirectory, is_deployment: bool) -> None:
    """Reopen each finished search whose study has an enqueued trial, and delete the outputs of an incomplete run."""
    blocks = [run.deployment_block] if is_deployment else run.blocks
    if run.config.has_search and any(block.read_selection() for block in blocks):
        from blocknas.search.study_sync import reopen_blocks_with_enqueued_trials

        reopen_blocks_with_enqueued_trials(run, blocks)
    if not run.is_complete():
        archive_outdated_refits(run)
        delete_outputs(run)
