"""The base class of the families that fit a kernel ridge head on a fixed feature extractor."""

from functools import cached_property
from typing import ClassVar

from blocknas.config.hyperparameters import Hyperparameter, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.features.base import WINDOW_MEAN, FeatureExtractor
from blocknas.models.modules.feature_scaler import FeatureScaler
from blocknas.models.modules.kernel_ridge import KernelRidgeBranch, KernelRidgeSpec
from blocknas.models.network import Network


class KernelRidgeFamily(ModelFamily):
    """A subclass sets `extractor_class`, and overrides `get_incompatibility` if it restricts the window shape."""

    extractor_class: ClassVar[type[FeatureExtractor]]  # called with the numbers of channels and samples
    is_closed_form = True
    smallest_params = {"landmarks": 0, "damping": 0.0, "features": 512}
    hyperparameters = {
        "features": make_categorical(128, 512, 1024, 2048, default=1024),
        "emphasis": make_categorical(0.5, 1.0, 1.5, 2.5, default=1.0),
        "levels": make_categorical(False, True, default=True),
        "damping": make_categorical(0.0, 30.0, 100.0, 1000.0, default=100.0),
        "landmarks": Hyperparameter((0, 512, 1024), default=1024, opt_in_choices=(64, 128, 256, 1280, 2048, 4096)),
        "windows_per_landmark": Hyperparameter((1, 4), default=1, fixed_by_default=True),
        "bandwidth": make_categorical(0.4, 1.0, 3.0, default=1.0),
        "consistency": Hyperparameter((0.0, 3.0, 10.0), default=0.0, fixed_by_default=True),
        "distortion": Hyperparameter((False, True), default=False, fixed_by_default=True),
    }

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        return self.extractor_class(self.shape.channels, self.shape.samples)

    @property
    def feature_types(self) -> list[int]:
        """The types of the features from which the scaler selects."""
        return self.feature_extractor.feature_types

    def create_scaler(self, spec: KernelRidgeSpec) -> FeatureScaler:
        return FeatureScaler(
            self.feature_types,
            first_column=0,
            feature_count=spec.feature_count,
            feature_weight_exponent=spec.feature_weight_exponent,
            use_window_mean=spec.use_window_mean,
            class_count=self.shape.label_bin_count,
        )

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        landmark_count = suggest("landmarks")
        spec = KernelRidgeSpec(
            feature_count=min(suggest("features"), len(self.feature_types)),
            feature_weight_exponent=suggest("emphasis"),
            use_window_mean=suggest("levels") if WINDOW_MEAN in self.feature_types else False,
            subject_shrinkage=suggest("damping"),
            landmark_count=landmark_count,
            bandwidth=suggest("bandwidth") if landmark_count else 1.0,
            within_subject_covariance=suggest("consistency"),
            use_sensor_augmentation=suggest("distortion"),
            windows_per_landmark=suggest("windows_per_landmark") if landmark_count else 1,
        )

        def build_network() -> Network:
            branch = KernelRidgeBranch(spec, self.create_scaler(spec), self.shape.classes)
            return Network([branch], self.feature_extractor)

        return ModelSpec(build_network, spec)
