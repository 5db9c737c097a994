"""The built-in families, by the names that `search.families` takes."""

from blocknas.models.family import ModelFamily
from blocknas.models.features.band_power import BandPowerFamily
from blocknas.models.features.cca import CcaFamily
from blocknas.models.features.covariance import BandCovarianceFamily
from blocknas.models.features.envelope import EnvelopeFamily
from blocknas.models.features.filter_bank_cca import FilterBankCcaFamily
from blocknas.models.features.lagged_covariance import LaggedCovarianceFamily
from blocknas.models.features.motion import MotionFamily
from blocknas.models.features.quantiles import IntervalQuantileFamily
from blocknas.models.features.rocket import RocketFamily
from blocknas.models.features.scattering import ScatteringFamily
from blocknas.models.features.segments import SegmentStatisticsFamily
from blocknas.models.features.spectrogram import SpectrogramFamily
from blocknas.models.features.spectrum import SpectrumFamily
from blocknas.models.features.waveform import WaveformFamily
from blocknas.models.features.whitened import WhitenedFamily
from blocknas.models.features.window_statistics import KernelStatisticsFamily
from blocknas.models.features.xdawn_covariance import XdawnCovarianceFamily
from blocknas.models.networks.composed import ComposedFamily
from blocknas.models.networks.dense import DenseStatisticsFamily
from blocknas.models.networks.eegnet import EegNetFamily
from blocknas.models.networks.paper import PaperCnnFamily
from blocknas.models.networks.pyramid import PyramidFamily
from blocknas.models.networks.residual import ResidualFamily

FAMILIES: dict[str, type[ModelFamily]] = {
    "statistics": DenseStatisticsFamily,
    "statistics_kernel": KernelStatisticsFamily,
    "quantiles": IntervalQuantileFamily,
    "dilated": RocketFamily,
    "covariance": BandCovarianceFamily,
    "spectrum": SpectrumFamily,
    "rhythms": CcaFamily,
    "waveform": WaveformFamily,
    "prototypes": XdawnCovarianceFamily,
    "spectrogram": SpectrogramFamily,
    "motion": MotionFamily,
    "tones": FilterBankCcaFamily,
    "segments": SegmentStatisticsFamily,
    "scattering": ScatteringFamily,
    "lags": LaggedCovarianceFamily,
    "whitened": WhitenedFamily,
    "envelope": EnvelopeFamily,
    "bands": BandPowerFamily,
    "composed": ComposedFamily,
    "compact": EegNetFamily,
    "pyramid": PyramidFamily,
    "residual": ResidualFamily,
    "paper": PaperCnnFamily,
}
