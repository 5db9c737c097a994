"""The layout of a run directory. The result of each task is one file, which is written atomically."""

import json
import os
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.protocol import DEPLOYMENT_BLOCK_ID, BlockId, BlockSplit, make_block_split, make_outer_blocks
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import (
    FORMAT_1_RELEASE,
    RUN_FORMAT,
    CanaryRecord,
    DeploymentRecord,
    EnsembleSpec,
    FailureRecord,
    FitRecord,
    HashedCanary,
    RunManifest,
    SubjectPredictions,
    TrialProposal,
    TrialRecord,
)
from blocknas.storage.serialization import Record, read_record, read_versioned_record, write_record

MANIFEST_FILENAME = "run.json"
NOTEBOOK_SPACE_FILENAME = "notebook_space.py"  # the source of a search space that was passed as an object
_DRIVER_TIMEOUT_SECONDS = 10


def _read_records[R: Record](directory: Path, pattern: str, record_type: type[R]) -> list[R]:
    records = (read_record(path, record_type) for path in sorted(directory.glob(pattern)))
    return [record for record in records if record is not None]


def read_manifest(run_path: Path) -> RunManifest | None:
    manifest = read_versioned_record(run_path / MANIFEST_FILENAME, RunManifest, RUN_FORMAT)
    if manifest is None or not has_notebook_space(manifest.job):
        return manifest
    space_file = run_path.resolve() / NOTEBOOK_SPACE_FILENAME  # the stored path is outdated if the run was moved
    if not space_file.exists():
        return manifest
    return manifest.model_copy(update={"job": manifest.job.replace_space_file(space_file)})


def has_notebook_space(config: ExperimentConfig) -> bool:
    return config.space_file is not None and config.space_file.name == NOTEBOOK_SPACE_FILENAME


class WorkDirectory:
    """The locks, logs and failure records of tasks. Unlike a RunDirectory, it needs no manifest."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.log_directory = self.path / "logs"
        self.slurm_directory = self.path / "slurm"
        self.failure_directory = self.path / "failures"

    def get_lock_file(self, name: str) -> Path:
        return self.path / "locks" / name

    def has_active_driver(self) -> bool:
        """Return whether a process has recently renewed the run's lock."""
        try:
            return time.time() - self.get_lock_file("run").stat().st_mtime < _DRIVER_TIMEOUT_SECONDS
        except FileNotFoundError:
            return False

    def read_failures(self) -> list[FailureRecord]:
        return _read_records(self.failure_directory, "*.json", FailureRecord)

    def clear_failures(self) -> None:
        for path in [*self.failure_directory.glob("*.json"), *self.failure_directory.glob("*.crashes")]:
            path.unlink(missing_ok=True)

    def get_failure_file(self, task: str) -> Path:
        return self.failure_directory / f"{task}.json"

    def record_failure(self, task: str, block_id: BlockId | None, cause: str, log_file: Path | str | None) -> None:
        failure = FailureRecord(task=task, block=block_id, cause=cause, log=str(log_file) if log_file else None)
        write_record(self.get_failure_file(task), failure)

    def get_active_tasks_file(self, worker: str) -> Path:
        """Return the file that lists the running tasks of `worker`, to which its supervisor attributes a crash."""
        return self.get_lock_file(f"{worker}.task")

    def get_crash_file(self, task: str) -> Path:
        """Return the file that has one line per worker that crashed while it ran `task`."""
        return self.failure_directory / f"{task}.crashes"


