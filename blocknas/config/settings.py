"""The job file: every key, its default and its meaning."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from blocknas.config.cluster import ClusterSettings
from blocknas.config.hyperparameters import LogUniformRange, ParamValue
from blocknas.config.recipes import RECIPES, Recipe
from blocknas.config.section import SettingsSection
from blocknas.config.stored_recipes import REVISIONS_0_5, read_stored_recipe
from blocknas.protocol import SizeLimit

_SEARCH_OVERRIDES = {"metric", "members"}  # the keys of [search] that replace a field of the recipe
# Result settings that are omitted while unset, so that the studies of earlier releases keep their names.
_OPTIONAL_RESULT_KEYS = ("search.max_macs", "search.size_budgets")


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def _wrap_scalar(value: object) -> object:
    return [value] if isinstance(value, ParamValue) else value


NameList = Annotated[list[str], BeforeValidator(_split_commas)]
CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
EpochCount = Annotated[int, Field(ge=1, le=10_000)]


class ProtocolSettings(SettingsSection):
    kind: Annotated[Literal["block", "nested", "fixed"], CaseInsensitive] = "block"
    """One search per block, one per subject, or none."""
    blocks: int = Field(default=5, ge=2)
    """Number of outer blocks. `nested` has one per subject instead."""
    inner_folds: int = Field(default=3, ge=2)
    """Number of folds of the subjects outside a block."""
    beta: float = Field(default=1.0, ge=0)
    """The selection score is the mean minus `beta` standard errors."""
    adapt: Annotated[Literal["none", "all"] | Annotated[int, Field(ge=1, strict=True)], CaseInsensitive] = "none"
    """Scale each subject by its unlabelled windows: `all`, or the first n, which are then not scored."""


class SearchSettings(SettingsSection):
    trials: int | None = Field(default=None, ge=1, le=10_000)
    """Trials per block. Raise it to extend a run."""
    epochs: EpochCount | None = None
    """Maximum epochs of a fit in an inner fold."""
    parallel: int = Field(default=2, ge=1)
    """Trials per batch, which limits the number of workers that one block's search can use."""
    ranges: dict[
        str, LogUniformRange | Annotated[list[ParamValue], BeforeValidator(_wrap_scalar), Field(min_length=1)]
    ] = {}
    """Restricted domains, by hyperparameter name."""
    space: str | None = Field(default=None, pattern=r"^.+\.py:\w+$")
    """`FILE.py:FUNCTION`, a custom search space."""
    metric: Annotated[str | None, CaseInsensitive] = None
    """The metric for early stopping, class weights and the selection."""
    families: Annotated[NameList, Field(min_length=1)] | None = None
    """The families to search. By default `all` compatible families of the recipe, or `search.space` alone."""
    members: int | None = Field(default=None, ge=1, le=100)
    """Maximum number of members in a block's selection."""
    max_parameters: int | None = Field(default=None, ge=1)
    """Maximum parameter count of a selection, summed over its members."""
    max_macs: int | None = Field(default=None, ge=1)
    """Maximum multiply-accumulates per window of a selection, summed over its members."""
    size_budgets: Annotated[list[Annotated[int, Field(ge=1)]], BeforeValidator(_split_commas), Field(max_length=8)] = []
    """Further limits on the parameter count. Each gets its own trials, selection and held-out score."""


class TrainingSettings(SettingsSection):
    """Overrides of the recipe for networks that are fitted by gradient descent."""

    batch_size: int | None = Field(default=None, ge=2, le=65_536)
    weight_decay: float | None = Field(default=None, ge=0)
    label_smoothing: float | None = Field(default=None, ge=0, lt=1)
    augment: float | None = Field(default=None, ge=0, le=4)
    """The strength of random gains and noise; `true` is 1."""


class RefitSettings(SettingsSection):
    epochs: EpochCount | None = None
    """Epochs per test subject, starting from each member's checkpoint."""


class ModelSettings(SettingsSection):
    fusion: Annotated[Literal["early", "late"], CaseInsensitive] = "early"
    """One network for all channels, or one branch per group of channels."""
    groups: list[NameList] | None = None
    """The channels of each late-fusion branch. By default there is one branch per channel."""
    params: dict[str, ParamValue] = {}
    """Hyperparameter overrides for the default network, which is trial 0 and the network of `fixed`."""


class CropSettings(SettingsSection):
    length: int | None = Field(default=None, ge=1)
    """Input length of the network, in samples. The last crop of each window is scored."""
    step: int | None = Field(default=None, ge=1)
    """Stride between the training crops, in samples."""


