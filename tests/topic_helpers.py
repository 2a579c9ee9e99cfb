# SPDX-License-Identifier: Apache-2.0
"""Corpora with planted topics, and sites that share clusters."""

import numpy as np
import numpyro
import scipy.sparse

from numpyro_nonparam import HDP, models
from tests.helpers import fit

DISJOINT = np.kron(np.eye(5), np.ones(20)) / 20
BARS = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))]) / 5
SPARSE = np.random.default_rng(0).dirichlet(np.full(600, 0.03), 30)


def corpus(topics=DISJOINT, documents=300, length=50, mixing=0.3, seed=0):
    rng = np.random.default_rng(seed)
    proportions = rng.dirichlet(np.full(len(topics), mixing), documents)
    return scipy.sparse.csr_array(rng.multinomial(length, proportions @ topics))


def fit_topics(counts, seed=0, **options):
    return fit(models.topics(counts, **options), counts, seed=seed)


def distances(planted, found):
    """The total variation distance from each planted topic to each that was found."""
    return np.abs(planted[:, None] - found).sum(axis=-1) / 2


def three_sites(rows=50):
    """Each site uses two of the centres -6, 0 and 6."""
    y = np.random.default_rng(0).normal(np.repeat([-6.0, 0, 0, 6, 6, -6], rows))
    return y, np.repeat(["east", "north", "west"], 2 * rows)


def by_site(family, **options):
    def model(y, site):
        mix = HDP("mix", family, site, **options)
        with numpyro.plate("rows", len(site)):
            numpyro.sample("y", mix, obs=y)

    return model
