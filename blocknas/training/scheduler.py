"""Runs many independent fits concurrently on one device, from one thread.

A fit is a coroutine that occupies a slot, which the job file calls a lane. It yields after it has queued some kernels,
and the next fit gets a time slice. Each slot has its own random state and CUDA stream, so a fit's result does not
depend on the other fits.
"""

import contextvars
import gc
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from blocknas.training import cuda
from blocknas.training.device import is_out_of_memory
from blocknas.training.graph_replay import GraphCache

log = logging.getLogger(__name__)

_MAX_DEFAULT_SLOT_COUNT = 16
_BACKGROUND_THREAD_COUNT = 4
_POLL_INTERVAL_SECONDS = 1e-4
# Estimates for a network of the paper's space: its weights and optimiser state, and its activations per input value.
_SLOT_BYTES = 2**29
_ACTIVATION_BYTES_PER_VALUE = 4000


class YieldReason(Enum):
    TIME_SLICE_EXPIRED = auto()
    # Resume when the slot's kernels and background work have finished, so that reading a result blocks no other fit.
    WAIT_FOR_DEVICE = auto()


type FitCoroutine[T] = Generator[YieldReason, None, T]


class FitOutOfMemoryError(MemoryError):
    def __init__(self, device: torch.device) -> None:
        device_name = "GPU" if device.type == "cuda" else "CPU"
        super().__init__(f"out of memory on the {device_name}, with no other fit running")


class _VirtualClock:
    """Advances at 1 / concurrency of real time, so that the durations of all fits add up to the device's time."""

    def __init__(self) -> None:
        self._elapsed_seconds = 0.0
        self._last_update = time.perf_counter()
        self._concurrency = 1

    def __call__(self) -> float:
        return self._elapsed_seconds + (time.perf_counter() - self._last_update) / self._concurrency

    def set_concurrency(self, concurrency: int) -> None:
        self._elapsed_seconds = self()
        self._last_update = time.perf_counter()
        self._concurrency = max(1, concurrency)


class StreamSlot:
    def __init__(
        self,
        device: torch.device,
        clock: Callable[[], float],
        executor: ThreadPoolExecutor | None,
        verified_keys: set[Hashable],
    ) -> None:
        self.clock = clock
        self.stream = cuda.CudaStream(device) if device.type == "cuda" else None
        self.graph_cache = GraphCache(self.stream, verified_keys) if self.stream else None
        self.affinity: Hashable = None
        self._rng_state = torch.get_rng_state()
        self._executor = executor
        self._future: Future[Any] | None = None

    def is_idle(self) -> bool:
        if self._future and not self._future.done():
            return False
        return self.stream is None or self.stream.is_idle()

    def release_graph(self) -> None:
        if self.stream and self.graph_cache:
            self.graph_cache.clear()
            self.stream.replace_generator()

    def finish_request(self, failed: bool) -> None:
        """Wait for the queued kernels, and keep the captured step only if another fit can reuse it."""
        if self.stream and self.graph_cache:
            self.stream.synchronize()
            if failed or not self.graph_cache.is_reusable:
                self.release_graph()

    def run_in_background[T](self, function: Callable[[], T]) -> FitCoroutine[T]:
        """Run host-only work, such as hashing or file I/O, in a thread while the other slots keep the GPU busy."""
        if self._executor is None:
            return function()
        # The context carries the task's lease, which guards its writes.
        future = self._executor.submit(contextvars.copy_context().run, function)
        self._future = future
        yield YieldReason.WAIT_FOR_DEVICE
        self._future = None
        return future.result()

    @contextmanager
    def enter_time_slice(self) -> Iterator[None]:
        torch.set_rng_state(self._rng_state)
        with self.stream.make_current() if self.stream else nullcontext():
            yield
        self._rng_state = torch.get_rng_state()


@dataclass(eq=False)
class FitRequest:
    create_coroutine: Callable[[StreamSlot], FitCoroutine[None]]  # called again for each retry
    on_done: Callable[[Exception | None], None]
    max_concurrency: int = cuda.MAX_STREAMS  # the limit on running fits while this one runs
    affinity: Hashable = None  # equal for requests of one architecture, which prefer the slot that holds its graph


@dataclass(eq=False)
class _RunningFit:
    request: FitRequest
    slot: StreamSlot
    coroutine: FitCoroutine[None]
    yield_reason: YieldReason = YieldReason.TIME_SLICE_EXPIRED
    peak_concurrency: int = 1

    def is_ready(self) -> bool:
        return self.yield_reason is YieldReason.TIME_SLICE_EXPIRED or self.slot.is_idle()


