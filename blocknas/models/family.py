"""The interface of a model family: a search space and the networks that it builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from blocknas.config.hyperparameters import Hyperparameters, Params
from blocknas.models.network import DataShape, Network

SuggestFunction = Callable[[str], Any]  # maps a hyperparameter's name to its value in the current trial


@dataclass(frozen=True)
class ChannelGroups:
    names: Sequence[str]
    groups: Sequence[Sequence[int]]  # the channel indices of each branch
    is_late_fusion: bool = False


@dataclass(frozen=True)
class StudentSpec:
    """How a network is trained on the transfer set."""

    teacher_weight: float  # of the teacher's prediction in each target; the label has the rest
    augmentations: tuple[str, ...]  # the kinds of transfer windows that it is trained on
    weight_decay_factor: float


@dataclass(frozen=True)
class ModelSpec:
    """One point in a family's search space."""

    build_network: Callable[[], Network]
    architecture_key: Hashable  # equal for specs that build the same network
    training_overrides: dict[str, Any] = field(default_factory=dict)  # `lr`, and any training settings of the recipe
    student: StudentSpec | None = None


class ModelFamily(ABC):
    """A family receives only the public metadata of the dataset. Its networks read data through a `SubjectSubset`."""

    description: ClassVar[str]  # a noun phrase for one of its networks, used in the report's methods text
    smallest_params: ClassVar[Params] = {}  # replaces the defaults if those exceed `search.max_parameters`
    # The hyperparameters whose values are lowered, in this order, to bring a network within a size limit.
    size_hyperparameters: ClassVar[tuple[str, ...]] = ()
    portfolio: ClassVar[tuple[Params, ...]] = ()  # overrides of the defaults, each of which is an initial trial
    is_closed_form: ClassVar[bool] = False  # if False, it is fitted by gradient descent
    is_student: ClassVar[bool] = False  # whether it is trained on the transfer set, as `ModelSpec.student` describes
    supports_late_fusion: ClassVar[bool] = False
    hyperparameters: Hyperparameters

    def __init__(self, shape: DataShape, channel_groups: ChannelGroups) -> None:
        self.shape = shape
        self.channel_groups = channel_groups

    def get_incompatibility(self) -> str | None:
        """Return the reason why the family does not support this dataset, or None if it does."""
        return None

    @abstractmethod
    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        """Choose a network. The order of the calls to `suggest` affects the sampler, and therefore the results."""

    def check_input_shape(self, min_samples: int, min_channels: int = 1, max_channels: int | None = None) -> str | None:
        """Return a reason for `get_incompatibility` if the window shape is outside these bounds."""
        if self.shape.samples < min_samples:
            return f"it needs windows of {min_samples} samples or more"
        if self.shape.channels < min_channels:
            return f"it needs {min_channels} channels or more"
        if max_channels is not None and self.shape.channels > max_channels:
            return f"it takes at most {max_channels} channels"
        return None