class ExperimentConfig(SettingsSection):
    data: Path | None = None
    """A store or an `.npz`."""
    out: Path | None = None
    """The run directory. By default `runs/` and the name of the data."""
    seed: int = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], CaseInsensitive] = "auto"
    task: Annotated[Literal["classification", "regression"], CaseInsensitive] = "classification"
    """Whether the labels are classes, or numbers to be predicted."""
    recipe: Annotated[Literal["default", "nas", "thorough", "paper"], CaseInsensitive] = "default"
    lanes: int | None = Field(default=None, ge=1, le=32)
    """Concurrent fits per worker. By default chosen from the device and its memory."""
    classes: NameList | dict[str, NameList] | None = None
    """The classes to use, by label or name, or a table from each new class to those that it merges. By default all."""
    channels: NameList | None = None
    """The channels to use, by name. By default all."""
    exclude_channels: NameList = []
    exclude_subjects: NameList = []
    crop: CropSettings = CropSettings()
    protocol: ProtocolSettings = ProtocolSettings()
    search: SearchSettings = SearchSettings()
    refit: RefitSettings = RefitSettings()
    training: TrainingSettings = TrainingSettings()
    model: ModelSettings = ModelSettings()
    cluster: ClusterSettings = ClusterSettings()

    # The recipe of the stored run or model that this config belongs to. It takes precedence over `RECIPES[recipe]`.
    _stored_recipe: Recipe | None = PrivateAttr(default=None)

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the recipe's fields too, because a later release may define the recipe differently."""
        recipe_fields = asdict(self._stored_recipe or RECIPES[self.recipe])
        return super().__getstate__() | {"__pydantic_private__": {"_stored_recipe": recipe_fields}}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle. blocknas 0.4.0 or earlier stored a `revision` field, and 0.5.0 either a `Recipe` or nothing."""
        name = state["__dict__"]["recipe"]
        revision = state["__dict__"].pop("revision", REVISIONS_0_5.get(name))
        state["__pydantic_fields_set__"].discard("revision")
        stored_recipe = (state["__pydantic_private__"] or {}).get("_stored_recipe")
        recipe_fields = vars(stored_recipe) if isinstance(stored_recipe, Recipe) else stored_recipe
        state["__pydantic_private__"] = {"_stored_recipe": read_stored_recipe(name, revision, recipe_fields)}
        super().__setstate__(state)

    @property
    def output_directory(self) -> Path:
        if self.out:
            return self.out
        return Path("runs", self.data.stem if self.data else "arrays").resolve()

    @property
    def resolved_recipe(self) -> Recipe:
        """The recipe with this job's overrides applied."""
        recipe = self._stored_recipe or RECIPES[self.recipe]
        if self.task == "regression":  # `hopeless_margin` is a difference of accuracies
            recipe = replace(recipe, metric="mae", hopeless_margin=None, max_imbalance=None)
        overrides = self.training.model_dump(exclude_none=True)
        overrides |= self.search.model_dump(include=_SEARCH_OVERRIDES, exclude_none=True)
        if self.training.weight_decay is not None:
            overrides["refit_weight_decay"] = self.training.weight_decay
        return replace(recipe, **overrides)

    def _is_family_needed(self, name: str) -> bool:
        """An optional family of the recipe is needed if a setting would have no effect, or be invalid, without it."""
        recipe = self.resolved_recipe
        if name not in recipe.optional_families or not self.has_search:
            return True
        named_hyperparameters = self.model.params.keys() | self.search.ranges.keys()
        return (
            not named_hyperparameters.isdisjoint(recipe.optional_families[name])
            or self.model.fusion == "late"
            or self.model.groups is not None
            or bool(self.training.model_dump(exclude_none=True))
            or (self.search_epochs, self.refit_epochs) != (recipe.search_epochs, recipe.refit_epochs)
        )

    @property
    def family_names(self) -> list[str]:
        """The built-in families to search. `search.space` replaces them, unless `search.families` is also set."""
        if self.search.space and not self.search.families:
            return []
        if not self.search.families:
            return [name for name in self.resolved_recipe.families if self._is_family_needed(name)]
        names: list[str] = []
        for name in self.search.families:
            is_custom_family = bool(self.search.space) and name.lower() == "own"
            if name.lower() == "all":
                names += self.resolved_recipe.families
            elif not is_custom_family:
                names.append(name)
        return names

    @property
    def has_search(self) -> bool:
        return self.protocol.kind != "fixed"

    @property
    def has_adaptation(self) -> bool:
        return self.protocol.adapt != "none"

    @property
    def adaptation_description(self) -> str:
        """The phrase by which all outputs disclose `protocol.adapt`, or an empty string."""
        if not self.has_adaptation:
            return ""
        quantity = "all their own" if self.protocol.adapt == "all" else f"their own first {self.protocol.adapt}"
        return f"adapted to each subject with {quantity} unlabelled windows"

    @property
    def has_ensemble_weights(self) -> bool:
        return self.resolved_recipe.calibrated or self.resolved_recipe.members > 1

    @property
    def max_parameters(self) -> int | None:
        """The effective `search.max_parameters`, which bounds the selection whose score is the run's result."""
        return self.search.max_parameters or self.resolved_recipe.parameter_limit

    @property
    def size_limit(self) -> SizeLimit:
        return self.get_size_limit(self.max_parameters)

    @property
    def size_limits(self) -> list[SizeLimit]:
        """`size_limit`, followed by the other distinct limits of `search.size_budgets`."""
        return list(map(self.get_size_limit, dict.fromkeys([self.max_parameters, *self.search.size_budgets])))

    def get_size_limit(self, max_parameters: int | None) -> SizeLimit:
        return SizeLimit(max_parameters, self.search.max_macs)

    @property
    def _default_trial_count(self) -> int:
        return self.resolved_recipe.trials * len(self.size_limits)

    @property
    def trial_count(self) -> int:
        if not self.has_search:
            return 0
        return self.search.trials or self._default_trial_count

    @property
    def search_epochs(self) -> int:
        return self.search.epochs or self.resolved_recipe.search_epochs

    @property
    def refit_epochs(self) -> int | None:
        """None if each block's search determines it. Without a search, the sum of the search and refit epochs."""
        epochs = self.refit.epochs or self.resolved_recipe.refit_epochs
        if self.has_search:
            return epochs
        return self.search_epochs + (epochs or self.search_epochs)

    @property
    def space_file(self) -> Path | None:
        return Path(self.search.space.rpartition(":")[0]) if self.search.space else None

    def replace_space_file(self, path: Path) -> Self:
        """Return a config whose `search.space`, if it has one, names the same function in the file `path`."""
        if not self.search.space:
            return self
        function_name = self.search.space.rpartition(":")[2]
        space = f"{path}:{function_name}"
        return self.model_copy(update={"search": self.search.model_copy(update={"space": space})})

    def replace_recipe(self, recipe: Recipe) -> Self:
        """Return a copy whose settings apply on top of `recipe`, instead of the current recipe of that name."""
        config = self.model_copy()
        config._stored_recipe = recipe
        return config

    def inherit_recipe(self, stored_config: "ExperimentConfig") -> Self:
        """Return a copy with the recipe of the run that it resumes, unless its `recipe` or `task` differs."""
        if (self.recipe, self.task) != (stored_config.recipe, stored_config.task):
            return self
        # The stored recipe includes the run's overrides. Reset them, so that a job which omits one counts as changed.
        overridden_names = stored_config.search.model_dump(include=_SEARCH_OVERRIDES, exclude_none=True)
        defaults = {name: getattr(RECIPES[self.recipe], name) for name in overridden_names}
        return self.replace_recipe(replace(stored_config.resolved_recipe, **defaults))

    def resolve_defaults(self) -> Self:
        """Return a copy in which the recipe's trial and epoch counts are explicit settings, for storing."""
        search = self.search.model_copy(
            update={"trials": self.search.trials or self._default_trial_count, "epochs": self.search_epochs}
        )
        refit = RefitSettings(epochs=self.refit.epochs or self.resolved_recipe.refit_epochs)
        return self.model_copy(update={"search": search, "refit": refit})

    def get_result_settings(self) -> dict[str, Any]:
        """Return the settings that determine the result, with the recipe's defaults. Study names hash them."""
        execution_keys = {"data", "out", "device", "lanes", "cluster"}
        data_keys = {"classes", "channels", "exclude_channels", "exclude_subjects", "crop"}  # covered by DataInfo
        settings = dict(flatten_settings(self.model_dump(mode="json", exclude=execution_keys | data_keys)))
        for key in _OPTIONAL_RESULT_KEYS:
            if not settings[key]:
                del settings[key]
        return settings | {
            "revision": self.resolved_recipe.revision,
            "search.metric": self.resolved_recipe.metric,
            "search.members": self.resolved_recipe.members,
            "search.families": self.family_names,
            "search.trials": self.trial_count,
            "search.epochs": self.search_epochs,
            "refit.epochs": self.refit_epochs,
            "search.space": Path(self.search.space).name if self.search.space else None,
        }

    @model_validator(mode="after")
    def _check_compatible_keys(self) -> Self:
        if self.classes and self.task == "regression":
            raise ValueError('classes cannot be used with task = "regression"')
        if self.model.groups and self.model.fusion != "late":
            raise ValueError('model.groups needs model.fusion = "late"')
        if self.search.space and not self.family_names and (self.search.ranges or self.model.fusion == "late"):
            raise ValueError("search.space replaces the built-in spaces: drop search.ranges and model.fusion")
        if self.search.space and self.family_names and not self.has_search:
            raise ValueError('protocol.kind = "fixed" fits one network: drop search.space or search.families')
        if self.search.size_budgets and not self.has_search:
            raise ValueError('protocol.kind = "fixed" fits one network: drop search.size_budgets')
        if len(set(self.search.size_budgets)) < len(self.search.size_budgets):
            raise ValueError(f"search.size_budgets lists a limit twice: {self.search.size_budgets}")
        if self.has_search and self.trial_count < len(self.size_limits):
            raise ValueError(
                f"search.trials is {self.trial_count}, and search.size_budgets needs at least {len(self.size_limits)}: "
                "one for each limit, including search.max_parameters"
            )
        return self


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf in `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
