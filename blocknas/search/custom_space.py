"""A search space written by the user (`search.space`), alone or as an additional family."""

import importlib.util
import sys
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import optuna
import torch
from optuna.trial import BaseTrial, FixedTrial
from torch import nn

from blocknas.config.hyperparameters import Params
from blocknas.config.job_file import validate_settings
from blocknas.config.settings import ExperimentConfig, TrainingSettings
from blocknas.errors import BlocknasError, format_list
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.network import DataShape, Network, StandardizedBranch
from blocknas.search.spaces import BuiltinSearchSpace, SearchSpace
from blocknas.storage.data_info import DataInfo
from blocknas.storage.run_directory import has_notebook_space

CUSTOM_FAMILY_NAME = "own"
DEFAULT_LR = 1e-3
_CUSTOM_PREFIX = f"{CUSTOM_FAMILY_NAME}."
_TRAINING_PARAM_NAMES = ("lr", *TrainingSettings.model_fields)
_PROBE_BATCH_SIZE = 3

type _SpaceFunction = Callable[[BaseTrial, DataShape], nn.Module]


@torch.no_grad()
def _check_module(module: nn.Module, shape: DataShape) -> None:
    """Check the output shape, and that a window's output is independent of the other windows in its batch.

    The forward pass also initialises lazy layers.
    """
    generator = torch.Generator().manual_seed(0)
    windows = torch.randn(_PROBE_BATCH_SIZE, shape.channels, shape.samples, generator=generator)
    module.eval()
    outputs = module(windows)
    actual_shape = tuple(getattr(outputs, "shape", ()))
    expected_shape = (_PROBE_BATCH_SIZE, shape.classes)
    if actual_shape != expected_shape:
        raise BlocknasError(
            f"The network maps {_PROBE_BATCH_SIZE} windows to shape {actual_shape}, not {expected_shape}."
        )
    windows[1:] += 1
    if not torch.allclose(module(windows)[0], outputs[0], atol=1e-5):
        raise BlocknasError(
            "In eval mode, the network's output for a window is random or depends on the other windows of its batch. "
            "That would pool statistics over a test subject's windows. Use batch norm with track_running_stats=True."
        )


class CustomSearchSpace(SearchSpace):
    """The user's `function(trial, shape) -> torch.nn.Module`.

    A parameter whose name is in `_TRAINING_PARAM_NAMES` overrides that training setting.
    """

    is_builtin = False

    @cached_property
    def _space_function(self) -> _SpaceFunction:
        assert self.config.search.space
        filename, _, function_name = self.config.search.space.rpartition(":")
        module_spec = importlib.util.spec_from_file_location("blocknas_user_space", filename)
        assert module_spec
        module = importlib.util.module_from_spec(module_spec)
        sys.modules[module_spec.name] = module
        directory = str(Path(filename).parent)
        if not has_notebook_space(self.config) and directory not in sys.path:
            sys.path.append(directory)
        # The module's loader is not used: its bytecode cache misses an edit that is made within the same second.
        code = compile(Path(filename).read_bytes(), filename, "exec", dont_inherit=True)
        exec(code, vars(module))
        function: _SpaceFunction | None = getattr(module, function_name, None)
        if function is None:
            raise BlocknasError(f"{filename} has no function {function_name}.")
        return function

    def _build_trial_network(self, trial: BaseTrial) -> Network:
        module = self._space_function(trial, self.shape)
        if not isinstance(module, nn.Module):
            raise BlocknasError(f"search.space returns {type(module).__name__}, not a torch module.")
        _check_module(module, self.shape)
        return Network([StandardizedBranch(range(self.shape.channels), module)])

    def suggest_model_spec(self, trial: BaseTrial) -> ModelSpec:
        self._build_trial_network(trial)  # the user's function suggests the parameters as it builds the network
        params = dict(trial.params)
        training_params = {name: params[name] for name in TrainingSettings.model_fields if name in params}
        training_settings = validate_settings(TrainingSettings, training_params)
        training_overrides = {"lr": params.get("lr", DEFAULT_LR), **training_settings.model_dump(exclude_none=True)}
        return ModelSpec(lambda: self._build_trial_network(FixedTrial(params)), None, training_overrides)

    def get_model_spec(self, params: Params) -> ModelSpec:
        return self.suggest_model_spec(FixedTrial(params))

    def get_family_name(self, params: Params) -> str:
        return CUSTOM_FAMILY_NAME

    def describe_model(self, params: Params) -> str:
        return _CustomFamily.description

    def get_architecture_key(self, params: Params) -> Hashable:
        return frozenset((name, value) for name, value in params.items() if name not in _TRAINING_PARAM_NAMES)

    @cached_property
    def initial_params(self) -> Params:
        """`model.params`, completed by a random sample that depends only on the job's seed."""
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(self.config.seed % 2**32))
        study.enqueue_trial(self.config.model.params)
        trial = study.ask()
        self.suggest_model_spec(trial)
        unknown_names = set(self.config.model.params) - set(trial.params)
        if unknown_names:
            raise BlocknasError(
                f"model.params has {format_list(sorted(unknown_names))}, which search.space does not suggest."
            )
        return trial.params

    def _get_initial_trials(self) -> list[Params]:
        if self.is_within_limit(self.initial_params, self.config.size_limit):
            return [self.initial_params]
        if not self.config.has_search:
            raise self.create_limit_error(self.config.size_limit, [self.initial_params], "the network")
        return []


