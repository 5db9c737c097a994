import numpy as np
import pytest
import torch

from blocknas.models.modules.sorting_network import RankQuery, SortingNetwork


@pytest.mark.parametrize("seed", range(20))
def test_network_matches_sorting_of_random_intervals(seed):
    rng = np.random.default_rng(seed)
    sample_count = int(rng.integers(1, 150))
    x_TN = rng.normal(size=(sample_count, 3)).round(1).astype(np.float32)  # with ties
    queries = []
    for length in rng.integers(1, sample_count + 1, 4).tolist():
        starts = rng.integers(0, sample_count - length + 1, 3).tolist()
        queries.append(RankQuery([range(start, start + length) for start in starts], rng.permutation(length).tolist()))
    expected = [np.sort(x_TN[interval], 0)[query.ranks] for query in queries for interval in query.intervals]
    actual = SortingNetwork(queries, sample_count)(torch.from_numpy(x_TN))
    np.testing.assert_array_equal(actual, np.concatenate(expected))
