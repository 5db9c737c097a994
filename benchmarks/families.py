"""Each family's contribution: its held-out score alone, and that of the whole selection without it.

Usage: python benchmarks/families.py RUN... It changes nothing in the finished runs.
To save time, each complete trial is refitted once per block, on the subjects outside it, and scores its test subjects.
"""

import itertools
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch

from blocknas.metrics import CLASSIFICATION_METRICS, Predictions
from blocknas.models.ensemble import combine_logits
from blocknas.search.closed_form import prepare_ridge_fit
from blocknas.search.fitter import Checkpoint, FitKey, ModelFitter
from blocknas.search.out_of_fold import OutOfFoldPredictions
from blocknas.search.selection import create_ensemble_member, fit_ensemble_weights
from blocknas.search.stacking import EnsembleWeight
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import configure_device
from blocknas.training.scheduler import run_to_completion


def refit_member(slot, fitter, block, member):
    if member.penalty is not None:
        network, equations, _ = prepare_ridge_fit(fitter, member.params, block.search_subjects)
        equations.model.weights = equations.solve(member.penalty)
        return network
    fit_key = FitKey("refit", block.id, member.trial)
    state = safetensors.torch.load_file(block.get_checkpoint_file(member.trial, member.fold))
    checkpoint = Checkpoint(state, member.checkpoint)
    result = yield from fitter.fit(
        slot, fit_key, member.params, member.refit_epochs, block.search_subjects, checkpoint=checkpoint
    )
    return result.network


def list_variants(space, trials):
    """Return the trials that each variant selects from."""
    variants = {"all": trials, "first batch": [trial for trial in trials if space.get_history_length(trial.trial) == 0]}
    for family in space.families:
        variants[f"{family} alone"] = [trial for trial in trials if trial.family == family]
        variants[f"without {family}"] = [trial for trial in trials if trial.family != family]
    return {name: candidates for name, candidates in variants.items() if candidates}


def score_variants(fitter):
    """Return the mean held-out score of each variant."""
    metric = CLASSIFICATION_METRICS[fitter.recipe.metric]
    scores = defaultdict(list)
    for block in fitter.run.blocks:
        trials = [trial for trial in block.read_trials() if trial.state == "complete"]
        fits = block.read_fold_fits()
        out_of_fold = OutOfFoldPredictions.load_trials(block, [trial.trial for trial in trials], fits)
        variants = list_variants(fitter.space, trials)
        ensembles = {name: fit_ensemble_weights(candidates, out_of_fold) for name, candidates in variants.items()}
        logits = {}
        labels = {}
        for trial in trials:
            if not any(trial.trial in ensemble for ensemble in ensembles.values()):
                continue
            member = create_ensemble_member(trial, fits, EnsembleWeight(1, 1), fitter.space)
            network = run_to_completion(fitter.device, partial(refit_member, fitter=fitter, block=block, member=member))
            for subject in block.test_subjects:
                subset, logits[trial.trial, subject] = fitter.predict_test_subject(network, member.params, subject)
                labels[subject] = subset.get_labels().numpy()
        for (name, ensemble), subject in itertools.product(ensembles.items(), block.test_subjects):
            weights = [member.weight for member in ensemble.values()]
            probabilities = combine_logits([logits[trial, subject] for trial in ensemble], weights)
            predictions = Predictions(labels[subject], probabilities.numpy(), [len(labels[subject])])
            scores[name].append(metric.compute_search_scores(predictions)[0])
    return {name: 100 * statistics.fmean(values) for name, values in scores.items()}


if __name__ == "__main__":
    columns = {
        Path(path).name: score_variants(ModelFitter(RunDirectory(path), configure_device(None)))
        for path in sys.argv[1:]
    }
    print(f"{'':28}", *(f"{name[:8]:>8}" for name in columns), "    mean")
    for variant in dict.fromkeys(name for column in columns.values() for name in column):
        # A family that was left out changes nothing by its absence.
        row = [column.get(variant, column["all"] if "without" in variant else np.nan) for column in columns.values()]
        print(f"{variant:28}", *(f"{value:8.1f}" for value in row), f"{np.mean(row):8.2f}")
