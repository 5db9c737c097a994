"""Reading the batches of a streamed subset ahead of the training step, in background threads."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from blocknas.training.streamed_tables import CacheMissError
from blocknas.training.subject_subset import Batch, HostReader

_PREFETCH_BATCH_COUNT = 4
_THREAD_COUNT = 4  # several requests in flight hide the latency of a network file system


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="prefetch")


class BatchPrefetcher:
    """Keeps the streamed inputs of the current step in buffers on the device.

    The buffers never move and are filled between steps, so a captured graph can read them. An input is only read once
    the model has used it. The first use is in an eager step, which precedes any capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._readers: Mapping[str, HostReader] = {}
        self._batch_indices = torch.empty(0)
        self._step_index = 0
        self._buffers: dict[str, Tensor] = {}
        self._queues: dict[str, deque[Future[Tensor]]] = {}  # of the batches after the current one

    def start_epoch(self, readers: Mapping[str, HostReader], batch_indices: Tensor) -> None:
        """Load the first batch. `batch_indices` is on the host, as steps × (position, variant index) × batch."""
        self._readers = readers
        self._batch_indices = batch_indices
        self._step_index = 0
        self._queues = {}
        self._fill_buffers()

    def load_next_batch(self) -> None:
        self._step_index += 1
        if self._step_index < len(self._batch_indices):
            self._fill_buffers()

    def attach_buffers(self, batch: Batch) -> Batch:
        """Return `batch` with its streamed inputs taken from the buffers. It must be the current step's batch."""
        if "windows" in self._readers:
            batch = replace(batch, load_windows=partial(self._copy_buffer, "windows"))
        if "features" in self._readers:
            batch = replace(batch, load_features=partial(self._copy_buffer, "features"))
        return batch

    def _copy_buffer(self, name: str) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = self._take_batch(name).to(self._device)
        return self._buffers[name].clone()  # a model may modify its input

    def _fill_buffers(self) -> None:
        for name, buffer in self._buffers.items():
            buffer.copy_(self._take_batch(name), non_blocking=True)  # CUDA stages pageable memory before it returns

    def _take_batch(self, name: str) -> Tensor:
        """Return the current batch of the input `name` on the host, and request the following ones."""
        read_rows = self._readers[name]
        queue = self._queues.setdefault(name, deque())
        future = queue.popleft() if queue else None
        first_index = self._step_index + 1 + len(queue)
        last_index = self._step_index + _PREFETCH_BATCH_COUNT
        for positions, variant_indices in self._batch_indices[first_index : last_index + 1]:
            queue.append(_get_executor().submit(read_rows, positions, variant_indices, False))
        if future is None or isinstance(future.exception(), CacheMissError):
            # Only this thread may compute a missing cache entry, since that uses the device and thread-local settings.
            positions, variant_indices = self._batch_indices[self._step_index]
            return read_rows(positions, variant_indices, True)
        return future.result()
