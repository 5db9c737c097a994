"""The class paths in estimators that blocknas 0.4.0 pickled.

A pickle names each class by its module path, and `pickle.load` has no hook for a class that has moved. It does import
the estimator's own module before it resolves any other class, so that module registers the stored paths.
"""

import sys
from types import ModuleType

from blocknas.config import settings
from blocknas.config.cluster import ClusterSettings, ResourceSettings
from blocknas.config.hyperparameters import LogUniformRange
from blocknas.inference.fitted_model import FittedModel
from blocknas.storage.data_info import DataInfo, SubjectInfo
from blocknas.storage.records import EnsembleMember

# The strings are stored data: they stay the same when a class is renamed or moved.
_STORED_CLASSES: dict[str, dict[str, type]] = {
    "blocknas.deploy.fitted": {"FittedModel": FittedModel},
    "blocknas.job.cluster": {"Cluster": ClusterSettings, "Resources": ResourceSettings},
    "blocknas.job.data_info": {"DataInfo": DataInfo, "SubjectInfo": SubjectInfo},
    "blocknas.job.dimensions": {"Range": LogUniformRange},
    "blocknas.job.settings": {
        "Crop": settings.CropSettings,
        "Job": settings.ExperimentConfig,
        "ModelSettings": settings.ModelSettings,
        "Protocol": settings.ProtocolSettings,
        "Refit": settings.RefitSettings,
        "Search": settings.SearchSettings,
        "Training": settings.TrainingSettings,
    },
    "blocknas.run.records": {"Member": EnsembleMember},
}


def register_stored_classes() -> None:
    """Let `pickle` and `joblib` resolve the stored class paths in this process."""
    for module_path, classes in _STORED_CLASSES.items():
        module = ModuleType(module_path)
        vars(module).update(classes)
        sys.modules.setdefault(module_path, module)
