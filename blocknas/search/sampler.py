"""Trial proposals. Each is a pure function of the seed, the block, the trial number and the earlier trial batches."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import optuna
from optuna.distributions import distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from blocknas.config.memory_limit import describe_memory_error
from blocknas.errors import format_list
from blocknas.protocol import BlockId, SizeLimit, derive_seed
from blocknas.storage.records import TrialProposal

if TYPE_CHECKING:
    from blocknas.search.spaces import SearchSpace

_MAX_ATTEMPTS = 40
_MAX_TPE_ATTEMPTS = 8  # later attempts sample at random

SamplerName = Literal["reference", "random", "tpe"]


def is_resource_error(error: Exception) -> bool:
    """Return whether `error` depends on the host, such as a lack of memory, and so must not decide a trial's result."""
    return isinstance(error, OSError) or describe_memory_error(error) is not None


def _iter_candidate_trials(
    space: "SearchSpace",
    block: BlockId,
    trial_number: int,
    history: Sequence[FrozenTrial],
    fixed_params: dict[str, Any] | None = None,
) -> Iterator[optuna.Trial]:
    """Yield one Optuna trial per attempt. Each depends only on `history` and on the seed of its attempt."""
    study = optuna.create_study(direction="maximize")
    study.add_trials(history)
    if fixed_params:
        study.enqueue_trial(fixed_params)
    startup_trial_count = space.config.resolved_recipe.random_trials
    for attempt in range(_MAX_ATTEMPTS):
        seed = derive_seed(space.config.seed, "sampler", block, trial_number, attempt)
        if attempt < _MAX_TPE_ATTEMPTS:
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=startup_trial_count, seed=seed)
        else:
            study.sampler = optuna.samplers.RandomSampler(seed)
        trial = study.ask()
        yield trial
        study.tell(trial, state=TrialState.FAIL)  # samplers ignore failed trials


def _get_sampler_name(space: "SearchSpace", history: Sequence[FrozenTrial], attempt: int) -> SamplerName:
    # TPE itself samples at random until `random_trials` trials are complete or pruned.
    observation_count = sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in history)
    if attempt < _MAX_TPE_ATTEMPTS and observation_count >= space.config.resolved_recipe.random_trials:
        return "tpe"
    return "random"


def _create_proposal(trial_number: int, trial: optuna.Trial, **fields: Any) -> TrialProposal:
    distributions = {name: distribution_to_json(distribution) for name, distribution in trial.distributions.items()}
    return TrialProposal(trial=trial_number, params=trial.params, distributions=distributions, **fields)


def _propose_initial_trial(space: "SearchSpace", trial_number: int) -> TrialProposal:
    study = optuna.create_study()
    study.enqueue_trial(space.initial_trials[trial_number])
    trial = study.ask()
    space.suggest_model_spec(trial)
    return _create_proposal(trial_number, trial, sampler="reference")


def propose_trial(
    space: "SearchSpace",
    block: BlockId,
    trial_number: int,
    history: Sequence[FrozenTrial],
    earlier_proposals: Sequence[TrialProposal],
) -> TrialProposal:
    """Sample until the architecture is new, and is within the trial's size limit but over any lower one.

    `history` holds the trials of the earlier batches. `earlier_proposals` also covers the current batch.
    """
    if trial_number < len(space.initial_trials):
        return _propose_initial_trial(space, trial_number)
    known_architectures = {
        space.get_architecture_key(proposal.params) for proposal in earlier_proposals if not proposal.skipped
    }
    target_limit = space.get_trial_limit(trial_number)
    limit = target_limit
    if limit.max_parameters is None and space.is_builtin:
        limit = space.config.get_size_limit(space.config.resolved_recipe.max_parameters)

    undersized = None  # a new architecture that is also within a lower limit
    fallback = None  # a known architecture with new training parameters, such as the learning rate
    for attempt, trial in enumerate(_iter_candidate_trials(space, block, trial_number, history)):
        sampler = _get_sampler_name(space, history, attempt)
        try:
            space.suggest_model_spec(trial)
        except Exception as error:
            if space.is_builtin or is_resource_error(error):
                raise
            # The trial's fit raises the same error, and records it as the cause of the failure.
            return _create_proposal(trial_number, trial, sampler=sampler)
        params = space.shrink_params(trial.params, limit)
        if params is None:
            continue
        proposal = _create_proposal(trial_number, trial, sampler=sampler).model_copy(update={"params": params})
        if space.get_architecture_key(params) not in known_architectures:
            if space.get_tightest_limit(params) == target_limit:
                return proposal
            undersized = undersized or proposal
        elif fallback is None and all(params != earlier.params for earlier in earlier_proposals):
            fallback = proposal
    fallback = undersized or fallback
    if fallback is not None:
        return fallback
    # This text is part of the proposal's digest in stored studies.
    reason = "the space has no untried network left"
    if limit != SizeLimit():
        reason += " that is small enough"
    return _create_proposal(trial_number, trial, skipped=reason)


def propose_enqueued_trial(
    space: "SearchSpace",
    block: BlockId,
    trial_number: int,
    history: Sequence[FrozenTrial],
    fixed_params: dict[str, Any],
) -> TrialProposal:
    """Complete the parameters of `study.enqueue_trial(fixed_params)`. If they are invalid, the trial is skipped."""
    try:
        trial = next(_iter_candidate_trials(space, block, trial_number, history, fixed_params))
        # Optuna only warns about a value outside its distribution here. `create_trial` below raises for it.
        with warnings.catch_warnings(action="ignore"):
            space.suggest_model_spec(trial)
        unknown_names = fixed_params.keys() - trial.params.keys()
        if unknown_names:
            raise ValueError(f"it has no {format_list(sorted(unknown_names))}, only {', '.join(trial.params)}")
        optuna.trial.create_trial(value=0, params=trial.params, distributions=trial.distributions)
        limit = space.get_tightest_limit(trial.params)
        if not limit.admits(space.count_parameters(trial.params)):
            raise ValueError("it has more than search.max_parameters")
        if not space.is_within_limit(trial.params, limit):
            raise ValueError("it has more than search.max_macs")
    except Exception as error:
        if is_resource_error(error):
            raise
        reason = f"cannot be run: {error}"
        return TrialProposal(trial=trial_number, params={}, distributions={}, skipped=reason, by_hand=True)
    return _create_proposal(trial_number, trial, by_hand=True)
