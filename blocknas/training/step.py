"""One training step: gather a batch, run the forward and backward passes, and update, with no host synchronisation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adamw import adamw

from blocknas.training.muon import apply_muon_update
from blocknas.training.prefetch import BatchPrefetcher
from blocknas.training.subject_subset import Batch, SubjectSubset
from blocknas.training.transfer import copy_tensors


class TrainableModel(Protocol):
    """The part of a network that the training loop uses."""

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None: ...
    def compute_logits(self, inputs: Batch) -> Tensor: ...
    def compute_loss(self, inputs: Batch, criterion: Callable[[Tensor], Tensor]) -> Tensor: ...
    def parameters(self) -> Iterator[torch.nn.Parameter]: ...
    def buffers(self) -> Iterator[Tensor]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> object: ...
    def train(self, mode: bool) -> object: ...


def create_autocast_context(device: torch.device) -> AbstractContextManager[object]:
    """Enable bfloat16 on GPUs that support it. Unlike float16, it needs no loss scaler, which would synchronise."""
    enabled = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    # The cache of cast weights cannot be captured in a graph.
    return torch.autocast("cuda", torch.bfloat16, enabled=enabled, cache_enabled=False)


def list_model_tensors(model: TrainableModel) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@dataclass(frozen=True)
class StepConfig:
    max_step_count: int  # in an epoch
    batch_size: int
    weight_decay: float
    label_smoothing: float
    use_muon: bool = False  # for the parameters that are matrices or kernels; the others always use AdamW


class TrainingStep:
    """The epoch's batches, learning rates and step index are on the device, as a CUDA graph requires."""

    def __init__(
        self, model: TrainableModel, subset: SubjectSubset, class_weights: Tensor | None, config: StepConfig
    ) -> None:
        device = subset.device
        self.model = model
        self.subset = subset
        self.prefetcher = BatchPrefetcher(device)
        self._host_readers = subset.host_readers
        self._class_weights = class_weights
        self._config = config
        self._autocast = create_autocast_context(device)
        # Steps × (position, variant index) × batch.
        self.batch_indices = torch.zeros(config.max_step_count, 2, config.batch_size, dtype=torch.int64, device=device)
        self.learning_rates = torch.zeros(config.max_step_count, device=device)
        self._step_index = torch.zeros(1, dtype=torch.int64, device=device)
        self.loss_sum = torch.zeros((), device=device)
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        adamw_parameters = self.parameters
        if config.use_muon:
            adamw_parameters = [parameter for parameter in self.parameters if parameter.ndim < 2]
            self.parameters = adamw_parameters + [parameter for parameter in self.parameters if parameter.ndim >= 2]
        self.exp_avgs = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._exp_avg_sqs = [torch.zeros_like(parameter) for parameter in adamw_parameters]
        self._state_steps = [torch.zeros((), device=device) for _ in adamw_parameters]

    def _get_optimizer_state(self) -> list[Tensor]:
        return [*self.exp_avgs, *self._exp_avg_sqs, *self._state_steps]

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that a step modifies, except the subset's `accessed_mask`."""
        return [*self.parameters, *self.model.buffers(), *self._get_optimizer_state(), self.loss_sum, self._step_index]

    def load(self, model: TrainableModel, subset: SubjectSubset, class_weights: Tensor | None) -> None:
        """Overwrite every tensor that the step reads or writes, so that nothing of the previous fit remains."""
        destinations = [*list_model_tensors(self.model), self.subset.row_indices, self.subset.accessed_mask]
        sources = [*list_model_tensors(model), subset.row_indices, subset.accessed_mask]
        if self._class_weights is not None and class_weights is not None:
            destinations.append(self._class_weights)
            sources.append(class_weights)
        copy_tensors(destinations, sources)
        self._host_readers = subset.host_readers
        torch._foreach_zero_([*self._get_optimizer_state(), self.learning_rates, self.loss_sum])
        torch._foreach_zero_([self.batch_indices, self._step_index])

    def store(self, model: TrainableModel, subset: SubjectSubset) -> None:
        """Copy the trained tensors to `model`, and the mask of the rows that were read to `subset`."""
        if model is not self.model:
            copy_tensors(list_model_tensors(model), list_model_tensors(self.model))
        subset.accessed_mask.logical_or_(self.subset.accessed_mask)

    def start_epoch(self, batch_indices: Tensor, learning_rates: Tensor) -> None:
        """Call `prefetcher.load_next_batch` after each of the epoch's steps."""
        self.model.train(True)
        self.prefetcher.start_epoch(self._host_readers, batch_indices)
        self.batch_indices[: len(batch_indices)].copy_(batch_indices, non_blocking=True)
        self.learning_rates[: len(learning_rates)].copy_(learning_rates, non_blocking=True)
        self._step_index.zero_()
        self.loss_sum.zero_()

    def __call__(self) -> None:
        positions, variant_indices = self.batch_indices.index_select(0, self._step_index)[0]
        learning_rate = self.learning_rates.index_select(0, self._step_index)[0]
        self._step_index.add_(1).remainder_(len(self.learning_rates))
        batch = self.prefetcher.attach_buffers(self.subset.read_batch(positions, variant_indices))
        for parameter in self.parameters:
            parameter.grad = None
        with self._autocast:
            loss = self.model.compute_loss(batch, lambda logits: self._compute_cross_entropy(logits, batch.labels))
        loss.backward()
        self.loss_sum += loss.detach()
        self._update_parameters(learning_rate)

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean is taken here, since torch's weighted mean with label smoothing synchronises with the host."""
        smoothing = self._config.label_smoothing
        total = F.cross_entropy(logits, labels, self._class_weights, reduction="sum", label_smoothing=smoothing)
        if self._class_weights is None:
            return total / len(labels)
        return total / self._class_weights.index_select(0, labels).sum()

    @torch.no_grad()
    def _update_parameters(self, learning_rate: Tensor) -> None:
        """Use the functional AdamW: the overhead of an Optimizer object exceeds a small network's whole update."""
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in self.parameters
        ]
        adamw_count = len(self._exp_avg_sqs)
        if adamw_count < len(self.parameters):
            muon_tensors = (self.parameters[adamw_count:], gradients[adamw_count:], self.exp_avgs[adamw_count:])
            apply_muon_update(*muon_tensors, learning_rate, self._config.weight_decay)
        adamw(
            self.parameters[:adamw_count],
            gradients[:adamw_count],
            self.exp_avgs[:adamw_count],
            self._exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=self._state_steps,
            fused=True,
            capturable=learning_rate.is_cuda,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            maximize=False,
        )
