"""A CUDA stream with its own random generator and its captured graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

MAX_STREAMS = 32  # the size of torch's stream pool; further streams would be shared
_MIN_FREE_MEMORY_FRACTION = 0.25


def get_free_gpu_memory(device: torch.device) -> int:
    """Return bytes, including the unused part of torch's cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._generator = torch.Generator(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Launch kernels on this stream, and draw random numbers from its generator.

        The state is swapped by reference. A graph keeps the one that it was captured with, and advances it on replay.
        """
        default_generator = torch.cuda.default_generators[self._device.index]
        previous_state = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self._generator)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            default_generator.graphsafe_set_state(previous_state)

    def is_idle(self) -> bool:
        return self._stream.query()

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        """Call it while this stream is current. `torch.cuda.graph` is not used, since it synchronises all streams."""
        step()  # libraries set up their handles and workspaces on first use
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        if free_bytes < _MIN_FREE_MEMORY_FRACTION * total_bytes:
            torch.cuda.empty_cache()  # the allocator cannot do that during a capture
        graph = torch.cuda.CUDAGraph()  # with a memory pool of its own, since graphs replay side by side
        self._graphs.append(graph)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        return graph.replay

    def synchronize(self) -> None:
        self._stream.synchronize()

    def release_graphs(self) -> None:
        """Call it before the next capture: releasing a graph frees the cuBLAS workspace that the next will point to."""
        if not self._graphs:
            return
        self._stream.synchronize()
        while self._graphs:
            self._graphs.pop().reset()

    def replace_generator(self) -> None:
        """A failed capture can leave the generator unusable. Call it while this stream is not current."""
        self._generator = torch.Generator(self._device)


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise a RuntimeError from any operation that makes the host wait for the device."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
