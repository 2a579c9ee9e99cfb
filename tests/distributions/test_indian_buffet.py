# SPDX-License-Identifier: Apache-2.0
import itertools
from collections import Counter

import jax
import numpy as np
from numpy.testing import assert_allclose
from numpyro.distributions import kl_divergence
from scipy import stats

from numpyro_nonparam.distributions import IndianBuffetProcess

MATRICES = np.array(list(itertools.product([0, 1], repeat=9))).reshape(-1, 3, 3)


def buffet_chances(concentration):
    """The chance of each of MATRICES, by serving three rows in turn and sorting the columns."""
    states = {(): 1.0}
    for row in range(1, 4):
        served = Counter()
        for columns, chance in states.items():
            shares = np.array([sum(column) / row for column in columns])
            for takes in itertools.product([0, 1], repeat=len(columns)):
                old = [(*column, take) for column, take in zip(columns, takes, strict=True)]
                taking = np.where(takes, shares, 1 - shares).prod()
                for new in range(4 - len(columns)):
                    grown = sorted(old + [(0,) * (row - 1) + (1,)] * new, reverse=True)
                    opening = stats.poisson.pmf(new, concentration / row)
                    served[tuple(grown)] += chance * taking * opening
        states = served
    padded = {columns + ((0, 0, 0),) * (3 - len(columns)): p for columns, p in states.items()}
    chances = np.array([padded.get(tuple(map(tuple, matrix.T)), 0) for matrix in MATRICES])
    return chances / chances.sum()


def test_log_prob_kl_and_gradient_match_the_buffet_story(rtol):
    p, q = (IndianBuffetProcess(a, 3, 3, validate_args=False) for a in (1.5, 0.4))
    chances = buffet_chances(1.5)
    assert_allclose(np.exp(p.log_prob(MATRICES)), chances, rtol=rtol)
    assert_allclose(kl_divergence(p, q), stats.entropy(chances, buffet_chances(0.4)), rtol=rtol)
    mean_in_use = chances @ MATRICES.any(1).sum(1)
    assert_allclose(p.expected_num_features, mean_in_use, rtol=rtol)
    assert_allclose(p.expected_features_per_row, chances @ MATRICES[:, 2].sum(1), rtol=rtol)
    gradient = jax.jit(jax.grad(lambda a: IndianBuffetProcess(a, 3, 3).log_prob(np.eye(3))))(1.5)
    assert_allclose(gradient, (3 - mean_in_use) / 1.5, rtol=rtol)


def test_draws_fit_the_enumerated_chances():
    draws = np.asarray(IndianBuffetProcess(1.5, 3, 3).sample(jax.random.key(0), (30_000,)))
    counts = np.bincount(draws.reshape(-1, 9) @ 2 ** np.arange(9)[::-1], minlength=512)
    chances = buffet_chances(1.5)
    assert stats.chisquare(counts[chances > 0], 30_000 * chances[chances > 0]).pvalue > 1e-4


def test_twenty_rows_at_concentration_three():
    ibp = IndianBuffetProcess(3.0, 20, 40)
    draws = np.asarray(ibp.sample(jax.random.key(0), (2000,)))
    assert_allclose([ibp.expected_features_per_row, ibp.expected_num_features], [3, 10.793], 1e-4)
    for terms, mean in [(draws.sum(2), 3), (draws.any(1).sum(1), 10.793)]:
        assert np.all(np.abs(terms.mean(0) - mean) < 5 * stats.sem(terms))
