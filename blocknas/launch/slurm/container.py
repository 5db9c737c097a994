"""Building a worker's command line and environment, for the Apptainer image or for the current Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from blocknas import __version__
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.slurm.runtime import find_container_runtime
from blocknas.launch.worker_process import SINGLE_THREAD_ENVIRONMENT, WORKER_MODULE_ARGUMENTS, build_local_command
from blocknas.storage.database import DATABASE_URL_VARIABLE

_FORWARDED_VARIABLES = (DATABASE_URL_VARIABLE, "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")
_UNBINDABLE_CHARACTERS = frozenset(',:"')


def _get_temporary_directory() -> str:
    """Return this host's TMPDIR, which a site may set per job, or /tmp if that is unset or cannot be bound."""
    directory = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    is_usable = os.path.isdir(directory) and os.access(directory, os.W_OK)
    return directory if is_usable and _UNBINDABLE_CHARACTERS.isdisjoint(directory) else "/tmp"


@dataclass(frozen=True)
class Container:
    """An image and its runtime options. If `image` is None, workers run in the current Python environment.

    It is pickled into a Slurm job, so it holds only strings, and the runtime is looked up on the compute node.
    """

    image: str | None
    options: tuple[str, ...] = ()

    def build_command(self, arguments: Sequence[str], use_gpu: bool = False, program: str | None = None) -> list[str]:
        """Return the command that runs `worker_main` with `arguments`. `program` overrides the container runtime."""
        if self.image is None:
            return build_local_command(arguments)
        command = [program or find_container_runtime(), "exec", "--cleanenv", "--no-home", "--pwd", "/"]
        if use_gpu:
            command.append("--nv")
        temporary_directory = _get_temporary_directory()
        if temporary_directory not in ("/tmp", "/var/tmp"):  # the runtime binds these by default
            command += ["--bind", temporary_directory]
        command += [*self.options, self.image]
        # Paths are set with `env`, because Apptainer evaluates forwarded variables in a shell.
        command += [
            "env",
            f"TMPDIR={temporary_directory}",
            f"MPLCONFIGDIR={temporary_directory}/blocknas-matplotlib-{os.getuid()}",
        ]
        return [*command, "python", *WORKER_MODULE_ARGUMENTS, *arguments, "--version", __version__]

    def build_environment(self) -> dict[str, str]:
        """Return the environment of that command. It carries the database URL, to keep it off the command line."""
        if self.image is None:
            return {**os.environ, **SINGLE_THREAD_ENVIRONMENT}
        # Apptainer evaluates these values in a shell, so a `$` or a quote in a password is percent-encoded.
        container_variables = {
            name: quote(os.environ[name], safe=":/@%?=&+,[]") for name in _FORWARDED_VARIABLES if name in os.environ
        }
        container_variables |= SINGLE_THREAD_ENVIRONMENT
        environment = dict(os.environ)
        for name, value in container_variables.items():
            environment[f"APPTAINERENV_{name}"] = value
            environment[f"SINGULARITYENV_{name}"] = value
        return environment


def create_container(config: ExperimentConfig, *required_paths: Path) -> Container:
    """Return a container that binds `required_paths`, the data, the search space's directory and `cluster.binds`."""
    cluster = config.cluster
    if cluster.image is None:
        return Container(None)
    if not cluster.image.exists():
        raise BlocknasError(f"The image {cluster.image} does not exist. `make image` builds it.")
    candidates = list(required_paths)
    if config.data:
        candidates.append(config.data)
    if config.space_file:
        candidates.append(config.space_file.parent)
    paths = {path for path in candidates if path.exists()}
    outermost_paths = sorted(str(path) for path in paths if paths.isdisjoint(path.parents))
    for path in outermost_paths:
        if _UNBINDABLE_CHARACTERS.intersection(path):
            raise BlocknasError(f"Apptainer cannot bind {path}: the path has a comma, a colon or a double quote.")
    bind_options = []
    for path in [*outermost_paths, *cluster.binds]:
        bind_options += ["--bind", path]
    return Container(str(cluster.image), (*bind_options, *cluster.apptainer_args))
