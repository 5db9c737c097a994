"""The recipes: which families are searched, how they are trained, and how members are selected."""

from dataclasses import dataclass, field, replace

from blocknas.config.hyperparameters import Params


@dataclass(frozen=True)
class Recipe:
    """The field names are stored keys. The default of a new field must reproduce the runs that were stored without it.

    Attributes:
        revision: Increase it with any change of results. It is hashed into study names, so that runs with different
            revisions share no trials.
        families: The default model of the first family is trial 0, and the model of `protocol.kind = "fixed"`.
        random_trials: Trials that are sampled at random before TPE starts.
        refit_epochs: If None, the median best epoch of the member's folds.
        halving: Reduction factor of successive halving.
        patience: Epochs without improvement before early stopping. If None, a fit runs all epochs and keeps its last
            weights.
        refit_weight_decay: A large value removes what the checkpoint overfitted on the subjects of its inner fold.
        hopeless_margin: A trial is pruned halfway through its first fold if its score is this far below that of every
            finished trial.
        members: Maximum size of the ensemble.
        calibrated: Whether a weight is also fitted for the logits of a single member.
        references: Overrides of default hyperparameters, by family name.
        variants: The default model of each family is also tried with each of these overrides, where they apply.
        tie_tolerance: With `members = 1`, trials within this many paired standard errors of the best score are tied.
            Of those, the one that differs from trial 0 in the fewest hyperparameters is selected, which is the same
            preference in every block. If None, the best score is selected.
        parameter_limit: The default of `search.max_parameters`.
        teacher_families: The closed-form families from which a student's teacher is stacked. If there are none, a
            student learns from the labels alone.
        pretraining_factor: The epochs for which a selected student is pretrained, as a multiple of `search_epochs`.
        search_limits: Upper bounds on the hyperparameters of a ridge head in an inner fold. A fold only scores and
            weights its trial and chooses the penalty, for which a smaller head than the refit's is enough.
        optional_families: Gradient-trained members of `families`, each with the hyperparameters that only it has. A
            search omits them unless the job has a setting that needs them; see `ExperimentConfig.family_names`.
    """

    revision: int
    families: tuple[str, ...]
    metric: str
    trials: int
    random_trials: int
    search_epochs: int
    refit_epochs: int | None
    batch_size: int
    halving: int
    anneal: bool = False
    patience: int | None = None
    weight_decay: float = 0.0
    refit_weight_decay: float = 0.0
    label_smoothing: float = 0.0
    augment: float = 0.0
    hopeless_margin: float | None = None
    members: int = 1
    calibrated: bool = False
    references: dict[str, Params] = field(default_factory=dict)
    variants: tuple[Params, ...] = ()
    tie_tolerance: float | None = None
    parameter_limit: int | None = None
    teacher_families: tuple[str, ...] = ()
    pretraining_factor: int = 1
    search_limits: dict[str, int] = field(default_factory=dict)
    optional_families: dict[str, tuple[str, ...]] = field(default_factory=dict)

    # Only stored runs that began with format 1 set these three. They cannot be audited or resumed without them.
    max_imbalance: float | None = None  # rare classes are weighted up to this class ratio; None: as the metric requires
    size_tolerance: float | None = None  # see `protocol.select_best_candidate`
    max_parameters: int | None = None  # of a sampled network of a built-in family


_BASE_FAMILIES = (
    "statistics",
    "statistics_kernel",
    "quantiles",
    "covariance",
    "spectrum",
    "waveform",
    "dilated",
    "rhythms",
    "prototypes",
)
_DEFAULT_FAMILIES = (*_BASE_FAMILIES, "spectrogram", "motion")
_THOROUGH_FEATURE_FAMILIES = (
    *_BASE_FAMILIES,
    "scattering",
    "lags",
    "whitened",
    "envelope",
    "spectrogram",
    "motion",
    "tones",
    "segments",
)
_SMALL_PAPER_NETWORK: Params = {"width": 0.5, "convs0": 1, "pool_size": 4, "dense_layers": 1, "dense0": 128, "lr": 1e-3}
_ROBUST_HEAD: Params = {"consistency": 3.0, "distortion": True}
_PLAIN_HEAD: Params = {"consistency": 0.0, "distortion": False}
_PROPORTIONAL_HEAD: Params = {"landmarks": 1280, "windows_per_landmark": 4}
_UNDAMPED_HEAD: Params = {"emphasis": 1.5, "levels": False, "damping": 0.0}  # the inputs of the family `statistics`

DEFAULT_RECIPE = Recipe(
    revision=4,
    families=_DEFAULT_FAMILIES,
    metric="balanced_accuracy",
    trials=10,
    random_trials=4,
    search_epochs=16,
    refit_epochs=8,
    batch_size=128,
    halving=2,
    anneal=True,
    weight_decay=0.05,
    refit_weight_decay=1.5,
    label_smoothing=0.1,
    hopeless_margin=0.1,
    members=6,
    calibrated=True,
    references=dict.fromkeys(_DEFAULT_FAMILIES, _PROPORTIONAL_HEAD) | {"paper": _SMALL_PAPER_NETWORK},
    variants=(_UNDAMPED_HEAD,),  # they take the trials of the families that do not suit the data
    search_limits={"landmarks": 256},
    optional_families={"statistics": ("statistics", "filters", "shared_filters", "hidden", "dropout", "lr")},
)

THOROUGH_RECIPE = replace(
    DEFAULT_RECIPE,
    revision=4,
    families=(*_THOROUGH_FEATURE_FAMILIES, "composed"),
    trials=42,
    search_epochs=16,
    refit_epochs=4,
    batch_size=64,
    refit_weight_decay=0.5,
    augment=1.0,
    members=12,
    references=dict.fromkeys(_THOROUGH_FEATURE_FAMILIES, _ROBUST_HEAD) | {"paper": _SMALL_PAPER_NETWORK},
    variants=(_PLAIN_HEAD,),  # the robust head lowers the score on some data, which the inner folds detect
    search_limits={},
    optional_families={},
)

NAS_RECIPE = Recipe(
    revision=1,
    families=("composed",),
    metric="balanced_accuracy",
    trials=16,
    random_trials=4,
    search_epochs=8,
    refit_epochs=1,
    batch_size=64,
    halving=3,
    anneal=True,
    weight_decay=0.05,
    label_smoothing=0.1,
    calibrated=True,
    references=DEFAULT_RECIPE.references,
    variants=DEFAULT_RECIPE.variants,
    search_limits={"landmarks": 256, "features": 512},
    tie_tolerance=0.5,
    parameter_limit=61_000,  # the size of the paper's smallest network
    teacher_families=tuple(name for name in _DEFAULT_FAMILIES if name not in DEFAULT_RECIPE.optional_families),
    pretraining_factor=8,
)

PAPER_RECIPE = Recipe(
    revision=1,
    families=("paper",),
    metric="accuracy",
    trials=10,
    random_trials=2,
    search_epochs=20,
    refit_epochs=None,
    batch_size=40,
    halving=3,
    patience=8,
)

RECIPES = {"default": DEFAULT_RECIPE, "nas": NAS_RECIPE, "thorough": THOROUGH_RECIPE, "paper": PAPER_RECIPE}
