"""Search spaces: from an Optuna trial to parameters, and from parameters to a network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, cast

from optuna.trial import BaseTrial

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, Params
from blocknas.config.settings import ExperimentConfig
from blocknas.data.dataset import get_name_indices
from blocknas.errors import BlocknasError, format_list
from blocknas.models.complexity import describe_layers
from blocknas.models.family import ChannelGroups, ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.network import DataShape, Network
from blocknas.models.objective import RegressionObjective
from blocknas.models.registry import FAMILIES
from blocknas.protocol import SizeLimit, get_trial_batch_start
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import LayerRecord


class SearchSpace(ABC):
    is_builtin = True  # False if the space runs the user's code, so that an error in a fit fails only its trial

    def __init__(self, config: ExperimentConfig, data_info: DataInfo) -> None:
        self.config = config
        self.data_info = data_info
        self.shape = DataShape(len(data_info.channels), data_info.window, len(data_info.classes) or 1)
        self.skipped_families: dict[str, str] = {}  # the reason, by family name
        self._max_parameter_counts: dict[Hashable, int] = {}  # by architecture key

    @abstractmethod
    def suggest_model_spec(self, trial: BaseTrial) -> ModelSpec: ...

    @abstractmethod
    def get_model_spec(self, params: Params) -> ModelSpec: ...

    @abstractmethod
    def get_family_name(self, params: Params) -> str: ...

    @abstractmethod
    def describe_model(self, params: Params) -> str: ...

    @abstractmethod
    def _get_initial_trials(self) -> list[Params]: ...

    @cached_property
    def initial_trials(self) -> list[Params]:
        """The parameters of the first trials, which are not sampled. `protocol.kind = "fixed"` uses the first."""
        return self._get_initial_trials()

    def get_history_length(self, trial_number: int) -> int:
        """Return the number of earlier trials whose results the sampler and the pruner of this trial use."""
        # The initial trials form one batch, unless they are students, which are pruned like the sampled trials.
        initial_trial_count = 1 if all(map(self.is_student, self.initial_trials)) else len(self.initial_trials)
        return get_trial_batch_start(trial_number, self.config.search.parallel, initial_trial_count)

    def is_student(self, params: Params) -> bool:
        return False

    def shrink_params(self, params: Params, limit: SizeLimit) -> Params | None:
        """Return `params` or a narrower version of it that is within `limit`, or None if there is none."""
        return params if self.is_within_limit(params, limit) else None

    def is_closed_form(self, params: Params) -> bool:
        return False

    def get_architecture_key(self, params: Params) -> Hashable:
        """Return a key that is equal for parameters that build the same network."""
        return self.get_family_name(params), self.get_model_spec(params).architecture_key

    def build_network(self, params: Params) -> Network:
        network = self.get_model_spec(params).build_network()
        if self.data_info.is_regression:
            network.objective = RegressionObjective()
        return network

    def _build_sized_network(self, params: Params, subjects: Sequence[str] | None) -> Network:
        """Return a network of the size that a fit on `subjects` has, or of its maximum size if that is None."""
        network = self.build_network(params)
        if subjects:
            for branch in network.get_branches():
                branch.resize_for_training_set(self.data_info.count_training_windows(subjects), len(subjects))
        return network

    def count_parameters(self, params: Params, subjects: Sequence[str] | None = None) -> int:
        if subjects:
            return self._build_sized_network(params, subjects).count_parameters()
        key = self.get_architecture_key(params)
        if key not in self._max_parameter_counts:
            self._max_parameter_counts[key] = self.build_network(params).count_parameters()
        return self._max_parameter_counts[key]

    def describe_layers(self, params: Params, subjects: Sequence[str] | None = None) -> list[LayerRecord]:
        return describe_layers(self._build_sized_network(params, subjects), self.shape)

    def count_macs(self, params: Params, subjects: Sequence[str] | None = None) -> int:
        return sum(layer.macs for layer in self.describe_layers(params, subjects))

    def is_within_limit(self, params: Params, limit: SizeLimit) -> bool:
        """Only the bounded quantities are counted, and the cheaper one first."""
        if limit == SizeLimit():
            return True
        parameter_count = self.count_parameters(params)
        if not limit.admits(parameter_count):
            return False
        return limit.max_macs is None or limit.admits(parameter_count, self.count_macs(params))

    def get_tightest_limit(self, params: Params) -> SizeLimit:
        """Return the lowest of the job's limits that the parameter count is within, or else the highest."""
        limits = sorted(self.config.size_limits, key=lambda limit: limit.max_parameters or math.inf)
        for limit in limits[:-1]:
            if limit.admits(self.count_parameters(params)):
                return limit
        return limits[-1]

    def get_trial_limit(self, trial_number: int) -> SizeLimit:
        """Return the limit that a trial is sampled for. The job's limits are assigned round-robin."""
        limits = self.config.size_limits
        return limits[trial_number % len(limits)]

    def can_prune(self, competitor_params: Params, params: Params) -> bool:
        """Return whether the competitor is a candidate for every limit that `params` is a candidate for.

        Otherwise large networks would prune all candidates of a small budget.
        """
        if len(self.config.size_limits) == 1:
            return True
        return self.get_tightest_limit(params).admits(self.count_parameters(competitor_params))

    def create_limit_error(self, limit: SizeLimit, candidates: Sequence[Params], description: str) -> BlocknasError:
        """Return the error for a `limit` that none of `candidates` is within. `description` names the smallest."""
        fitting_candidates = [params for params in candidates if limit.admits(self.count_parameters(params))]
        if fitting_candidates:
            min_count = min(map(self.count_macs, fitting_candidates))
            return BlocknasError(
                f"search.max_macs is too low at {limit.max_macs:,}: {description} has {min_count:,} "
                "multiply-accumulates per window."
            )
        key = "search.max_parameters" if limit == self.config.size_limit else "search.size_budgets"
        min_count = min(map(self.count_parameters, candidates))
        return BlocknasError(
            f"{key} is too low at {limit.max_parameters:,}: {description} has {min_count:,} parameters."
        )


