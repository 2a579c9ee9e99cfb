"""Posteriors by enumeration, and short ways to run the sampler and compare with them."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.special
import scipy.stats
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from numpyro_nonparam import CRPGibbs, DPMixture, families
from tests.helpers import observing

NEAL = np.array([-1.48, -1.40, -1.16, -1.08, -1.02, 0.14, 0.51, 0.53, 0.78])


def partitions(rows):
    """Every partition, with clusters numbered in order of first appearance."""
    found = [[0]]
    for _ in range(rows - 1):
        found = [[*labels, k] for labels in found for k in range(max(labels) + 2)]
    return np.array(found)


def exact_posterior(rows, log_evidence, concentration=1.0, discount=0.0):
    """The partitions and their chances. ``log_evidence`` scores one cluster's mask."""
    labels, scores, known = partitions(rows), [], {}
    for own in labels:
        masks = [own == k for k in range(own.max() + 1)]
        for mask in masks:
            if mask.tobytes() not in known:
                cohesion = np.log(np.arange(1, mask.sum()) - discount).sum()
                known[mask.tobytes()] = cohesion + log_evidence(mask)
        opened = np.log(concentration + discount * np.arange(1, len(masks))).sum()
        scores.append(opened + sum(known[mask.tobytes()] for mask in masks))
    return labels, scipy.special.softmax(scores)


def normal_evidence(y, sd):
    """For a mean with a standard normal prior."""
    return lambda mask: scipy.stats.multivariate_normal(cov=sd**2 * np.eye(mask.sum()) + 1).logpdf(
        y[mask]
    )


def normal_model(conjugate, sd, **options):
    """The model of that evidence."""

    def function():
        return dist.Normal(numpyro.sample("loc", dist.Normal(0.0, 1.0)), sd)

    component = families.Gaussian(0.0, sd**2, covariance=sd**2) if conjugate else function
    return observing(lambda: DPMixture("mix", component, **options))


def together(labels):
    """For each pair of rows, whether they share a cluster."""
    first, second = np.triu_indices(labels.shape[-1], 1)
    return labels[..., first] == labels[..., second]


def sample(model, *args, draws=3000, warmup=200, chains=1, method="sequential", **options):
    mcmc = MCMC(
        CRPGibbs(model, **options),
        num_warmup=warmup,
        num_samples=draws,
        num_chains=chains,
        chain_method=method,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *args, extra_fields=("labels",))
    return mcmc


def assert_mean(draws, expected):
    """
    That one chain's means are within 4.5 standard errors, and that it mixed well enough to say.
    """
    draws = np.asarray(draws, float)
    with np.errstate(invalid="ignore"):
        size = np.nan_to_num(effective_sample_size(draws[None]), nan=len(draws))
    assert np.all(size > 50)
    # The last term allows for events too rare to have been seen.
    error = draws.std(axis=0) / np.sqrt(size) + 1 / size
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected), 4.5 * error)


def assert_partitions(mcmc, labels, chances):
    """That the number of clusters and the co-clustering chances are those of the enumeration."""
    assert_mean(mcmc.get_samples()["mix/num_clusters"], chances @ (labels.max(axis=1) + 1))
    drawn = np.asarray(mcmc.get_extra_fields()["labels"]["mix"])
    assert_mean(together(drawn), chances @ together(labels))