class RunDirectory(WorkDirectory):
    def __init__(self, path: Path | str, manifest: RunManifest | None = None) -> None:
        super().__init__(path)
        manifest = manifest or read_manifest(self.path)
        if manifest is None:
            raise BlocknasError(f"{path} is not a run directory: it has no {MANIFEST_FILENAME}.")
        self.manifest = manifest
        self.config: ExperimentConfig = manifest.job
        self.data_info: DataInfo = manifest.data
        self.subjects = list(self.data_info.subjects)
        self.store_path = self.path / manifest.store
        self.summary_file = self.path / "summary.json"
        self.subjects_file = self.path / "subjects.csv"
        self.predictions_file = self.path / "predictions.csv"
        self.report_file = self.path / "report.html"
        self.fit_log_file = self.path / "fits.jsonl"
        self.model_directory = self.path / "model"

    @cached_property
    def subject_to_index(self) -> dict[str, int]:
        """File names use the index, because a subject id may contain any character."""
        return {subject: index for index, subject in enumerate(self.subjects)}

    @cached_property
    def blocks(self) -> list["BlockDirectory"]:
        protocol = self.config.protocol
        subject_count = len(self.subjects)
        block_count = subject_count if protocol.kind == "nested" else min(protocol.blocks, subject_count)
        outer_blocks = make_outer_blocks(self.subjects, block_count, self.config.seed)
        return [BlockDirectory(self, index, test_subjects) for index, test_subjects in enumerate(outer_blocks)]

    @cached_property
    def deployment_block(self) -> "BlockDirectory":
        """The search over all subjects: a block without test subjects."""
        return BlockDirectory(self, DEPLOYMENT_BLOCK_ID, ())

    def get_block(self, block_id: BlockId) -> "BlockDirectory":
        return self.deployment_block if block_id == DEPLOYMENT_BLOCK_ID else self.blocks[block_id]

    def get_subject_block(self, subject: str) -> "BlockDirectory":
        for block in self.blocks:
            if subject in block.test_subjects:
                return block
        raise BlocknasError(f"The run has no subject {subject!r}.")

    def read_canaries(self) -> list[CanaryRecord]:
        return _read_records(self.path / "canary", "*.json", self.canary_type)

    @property
    def canary_type(self) -> type[CanaryRecord]:
        """A canary's fields do not show its format, so the release that began the run decides if it needs a hash."""
        return CanaryRecord if self.manifest.versions["blocknas"] == FORMAT_1_RELEASE else HashedCanary

    def get_canary_file(self, subject: str) -> Path:
        return self.path / "canary" / f"{self.subject_to_index[subject]}.json"

    def read_summary(self) -> dict[str, Any] | None:
        try:
            return json.loads(self.summary_file.read_bytes()) if self.summary_file.exists() else None
        except ValueError:
            raise BlocknasError(f"{self.summary_file} is damaged. `blocknas report` writes it again.") from None

    def is_complete(self) -> bool:
        return not any(block.find_unscored_subjects() for block in self.blocks)


