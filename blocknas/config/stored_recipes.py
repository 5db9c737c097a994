"""Reading the recipe of a stored run, model or estimator.

Current files store the whole recipe. Runs of format 1 omit its families and its metric, and older models and estimators
store only its revision number. The table here supplies what they omit, and gets no new entries.
"""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from blocknas.config.recipes import RECIPES, Recipe

# These lists are part of the stored formats, so they are not shared with `recipes`, where they may change.
_FAMILIES_0_2 = (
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
_FAMILIES_0_3 = (*_FAMILIES_0_2, "scattering", "lags", "whitened", "envelope")
_FAMILIES_0_4 = (*_FAMILIES_0_3, "spectrogram", "motion", "tones", "segments")
_ROBUST_HEAD = {"consistency": 3.0, "distortion": True}

REVISIONS_0_5 = {"default": 3, "thorough": 3, "paper": 1}  # an estimator of that release may store only the name

# By recipe name and revision. `families` and `references` determine the keys in the `params` of a stored member.
_OMITTED_FIELDS: dict[tuple[str, int], dict[str, Any]] = {
    ("paper", 1): {"families": ("paper",), "references": {}, "metric": "accuracy"},
    ("default", 1): {"families": ("statistics",), "references": {}, "metric": "accuracy", "members": 1},
    ("default", 2): {"families": _FAMILIES_0_2, "references": {}},
    ("default", 3): {"families": (*_FAMILIES_0_2, "spectrogram", "motion"), "references": {}},
    ("thorough", 1): {"families": (*_FAMILIES_0_2, "residual", "compact", "paper"), "references": {}},
    ("thorough", 2): {
        "families": (*_FAMILIES_0_3, "pyramid", "compact"),
        "references": dict.fromkeys(_FAMILIES_0_3, _ROBUST_HEAD),
    },
    ("thorough", 3): {
        "families": (*_FAMILIES_0_4, "pyramid"),
        "references": dict.fromkeys(_FAMILIES_0_4, _ROBUST_HEAD),
    },
}


def read_stored_recipe(name: str, revision: object, stored_fields: object = None) -> Recipe:
    """Validate `stored_fields`, and complete them by `name` and `revision` if they have an older format.

    Without `stored_fields`, the result is sufficient to build a model's networks, but not to train them again: its
    training settings are those of the current recipe.
    """
    if not isinstance(stored_fields, dict) or "families" not in stored_fields:
        if not isinstance(revision, int) or (name, revision) not in _OMITTED_FIELDS:
            raise ValueError(f"it stores neither the recipe {name!r} nor a released revision of it")
        omitted_fields = _OMITTED_FIELDS[name, revision] | {"revision": revision}
        if isinstance(stored_fields, dict):
            stored_fields = omitted_fields | stored_fields
        else:
            stored_fields = asdict(RECIPES[name]) | {"optional_families": {}} | omitted_fields
    return TypeAdapter(Recipe).validate_python(stored_fields)