def estimate_slot_count(device: torch.device, batch_value_count: int) -> int:
    """Return how many fits the GPU's free memory holds. A CPU gains nothing from more than one."""
    if device.type != "cuda":
        return 1
    bytes_per_slot = _SLOT_BYTES + _ACTIVATION_BYTES_PER_VALUE * batch_value_count
    return max(1, min(_MAX_DEFAULT_SLOT_COUNT, cuda.get_free_gpu_memory(device) // bytes_per_slot))


class FitScheduler:
    def __init__(self, device: torch.device, slot_count: int) -> None:
        self._device = device
        self._clock = _VirtualClock()
        executor = ThreadPoolExecutor(_BACKGROUND_THREAD_COUNT) if device.type == "cuda" and slot_count > 1 else None
        verified_keys: set[Hashable] = set()
        self._free_slots = [StreamSlot(device, self._clock, executor, verified_keys) for _ in range(slot_count)]
        self._running_fits: list[_RunningFit] = []
        self._queue: deque[FitRequest] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._running_fits or self._queue)

    @property
    def running_requests(self) -> list[FitRequest]:
        return [fit.request for fit in self._running_fits]

    @property
    def has_free_slot(self) -> bool:
        return not self._queue and self._can_start()

    def submit_request(self, request: FitRequest) -> None:
        self._queue.append(request)
        self._start_queued_requests()

    def run_until_completion(self, timeout: float = math.inf) -> None:
        """Run time slices until at least one fit has left its slot, or for `timeout` seconds."""
        initial_count = len(self._running_fits)
        deadline = time.monotonic() + timeout
        self._clock.set_concurrency(initial_count)
        while self._running_fits and len(self._running_fits) == initial_count and time.monotonic() < deadline:
            ready_fits = [fit for fit in self._running_fits if fit.is_ready()]
            for fit in ready_fits:
                self._run_time_slice(fit)
            if not ready_fits:
                time.sleep(_POLL_INTERVAL_SECONDS)
        self._start_queued_requests()

    def _can_start(self, *new_requests: FitRequest) -> bool:
        if not self._free_slots:
            return False
        requests = [*self.running_requests, *new_requests]
        return all(len(self._running_fits) < request.max_concurrency for request in requests)

    def _start_queued_requests(self) -> None:
        while self._queue and self._can_start(self._queue[0]):
            request = self._queue.popleft()
            if request.max_concurrency == 1:
                self._release_idle_graphs()
            slot = self._acquire_slot(request.affinity)
            self._running_fits.append(_RunningFit(request, slot, request.create_coroutine(slot)))
            for fit in self._running_fits:
                fit.peak_concurrency = max(fit.peak_concurrency, len(self._running_fits))

    def _acquire_slot(self, affinity: Hashable) -> StreamSlot:
        """Return a free slot with this affinity, or else the least recently used one."""
        slot = next((slot for slot in self._free_slots if slot.affinity == affinity), self._free_slots[0])
        self._free_slots.remove(slot)
        slot.affinity = affinity
        return slot

    def _release_idle_graphs(self) -> None:
        for slot in self._free_slots:
            slot.release_graph()

    def _run_time_slice(self, fit: _RunningFit) -> None:
        failure: Exception | None = None
        try:
            with fit.slot.enter_time_slice():
                yield_reason = next(fit.coroutine, None)
            if yield_reason:
                fit.yield_reason = yield_reason
                return
        except Exception as error:
            # A new exception, since the traceback of `error` would keep the fit's tensors allocated.
            failure = FitOutOfMemoryError(self._device) if is_out_of_memory(error) else error
        self._finish_fit(fit, failure)

    def _finish_fit(self, fit: _RunningFit, failure: Exception | None) -> None:
        request = fit.request
        self._running_fits.remove(fit)
        self._free_slots.append(fit.slot)
        fit.slot.finish_request(failed=failure is not None)
        if isinstance(failure, FitOutOfMemoryError):
            self._release_idle_graphs()
            gc.collect()
            torch.cuda.empty_cache()  # libraries and graphs allocate outside torch's cache
            # Even a fit that ran alone may have lacked the memory of the graphs that idle slots keep.
            if fit.peak_concurrency > 1 or (fit.slot.stream and request.max_concurrency > 1):
                request.max_concurrency = max(1, fit.peak_concurrency // 2)
                log.info(
                    "Out of memory with %d lanes; retrying with %d.", fit.peak_concurrency, request.max_concurrency
                )
                self._queue.append(request)
                return
        request.on_done(failure)


def run_to_completion[T](device: torch.device, create_coroutine: Callable[[StreamSlot], FitCoroutine[T]]) -> T:
    """Run a single fit, and return its result."""
    results: list[T] = []

    def store_result(slot: StreamSlot) -> FitCoroutine[None]:
        result = yield from create_coroutine(slot)
        results.append(result)

    def raise_failure(error: Exception | None) -> None:
        if error:
            raise error

    scheduler = FitScheduler(device, 1)
    scheduler.submit_request(FitRequest(store_result, raise_failure, max_concurrency=1))
    scheduler.run_until_completion()
    return results[0]