def _create_channel_groups(config: ExperimentConfig, data_info: DataInfo) -> ChannelGroups:
    is_late_fusion = config.model.fusion == "late"
    all_indices = list(range(len(data_info.channels)))
    if config.model.groups:
        groups = [get_name_indices("model.groups", group, data_info.channels) for group in config.model.groups]
        grouped_indices = sorted(index for group in groups for index in group)
        if grouped_indices != all_indices or [] in groups:
            raise BlocknasError(f"model.groups must hold each of {format_list(data_info.channels, 20)} exactly once.")
    elif is_late_fusion:
        groups = [[index] for index in all_indices]
    else:
        groups = [all_indices]
    return ChannelGroups(data_info.channels, groups, is_late_fusion)


def _strip_branch_prefix(param_name: str) -> str:
    """Remove the branch's name, which prefixes each parameter of a late-fusion branch."""
    return param_name.rpartition(".")[2]


class BuiltinSearchSpace(SearchSpace):
    """The built-in families. With more than one, the parameter `family` selects one and prefixes its parameters."""

    def __init__(self, config: ExperimentConfig, data_info: DataInfo) -> None:
        super().__init__(config, data_info)
        self.families = self._create_families()
        self._check_hyperparameter_names()
        self.hyperparameters = {name: self._configure_hyperparameters(name) for name in self.families}

    def _create_families(self) -> dict[str, ModelFamily]:
        """Return the requested families that are compatible with the data, and add the rest to `skipped_families`."""
        channel_groups = _create_channel_groups(self.config, self.data_info)
        known_names = list(FAMILIES)
        families = {}
        for index in get_name_indices("search.families", self.config.family_names, known_names):
            name = known_names[index]
            family = FAMILIES[name](self.shape, channel_groups)
            reason = family.get_incompatibility()
            if channel_groups.is_late_fusion and not family.supports_late_fusion:
                reason = "it has no late fusion"
            if reason:
                self.skipped_families[name] = reason
            else:
                families[name] = family
        if not families:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in self.skipped_families.items())
            raise BlocknasError(f"None of search.families is compatible with this data ({reasons}).")
        if self.config.has_search:
            return families
        first_name = next(iter(families))
        return {first_name: families[first_name]}

    def _check_hyperparameter_names(self) -> None:
        known_names = dict.fromkeys(name for family in self.families.values() for name in family.hyperparameters)
        names_by_key = {"search.ranges": set(self.config.search.ranges), "model.params": set(self.config.model.params)}
        for key, names in names_by_key.items():
            unknown_names = names - set(known_names)
            if unknown_names:
                raise BlocknasError(
                    f"{key} has no {format_list(sorted(unknown_names))}, only {', '.join(known_names)}."
                )

    def _configure_hyperparameters(self, family_name: str) -> dict[str, Hyperparameter]:
        """Apply the recipe's defaults, `search.ranges` and `model.params`. The last two apply to every family."""
        recipe_defaults = self.config.resolved_recipe.references.get(family_name, {})
        ranges = self.config.search.ranges
        user_defaults = self.config.model.params
        hyperparameters = {}
        for name, hyperparameter in self.families[family_name].hyperparameters.items():
            recipe_default = recipe_defaults.get(name)
            if name == "teacher_weight" and not self.config.resolved_recipe.teacher_families:
                hyperparameter = Hyperparameter((0.0,), 0.0, fixed_by_default=True)
            try:
                if recipe_default is not None:
                    hyperparameter = hyperparameter.replace_default(name, recipe_default)
                if name in ranges:
                    hyperparameter = hyperparameter.restrict_domain(f"search.ranges.{name}", ranges[name])
                if name in user_defaults:
                    hyperparameter = hyperparameter.replace_default(f"model.params.{name}", user_defaults[name])
            except ValueError as error:
                raise BlocknasError(f"{error} in the family {family_name}.") from None
            hyperparameters[name] = hyperparameter
        return hyperparameters

    def _qualify_name(self, family_name: str, param_name: str) -> str:
        """Return the name that a family's parameter has in a trial."""
        return f"{family_name}.{param_name}" if len(self.families) > 1 else param_name

    def _get_hyperparameter(self, family_name: str, param_name: str) -> Hyperparameter:
        return self.hyperparameters[family_name][_strip_branch_prefix(param_name)]

    def _create_model_spec(self, family_name: str, suggest: SuggestFunction) -> ModelSpec:
        def get_value(param_name: str) -> Any:
            hyperparameter = self._get_hyperparameter(family_name, param_name)
            return hyperparameter.default if hyperparameter.fixed_by_default else suggest(param_name)

        return self.families[family_name].suggest_model_spec(get_value)

    def suggest_model_spec(self, trial: BaseTrial) -> ModelSpec:
        family_names = tuple(self.families)
        if len(family_names) > 1:
            family_name = str(trial.suggest_categorical("family", family_names))
        else:
            family_name = family_names[0]

        def suggest_value(param_name: str) -> Any:
            domain = self._get_hyperparameter(family_name, param_name).domain
            qualified_name = self._qualify_name(family_name, param_name)
            if isinstance(domain, LogUniformRange):
                return trial.suggest_float(qualified_name, domain.low, domain.high, log=True)
            return trial.suggest_categorical(qualified_name, domain)

        return self._create_model_spec(family_name, suggest_value)

    def get_family_name(self, params: Params) -> str:
        return str(params.get("family") or next(iter(self.families)))

    def describe_model(self, params: Params) -> str:
        return self.families[self.get_family_name(params)].description

    def is_closed_form(self, params: Params) -> bool:
        return self.families[self.get_family_name(params)].is_closed_form

    def is_student(self, params: Params) -> bool:
        return self.families[self.get_family_name(params)].is_student

    def shrink_params(self, params: Params, limit: SizeLimit) -> Params | None:
        """Lower the family's size hyperparameters in turn, each by one choice. No part is removed."""
        family_name = self.get_family_name(params)
        pending_names = list(self.families[family_name].size_hyperparameters)
        while not self.is_within_limit(params, limit):
            if not pending_names:
                return None
            name = pending_names.pop(0)
            qualified_name = self._qualify_name(family_name, name)
            domain = cast(tuple[int, ...], self._get_hyperparameter(family_name, name).domain)
            lower_choices = [choice for choice in domain if 0 < choice < cast(int, params.get(qualified_name, 0))]
            if lower_choices:
                params = params | {qualified_name: max(lower_choices)}
                pending_names.append(name)
        return params

    def get_model_spec(self, params: Params) -> ModelSpec:
        family_name = self.get_family_name(params)
        return self._create_model_spec(family_name, lambda name: params[self._qualify_name(family_name, name)])

    def _get_default_params(self, family_name: str, overrides: Params) -> Params:
        """Return the family's default parameters, with those `overrides` applied that are within their domain."""
        params: Params = {"family": family_name} if len(self.families) > 1 else {}

        def record_value(param_name: str) -> Any:
            hyperparameter = self._get_hyperparameter(family_name, param_name)
            value = overrides.get(_strip_branch_prefix(param_name))
            if value is None or value not in hyperparameter.domain:
                value = hyperparameter.default
            return params.setdefault(self._qualify_name(family_name, param_name), value)

        self._create_model_spec(family_name, record_value)
        return params

    def _get_initial_trials_within(self, limit: SizeLimit) -> list[Params]:
        """Return each family's default network, or its smallest if that is too large, then their variants."""
        trials = []
        for name, family in self.families.items():
            for overrides in ({}, family.smallest_params):
                params = self.shrink_params(self._get_default_params(name, overrides), limit)
                if params is not None:
                    trials.append(params)
                    break
        if not trials:
            smallest = [
                self._get_default_params(name, family.smallest_params) for name, family in self.families.items()
            ]
            raise self.create_limit_error(limit, smallest, "the smallest initial network")
        variants = [(name, overrides) for overrides in self.config.resolved_recipe.variants for name in self.families]
        variants += [(name, overrides) for name, family in self.families.items() for overrides in family.portfolio]
        for name, overrides in variants:
            params = self.shrink_params(self._get_default_params(name, overrides), limit)
            if params is not None and params not in trials:
                trials.append(params)
        return trials

    def _get_initial_trials(self) -> list[Params]:
        """Interleave the initial trials of the limits, so that each limit has a candidate among the first trials."""
        trials: list[Params] = []
        for row in zip_longest(*map(self._get_initial_trials_within, self.config.size_limits)):
            for params in row:
                if params is not None and params not in trials:
                    trials.append(params)
        return trials


def create_teacher_space(config: ExperimentConfig, data_info: DataInfo) -> BuiltinSearchSpace:
    """Return the space of a teacher's members. The job's families, ranges, fusion and size limits do not apply."""
    recipe = config.resolved_recipe
    teacher_recipe = replace(recipe, families=recipe.teacher_families, parameter_limit=None)
    return BuiltinSearchSpace(ExperimentConfig(task=config.task).replace_recipe(teacher_recipe), data_info)
