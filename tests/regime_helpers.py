"""Series with regimes, models of them, and the exact posterior of a short one."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.stats import multivariate_normal

from numpyro_nonparam import HDPHMM

BREAKS = [100, 200, 300]
PATTERN = np.repeat([0, 1, 0, 2], 100)


def levels(seed=0):
    """A, B, A, C, with unit noise."""
    return np.random.default_rng(seed).normal(np.array([0.0, 5.0, -5.0])[PATTERN])


def regressions(seed=0):
    """Covariates, and a series that follows three regressions on them."""
    rng = np.random.default_rng(seed)
    x, intercepts, slopes = rng.normal(size=400), np.array([0, 1, -1]), np.array([2, -2, 0.0])
    return x, rng.normal(intercepts[PATTERN] + slopes[PATTERN] * x, 0.3)


def autoregressions(seed=0):
    rng, y = np.random.default_rng(seed), [0.0]
    for intercept, slope in np.array([[0, 0.8], [3, -0.6], [-3, 0.2]])[PATTERN]:
        y.append(rng.normal(intercept + slope * y[-1], 0.5))
    return np.array(y[1:])


def level():
    return dist.Normal(numpyro.sample("loc", dist.Normal(0.0, 5.0)), 1.0)


def chain_of(component, given=lambda hmm: hmm, **options):
    """A model of one series. Further arguments go to ``given``, after the process."""

    def model(y, *args, steps=None):
        hmm = given(HDPHMM("hmm", component, **options), *args)
        with numpyro.plate("time", steps or len(y)):
            numpyro.sample("y", hmm, obs=y)

    return model


def assert_abac(summary, within=2):
    assert (summary.num_regimes, summary.num_segments) == (3, 4)
    np.testing.assert_allclose(summary.change_steps, BREAKS, atol=within)
    a, b, again, c = summary.labels[[50, 150, 250, 350]]
    assert a == again == 0 and {b, c} == {1, 2}


def prior_partitions(starts, concentration, row_concentration, stickiness, count=200_000):
    """The partitions that the process gives some steps, and their chances, by simulation."""
    rng, size, every = np.random.default_rng(0), 40, np.arange(count)
    sticks = rng.beta(1, concentration, (count, size))
    weights = sticks * np.cumprod(np.c_[np.ones(count), 1 - sticks[:, :-1]], axis=1)
    paths = np.zeros((count, len(starts)), int)
    for t, is_start in enumerate(starts):
        pulls = row_concentration * weights
        if not is_start:
            # Each row is a Polya urn.
            pulls[every, paths[:, t - 1]] += stickiness
            for s in np.flatnonzero(~starts[:t]):
                pulls[every, paths[:, s]] += paths[:, s - 1] == paths[:, t - 1]
        running = pulls.cumsum(axis=1)
        paths[:, t] = (running < rng.random((count, 1)) * running[:, -1:]).sum(axis=1)
    first_alike = (paths[:, :, None] == paths[:, None]).argmax(axis=2)
    partitions, counts = np.unique(first_alike, axis=0, return_counts=True)
    return partitions, counts / count


def normal_evidence(y, spread):
    """Of unit normals around one mean, whose prior is normal with this standard deviation."""
    return multivariate_normal(np.zeros(len(y)), np.eye(len(y)) + spread**2).pdf(y) if len(y) else 1


def exact_posterior(y, starts, evidence, **concentrations):
    """The partitions, their posterior chances, and the log evidence. NaN is a gap."""
    partitions, chances = prior_partitions(starts, **concentrations)
    seen = ~np.isnan(y)
    chances *= [np.prod([evidence(y[seen & (p == k)]) for k in set(p)]) for p in partitions]
    return partitions, chances / chances.sum(), np.log(chances.sum())
