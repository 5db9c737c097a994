"""The channel covariance of each octave band, in the tangent space at the identity (Barachant et al., 2012).

The covariances are first normalised to correlations, so that the identity is a valid reference point in any unit.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    BlockFeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    remove_mean,
)
from blocknas.models.modules.linalg import approximate_logm, get_upper_triangle_indices
from blocknas.models.modules.stft import ShortTimeFourierTransform

MAX_COVARIANCE_CHANNELS = 128
_OCTAVE_COUNT = 6
_LOGM_ITERATION_COUNT = 9
_MIN_LOW_RANK_CHANNELS = 32  # with fewer, one product for all bands is faster
_MAX_PAIRS = 1024  # per band; the pairs of channels with the most distant indices are dropped


def _approximate_low_rank_logm(factors_BCF: Tensor) -> Tensor:
    """Return `approximate_logm(A Aᵀ)` from products of the smaller matrix G = Aᵀ A.

    Each term (I - A Aᵀ)^(2^k) of its series equals I - A Q Aᵀ, where Q is the product of I + (I - G)^(2^j) over j < k.
    """
    identity_FF = torch.eye(factors_BCF.shape[2], device=factors_BCF.device)
    power_BFF = identity_FF - factors_BCF.mT @ factors_BCF
    product_BFF = identity_FF + power_BFF
    sum_BFF = identity_FF + product_BFF
    for _ in range(_LOGM_ITERATION_COUNT - 2):
        power_BFF = power_BFF @ power_BFF
        product_BFF = torch.baddbmm(product_BFF, product_BFF, power_BFF)
        sum_BFF = sum_BFF + product_BFF
    identity_CC = torch.eye(factors_BCF.shape[1], device=factors_BCF.device)
    return factors_BCF @ sum_BFF @ factors_BCF.mT - _LOGM_ITERATION_COUNT * identity_CC


class BandCovarianceFeatures(BlockFeatureExtractor):
    """In tensor names, O is the octave bands, from the highest to the lowest."""

    pair_indices: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.stft = ShortTimeFourierTransform(sample_count)
        octave_edges = [self.stft.bin_count >> octave for octave in range(_OCTAVE_COUNT + 1)]
        self.band_edges = [*(edge for edge in octave_edges if edge >= 2), 0]
        pair_indices = get_upper_triangle_indices(channel_count)[:_MAX_PAIRS]
        self.register_constants(channel_count, sample_count, pair_indices=pair_indices)

    def compute_blocks(self, x_BCT: Tensor) -> list[Tensor]:
        channel_count = x_BCT.shape[1]
        x_BCT = remove_mean(x_BCT)
        spectrum = self.stft(x_BCT)
        bands = [spectrum[..., low:high].flatten(2) for high, low in itertools.pairwise(self.band_edges)]
        # Without the floor, a band that contains only rounding error would be normalised to unit power.
        noise_floor_BC1 = 1e-8 * x_BCT.square().sum(2, keepdim=True)
        power_BCO = torch.stack([band_BCF.square().sum(2) for band_BCF in bands], 2)
        norms_BCO = (power_BCO + noise_floor_BC1).sqrt()
        divisors = ((norms_BCO + EPSILON) * math.sqrt(channel_count)).split(1, 2)
        bands = [band_BCF / divisor_BC1 for band_BCF, divisor_BC1 in zip(bands, divisors, strict=True)]

        # The narrow bands are the last ones.
        is_narrow = [channel_count >= max(_MIN_LOW_RANK_CHANNELS, 1.5 * band_BCF.shape[2]) for band_BCF in bands]
        wide_count = is_narrow.count(False)
        tangents = [_approximate_low_rank_logm(band_BCF)[:, None] for band_BCF in bands[wide_count:]]
        if wide_count:
            covariances_BOCC = torch.stack([band_BCF @ band_BCF.mT for band_BCF in bands[:wide_count]], 1)
            tangents.insert(0, approximate_logm(covariances_BOCC, _LOGM_ITERATION_COUNT))
        pairs_BF = torch.cat(tangents, 1).flatten(0, 1).flatten(1).index_select(1, self.pair_indices)
        return [norms_BCO, pairs_BF.unflatten(0, (-1, len(bands)))]

    def split_blocks(self, blocks: Sequence[Tensor]) -> FeatureGroups:
        norms_BCO, pairs_BOF = blocks
        for band_index in range(norms_BCO.shape[2]):
            yield AMPLITUDE, norms_BCO[..., band_index]
            yield SIGNED, pairs_BOF[:, band_index]


class BandCovarianceFamily(KernelRidgeFamily):
    description = "ridge regression on band covariances in the tangent space"
    extractor_class = BandCovarianceFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=16, min_channels=2, max_channels=MAX_COVARIANCE_CHANNELS)
