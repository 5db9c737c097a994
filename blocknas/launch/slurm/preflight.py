"""Validating a config and preparing its run directory in the workers' environment, which also tests the image."""

import logging
import shlex
import subprocess
import tempfile

from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.slurm.container import Container, create_container
from blocknas.launch.worker_process import CONFIG_FILENAME
from blocknas.storage.run_directory import RunDirectory, WorkDirectory, read_manifest
from blocknas.storage.serialization import write_record

log = logging.getLogger(__name__)


def _build_preflight_command(container: Container, setup_lines: list[str], arguments: list[str]) -> list[str]:
    if not container.image or not setup_lines:
        return container.build_command(arguments)
    # cluster.setup may add the container runtime to PATH, so the shell looks the runtime up after those lines.
    runtime_arguments = shlex.join(container.build_command(arguments, program="apptainer")[1:])
    exec_line = f'exec "$(command -v apptainer || command -v singularity || echo apptainer)" {runtime_arguments}'
    return ["bash", "-c", "\n".join([*setup_lines, exec_line])]


def run_preflight(config: ExperimentConfig, *flags: str) -> RunDirectory:
    """Run the worker's `prepare` subcommand with `flags`, and return the run that it has prepared."""
    output_directory = config.output_directory
    previous_manifest = read_manifest(output_directory)
    with tempfile.TemporaryDirectory(prefix="blocknas-") as scratch_path:
        scratch = WorkDirectory(scratch_path)
        write_record(scratch.path / CONFIG_FILENAME, config.model_copy(update={"out": output_directory}))
        bind_paths = [output_directory, scratch.path]
        if previous_manifest:
            bind_paths.append(RunDirectory(output_directory, previous_manifest).store_path)
        container = create_container(config, *bind_paths)
        command = _build_preflight_command(container, config.cluster.setup, ["prepare", str(scratch.path), *flags])
        process = subprocess.run(
            command, env=container.build_environment(), capture_output=True, text=True, errors="replace"
        )
        stderr = process.stderr.strip()
        if process.returncode:
            failures = scratch.read_failures()
            if failures:
                raise BlocknasError(failures[0].cause)
            environment_name = f"The image {container.image}" if container.image else "This environment"
            raise BlocknasError(f"{environment_name} cannot run blocknas:\n{stderr[-1500:]}")
        if stderr:
            log.info("%s", stderr)
        return RunDirectory(output_directory, read_manifest(scratch.path))
