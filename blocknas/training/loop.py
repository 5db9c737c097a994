"""The training loop of every network that is fitted by gradient descent."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from blocknas.training.scheduler import FitCoroutine, StreamSlot, YieldReason
from blocknas.training.step import StepConfig, TrainableModel, TrainingStep, create_autocast_context
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer import clone_tensors

_WARM_UP_FRACTION = 0.1
_STEPS_PER_TIME_SLICE = 8


class DivergenceError(ArithmeticError):
    pass


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int
    lr: float
    batch_size: int
    anneal: bool = False
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    early_stopping_epochs: int | None = None  # if set, the weights of the best epoch are restored
    pruning_threshold: float | None = None  # the fit stops half-way if its best validation score is below this
    use_muon: bool = False
    steps_per_epoch: int | None = None  # if None, an epoch is one pass over the training windows


@dataclass(frozen=True)
class ValidationSet:
    subset: SubjectSubset
    scorer: Callable[[Tensor], dict[str, float]]  # from the subset's logits to each subject's score


@dataclass
class TrainingResult:
    used_cuda_graph: bool = False
    losses: list[float] = field(default_factory=list)
    validation_curve: list[float] = field(default_factory=list)
    # Of the validation subjects, at `best_epoch`:
    subject_scores: dict[str, float] = field(default_factory=dict)
    logits: Tensor | None = None
    best_epoch: int = 0
    pruned_early: bool = False


def get_halfway_epoch(epochs: int) -> int:
    return (epochs + 1) // 2


def _sample_batch_indices(
    subset: SubjectSubset, train_positions: Tensor, step_count: int, batch_size: int, generator: torch.Generator
) -> Tensor:
    """Return steps × (position, variant index) × batch. A few windows repeat, so that all batches have one shape."""
    permutation = train_positions[torch.randperm(len(train_positions), generator=generator)]
    positions = permutation[torch.arange(step_count * batch_size) % len(permutation)].view(step_count, batch_size)
    variant_indices = torch.randint(subset.variant_count, (step_count, batch_size), generator=generator)
    return torch.stack([positions, variant_indices], 1)


def _compute_learning_rates(config: TrainingConfig, step_count: int) -> Tensor:
    """Return epochs × steps: constant or, with `config.anneal`, a linear warm-up and a linear decay."""
    total_step_count = config.epochs * step_count
    factors = torch.ones(total_step_count)
    if config.anneal:
        progress = (torch.arange(total_step_count) + 0.5) / total_step_count
        factors = torch.minimum(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))
    return (config.lr * factors).view(config.epochs, step_count)


@torch.no_grad()
def predict_logits(model: TrainableModel, subset: SubjectSubset) -> Tensor:
    """The result stays on the device."""
    model.train(False)
    return torch.cat([model.compute_logits(batch) for batch in subset.iter_batches()])


def convert_logits_to_predictions(logits: Tensor) -> Tensor:
    """Return class probabilities. The single output of a regression is returned unchanged."""
    return logits.softmax(1) if logits.shape[1] > 1 else logits


def move_logits_to_cpu(logits: Tensor) -> Tensor:
    logits = logits.cpu()
    if not convert_logits_to_predictions(logits).isfinite().all():
        raise DivergenceError("the network's outputs are not finite")
    return logits


def train_model(
    slot: StreamSlot,
    model: TrainableModel,
    train_subset: SubjectSubset,
    config: TrainingConfig,
    seed: int,
    class_weights: Tensor | None = None,
    validation: ValidationSet | None = None,
    from_checkpoint: bool = False,
    architecture: Hashable = None,
    train_positions: Tensor | None = None,
) -> FitCoroutine[TrainingResult]:
    """Train `model` in place, with a new optimiser. All randomness comes from `seed`.

    On a GPU, fits with an equal `architecture` reuse a captured step; see `GraphCache.load_step`. `train_positions`
    restricts the batches to these positions of `train_subset`.
    """
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed + 1)
    with torch.no_grad():
        model.fit_preprocessing(train_subset, from_checkpoint)
    if train_positions is None:
        train_positions = torch.arange(len(train_subset))
    if config.steps_per_epoch:
        step_count = max_step_count = config.steps_per_epoch
        batch_size = config.batch_size
    else:
        step_count = math.ceil(len(train_positions) / config.batch_size)
        batch_size = max(2, math.ceil(len(train_positions) / step_count))  # batch norm needs two windows
        max_step_count = math.ceil(len(train_subset.row_indices) / config.batch_size)
    step_config = StepConfig(max_step_count, batch_size, config.weight_decay, config.label_smoothing, config.use_muon)
    graph_cache = slot.graph_cache
    if graph_cache:
        step = graph_cache.load_step(model, train_subset, class_weights, step_config, architecture)
    else:
        step = TrainingStep(model, train_subset, class_weights, step_config)

    result = TrainingResult()
    best_score = -math.inf
    best_state = None
    run_step: Callable[[], None] = step
    for epoch, learning_rates in enumerate(_compute_learning_rates(config, step_count), 1):
        batch_indices = _sample_batch_indices(train_subset, train_positions, step_count, batch_size, generator)
        step.start_epoch(batch_indices, learning_rates)
        if epoch == 1 and graph_cache:
            run_step = graph_cache.get_replay() or step
            result.used_cuda_graph = run_step is not step
        for step_number in range(1, step_count + 1):
            run_step()
            step.prefetcher.load_next_batch()
            if step_number % _STEPS_PER_TIME_SLICE == 0:
                yield YieldReason.TIME_SLICE_EXPIRED
        with create_autocast_context(train_subset.device):
            logits = predict_logits(step.model, validation.subset) if validation else None
        yield YieldReason.WAIT_FOR_DEVICE

        loss = step.loss_sum.item() / step_count
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss is {loss} in epoch {epoch}")
        result.losses.append(loss)
        if validation is None or logits is None:
            result.best_epoch = epoch
            continue

        logits = move_logits_to_cpu(logits)
        subject_scores = validation.scorer(logits)
        score = sum(subject_scores.values()) / len(subject_scores)
        result.validation_curve.append(score)
        if config.early_stopping_epochs is None or score > best_score:
            best_score = score
            result.best_epoch = epoch
            result.subject_scores = subject_scores
            result.logits = logits
            if config.early_stopping_epochs is not None:
                best_state = _clone_state(step.model)
        elif epoch - result.best_epoch >= config.early_stopping_epochs:
            break
        if _should_prune(config, result.validation_curve):
            result.pruned_early = True
            break

    step.store(model, train_subset)
    if best_state is not None:
        model.load_state_dict(best_state)
    return result


def _clone_state(model: TrainableModel) -> dict[str, Tensor]:
    state = model.state_dict()
    return dict(zip(state, clone_tensors(list(state.values())), strict=True))


def _should_prune(config: TrainingConfig, validation_curve: list[float]) -> bool:
    if config.pruning_threshold is None or len(validation_curve) != get_halfway_epoch(config.epochs):
        return False
    return max(validation_curve) < config.pruning_threshold
