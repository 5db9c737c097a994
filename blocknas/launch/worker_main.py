"""The internal command line of every worker process: `python -m blocknas.launch.worker_main SUBCOMMAND DIRECTORY`.

Heavy modules are imported inside functions, so that a worker with no remaining work exits without loading torch.
"""

import argparse
import gc
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from blocknas import __version__
from blocknas.analyses.registry import summarize_analyses
from blocknas.config.garbage_collection import pause_garbage_collection
from blocknas.config.host_resources import check_available_memory
from blocknas.config.memory_limit import describe_memory_error
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError, EscapingFormatter, format_list
from blocknas.launch.resource_needs import check_cache_space, estimate_min_worker_bytes
from blocknas.launch.worker_process import (
    CONFIG_FILENAME,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_NOT_READY,
    EXIT_STALE_HANDLE,
    EXIT_TEMPORARY_FAILURE,
    exit_with_parent,
)
from blocknas.protocol import DEPLOYMENT_BLOCK_ID
from blocknas.results.audit.validity import get_validity
from blocknas.storage.analysis_directory import ANALYSIS_KINDS, AnalysisDirectory
from blocknas.storage.atomic_files import is_stale_handle, wait_until_visible
from blocknas.storage.cache_directory import remove_feature_cache
from blocknas.storage.database import DATABASE_URL_VARIABLE, DatabaseUnavailableError, get_configured_database_url
from blocknas.storage.run_directory import MANIFEST_FILENAME, BlockDirectory, RunDirectory, WorkDirectory
from blocknas.storage.serialization import write_record

if TYPE_CHECKING:
    import torch

log = logging.getLogger("blocknas.launch.worker_main")  # __name__ is "__main__"


def _select_device(config: ExperimentConfig, arguments: argparse.Namespace) -> "torch.device":
    from blocknas.launch.gpus import get_gpu_count
    from blocknas.training.device import configure_device

    gpu_count = get_gpu_count(config.device, required=arguments.need_gpu)
    gpu_index = arguments.worker_index % gpu_count if gpu_count else None
    return configure_device(gpu_index, arguments.deterministic)


def _read_config(directory: Path) -> ExperimentConfig:
    return ExperimentConfig.model_validate_json((directory / CONFIG_FILENAME).read_bytes())


def _order_refit_blocks(blocks: list[BlockDirectory], worker_index: int) -> list[BlockDirectory]:
    """Give each worker a different first block, because a worker reuses computations between the refits of a block.

    Two consecutive workers traverse the same rotation of `blocks` from opposite ends.
    """
    offset = worker_index // 2 % max(1, len(blocks))
    rotated_blocks = blocks[offset:] + blocks[:offset]
    if worker_index % 2:
        rotated_blocks.reverse()
    return rotated_blocks


def _run_training(arguments: argparse.Namespace) -> int:
    run = RunDirectory(arguments.directory)
    search_blocks = [run.get_block(name if name == DEPLOYMENT_BLOCK_ID else int(name)) for name in arguments.search]
    search_blocks = [block for block in search_blocks if block.read_selection() is None]
    if arguments.all_subjects:
        requested_subjects = set(run.subjects)
    else:
        requested_subjects = {run.subjects[index] for index in arguments.test_subject_indices}
    refit_blocks = [block for block in run.blocks if requested_subjects.intersection(block.test_subjects)]
    refit_blocks = _order_refit_blocks(refit_blocks, arguments.worker_index)

    def find_unready_blocks() -> list[BlockDirectory]:
        return [block for block in refit_blocks if block not in search_blocks and block.read_selection() is None]

    # Slurm starts a refit job when its search job has ended, even if the search failed.
    wait_until_visible(run.path, lambda: not find_unready_blocks())
    unready_blocks = find_unready_blocks()
    test_subjects = []
    for block in refit_blocks:
        if block not in unready_blocks:
            test_subjects += [subject for subject in block.find_unscored_subjects() if subject in requested_subjects]

    has_failures = False
    if search_blocks or test_subjects:
        with pause_garbage_collection():
            from blocknas.search.worker import Worker

            gc.freeze()  # later collections skip the libraries' objects
        device = _select_device(run.config, arguments)
        check_available_memory("Reading this data in batches", estimate_min_worker_bytes(run))
        worker = Worker(run, device, arguments.name, arguments.use_managed_server, arguments.log_file)
        worker.run_tasks(search_blocks, test_subjects)
        has_failures = worker.has_failures
    if unready_blocks:
        block_ids = format_list(block.id for block in unready_blocks)
        log.warning("No refits: the search of block %s did not finish.", block_ids)
        return EXIT_NOT_READY
    return EXIT_FAILED if has_failures else 0


