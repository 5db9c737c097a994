"""The records of a run, read once from its directory, and the summary that follows from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from blocknas.metrics import Array, get_task_metrics
from blocknas.results import csv_tables, provenance
from blocknas.results.size_budgets import read_budget_results, summarize_budget
from blocknas.results.statistics.classification import compute_majority_votes
from blocknas.results.statistics.hyperparameters import compute_agreement, compute_importance, create_level_maps
from blocknas.results.statistics.metric_summary import summarize_metrics
from blocknas.results.statistics.scores import HeldOutScores
from blocknas.results.subject_result import SubjectResult, read_subject_results
from blocknas.storage.records import SUMMARY_FORMAT, EnsembleMember
from blocknas.storage.run_directory import BlockDirectory, RunDirectory

# Returns further sections of a complete run's summary. It is passed in because `analyses` imports this package.
AnalysisSummarizer = Callable[[RunDirectory, HeldOutScores], dict[str, Any]]


def _summarize_member(member: EnsembleMember) -> dict[str, Any]:
    fields = member.model_dump(include={"trial", "family", "share", "weight", "parameters", "penalty"})
    return fields | {"macs": member.mac_count, "params": member.family_params}


class RunResults:
    def __init__(self, run: RunDirectory, summarize_analyses: AnalysisSummarizer | None = None) -> None:
        self.run = run
        self._summarize_analyses = summarize_analyses
        selections = {block.id: block.read_selection() for block in run.blocks}
        self.selections = {block_id: selection for block_id, selection in selections.items() if selection}
        results = read_subject_results(run, self.selections)
        self.budgets = read_budget_results(run, self.selections)
        for budget in self.budgets:  # a subject counts as scored once every selection of its block has scored it
            for subject, result in list(results.items()):
                if result.block in budget.selections and subject not in budget.subject_results:
                    del results[subject]
        self.subject_results = list(results.values())
        self.missing_subjects = [subject for subject in run.subjects if subject not in results]
        self.trials = {block.id: block.read_trials() for block in run.blocks}
        self.fits = {block.id: block.read_all_fits() for block in run.blocks}
        self.all_trials = [trial for trials in self.trials.values() for trial in trials]
        self.all_fits = [fit for fits in self.fits.values() for fit in fits]
        self.members = [member for selection in self.selections.values() for member in selection.members]
        self.parameter_counts = [selection.parameter_count for selection in self.selections.values()]
        self.mac_counts = [selection.mac_count for selection in self.selections.values() if selection.mac_count]

    def _create_scores(self, predictions_by_subject: dict[str, tuple[Array, Array]]) -> HeldOutScores:
        block_by_subject = {subject: block.id for block in self.run.blocks for subject in block.test_subjects}
        return HeldOutScores(predictions_by_subject, block_by_subject, get_task_metrics(self.run.config.task))

    def _score_results(self, results: Iterable[SubjectResult]) -> HeldOutScores:
        return self._create_scores({result.subject: (result.labels, result.probabilities) for result in results})

    @cached_property
    def scores(self) -> HeldOutScores:
        return self._score_results(self.subject_results)

    @cached_property
    def budget_summaries(self) -> list[dict[str, Any]]:
        return [
            summarize_budget(self.run, budget, self._score_results(budget.subject_results.values()), self.scores)
            for budget in self.budgets
        ]

    @cached_property
    def baseline_scores(self) -> HeldOutScores | None:
        """None if no subject is scored, or if one was scored by a release without a baseline."""
        predictions_by_subject = {}
        for result in self.subject_results:
            if result.baseline_probabilities is None:
                return None
            predictions_by_subject[result.subject] = (result.labels, result.baseline_probabilities)
        return self._create_scores(predictions_by_subject) if predictions_by_subject else None

    @cached_property
    def majority_votes(self) -> dict[str, list[str]]:
        """Each subject's `[label, vote]`. Empty unless the task is a classification with one label per subject."""
        classes = self.run.data_info.classes
        if not classes or not self.scores.has_one_label_per_subject:
            return {}
        labels, votes, _ = compute_majority_votes(self.scores.predictions)
        rows = zip(self.scores.subjects, labels, votes, strict=True)
        return {subject: [classes[label], classes[vote]] for subject, label, vote in rows}

    def iter_subject_rows(self) -> Iterator[csv_tables.Row]:
        return csv_tables.iter_subject_rows(
            self.run, self.subject_results, self.scores, self.baseline_scores, self.majority_votes
        )

    def iter_prediction_rows(self) -> Iterator[csv_tables.Row]:
        return csv_tables.iter_prediction_rows(self.run, self.subject_results)

    @cached_property
    def resource_usage(self) -> dict[str, Any]:
        seconds_by_stage: dict[str, float] = defaultdict(float)
        for fit in self.all_fits:
            seconds_by_stage[fit.stage] += fit.seconds
        return {
            "seconds": sum(seconds_by_stage.values()),
            "search_seconds": seconds_by_stage["search"],
            "refit_seconds": seconds_by_stage["refit"],
            "pretraining_seconds": seconds_by_stage["pretrain"],
            "teacher_seconds": seconds_by_stage["teacher"],
            "fits": len(self.all_fits),
            "graphed_fits": sum(fit.step == "graph" for fit in self.all_fits),
            "trained_windows": sum(fit.trained_windows for fit in self.all_fits),
            "hardware": sorted({fit.hardware for fit in self.all_fits}),
        }

    def _summarize_block(self, block: BlockDirectory) -> dict[str, Any]:
        trials = self.trials[block.id]
        states = [trial.state for trial in trials]
        selection = self.selections.get(block.id)
        members = selection.members if selection else []
        return {
            "block": block.id,
            "targets": list(block.test_subjects),
            "added_by_hand": [trial.trial for trial in trials if trial.by_hand],
            "trials": {state: states.count(state) for state in ("complete", "pruned", "failed")},
            "winner": members[0].trial if members else None,
            "inner_score": selection.score if selection else None,
            "parameters": selection.parameter_count if selection else None,
            "macs": selection.mac_count if selection else None,
            "params": members[0].family_params if members else None,
            "refit_epochs": members[0].refit_epochs if members else None,
            "members": [_summarize_member(member) for member in members],
        }

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`, without the audit result and the checksum."""
        run = self.run
        is_complete = not self.missing_subjects
        analyses = {}
        if is_complete and self._summarize_analyses:
            analyses = self._summarize_analyses(run, self.scores)
        skipped_families = {}
        for selection in self.selections.values():
            skipped_families.update(selection.left_out)
        search_fits = [fit for fit in self.all_fits if fit.stage == "search"]
        refits = [fit for result in self.subject_results for fit in result.fits]
        schedule = provenance.summarize_schedule(run, self.all_trials, self.members, search_fits, refits)
        leading_params = [selection.members[0].params for selection in self.selections.values()]
        return {
            "format": SUMMARY_FORMAT,
            "complete": is_complete,
            "adaptation": run.config.adaptation_description or None,
            **summarize_metrics(run, self.scores, self.baseline_scores),
            **analyses,
            "subjects": len(run.subjects),
            "missing_subjects": self.missing_subjects,
            "failures": [] if is_complete else [failure.model_dump() for failure in run.read_failures()],
            "model": provenance.summarize_model(run, self.selections),
            "blocks": [self._summarize_block(block) for block in run.blocks],
            "max_parameters": run.config.max_parameters,
            "size_budgets": self.budget_summaries,
            "agreement": compute_agreement(leading_params, create_level_maps(self.all_trials)),
            "hyperparameter_importance": compute_importance(list(self.trials.values()))
            if schedule["sampled"]
            else None,
            "left_out": skipped_families,
            "seed": run.config.seed,
            "settings": run.config.get_result_settings(),
            "schedule": schedule,
            "distillation": provenance.summarize_distillation(run, self.members, self.all_fits),
            "extensions": [extension.model_dump(mode="json") for extension in run.manifest.extensions],
            "data": provenance.summarize_data(run.data_info),
            "versions": run.manifest.versions,
            "later_versions": run.manifest.later_versions,
            "compute": self.resource_usage,
        }
