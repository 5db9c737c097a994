"""A block's selection: the best trial, or a weighted ensemble of trials, for each of the job's size limits."""

import math

import numpy as np

from blocknas.errors import BlocknasError, format_list
from blocknas.metrics import Array, compute_class_weights, get_task_metrics
from blocknas.protocol import DEPLOYMENT_BLOCK_ID, SizeLimit
from blocknas.search.out_of_fold import OutOfFoldPredictions
from blocknas.search.spaces import SearchSpace
from blocknas.search.stacking import EnsembleWeight, fit_stacking_weights
from blocknas.storage.records import (
    EnsembleMember,
    EnsembleSpec,
    FitRecord,
    TrialRecord,
    filter_candidate_trials,
    select_best_trial,
)
from blocknas.storage.run_directory import BlockDirectory, RunDirectory
from blocknas.training.ridge import DEFAULT_ALPHA

_BUDGET_COUNT = 6  # points of the report's curve of selection score against trial count


def compute_stacking_sample_weights(run: RunDirectory, labels: Array, window_counts: list[int]) -> Array:
    """All subjects have the same total weight, and the metric determines the class weights."""
    sample_weights = 1 / np.repeat(window_counts, window_counts)
    exponent = get_task_metrics(run.config.task)[run.config.resolved_recipe.metric].class_weight_exponent
    if exponent:
        sample_weights *= compute_class_weights(labels, len(run.data_info.classes), exponent)[labels]
    return sample_weights


def fit_ensemble_weights(
    trials: list[TrialRecord], predictions: OutOfFoldPredictions, limit: SizeLimit | None = None
) -> dict[int, EnsembleWeight]:
    """Choose members among `trials` within `limit`, by default the job's, and return their weights by trial number."""
    run = predictions.block.run
    recipe = run.config.resolved_recipe
    limit = limit or run.config.size_limit
    if recipe.members == 1:
        best_trial = select_best_trial(trials, run.config, limit)
        assert best_trial
        trials = [best_trial]
    candidates = {trial.trial: trial for trial in filter_candidate_trials(trials, limit)}
    sample_weights = compute_stacking_sample_weights(run, predictions.labels, predictions.window_counts)
    max_members = recipe.members
    while True:
        weights = fit_stacking_weights(
            logits={number: predictions.logits[number] for number in candidates},
            labels=predictions.labels,
            sample_weights=sample_weights,
            parameter_counts={number: trial.parameters or 0 for number, trial in candidates.items()},
            max_members=max_members,
            max_parameters=limit.max_parameters or math.inf,
        )
        members = [candidates[number] for number in weights]
        if limit.admits(sum(trial.parameters or 0 for trial in members), sum(trial.macs or 0 for trial in members)):
            return weights
        max_members = len(members) - 1


def create_ensemble_member(
    trial: TrialRecord, fits: list[FitRecord], weight: EnsembleWeight, space: SearchSpace
) -> EnsembleMember:
    assert trial.median_best_epoch and trial.parameters is not None
    best_fit = next(fit for fit in fits if fit.trial == trial.trial and fit.fold == trial.best_fold)
    is_closed_form = trial.penalty is not None
    epochs = space.config.refit_epochs or trial.median_best_epoch
    return EnsembleMember(
        trial=trial.trial,
        params=trial.params,
        parameters=trial.parameters,
        refit_epochs=1 if is_closed_form else epochs,
        fold=None if is_closed_form else best_fit.fold,
        checkpoint=None if is_closed_form else best_fit.weights,
        penalty=trial.penalty,
        weight=weight.weight,
        share=weight.relative_weight,
        family=space.get_family_name(trial.params),
        description=space.describe_model(trial.params),
    )


def _select_within_limit(
    block: BlockDirectory, space: SearchSpace, trials: list[TrialRecord], fits: list[FitRecord], limit: SizeLimit
) -> EnsembleSpec | None:
    """Return None if no complete trial is within `limit`."""
    config = block.run.config
    best_trial = select_best_trial(trials, config, limit)
    if best_trial is None:
        return None
    weights = {best_trial.trial: EnsembleWeight(1.0, 1.0)}
    score_by_budget = {len(trials): best_trial.scores[-1]}
    if config.has_ensemble_weights:
        candidate_numbers = [trial.trial for trial in filter_candidate_trials(trials, limit)]
        predictions = OutOfFoldPredictions.load_trials(block, candidate_numbers, fits)
        min_budget = candidate_numbers[0] + 1 if limit == config.size_limit else len(trials)
        budgets = np.unique(np.geomspace(len(trials), min_budget, _BUDGET_COUNT).round().astype(int))
        # The budgets ascend, so the final `weights` are chosen among all trials.
        for budget in budgets.tolist():
            weights = fit_ensemble_weights(trials[:budget], predictions, limit)
            logit_weights = {trial_number: weight.weight for trial_number, weight in weights.items()}
            score_by_budget[budget] = predictions.score_ensemble(logit_weights)
    members = []
    for trial_number, weight in weights.items():
        member = create_ensemble_member(trials[trial_number], fits, weight, space)
        layers = space.describe_layers(member.params, block.search_subjects)
        members.append(member.model_copy(update={"layers": layers}))
    return EnsembleSpec(
        budget=config.trial_count,
        members=members,
        score=score_by_budget[len(trials)],
        left_out=space.skipped_families,
        by_budget=dict(sorted(score_by_budget.items())),
    )


def select_ensemble(block: BlockDirectory, space: SearchSpace) -> EnsembleSpec:
    """Select from the block's trials, all of which have finished."""
    config = block.run.config
    trials = block.read_trials()
    fits = block.read_fold_fits()
    selection = _select_within_limit(block, space, trials, fits, config.size_limit)
    if selection is None:
        causes = format_list({trial.note or "it is over search.max_parameters" for trial in trials}, 3)
        raise BlocknasError(f"Every trial of block {block.id} failed: {causes}.")
    if block.id == DEPLOYMENT_BLOCK_ID:  # it has no test subjects that a size budget could be scored on
        return selection
    budget_selections = {}
    for max_parameters in config.search.size_budgets:
        budget_selection = _select_within_limit(block, space, trials, fits, config.get_size_limit(max_parameters))
        if budget_selection:
            budget_selections[max_parameters] = budget_selection
    return selection.model_copy(update={"size_budgets": budget_selections})


def select_fixed_model(block: BlockDirectory, space: SearchSpace) -> EnsembleSpec:
    """Return the selection without a search: the space's first initial trial."""
    params = space.initial_trials[0]
    epochs = space.config.refit_epochs
    assert epochs
    is_closed_form = space.is_closed_form(params)
    member = EnsembleMember(
        trial=None,
        params=params,
        parameters=space.count_parameters(params, block.search_subjects),
        refit_epochs=1 if is_closed_form else epochs,
        penalty=DEFAULT_ALPHA if is_closed_form else None,
        family=space.get_family_name(params),
        description=space.describe_model(params),
        layers=space.describe_layers(params, block.search_subjects),
    )
    return EnsembleSpec(budget=0, members=[member], left_out=space.skipped_families)
