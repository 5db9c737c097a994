"""A worker fills its stream slots with unclaimed folds and refits. It is the same on a laptop and in a Slurm job."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from blocknas.errors import BlocknasError
from blocknas.search.block_search import BlockSearch
from blocknas.search.fitter import ModelFitter
from blocknas.search.outage import OutageTracker
from blocknas.search.refit import EnsembleRefitter
from blocknas.search.selection import select_fixed_model
from blocknas.search.study_database import InMemoryStudyDatabase, StudyDatabase
from blocknas.storage.atomic_files import exists_uncached, is_stale_handle
from blocknas.storage.locks import try_acquire_lock
from blocknas.storage.run_directory import BlockDirectory, RunDirectory
from blocknas.storage.serialization import write_record
from blocknas.training.loop import DivergenceError
from blocknas.training.scheduler import (
    FitCoroutine,
    FitOutOfMemoryError,
    FitRequest,
    FitScheduler,
    StreamSlot,
    estimate_slot_count,
)

log = logging.getLogger(__name__)

MAX_CRASHES = 3
_CRASH_MESSAGE = f"it killed its worker {MAX_CRASHES} times, most likely by running out of memory"
_LOCK_PROBES_PER_SECOND = 5
# The interval between scans for the work that other workers have made available.
_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 2
_MAX_BACKOFF_SECONDS = 30

type _PendingRefits = dict[BlockDirectory, list[str]]  # the test subjects of each block


@dataclass(frozen=True)
class _WorkItem:
    """A fold of a trial, or the refits for one test subject."""

    name: str  # also names its lock file and its crash file
    result_file: Path
    create_coroutine: Callable[[StreamSlot], FitCoroutine[None]]
    handle_failure: Callable[[Exception], None]
    affinity: Hashable  # see `FitRequest`


@dataclass(frozen=True)
class _Claim:
    item_name: str
    exit_stack: ExitStack  # closing it releases the item's lock


class Worker:
    def __init__(
        self,
        run: RunDirectory,
        device: torch.device,
        name: str,
        use_managed_server: bool,
        log_file: str | None,
        fitter: ModelFitter | None = None,
    ) -> None:
        self.has_failures = False
        self._run = run
        self._name = name
        self._log_file = log_file
        self._fitter = fitter or ModelFitter(run, device)
        is_persistent = self._fitter.study_persistence_enabled
        self._database = StudyDatabase(run, use_managed_server) if is_persistent else InMemoryStudyDatabase(run)
        self._refitter = EnsembleRefitter(self._fitter)
        self._outage = OutageTracker(run)
        self._searches: dict[BlockDirectory, BlockSearch] = {}
        self._claims: dict[FitRequest, _Claim] = {}
        self._last_probe_time = 0.0

    @cached_property
    def _scheduler(self) -> FitScheduler:
        device = self._fitter.dataset.device  # loads the data first, so that the slots get the remaining memory
        data_info = self._run.data_info
        values_per_batch = self._fitter.recipe.batch_size * len(data_info.channels) * data_info.window
        slot_count = self._run.config.lanes or estimate_slot_count(device, values_per_batch)
        log.info("%d lane(s) on %s", slot_count, device)
        return FitScheduler(device, slot_count)

    @property
    def _has_free_slot(self) -> bool:
        # A worker that has claimed nothing does not create its scheduler, and so does not load the data.
        return not self._claims or self._scheduler.has_free_slot

    def run_tasks(self, search_blocks: Sequence[BlockDirectory], test_subjects: Sequence[str]) -> None:
        """Return when each search and each test subject's refits have finished or failed, on any worker."""
        pending_searches = list(search_blocks)
        pending_refits: _PendingRefits = {}
        subject_to_block = {subject: block for block in self._run.blocks for subject in block.test_subjects}
        for subject in test_subjects:
            pending_refits.setdefault(subject_to_block[subject], []).append(subject)
        poll_seconds = _MIN_POLL_SECONDS
        try:
            while pending_searches or pending_refits or self._claims:
                scan_start_time = time.thread_time()
                self._fill_slots(self._iter_work_items(pending_searches, pending_refits))
                if self._claims:
                    self._advance_fits()
                    self._record_heartbeats(pending_searches)
                    poll_seconds = _MIN_POLL_SECONDS
                elif pending_searches or pending_refits:
                    if pending_searches:
                        self._outage.check_timeout()
                    poll_seconds = min(1.5 * poll_seconds, _MAX_POLL_SECONDS)
                    self._back_off(poll_seconds, time.thread_time() - scan_start_time, pending_searches)
        finally:
            for claim in self._claims.values():
                claim.exit_stack.close()

    def _advance_fits(self) -> None:
        """Run the claimed fits until one ends or a scan is due. If the process dies, the file names those fits."""
        active_tasks_file = self._run.get_active_tasks_file(self._name)
        item_names = [self._claims[request].item_name for request in self._scheduler.running_requests]
        active_tasks_file.write_text("\n".join(item_names))
        self._scheduler.run_until_completion(_MAX_POLL_SECONDS)
        active_tasks_file.unlink()

    def _record_heartbeats(self, pending_searches: list[BlockDirectory]) -> None:
        if not self._database.is_shared:
            return
        for block in pending_searches:
            if block in self._searches:
                try:
                    self._searches[block].record_heartbeat()
                except BlocknasError as error:
                    self._record_failure(block.search_task_name, block, str(error))

    def _back_off(self, poll_seconds: float, scan_seconds: float, pending_searches: list[BlockDirectory]) -> None:
        """Sleep for `poll_seconds`, and then until a search has updates or the backoff ends.

        The backoff is `4 * search.parallel * scan_seconds`, where `scan_seconds` is the CPU time of the last directory
        scan, so that all idle workers together use about 25% of one core.
        """
        backoff_seconds = min(4 * self._run.config.search.parallel * scan_seconds, _MAX_BACKOFF_SECONDS)
        deadline = time.monotonic() + backoff_seconds
        searches = [self._searches[block] for block in pending_searches if block in self._searches]
        time.sleep(poll_seconds)
        while searches and time.monotonic() < deadline and not any(search.has_updates() for search in searches):
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
            time.sleep(poll_seconds)

    def _get_locks_to_skip(self) -> set[str]:
        """Return the names of the existing lock files, or periodically none, to find the locks of dead workers."""
        lock_directory = self._run.get_lock_file("run").parent
        lock_names = set(os.listdir(lock_directory)) if lock_directory.is_dir() else set()
        if time.monotonic() - self._last_probe_time > len(lock_names) / _LOCK_PROBES_PER_SECOND:
            self._last_probe_time = time.monotonic()
            return set()
        return lock_names

    def _fill_slots(self, items: Iterator[_WorkItem]) -> None:
        # `items` is advanced only while a slot is free, because that may claim more trials in the study.
        if not self._has_free_slot:
            return
        skipped_names = self._get_locks_to_skip()
        for item in items:
            is_claimed = any(claim.item_name == item.name for claim in self._claims.values())
            if item.name not in skipped_names and not is_claimed:
                self._try_start_item(item)
            if not self._has_free_slot:
                return

    def _try_start_item(self, item: _WorkItem) -> None:
        """Claim `item` and submit it to the scheduler, unless another worker has claimed or finished it."""
        with ExitStack() as exit_stack:
            lease = exit_stack.enter_context(try_acquire_lock(self._run.get_lock_file(item.name)))
            if lease is None or exists_uncached(item.result_file):
                return
            crash_file = self._run.get_crash_file(item.name)
            crash_count = len(crash_file.read_text().splitlines()) if crash_file.exists() else 0
            if crash_count >= MAX_CRASHES:
                item.handle_failure(ChildProcessError(_CRASH_MESSAGE))
                return

            def create_coroutine(slot: StreamSlot) -> FitCoroutine[None]:
                return lease.fence_coroutine(item.create_coroutine(slot))

            def on_done(error: Exception | None) -> None:
                with self._claims.pop(request).exit_stack:
                    if error and is_stale_handle(error):
                        raise error  # the process is restarted, and the item is retried
                    if error and lease.is_held():
                        item.handle_failure(error)

            request = FitRequest(create_coroutine, on_done, affinity=item.affinity)
            if crash_count:
                request.max_concurrency = 1  # so that another crash can be attributed to this item alone
            self._scheduler.submit_request(request)
            self._claims[request] = _Claim(item.name, exit_stack.pop_all())

    def _has_failed(self, task_name: str) -> bool:
        return self._run.get_failure_file(task_name).exists()

    def _has_search_ended(self, block: BlockDirectory) -> bool:
        return block.read_selection() is not None or self._has_failed(block.search_task_name)

    def _record_failure(self, task_name: str, block: BlockDirectory, cause: str) -> None:
        log.error("%s failed: %s", task_name, cause)
        self._run.record_failure(task_name, block.id, cause, self._log_file)
        self.has_failures = True

    def _iter_work_items(
        self, pending_searches: list[BlockDirectory], pending_refits: _PendingRefits
    ) -> Iterator[_WorkItem]:
        """Yield the items that can run now, and remove the work that has ended from both arguments."""
        for block in list(pending_searches):
            yield from self._iter_folds(block)
            if self._has_search_ended(block):
                pending_searches.remove(block)
        for block in list(pending_refits):
            if block not in pending_searches:
                yield from self._iter_refits(block, pending_refits[block])
                if not pending_refits[block]:
                    del pending_refits[block]

    def _iter_folds(self, block: BlockDirectory) -> Iterator[_WorkItem]:
        if not self._run.config.has_search:
            write_record(block.selection_file, select_fixed_model(block, self._fitter.space))
        while not self._has_search_ended(block):
            if block not in self._searches:
                self._searches[block] = BlockSearch(self._fitter, block, self._database, self._outage)
            search = self._searches[block]
            for runner, fold in search.iter_pending_folds():
                yield _WorkItem(
                    name=f"trial-{block.id}-{runner.trial_number}-{fold}",
                    result_file=runner.get_result_file(fold),
                    create_coroutine=partial(runner.fit_fold, fold=fold),
                    handle_failure=runner.handle_failure,
                    affinity=(block.id, runner.trial_number),
                )
            try:
                has_new_work = search.synchronize_study()
            except BlocknasError as error:
                self._record_failure(block.search_task_name, block, str(error))
                return
            if not has_new_work:
                return

    def _iter_refits(self, block: BlockDirectory, pending_subjects: list[str]) -> Iterator[_WorkItem]:
        selection = block.read_selection()
        if selection is None:  # the search has failed, and its failure record holds the cause
            self.has_failures = True
            pending_subjects.clear()
            return
        # In the block's order, adjacent test subjects share the most of `RidgeRefitter`'s cache.
        for subject in block.test_subjects:
            if subject not in pending_subjects:
                continue
            task_name = block.get_refit_task_name(subject)
            missing_selections = [
                candidate
                for candidate in selection.distinct_selections
                if not block.get_refit_file(candidate, subject).exists()
            ]
            if not missing_selections or self._has_failed(task_name):
                pending_subjects.remove(subject)
                continue
            yield _WorkItem(
                name=task_name,
                result_file=block.get_refit_file(missing_selections[-1], subject),  # it is written last
                create_coroutine=partial(
                    self._refitter.evaluate_test_subject,
                    block=block,
                    selections=missing_selections,
                    test_subject=subject,
                ),
                handle_failure=partial(self._record_refit_failure, block, subject),
                affinity=block.id,
            )
            if self._refitter.needs_pretraining(block, selection):
                return  # this refit does the pretraining, and the block's other refits would only wait for it

    def _record_refit_failure(self, block: BlockDirectory, test_subject: str, error: Exception) -> None:
        if isinstance(error, BlocknasError | DivergenceError | FitOutOfMemoryError | ChildProcessError):
            cause = str(error)
        else:
            log.error("Traceback of the refit for subject %r", test_subject, exc_info=error)
            cause = repr(error)
        task_name = block.get_refit_task_name(test_subject)
        self._record_failure(task_name, block, f"the refit for subject {test_subject}: {cause}")
