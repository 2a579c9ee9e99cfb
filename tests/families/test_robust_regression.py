"""The Student-t regression, against the likelihood that SciPy gives."""

import numpy as np
from scipy import optimize, stats

from numpyro_nonparam.families.robust_regression import RobustRegression


def test_passes_reach_the_maximum_likelihood():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = 1 + 2 * x + 0.5 * rng.standard_t(3, 3000) + 100 * (np.arange(3000) < 20)
    family = RobustRegression(np.zeros(2), 1e-3, 1.0, 1e-3, tails=3)
    rows, prior = family.encode(y, x), family.prior({})
    statistics = family.features(rows).sum(axis=1)[None]
    for _ in range(60):
        natural = family.natural(family.update(prior, statistics))
        terms, summarize = family.scorer(rows)(natural)
        statistics = summarize(np.ones((1, 3000)))
    found = family.estimate(family.update(prior, statistics))

    def loss(own):
        return -stats.t(3, own[0] + own[1] * x, np.exp(own[2])).logpdf(y).sum()

    best = optimize.minimize(loss, [1.0, 2.0, 0.0])
    estimate = found["intercept"], found["slope"], np.log(found["scale_matrix"]) / 2
    np.testing.assert_allclose(np.ravel(estimate), best.x, atol=2e-3)
    # Doubt about three parameters costs about half a nat each.
    assert 1 < -best.fun - np.sum(terms + family.log_base(rows)) < 2
