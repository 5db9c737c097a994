"""Capturing the training step as a CUDA graph, verifying it against the eager step, and reusing it between fits."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from blocknas.training import cuda
from blocknas.training.device import is_out_of_memory
from blocknas.training.step import StepConfig, TrainableModel, TrainingStep, list_model_tensors
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer import clone_tensors, copy_tensors

log = logging.getLogger(__name__)

StepFunction = Callable[[], None]
# Relative. Non-deterministic summation order stays well within it; a stale batch or a missing update exceeds it.
_TOLERANCE = 0.05
_VERIFICATION_STEP_COUNT = 2


@contextmanager
def _restore_state(step: TrainingStep) -> Iterator[None]:
    """Restore the weights, the optimiser state and the random state on exit."""
    saved = clone_tensors(step.get_state_tensors())
    device = step.subset.device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        copy_tensors(step.get_state_tensors(), saved)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def _measure_effect(step: TrainingStep, run_step: StepFunction) -> dict[str, Tensor]:
    with _restore_state(step):
        before = _flatten(step.parameters)
        for _ in range(_VERIFICATION_STEP_COUNT):
            run_step()
        update = _flatten(step.parameters) - before
        return {"loss": step.loss_sum.clone(), "gradient": _flatten(step.exp_avgs), "update": update}


def capture_step(
    step: TrainingStep, capture: Callable[[StepFunction], StepFunction], verify: bool = True
) -> StepFunction | None:
    """Return the captured step, or None if it cannot be captured or differs from the eager one from the same state."""
    expected_effect, actual_effect = {}, {}
    try:
        if verify:
            expected_effect = _measure_effect(step, step)
            # A step that waits for the host is rejected here, before it can abort a capture half-way.
            with _restore_state(step), cuda.forbid_synchronization():
                step()
        with _restore_state(step):
            replay = capture(step)
        if verify:
            actual_effect = _measure_effect(step, replay)
    except Exception as error:  # a user's network may fail under capture in any way
        if is_out_of_memory(error):
            raise
        log.warning("The step cannot be captured as a graph, so this fit runs eagerly: %s", error)
        return None
    for name, expected in expected_effect.items():
        # Adam's first updates have the sign of even the smallest gradient, and so are noisier.
        tolerance = 4 * _TOLERANCE if name == "update" else _TOLERANCE
        if not (actual_effect[name] - expected).norm() <= tolerance * expected.norm():
            log.warning("The captured step's %s differs from the eager one's, so this fit runs eagerly.", name)
            return None
    return replay


class GraphCache:
    """The captured step of one stream. The next fit reuses it if its architecture, shapes and settings are the same."""

    def __init__(self, stream: cuda.CudaStream, verified_keys: set[Hashable]) -> None:
        """All streams of a device share `verified_keys`, so that each architecture is verified once."""
        self._stream = stream
        self._verified_keys = verified_keys
        self._key: Hashable = None
        self._step: TrainingStep | None = None
        self._replay: StepFunction | None = None

    @property
    def is_reusable(self) -> bool:
        return self._key is not None

    def clear(self) -> None:
        self._stream.release_graphs()
        self._key = self._step = self._replay = None

    def load_step(
        self,
        model: TrainableModel,
        subset: SubjectSubset,
        class_weights: Tensor | None,
        config: StepConfig,
        architecture: Hashable,
    ) -> TrainingStep:
        """Return a step in the state that a new `TrainingStep(model, subset, class_weights, config)` would have.

        Models with an equal `architecture` must compute the same function of their parameters and buffers, and have no
        other state. The step then trains its own copy of `model`. With None, it trains `model` and is not reused.
        """
        if architecture is None:
            self.clear()
            self._step = TrainingStep(model, subset, class_weights, config)
            return self._step
        layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in list_model_tensors(model))
        key = (architecture, config, layouts, subset.table_addresses, class_weights is None)
        if self._step and key == self._key:
            self._step.load(model, subset, class_weights)
            return self._step
        self.clear()
        self._key = key
        self._step = TrainingStep(copy.deepcopy(model), subset.clone(), copy.deepcopy(class_weights), config)
        return self._step

    def get_replay(self) -> StepFunction | None:
        """Capture the loaded step unless that is done. Its first batches and learning rates must have been set."""
        assert self._step
        if self._replay is None:
            self._replay = capture_step(self._step, self._stream.capture_graph, self._key not in self._verified_keys)
        if self._replay is None:
            self._key = None
        elif self._key is not None:
            self._verified_keys.add(self._key)
        return self._replay