def _extract_custom_params(params: Params) -> Params:
    """Return the parameters of the custom family, without their prefix."""
    return {
        name.removeprefix(_CUSTOM_PREFIX): value for name, value in params.items() if name.startswith(_CUSTOM_PREFIX)
    }


def _replace_model_params(config: ExperimentConfig, params: Params) -> ExperimentConfig:
    return config.model_copy(update={"model": config.model.model_copy(update={"params": params})})


class _PrefixedTrial:
    """A proxy for a trial that hides the custom family's prefix from the user's function."""

    def __init__(self, trial: BaseTrial) -> None:
        self._trial = trial

    @property
    def params(self) -> Params:
        return _extract_custom_params(self._trial.params)

    def __getattr__(self, attribute_name: str) -> Any:
        attribute = getattr(self._trial, attribute_name)
        if not attribute_name.startswith("suggest_"):
            return attribute
        return lambda name, *args, **kwargs: attribute(f"{_CUSTOM_PREFIX}{name}", *args, **kwargs)


class _CustomFamily(ModelFamily):
    """The entry of the user's space in `families`. `MixedSearchSpace` delegates its sampling to `CustomSearchSpace`."""

    description = "a network of our own"
    hyperparameters = {}

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        raise NotImplementedError


class MixedSearchSpace(BuiltinSearchSpace):
    """The built-in families, and the user's space as the family `own`, whose parameter names start with `own.`."""

    is_builtin = False

    def __init__(self, config: ExperimentConfig, data_info: DataInfo) -> None:
        params: Params = dict(config.model.params)
        builtin_params = {name: value for name, value in params.items() if not name.startswith(_CUSTOM_PREFIX)}
        super().__init__(_replace_model_params(config, builtin_params), data_info)
        self._custom_space = CustomSearchSpace(_replace_model_params(config, _extract_custom_params(params)), data_info)
        channel_groups = next(iter(self.families.values())).channel_groups
        # The custom family comes first, so that it is tried with any `search.trials`.
        self.families = {CUSTOM_FAMILY_NAME: _CustomFamily(self.shape, channel_groups), **self.families}

    def suggest_model_spec(self, trial: BaseTrial) -> ModelSpec:
        if trial.suggest_categorical("family", tuple(self.families)) != CUSTOM_FAMILY_NAME:
            return super().suggest_model_spec(trial)
        return self._custom_space.suggest_model_spec(cast(BaseTrial, _PrefixedTrial(trial)))

    def get_model_spec(self, params: Params) -> ModelSpec:
        if self.get_family_name(params) != CUSTOM_FAMILY_NAME:
            return super().get_model_spec(params)
        return self._custom_space.get_model_spec(_extract_custom_params(params))

    def get_architecture_key(self, params: Params) -> Hashable:
        if self.get_family_name(params) != CUSTOM_FAMILY_NAME:
            return super().get_architecture_key(params)
        return CUSTOM_FAMILY_NAME, self._custom_space.get_architecture_key(_extract_custom_params(params))

    def _get_default_params(self, family_name: str, overrides: Params) -> Params:
        if family_name != CUSTOM_FAMILY_NAME:
            return super()._get_default_params(family_name, overrides)
        custom_params = {_CUSTOM_PREFIX + name: value for name, value in self._custom_space.initial_params.items()}
        return {"family": CUSTOM_FAMILY_NAME, **custom_params}


def create_search_space(config: ExperimentConfig, data_info: DataInfo) -> SearchSpace:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not config.search.space:
        return BuiltinSearchSpace(config, data_info)
    if config.family_names:
        return MixedSearchSpace(config, data_info)
    return CustomSearchSpace(config, data_info)
