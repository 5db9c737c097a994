"""The records in a run directory. Their field names are stored keys, so changing one changes the run format."""

import json
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, computed_field, model_validator

from blocknas.config.hyperparameters import Params
from blocknas.config.recipes import Recipe
from blocknas.config.settings import ExperimentConfig
from blocknas.config.stored_recipes import read_stored_recipe
from blocknas.protocol import BlockId, SizeLimit, TrialCandidate, count_differences, select_best_candidate
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.data_info import DataInfo
from blocknas.storage.serialization import HashedRecord, Record

RUN_FORMAT = 3
SUMMARY_FORMAT = 2
FORMAT_1_RELEASE = "0.1.0"
STUDENT_FAMILY = "composed"  # the family whose networks have a teacher and a pretraining


class SearchExtension(Record):
    when: datetime
    from_trials: int
    to_trials: int


class RecordWithConfig(Record):
    """A record that stores a job with its resolved recipe, so that later changes to `RECIPES` do not affect it."""

    job: ExperimentConfig

    @computed_field  # type: ignore[prop-decorator]
    @property
    def schedule(self) -> Recipe:
        return self.job.resolved_recipe

    @model_validator(mode="before")
    @classmethod
    def _attach_stored_recipe(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or not isinstance(stored.get("job"), dict):
            return stored
        settings = dict(stored["job"])
        # `revision` was a job key from blocknas 0.2.0 to 0.4.0. In format 1, every recipe had revision 1.
        revision = settings.pop("revision", 1 if stored.get("format") == 1 else None)
        config = ExperimentConfig.model_validate(settings)
        recipe = read_stored_recipe(config.recipe, revision, stored.get("schedule"))
        return stored | {"job": config.replace_recipe(recipe)}


class RunManifest(RecordWithConfig):
    format: int = RUN_FORMAT
    id: str
    created: datetime
    space_digest: str | None
    space_modules: dict[str, str] = {}  # SHA-256 of the user's modules that the space imports
    store: str  # relative to the run directory, or absolute
    data: DataInfo
    versions: dict[str, str]  # when the run began
    later_versions: list[dict[str, str]] = []  # one entry per change on a resume, so the last is the current
    # By class name, the number of subjects for which `protocol.adapt` uses all windows of that class.
    unscored_classes: dict[str, int] = {}
    extensions: list[SearchExtension] = []


class TrialProposal(HashedRecord):
    format_2_key = "by_hand"

    trial: int
    params: Params
    distributions: dict[str, str]  # in Optuna's JSON
    skipped: str | None = None  # the reason, if the trial is not fitted
    sampler: Literal["reference", "random", "tpe"] | None = None  # None: enqueued, or not recorded by its release
    by_hand: bool = False  # added with Optuna's `enqueue_trial`, in addition to `search.trials`


class FitRecord(HashedRecord):
    format_2_key = "by_subject"

    stage: Literal["search", "refit", "deploy", "baseline", "teacher", "pretrain"]
    block: BlockId
    trial: int | None
    fold: int | None = None  # None for a teacher of the block's refits, which reads all subjects outside the block
    target: str | None = None  # the test subject of a refit
    seed: int
    parameters: int
    epochs: int
    best_epoch: int
    hopeless: bool  # pruned halfway through its epochs
    trained_windows: int
    seconds: float
    finished: datetime
    hardware: str
    step: Literal["plain", "graph"]  # eager execution, or a CUDA graph
    started_from: str | None  # SHA-256 of the initial checkpoint
    weights: str  # SHA-256 of the final weights, or of a teacher's outputs
    read: dict[str, list[str]]  # by purpose, the subjects read before the weights were final; see also `unread`
    losses: list[float]
    validation_curve: list[float]
    by_subject: dict[str, float] = Field(validation_alias=AliasChoices("by_subject", "accuracies"))  # validation scores
    family: str | None = None
    penalty: float | None = None  # the ridge alpha of a closed-form fit, which has one epoch and no losses
    predictions: str | None = None  # SHA-256 of the file of out-of-fold logits
    origin: str | None = None  # the id of the run that computed it, if it was imported from a shared study
    head_version: int = 1  # of a closed-form fit; see head_version.py
    teacher: str | None = None  # the `weights` of its teacher, whose subjects are included in `read`
    # The complement form of `read`: for each purpose here, the fit read all subjects of the run except these.
    unread: dict[str, list[str]] = {}

    def compact_subject_lists(self, run_subjects: Collection[str]) -> Self:
        """Return a copy in which each list of `read` with over half of `run_subjects` is replaced by its complement.

        A refit reads all subjects but one, so without this the size of a run's refit records is quadratic.
        """
        read = {}
        unread = dict(self.unread)
        for purpose, subjects in self.read.items():
            if 2 * len(subjects) > len(run_subjects):
                read_subjects = set(subjects)
                unread[purpose] = [subject for subject in run_subjects if subject not in read_subjects]
            else:
                read[purpose] = subjects
        return self.model_copy(update={"read": read, "unread": unread})

    def find_read_subjects(self, candidates: Collection[str]) -> dict[str, list[str]]:
        """Return, by purpose, those of the run's subjects `candidates` that the fit read."""
        subject_sets = {purpose: set(subjects) for purpose, subjects in self.read.items()}
        for purpose, subjects in self.unread.items():
            subject_sets.setdefault(purpose, set()).update(set(candidates).difference(subjects))
        return {
            purpose: [subject for subject in candidates if subject in subjects]
            for purpose, subjects in subject_sets.items()
        }


class SubjectPredictions(HashedRecord):
    """The refits for one test subject, one per member, and the predictions of their ensemble."""

    format_2_key = "fits"

    fits: list[FitRecord]
    windows: list[int]
    labels: list[int] | list[float]
    probabilities: list[list[float]]  # per window; in a regression, one predicted value
    baseline: list[list[float]] | None = None  # the baseline's probabilities
    baseline_fit: FitRecord | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "fit" in stored:
            return stored | {"fits": [stored["fit"]]}
        return stored


class TrialRecord(HashedRecord):
    format_2_key = "by_subject"

    trial: int
    state: Literal["complete", "pruned", "failed"]
    params: Params
    parameters: int | None = None
    macs: int | None = None  # multiply-accumulates per window; None before blocknas 0.6.0
    scores: list[float] = []  # the selection score after each finished fold
    by_subject: dict[str, float] = Field(default={}, validation_alias=AliasChoices("by_subject", "accuracies"))
    # The validation score after half the epochs of the first fold.
    halfway_score: float | None = Field(
        default=None, validation_alias=AliasChoices("halfway_score", "halfway_accuracy")
    )
    family: str | None = None
    penalty: float | None = None  # the median ridge alpha of its folds
    best_fold: int | None = None
    median_best_epoch: int | None = None
    note: str | None = None
    by_hand: bool = False


def filter_candidate_trials(trials: list[TrialRecord], limit: SizeLimit) -> list[TrialRecord]:
    """Return the trials that a selection within `limit` may use."""
    return [trial for trial in trials if trial.state == "complete" and limit.admits(trial.parameters or 0, trial.macs)]


def select_best_trial(trials: list[TrialRecord], config: ExperimentConfig, limit: SizeLimit) -> TrialRecord | None:
    """`trials` are those of one block, starting with trial 0.

    Ties are never broken by another block's result, because its search has read this block's test subjects.
    """
    recipe = config.resolved_recipe
    complete_trials = {trial.trial: trial for trial in filter_candidate_trials(trials, limit)}
    if not complete_trials:
        return None
    prefers_default = recipe.tie_tolerance is not None
    candidates = []
    for number, trial in complete_trials.items():
        cost = count_differences(trial.params, trials[0].params) if prefers_default else trial.parameters or 0
        candidates.append(TrialCandidate(number, trial.scores[-1], cost, list(trial.by_subject.values())))
    best_candidate = select_best_candidate(
        candidates, recipe.tie_tolerance if prefers_default else recipe.size_tolerance
    )
    return complete_trials[best_candidate.trial_number]


class LayerRecord(Record):
    name: str  # the path of its module in the network
    description: str
    output_shape: list[int]  # for one window
    parameters: int
    macs: int  # multiply-accumulates per window


class EnsembleMember(Record):
    trial: int | None  # None if `protocol.kind` is "fixed"
    params: Params
    parameters: int
    refit_epochs: int
    fold: int | None = None
    checkpoint: str | None = None  # SHA-256
    penalty: float | None = None  # the ridge alpha, which a closed-form member has instead of a checkpoint
    weight: float = 1.0  # the factor on its logits
    share: float = 1.0  # its relative contribution to the spread of the ensemble's logits
    family: str | None = None
    description: str = "a network"
    layers: list[LayerRecord] = []  # empty before blocknas 0.6.0

    @property
    def mac_count(self) -> int | None:
        return sum(layer.macs for layer in self.layers) if self.layers else None

    @property
    def family_params(self) -> Params:
        """`params` without the choice of family, and without the family's prefix in the names."""
        params = {name: value for name, value in self.params.items() if (name, value) != ("family", self.family)}
        return {name.removeprefix(f"{self.family}."): value for name, value in params.items()}


def _format_single_member_name(trial_number: int | None) -> str:
    return "fixed" if trial_number is None else f"trial-{trial_number}"


class EnsembleSpec(HashedRecord):
    format_2_key = "members"

    budget: int  # `search.trials` at the time of the selection
    members: list[EnsembleMember]  # sorted by `share`, descending
    score: float | None = None
    left_out: dict[str, str] = {}  # the reason for each skipped family
    by_budget: dict[int, float] = {}  # for each n, the score of a selection from the first n trials
    # The selection for each limit of `search.size_budgets` that a complete trial is within.
    size_budgets: dict[int, "EnsembleSpec"] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "members" not in stored:
            return stored | {"members": [stored]}
        return stored

    @property
    def parameter_count(self) -> int:
        return sum(member.parameters for member in self.members)

    @property
    def mac_count(self) -> int | None:
        counts = [member.mac_count for member in self.members if member.mac_count is not None]
        return sum(counts) if counts else None

    @property
    def distinct_selections(self) -> list["EnsembleSpec"]:
        """This selection, followed by those of the size budgets whose predictions differ. Each has its own refits."""
        selections = {self.name: self}
        for selection in self.size_budgets.values():
            selections.setdefault(selection.name, selection)
        return list(selections.values())

    @property
    def all_members(self) -> list[EnsembleMember]:
        """The members of this selection and of the size budgets, with each trial once."""
        return merge_selections(self.distinct_selections).members

    @property
    def name(self) -> str:
        """An identifier that is equal for selections that give the same predictions."""
        if len(self.members) == 1 and self.members[0].weight == 1.0:
            return _format_single_member_name(self.members[0].trial)
        trial_weights = [(member.trial, member.weight) for member in self.members]
        return "members-" + compute_sha256(json.dumps(trial_weights).encode())[:12]

    def compute_digest(self, fits: list[FitRecord]) -> str:
        """Hash the members, their ensemble weights and their refitted weights."""
        return compute_sha256(json.dumps([self.name, *(fit.weights for fit in fits)]).encode())


def merge_selections(selections: list[EnsembleSpec]) -> EnsembleSpec:
    """Return a selection with each of their trials once, for the refits, which do not depend on a member's weight."""
    members = {member.trial: member for selection in selections for member in selection.members}
    return EnsembleSpec(budget=selections[0].budget, members=list(members.values()))


class DeploymentRecord(HashedRecord):
    """The fits of the deployed model, on all subjects."""

    format_2_key = "fits"

    selection: str  # `EnsembleSpec.name`
    fits: list[FitRecord]
    weights: str | None = None  # SHA-256 of the weights file; format 1 stores it in its single fit

    @property
    def weights_digest(self) -> str:
        return self.weights or self.fits[0].weights

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "fits" in stored:
            return stored
        return {"selection": _format_single_member_name(stored.get("trial")), "fits": [stored]}


class FailureRecord(Record):
    task: str
    block: BlockId | None
    cause: str
    log: str | None


class CanaryRecord(Record):
    """The SHA-256 of the final weights for one test subject, in the run and in two repeats of its search and refit."""

    subject: str
    with_real_data: str
    with_scrambled_data: str
    in_the_run: str | None


class HashedCanary(CanaryRecord, HashedRecord):
    """A canary in a run that began after format 1."""