def _deploy_model(arguments: argparse.Namespace) -> int:
    from blocknas.inference.export import write_model
    from blocknas.search.final_model import fit_final_network

    run = RunDirectory(arguments.directory)
    write_model(run, *fit_final_network(run, _select_device(run.config, arguments)))
    remove_feature_cache(run.path)
    return 0


def _run_variants(arguments: argparse.Namespace) -> int:
    run = RunDirectory(arguments.directory)
    directory = AnalysisDirectory(run, arguments.subcommand)
    plan = directory.read_plan()
    if plan is None or not any(directory.iter_pending_variants(plan)):
        return 0
    with pause_garbage_collection():
        from blocknas.launch.variant_runner import VariantRunner

        gc.freeze()
    runner = VariantRunner(directory, plan, _select_device(run.config, arguments), arguments.name, arguments.log_file)
    has_succeeded = runner.run_pending_variants()
    if arguments.join_running and not run.read_failures():
        runner.join_running_variants()
    return 0 if has_succeeded else EXIT_FAILED


def _collect_results(arguments: argparse.Namespace) -> int:
    from blocknas.results.collect import collect_results

    run = RunDirectory(arguments.directory)
    if run.is_complete():
        remove_feature_cache(run.path)
    summary = collect_results(run, summarize_analyses)
    return 0 if get_validity(summary).state == "sound" else EXIT_FAILED


def _run_database(arguments: argparse.Namespace) -> int:
    from blocknas.launch.slurm.postgres import run_postgres_server

    run_postgres_server(WorkDirectory(arguments.directory))
    return 0


def _resubmit_run(arguments: argparse.Namespace) -> int:
    from blocknas.launch.slurm.submission import resubmit_run

    is_resubmitted = resubmit_run(RunDirectory(arguments.directory), arguments.job_name, arguments.interrupted)
    return 0 if is_resubmitted else EXIT_NOT_READY


def _prepare_run(arguments: argparse.Namespace) -> int:
    """Prepare the run of the config in `arguments.directory`, and write its manifest there for `run_preflight`."""
    from blocknas.launch import prepare
    from blocknas.launch.slurm import postgres
    from blocknas.launch.slurm.memory import check_memory_request
    from blocknas.launch.slurm.sbatch import has_gpu_request

    config = _read_config(arguments.directory)
    database_url = None if arguments.analysis else get_configured_database_url()  # an analysis uses no server
    if database_url:
        from blocknas.search.study_database import check_server_connection

        check_server_connection(database_url)
    elif config.has_search and not arguments.analysis:
        postgres.find_postgres_bin_directory()  # fails early without PostgreSQL
    if arguments.dry_run:
        with prepare.prepare_dry_run(config) as run:
            pass
    else:
        run = prepare.prepare_run_directory(config, has_exclusive_access=not arguments.in_use)
        if arguments.deployment or arguments.analysis:
            prepare.check_deployable(run)  # after the repair, which may have removed records
        if arguments.deployment:
            prepare.mark_damaged_model(run)
        if database_url and not arguments.in_use:  # a managed server is not running at this point
            prepare.reopen_searches(run, arguments.deployment)
    check_memory_request(config, estimate_min_worker_bytes(run))
    if arguments.deployment or arguments.analysis or not run.is_complete():
        check_cache_space(run, uses_gpu=config.device != "cpu" and has_gpu_request(config.cluster))
    write_record(arguments.directory / MANIFEST_FILENAME, run.manifest)
    return 0


