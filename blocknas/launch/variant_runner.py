"""The worker of an analysis. It claims one variant at a time, and runs the whole protocol for it."""

import logging
import os
import shutil
from functools import cached_property

import torch

from blocknas.errors import BlocknasError, format_list
from blocknas.results.audit.checks import audit_records
from blocknas.results.run_results import RunResults
from blocknas.search.fitter import ModelFitter
from blocknas.search.label_permutation import create_permutation_fitter, find_unordered_subjects
from blocknas.search.worker import Worker
from blocknas.storage.analysis_directory import AnalysisDirectory, Variant, VariantPlan, VariantResult
from blocknas.storage.cache_directory import get_cache_directory, remove_feature_cache
from blocknas.storage.database import DATABASE_URL_VARIABLE
from blocknas.storage.locks import try_acquire_lock
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import MANIFEST_FILENAME, RunDirectory, read_manifest
from blocknas.storage.serialization import write_record

log = logging.getLogger(__name__)


class VariantRunner:
    def __init__(
        self,
        directory: AnalysisDirectory,
        plan: VariantPlan,
        device: torch.device,
        worker_name: str,
        log_file: str | None,
    ) -> None:
        self._directory = directory
        self._plan = plan
        self._original_run = directory.run
        self._device = device
        self._worker_name = worker_name
        self._log_file = log_file
        # A variant keeps its study in its directory. On a shared server, the study of a permutation would have the
        # same name as the study on the real labels.
        os.environ.pop(DATABASE_URL_VARIABLE, None)

    @cached_property
    def _original_fitter(self) -> ModelFitter:
        return ModelFitter(self._original_run, self._device)

    @cached_property
    def _unordered_subjects(self) -> set[int]:
        return find_unordered_subjects(self._original_run)

    def _create_fitter(self, variant: Variant) -> ModelFitter:
        run = RunDirectory(self._directory.path / variant.name, self._directory.create_variant_manifest(variant))
        if variant.draw is not None:
            return create_permutation_fitter(self._original_fitter, run, variant.draw, self._unordered_subjects)
        fitter = ModelFitter(run, self._device)
        if run.data_info.channels == self._original_run.data_info.channels:
            fitter.cache_directory = get_cache_directory(self._original_run.path)
        return fitter

    def _run_worker(self, fitter: ModelFitter) -> None:
        run = fitter.run
        worker = Worker(
            run, self._device, self._worker_name, use_managed_server=False, log_file=self._log_file, fitter=fitter
        )
        worker.run_tasks(run.blocks, run.subjects)

    def _run_variant(self, variant: Variant) -> None:
        fitter = self._create_fitter(variant)
        run = fitter.run
        if run.path.exists():
            run.clear_failures()
            repair_run(run)
        write_record(run.path / MANIFEST_FILENAME, run.manifest)
        self._run_worker(fitter)

        results = RunResults(run)
        problems = [failure.cause for failure in run.read_failures()] or audit_records(results).violations
        if problems:
            raise BlocknasError(format_list(problems, 3))
        scores = results.scores
        metric = self._plan.metric
        is_permutation = variant.draw is not None
        variant_result = VariantResult(
            trials=run.config.trial_count,
            scores={name: scores.get_overall_score(name) for name in scores.metrics},
            values={} if is_permutation else scores.get_scores_or_pseudovalues(metric),
            seconds=results.resource_usage["seconds"],
        )
        write_record(self._directory.get_result_file(variant), variant_result)
        remove_feature_cache(run.path)
        log.info("%s: %s is %s", variant.title, metric, variant_result.scores[metric])
        if is_permutation:
            shutil.rmtree(run.path)

    def run_pending_variants(self) -> bool:
        """Run each pending variant that no other worker has locked, and return whether all of them succeeded."""
        has_succeeded = True
        kind = self._directory.kind
        for variant in self._directory.iter_pending_variants(self._plan):
            task_name = f"{kind}-{variant.name}"
            with try_acquire_lock(self._original_run.get_lock_file(task_name)) as lock:
                if lock is None:
                    continue
                if self._directory.read_result(variant) or self._original_run.get_failure_file(task_name).exists():
                    continue
                try:
                    with lock.fence_writes():
                        self._run_variant(variant)
                except BlocknasError as error:
                    log.error("%s failed: %s", task_name, error)
                    cause = f"{kind}, {variant.title}: {error}"
                    self._original_run.record_failure(task_name, None, cause, self._log_file)
                    has_succeeded = False
                    if variant.draw is not None:  # the sequential test counts no permutation after a missing one
                        break
        return has_succeeded

    def join_running_variants(self) -> None:
        """Work on the variants that other workers on this machine are still running.

        Permutations are skipped, because the worker that finishes one deletes its directory.
        """
        for variant in self._directory.iter_pending_variants(self._plan):
            if variant.draw is not None:
                continue
            manifest = read_manifest(self._directory.path / variant.name)
            if manifest and manifest.job.trial_count == self._plan.trials:
                self._run_worker(self._create_fitter(variant))
