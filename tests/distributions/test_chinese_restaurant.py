# SPDX-License-Identifier: Apache-2.0
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import kl_divergence
from scipy import stats

from numpyro_nonparam.distributions import ChineseRestaurantProcess

PRIORS = np.array([[1.0, 0.0], [0.7, 0.5], [1e6, 0.0], [0.01, 0.9]])


def seatings(num_rows, concentration, discount):
    """Every partition and its chance, by seating one row at a time."""
    chances = {(0,): 1.0}
    for seated in range(1, num_rows):
        grown = {}
        for labels, chance in chances.items():
            sizes = np.bincount(labels)
            for label, pull in enumerate(
                [*sizes - discount, concentration + discount * len(sizes)]
            ):
                grown[*labels, label] = chance * pull / (concentration + seated)
        chances = grown
    return np.array(list(chances)), np.array(list(chances.values()))


def test_everything_matches_enumeration(rtol):
    @jax.jit
    def evaluate(concentration, discount, labels):
        crp = ChineseRestaurantProcess(concentration, 5, discount)
        return (
            crp.log_prob(labels[:, None]).T,
            crp.num_clusters_probs,
            crp.expected_num_clusters,
            crp.expected_size_counts,
            crp.entropy(),
            kl_divergence(crp, ChineseRestaurantProcess(2.0, 5, 0.2)),
        )

    labels, other = seatings(5, 2.0, 0.2)
    chances = np.array([seatings(5, *prior)[1] for prior in PRIORS])
    clusters = labels.max(1) + 1
    expected = (
        np.log(chances),
        chances @ np.eye(6)[clusters],
        chances @ clusters,
        chances @ np.array([np.bincount(np.bincount(z), minlength=6)[1:] for z in labels]),
        stats.entropy(chances, axis=1),
        stats.entropy(chances, other, axis=1),
    )
    for actual, exact in zip(evaluate(*PRIORS.T, labels), expected, strict=True):
        assert_allclose(actual, exact, rtol=rtol, atol=rtol / 10)


@pytest.mark.parametrize("discount", [0.0, 0.4])
def test_draws_fit_the_enumerated_chances(discount, rtol):
    labels, chances = seatings(5, 1.0, discount)
    crp = ChineseRestaurantProcess(1.0, 5, discount)
    draws = np.asarray(crp.sample(jax.random.key(0), (20_000,)))
    counts = (draws[:, None] == labels).all(-1).sum(0)
    assert stats.chisquare(counts, 20_000 * chances).pvalue > 1e-4


def test_only_canonical_labels_have_mass():
    labels = np.array(list(itertools.product(range(4), repeat=4)))
    crp = ChineseRestaurantProcess(1.0, 4, validate_args=False)
    chances = np.exp(crp.log_prob(labels))
    assert_allclose(np.bincount(labels.max(1), chances) * 24, [6, 11, 6, 1], rtol=1e-5)
    assert np.isfinite(crp.log_prob(crp.canonical(labels))).all()


def test_gradient_and_a_long_draw():
    labels = ChineseRestaurantProcess(5.0, 20_000).sample(jax.random.key(0))
    gradient = jax.grad(lambda a: ChineseRestaurantProcess(a, 20_000).log_prob(labels))(3.0)
    assert_allclose(gradient, labels.max() / 3 - np.sum(1 / (3 + np.arange(1, 20_000))), rtol=1e-4)


def test_one_row():
    crp = ChineseRestaurantProcess(2, 1)
    assert crp.log_prob(crp.sample(jax.random.key(0))) == 0
    assert crp.expected_num_clusters == 1
