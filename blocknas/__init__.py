"""Neural architecture search with a leave-one-subject-out accuracy that no held-out subject has influenced."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING, Any

from blocknas.errors import BlocknasError

__version__ = "0.6.0"
__all__ = [
    "BlockNASClassifier",
    "BlockNASRegressor",
    "BlocknasError",
    "Result",
    "ablate",
    "audit",
    "cancel",
    "compare",
    "deploy",
    "doctor",
    "dry_run",
    "import_data",
    "info",
    "load_network",
    "permute",
    "predict",
    "preview",
    "repeat",
    "report",
    "run",
    "save_space",
    "simulate",
    "status",
    "submit",
]

# `estimators` is last because it imports scikit-learn and torch.
_API_MODULES = ("result", "data", "run_setup", "runs", "cluster", "analyses", "estimators")

if TYPE_CHECKING:
    from blocknas.api.analyses import *
    from blocknas.api.cluster import *
    from blocknas.api.data import *
    from blocknas.api.estimators import *
    from blocknas.api.result import *
    from blocknas.api.run_setup import *
    from blocknas.api.runs import *


def __getattr__(name: str) -> Any:
    # Public names are imported on first use, so that workers and quick commands load only what they need.
    if name in __all__:
        for module_name in _API_MODULES:
            module = importlib.import_module(f"blocknas.api.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'blocknas' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
