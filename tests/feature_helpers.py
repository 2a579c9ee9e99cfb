"""Short ways to write feature models, and to check a fit against planted features."""

import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.feature_problems import matched
from numpyro_nonparam import IBP, models
from tests.helpers import fit


def feature_model(likelihood, prior=None, batch=None, **options):
    """
    A user's model. ``likelihood(loadings)`` samples what the rows share, and returns a function
    from their feature vectors to the distribution of their cells.
    """

    def model(y):
        ibp = IBP("features", **options)
        with ibp.plate:
            cells = (prior or dist.Normal(0.0, 3.0)).expand([y.shape[1]])
            loadings = numpyro.sample("loadings", cells.to_event(1))
        given = likelihood(loadings)
        with numpyro.plate("rows", len(y), subsample_size=batch):
            rows = y if batch is None else numpyro.subsample(y, event_dim=1)
            numpyro.sample("y", given(numpyro.sample("z", ibp)).to_event(1), obs=rows)

    return model


def known_noise(sd):
    return lambda loadings: lambda z: dist.Normal(z @ loadings, sd)


def bernoulli(loadings):
    return lambda z: dist.Bernoulli(logits=z @ loadings)


def features_of(y, seed=0, **options):
    """The summary of the ready-made model."""
    return fit(models.latent_features(y, **options), y, seed=seed)["features"]


def assert_recovers(summary, z, loadings=None, wrong=0.0, error=0.02):
    assert summary.num_features == z.shape[1]
    order, share = matched(summary.probs, z)
    assert share <= wrong
    if loadings is not None:
        assert np.linalg.norm(summary.loadings[order] - loadings) < error * np.linalg.norm(loadings)