class BlockDirectory:
    def __init__(self, run: RunDirectory, block_id: BlockId, test_subjects: tuple[str, ...]) -> None:
        self.run = run
        self.id = block_id
        self.test_subjects = test_subjects
        self.path = run.path / "blocks" / str(block_id)
        self.selection_file = self.path / "selection.json"
        self.final_fit_file = self.path / "final.json"  # only in the deployment block
        self.search_task_name = f"search-{block_id}"

    @cached_property
    def split(self) -> BlockSplit:
        config = self.run.config
        labels = {subject: self.run.data_info.subjects[subject].label for subject in self.search_subjects}
        return make_block_split(
            self.id, self.test_subjects, self.run.subjects, config.protocol.inner_folds, config.seed, labels
        )

    @property
    def search_subjects(self) -> list[str]:
        return [subject for subject in self.run.subjects if subject not in self.test_subjects]

    def _get_trial_path(self, trial: int, suffix: str) -> Path:
        return self.path / "trials" / f"{trial:05}.{suffix}"

    def get_proposal_file(self, trial: int) -> Path:
        return self._get_trial_path(trial, "proposal.json")

    def get_trial_file(self, trial: int) -> Path:
        return self._get_trial_path(trial, "result.json")

    def get_fold_file(self, trial: int, fold: int) -> Path:
        return self._get_trial_path(trial, f"fold-{fold}.json")

    def get_checkpoint_file(self, trial: int, fold: int) -> Path:
        return self._get_trial_path(trial, f"fold-{fold}.safetensors")

    def get_predictions_file(self, trial: int, fold: int) -> Path:
        return self._get_trial_path(trial, f"predictions-{fold}.safetensors")

    def get_teacher_file(self, fold: int | None) -> Path:
        """Return the record of the teacher of an inner fold, or of the block's refits if `fold` is None."""
        return self.path / "teachers" / ("block.json" if fold is None else f"fold-{fold}.json")

    def get_teacher_outputs_file(self, fold: int | None) -> Path:
        """Return the file of the teacher's outputs. It can be recomputed, so it may be deleted."""
        return self.get_teacher_file(fold).with_suffix(".safetensors")

    def get_pretraining_file(self, trial: int | None) -> Path:
        """Return the record of a member's fit on all subjects outside the block, from which its refits start."""
        return self.path / "pretraining" / ("fixed.json" if trial is None else f"{trial:05}.json")

    def get_pretraining_weights_file(self, trial: int | None) -> Path:
        return self.get_pretraining_file(trial).with_suffix(".safetensors")

    def get_final_weights_file(self, selection: EnsembleSpec) -> Path:
        name = selection.name.removeprefix("trial-").replace("fixed", "None")  # the file name of format 1
        return self.path / f"final-{name}.safetensors"

    def _get_refit_directory(self, selection: EnsembleSpec) -> Path:
        # Named after the selection, so that an extended search recomputes only the refits whose selection changed.
        return self.path / "refits" / selection.name

    def get_refit_file(self, selection: EnsembleSpec, test_subject: str) -> Path:
        return self._get_refit_directory(selection) / f"{self.run.subject_to_index[test_subject]}.json"

    def get_refit_task_name(self, test_subject: str) -> str:
        return f"refit-{self.run.subject_to_index[test_subject]}"

    def read_proposals(self) -> list[TrialProposal]:
        return _read_records(self.path / "trials", "*.proposal.json", TrialProposal)

    def read_trials(self) -> list[TrialRecord]:
        return _read_records(self.path / "trials", "*.result.json", TrialRecord)

    def count_finished_trials(self) -> int:
        return sum(1 for _ in (self.path / "trials").glob("*.result.json"))

    def read_deployment_record(self) -> DeploymentRecord | None:
        """Return the fits on all subjects, or None if they do not belong to the current selection."""
        selection = self.read_selection()
        deployment = read_record(self.final_fit_file, DeploymentRecord)
        return deployment if selection and deployment and deployment.selection == selection.name else None

    def read_fold_fits(self) -> list[FitRecord]:
        return _read_records(self.path / "trials", "*.fold-*.json", FitRecord)

    def read_teacher_fits(self) -> list[FitRecord]:
        return _read_records(self.path / "teachers", "[!.]*.json", FitRecord)

    def read_pretraining_fits(self) -> list[FitRecord]:
        return _read_records(self.path / "pretraining", "[!.]*.json", FitRecord)

    def read_selection(self) -> EnsembleSpec | None:
        """Return None until the search has finished the current `search.trials`."""
        selection = read_record(self.selection_file, EnsembleSpec)
        return selection if selection and selection.budget == self.run.config.trial_count else None

    def _list_refit_filenames(self, selection: EnsembleSpec) -> set[str]:
        directory = self._get_refit_directory(selection)
        return set(os.listdir(directory)) if directory.is_dir() else set()

    def find_unscored_subjects(self) -> list[str]:
        """Return the test subjects that the block's selection, or that of a size budget, has not scored."""
        selection = self.read_selection()
        if selection is None:
            return list(self.test_subjects)
        filenames = set.intersection(*map(self._list_refit_filenames, selection.distinct_selections))
        return [
            subject for subject in self.test_subjects if self.get_refit_file(selection, subject).name not in filenames
        ]

    def iter_subject_predictions(
        self, selection: EnsembleSpec | None = None
    ) -> Iterator[tuple[str, SubjectPredictions]]:
        """Yield each test subject that `selection`, by default the current one, has scored, with its predictions."""
        selection = selection or self.read_selection()
        if selection is None:
            return
        for test_subject in self.test_subjects:
            predictions = read_record(self.get_refit_file(selection, test_subject), SubjectPredictions)
            if predictions:
                yield test_subject, predictions

    def read_all_fits(self) -> list[FitRecord]:
        """Return every finished fit, including the refits of selections that an extended search has replaced."""
        fits = self.read_teacher_fits() + self.read_fold_fits() + self.read_pretraining_fits()
        refits = {}  # a refit that several selections share is in the record of each
        for predictions in _read_records(self.path / "refits", "*/*.json", SubjectPredictions):
            refits.update({(fit.trial, fit.target, fit.finished): fit for fit in predictions.fits})
        fits += refits.values()
        for deployment in _read_records(self.path, self.final_fit_file.name, DeploymentRecord):
            fits += deployment.fits
        return fits
