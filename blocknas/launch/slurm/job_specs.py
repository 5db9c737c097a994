"""The record of what each Slurm job of a run was submitted to do. It is written before sbatch is called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blocknas.launch.slurm import commands
from blocknas.protocol import BlockId
from blocknas.storage.analysis_directory import ANALYSIS_KINDS, AnalysisKind
from blocknas.storage.run_directory import RunDirectory, WorkDirectory
from blocknas.storage.serialization import Record, read_record

JobKind = Literal["database", "search", "refit", "deploy", "collect", "probe", "watchdog", AnalysisKind]
# A final job depends on all other jobs of its submission.
FINAL_JOB_KINDS: tuple[JobKind, ...] = ("collect", "deploy")


class ArrayTaskSpec(Record):
    blocks: list[BlockId] = []
    targets: list[str] = []  # the test subjects to refit


class JobSpec(Record):
    """One job or job array. The field names are stored keys.

    Attributes:
        name: The Slurm job name.
        kind: What the job does.
        work: One entry per array task, or a single entry if the job is not an array.
        submission: The number of the run's submission that queued the job, counted from 1.
        logged: The size of the fit log in bytes when the job was submitted.
        idle_rounds: How many consecutive submissions before this one finished no fit.
    """

    name: str
    kind: JobKind
    work: list[ArrayTaskSpec]
    submission: int = 0
    logged: int = 0
    idle_rounds: int = 0

    @property
    def is_array(self) -> bool:
        return self.kind in ("search", "refit", *ANALYSIS_KINDS)

    @property
    def is_training_job(self) -> bool:
        return self.kind not in ("database", "collect", "watchdog")


def get_job_spec_file(directory: WorkDirectory, job_name: str) -> Path:
    return directory.slurm_directory / "jobs" / f"{job_name}.json"


def read_job_specs(directory: WorkDirectory) -> dict[str, JobSpec]:
    """Return the specs by job name."""
    specs = [read_record(path, JobSpec) for path in (directory.slurm_directory / "jobs").glob("*.json")]
    return {spec.name: spec for spec in specs if spec}


def get_job_log_file(directory: WorkDirectory, job_id: str) -> Path:
    return directory.slurm_directory / f"{job_id}_0_log.out"  # submitit chooses this name


@dataclass(frozen=True)
class ArrayTask:
    """A queued job or array task, with the work that its spec assigns to it."""

    job: commands.QueuedJob
    kind: JobKind
    blocks: list[BlockId]
    test_subjects: list[str]

    @property
    def state_description(self) -> str:
        if self.job.state == "PENDING" and self.job.reason not in ("None", "Dependency"):
            return f"pending ({self.job.reason})"
        return self.job.state.lower()


def get_active_array_tasks(run: RunDirectory) -> list[ArrayTask]:
    jobs = commands.get_active_jobs(run)
    specs = read_job_specs(run) if jobs else {}
    tasks = []
    for job in jobs:
        spec = specs.get(job.name)
        if spec:
            task_spec = spec.work[int(job.array_task_id or 0)]
            tasks.append(ArrayTask(job, spec.kind, task_spec.blocks, task_spec.targets))
    return tasks


def get_failed_jobs(run: RunDirectory) -> list[tuple[str, str, Path]]:
    """Return the label, Slurm state and log file of each failed job of the latest submission."""
    specs = [spec for spec in read_job_specs(run).values() if spec.kind != "watchdog"]
    if not specs:
        return []
    latest_submission = max(spec.submission for spec in specs)
    job_names = [spec.name for spec in specs if spec.submission == latest_submission]
    return [
        (f"{job_id} ({name})", state, get_job_log_file(run, job_id))
        for job_id, name, state in commands.query_failed_jobs(run, job_names)
    ]
