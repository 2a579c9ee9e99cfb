"""The search for a point partition, against enumeration and the losses' definitions."""

import numpy as np
import pytest
import scipy.stats

from numpyro_nonparam.posterior.partitions import PartitionDraws
from tests.sampler_helpers import partitions, together


def entropy(labels):
    return scipy.stats.entropy(np.bincount(labels), base=2)


LOSSES = {
    "vi": lambda a, b: 2 * entropy(a * len(a) + b) - entropy(a) - entropy(b),
    "binder": lambda a, b: 2 * np.sum(together(a) != together(b)) / len(a) ** 2,
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_least_expected_loss(loss, seed):
    rng = np.random.default_rng(seed)
    draws = np.where(rng.random((30, 7)) < 0.45, rng.integers(5, size=(30, 7)), np.arange(7) // 3)
    search = PartitionDraws(draws, loss)
    best = search.best()
    assert search.expected_loss(best) == pytest.approx(
        np.mean([LOSSES[loss](best, d) for d in draws])
    )
    assert search.expected_loss(best) == pytest.approx(
        min(map(search.expected_loss, partitions(7)))
    )
    assert np.all(np.diff(np.bincount(best)) <= 0)


def test_an_unknown_loss_is_refused():
    with pytest.raises(ValueError, match='"vi" or "binder"'):
        PartitionDraws(np.zeros((2, 3), int), "rand")
