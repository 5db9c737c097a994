"""The space of the architecture search: a network on raw windows that is composed of parallel, optional parts.

Each part maps a window to a vector. A dense head classifies the concatenation of those vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from blocknas.config.hyperparameters import Hyperparameter, LogUniformRange, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, StudentSpec, SuggestFunction
from blocknas.models.modules.layers import FastDropout
from blocknas.models.modules.spectral_layers import (
    ChannelCorrelations,
    FourierTransform,
    FrequencyFilters,
    LogSpectrumProjection,
    SpatialBandPower,
    WhitenedSpectrum,
)
from blocknas.models.modules.temporal_layers import ConvolutionSpec, MultiScaleConvolutions, SpatialWaveform
from blocknas.models.modules.window_normalizer import NormalizedWindows, WindowNormalizer
from blocknas.models.network import BatchInputs, Branch, DataShape, Network
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer_set import AUGMENTATIONS

_MAX_WHITENED_CHANNELS = 32  # the cost of whitening is cubic in the channels
_MIN_SAMPLES = 4
# The dropout rate of the hidden layer's inputs, and the factor on the recipe's weight decay.
_REGULARIZATIONS = {"weak": (0.0, 1), "medium": (0.15, 3), "strong": (0.3, 10)}
_AUGMENTATION_SETS = {
    "all": AUGMENTATIONS,
    "aligned": ("sensor", "mix", "splice"),
    "spliced": ("splice",),
}


@dataclass(frozen=True)
class ComposedSpec:
    """A count of 0 omits the part."""

    convolutions: ConvolutionSpec | None
    spatial_filter_count: int
    band_count: int
    frequency_filter_count: int
    spectrum_projection_count: int
    whitened_filter_count: int
    waveform_filter_count: int
    use_correlations: bool
    hidden_size: int
    dropout_rate: float


class ComposedBranch(Branch):
    def __init__(self, spec: ComposedSpec, channel_indices: Sequence[int], shape: DataShape) -> None:
        super().__init__()
        channel_count = len(channel_indices)
        self.normalizer = WindowNormalizer(channel_indices)
        # The keys of these dictionaries are keys of the stored weights.
        self.spectral_parts = nn.ModuleDict()
        self.parts = nn.ModuleDict()
        if spec.spatial_filter_count or spec.frequency_filter_count or spec.spectrum_projection_count:
            self.transform = FourierTransform(shape.samples)
            bin_count = self.transform.bin_count
        if spec.spatial_filter_count:
            # More filters than that could only repeat each other's directions.
            filter_count = min(spec.spatial_filter_count, channel_count * (channel_count + 1))
            self.spectral_parts["bands"] = SpatialBandPower(channel_count, bin_count, filter_count, spec.band_count)
        if spec.frequency_filter_count:
            self.spectral_parts["filters"] = FrequencyFilters(channel_count, bin_count, spec.frequency_filter_count)
        if spec.spectrum_projection_count:
            self.spectral_parts["bins"] = LogSpectrumProjection(
                channel_count, bin_count, spec.spectrum_projection_count
            )
        if spec.whitened_filter_count:
            self.parts["whitened"] = WhitenedSpectrum(shape.samples, spec.whitened_filter_count)
        if spec.use_correlations and channel_count > 1:
            self.parts["correlations"] = ChannelCorrelations(channel_count)
        if spec.waveform_filter_count:
            self.parts["waveform"] = SpatialWaveform(channel_count, shape.samples, spec.waveform_filter_count)
        if spec.convolutions:
            self.parts["convolutions"] = MultiScaleConvolutions(spec.convolutions, channel_count, shape.samples)
        modules = [self.normalizer, *self.spectral_parts.values(), *self.parts.values()]
        feature_count = sum(cast(int, module.output_count) for module in modules)
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count, affine=False),
            FastDropout(spec.dropout_rate) if spec.dropout_rate else nn.Identity(),
        )
        if spec.hidden_size:
            self.head.extend([nn.Linear(feature_count, spec.hidden_size), nn.GELU()])
        self.head.append(nn.Linear(spec.hidden_size or feature_count, shape.classes))

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        if not from_checkpoint:  # trained weights depend on the scales that they were trained with
            self.normalizer.fit_preprocessing(subset)

    def _compute_features(self, windows: NormalizedWindows) -> Tensor:
        outputs = [windows.levels_BF]
        if self.spectral_parts:
            spectrum = self.transform(windows.centered_BCT)
            outputs += [part(spectrum) for part in self.spectral_parts.values()]
        outputs += [part(windows) for part in self.parts.values()]
        return torch.cat(outputs, 1)

    def forward(self, inputs: BatchInputs) -> Tensor:
        # These layers are too narrow to gain from bfloat16, whose casts would add kernels, and whitening needs float32.
        with torch.autocast("cuda", enabled=False):
            return torch.as_tensor(self.head(self._compute_features(self.normalizer(inputs.windows))))


class ComposedFamily(ModelFamily):
    description = "a network that is composed of temporal, spatial and frequency filters"
    is_student = True
    supports_late_fusion = True
    size_hyperparameters = (
        "hidden_units",
        "width",
        "shared_filters",
        "spatial_filters",
        "frequency_filters",
        "bands",
        "spectrum_projections",
        "waveform_filters",
        "whitened_filters",
        "frames",
    )
    portfolio = (
        # A weak effect on the spectrum, as in spontaneous EEG, where a linear head carries best to new subjects.
        {
            "convolutions": "none",
            "bands": 8,
            "frequency_filters": 8,
            "spectrum_projections": 8,
            "correlations": True,
            "hidden_units": 0,
            "lr": 2e-3,
        },
        # Band power and covariance, as in EMG.
        {
            "convolutions": "none",
            "spatial_filters": 64,
            "frequency_filters": 8,
            "correlations": True,
            "hidden_units": 96,
        },
        # A narrow rhythm, as in steady-state evoked potentials.
        {"convolutions": "none", "spatial_filters": 8, "whitened_filters": 16, "hidden_units": 32},
        # A waveform that is locked to an event.
        {
            "convolutions": "none",
            "spatial_filters": 0,
            "waveform_filters": 8,
            "regularization": "medium",
            "augmentation": "aligned",
        },
        # A weak response in a mixture of the channels, as in motor imagery.
        {
            "convolutions": "early",
            "width": 16,
            "depth": 2,
            "spatial_filters": 0,
            "regularization": "strong",
            "augmentation": "aligned",
        },
        # Shapes at any time in the window, as in movement.
        {
            "temporal_head": "none",
            "frequency_filters": 16,
            "correlations": True,
            "hidden_units": 96,
            "teacher_weight": 0.8,
        },
    )
    smallest_params = {
        "convolutions": "none",
        "spatial_filters": 8,
        "bands": 2,
        "frequency_filters": 0,
        "correlations": False,
        "hidden_units": 8,
    }
    hyperparameters = {
        "convolutions": make_categorical("none", "early", "middle", "late", default="middle"),
        "frames": make_categorical(32, 64, 128, default=64),
        "shared_filters": make_categorical(4, 8, 12, default=8),
        "width": make_categorical(8, 16, 24, 32, 48, default=24),
        "depth": make_categorical(1, 2, 3, 4, default=3),
        "pooling": make_categorical("mean", "max", "both", default="both"),
        "temporal_head": make_categorical("none", "temporal", "attention", default="temporal"),
        "spatial_filters": make_categorical(0, 8, 24, 64, default=24),
        "bands": make_categorical(2, 4, 8, default=4),
        "frequency_filters": make_categorical(0, 8, 16, default=0),
        "spectrum_projections": make_categorical(0, 2, 8, default=0),
        "whitened_filters": make_categorical(0, 16, default=0),
        "waveform_filters": make_categorical(0, 4, 8, default=0),
        "correlations": make_categorical(False, True, default=False),
        "hidden_units": make_categorical(0, 8, 16, 32, 48, 64, 96, default=64),
        "regularization": make_categorical(*_REGULARIZATIONS, default="weak"),
        "augmentation": make_categorical(*_AUGMENTATION_SETS, default="all"),
        "teacher_weight": make_categorical(0.0, 0.5, 0.8, 1.0, default=1.0),
        "lr": Hyperparameter(LogUniformRange(2e-3, 1.6e-2), default=8e-3, unbounded=True),
    }

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=_MIN_SAMPLES)

    def _suggest_convolutions(self, suggest: SuggestFunction) -> ConvolutionSpec | None:
        fusion = suggest("convolutions")
        if fusion == "none":
            return None
        return ConvolutionSpec(
            fusion=fusion,
            frame_count=min(suggest("frames"), self.shape.samples),
            filter_count=0 if fusion == "early" else suggest("shared_filters"),
            width=0 if fusion == "late" else suggest("width"),
            depth=suggest("depth"),
            pooling=suggest("pooling"),
            head=suggest("temporal_head"),
        )

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        groups = self.channel_groups.groups
        max_channel_count = max(map(len, groups))
        convolutions = self._suggest_convolutions(suggest)
        spatial_filter_count = suggest("spatial_filters")
        dropout_rate, weight_decay_factor = _REGULARIZATIONS[suggest("regularization")]
        spec = ComposedSpec(
            convolutions=convolutions,
            spatial_filter_count=spatial_filter_count,
            band_count=suggest("bands") if spatial_filter_count else 0,
            frequency_filter_count=suggest("frequency_filters"),
            spectrum_projection_count=suggest("spectrum_projections"),
            whitened_filter_count=suggest("whitened_filters") if max_channel_count <= _MAX_WHITENED_CHANNELS else 0,
            waveform_filter_count=suggest("waveform_filters"),
            use_correlations=suggest("correlations") if max_channel_count > 1 else False,
            hidden_size=suggest("hidden_units"),
            dropout_rate=dropout_rate,
        )
        student = StudentSpec(
            suggest("teacher_weight"), _AUGMENTATION_SETS[suggest("augmentation")], weight_decay_factor
        )

        def build_network() -> Network:
            return Network([ComposedBranch(spec, group, self.shape) for group in groups])

        return ModelSpec(build_network, (spec, student), {"lr": suggest("lr")}, student)
