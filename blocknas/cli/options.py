"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

JobFileArgument = Annotated[Path | None, Argument(metavar="[JOB.toml]", help="A job file. Every key is optional.")]
RunDirectoryArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
RunOrJobFileArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory, or its job file.")]
DataOption = Annotated[Path | None, Option(help="A store, or an .npz file with X, y and subject.")]
OutOption = Annotated[Path | None, Option(help="The run directory. [default: runs/<name of the data>]")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a job key, such as search.trials=20.")
]
FreshOption = Annotated[
    bool, Option("--fresh", help="Move an existing run to <directory>.old-1 instead of resuming it.")
]
WorkersOption = Annotated[
    int | None, Option(min=1, help="Number of local worker processes. [default: from the CPUs, GPUs and memory]")
]
SlurmOption = Annotated[bool, Option("--slurm", help="Submit the work to Slurm, with the run's cluster settings.")]


def parse_config_overrides(assignments: list[str] | None, **paths: Path | None) -> dict[str, Any]:
    """Convert the values of `--set` and the `paths` that are not None to job keys."""
    from blocknas.config.job_file import make_config, parse_overrides
    from blocknas.config.settings import ExperimentConfig

    settings = parse_overrides(assignments or [])
    # Raise for unknown keys here, because a key such as `workers` would collide with a parameter of the API function.
    unknown_settings = {
        key: value for key, value in settings.items() if key.partition(".")[0] not in ExperimentConfig.model_fields
    }
    make_config(unknown_settings)
    return settings | {key: path for key, path in paths.items() if path}