def _run_probe(arguments: argparse.Namespace) -> int:
    from blocknas.launch.doctor.probe import run_probe_checks

    config = _read_config(arguments.directory)
    run_probe_checks(config, arguments.directory, arguments.need_gpu, arguments.use_managed_server)
    return 0


# Each function returns the exit code.
_TASKS = {
    "prepare": _prepare_run,
    "work": _run_training,
    "deploy": _deploy_model,
    "collect": _collect_results,
    "database": _run_database,
    "resubmit": _resubmit_run,
    "probe": _run_probe,
}
_TASKS |= dict.fromkeys(ANALYSIS_KINDS, _run_variants)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flag = partial(parser.add_argument, action="store_true")
    parser.add_argument("subcommand", choices=_TASKS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--name", default="task", help="the worker's name in locks and failure records")
    parser.add_argument("--log", dest="log_file", help="the log file to name in a failure record")
    parser.add_argument("--version", default=__version__, help="the version of blocknas that built this command")
    parser.add_argument("--worker-index", type=int, default=0, help="selects the GPU and the order of refits")
    add_flag("--exit-with-parent", help="exit when standard input closes")
    add_flag("--deterministic", help="use deterministic GPU algorithms")
    # Queued Slurm jobs hold the next five options in their pickles, so their names must not change.
    parser.add_argument("--search", nargs="*", default=[], help="the ids of the blocks to search")
    parser.add_argument("--targets", dest="test_subject_indices", nargs="*", type=int, default=[])
    add_flag("--own-server", dest="use_managed_server", help="use the run's database job")
    add_flag("--given-server", dest="use_external_server", help=f"require {DATABASE_URL_VARIABLE}")
    add_flag("--need-gpu", help="fail if no GPU is visible")
    add_flag("--all-subjects", help="work: refit every test subject")
    add_flag("--join-running", help="analyses: at the end, join the variants that other workers are running")
    add_flag("--dry-run", help="prepare: do not write to the run directory")
    add_flag("--deployment", help="prepare: for `deploy`")
    add_flag("--analysis", help="prepare: for an analysis")
    add_flag("--in-use", help="prepare: the run has active Slurm jobs")
    parser.add_argument("--job-name", help="resubmit: the name of the calling Slurm job")
    add_flag("--interrupted", help="resubmit: the calling job was interrupted")
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    log_format = "%(message)s"
    if arguments.exit_with_parent:
        exit_with_parent()
        log_format = "%(asctime)s %(message)s"  # the parent redirects the output to a log file
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(EscapingFormatter(log_format))
    logging.getLogger("blocknas").setLevel(logging.INFO)
    try:
        if arguments.version != __version__:
            raise BlocknasError(f"The image has blocknas {__version__}, not {arguments.version}. Build it again.")
        if arguments.use_external_server and not get_configured_database_url():
            raise BlocknasError(f"{DATABASE_URL_VARIABLE} is not set in this job. Export it in cluster.setup.")
        return _TASKS[arguments.subcommand](arguments)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        is_expected = isinstance(error, BlocknasError | OSError)
        log.error("%s", error, exc_info=not is_expected)
        if is_stale_handle(error):
            return EXIT_STALE_HANDLE
        error_text = str(error) if is_expected else repr(error)
        cause = describe_memory_error(error) or error_text
        WorkDirectory(arguments.directory).record_failure(arguments.name, None, cause, arguments.log_file)
        return EXIT_TEMPORARY_FAILURE if isinstance(error, DatabaseUnavailableError) else EXIT_FAILED


if __name__ == "__main__":
    exit_code = main()
    logging.shutdown()
    sys.stdout.flush()
    os._exit(exit_code)  # all files are written, and the interpreter's shutdown takes half a second with torch
