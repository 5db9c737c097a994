"""The job file's `cluster` table: the resources that Slurm jobs request."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, StrictBool, field_validator

from blocknas.config.section import SettingsSection


def _wrap_scalar(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _parse_disabled_memory(value: object) -> object:
    return None if value is False or value == "" else value


StringList = Annotated[list[str], BeforeValidator(_wrap_scalar)]
# These go into #SBATCH lines, where a line break would start a command.
SingleLineString = Annotated[str, Field(pattern=r"^[^\r\n]*$")]
MemorySize = Annotated[str, Field(pattern=r"^\d+[KMGTkmgt]?[Bb]?$")]
_INHERITED_OPTIONS = ("clusters", "export", "no-requeue")  # sbatch options that `cluster.cpu` inherits


class ResourceSettings(SettingsSection):
    """The resources of a Slurm job. Under `cluster.cpu`, the same keys apply to jobs without a GPU."""

    partition: SingleLineString | None = None
    account: SingleLineString | None = None
    qos: SingleLineString | None = None
    time: str = Field(default="04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$")
    """Time limit, in sbatch's format. A job that reaches it is requeued."""
    memory: Annotated[MemorySize | None, BeforeValidator(_parse_disabled_memory)] = "8G"
    """`false` omits `--mem`, also for `cluster.cpu` unless `cluster.cpu.memory` is set."""
    cpus: int = Field(default=2, ge=1)
    sbatch: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], StrictBool | SingleLineString] = {}
    """Additional sbatch options by long name: `true` for a flag, `false` to omit an option that blocknas sets."""
    setup: StringList = []
    """Shell lines that run before the task, such as `module load apptainer`."""

    @field_validator("sbatch")
    @classmethod
    def _normalize_option_names(cls, options: dict[str, bool | str]) -> dict[str, bool | str]:
        options = {key.lstrip("-").replace("_", "-"): value for key, value in options.items()}
        if "cluster" in options:
            options["clusters"] = options.pop("cluster")
        cluster_name = str(options.get("clusters"))
        if "," in cluster_name or cluster_name == "all":
            raise ValueError("clusters must name one cluster, since a run's jobs depend on each other")
        return options


class ClusterSettings(ResourceSettings):
    gpus: SingleLineString = "1"
    """GPUs of a training job: `1`, a type such as `a100:1`, or `0`."""
    image: Annotated[Path | None, BeforeValidator(lambda path: path or None)] = None
    """The Apptainer image. Without one, tasks run in the environment that submits them."""
    binds: StringList = []
    """Additional directories to bind into the container. Those of the run, the data and the search space are added."""
    apptainer_args: StringList = []
    """Additional arguments of `apptainer exec`."""
    requeue: bool = True
    """`false` omits `--requeue`. Interrupted tasks are then resubmitted as new jobs."""
    workers_per_block: int = Field(default=1, ge=1, le=1000)
    refits_per_task: int = Field(default=20, ge=1)
    max_jobs: int = Field(default=200, ge=4)
    """Maximum number of queued jobs, counting each array task. A lower limit of the site takes precedence."""
    database_wait_minutes: float = Field(default=5, gt=0)
    """How long a worker waits for the database before it releases its GPU and requeues."""
    cpu: ResourceSettings = ResourceSettings()

    @property
    def name(self) -> str | None:
        """The value of the sbatch option `clusters`, or None for the local cluster."""
        name = self.sbatch.get("clusters")
        return str(name) if name else None

    def get_cpu_resources(self) -> ResourceSettings:
        """Return `cluster.cpu`, with its unset site-specific settings inherited from `cluster`."""
        inherited_settings = {
            key: getattr(self, key)
            for key in ("partition", "account", "qos", "setup")
            if getattr(self.cpu, key) in (None, [])
        }
        if self.memory is None and self.cpu.memory == ResourceSettings().memory:
            inherited_settings["memory"] = None
        inherited_options = {
            key: value for key, value in self.sbatch.items() if key in _INHERITED_OPTIONS or value is False
        }
        return self.cpu.model_copy(update=inherited_settings | {"sbatch": inherited_options | self.cpu.sbatch})
