"""Short ways to build and fit the models that many tests share."""

from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

from numpyro_nonparam import AutoStickGuide, DPMixture, Posterior, StickVI, models


def observing(make_mixture):
    """A model that observes its argument under the mixture that ``make_mixture()`` returns."""

    def model(y, rows=None):
        mix = make_mixture()
        with numpyro.plate("rows", rows or len(y)):
            numpyro.sample("y", mix, obs=y)

    return model


def fit(model, *args, seed=0, **kwargs):
    return StickVI(model, progress_bar=False).run(jax.random.key(seed), *args, **kwargs)


def cluster(y, seed=0, **options):
    """The summary of the ready-made mixture."""
    return fit(models.mixture(y, **options), y, seed=seed)["mix"]


def fit_svi(model, *args, seed=0, rate=0.05, steps=300, loss=None, guide=None):
    guide = guide or AutoStickGuide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(rate), loss or Trace_ELBO())
    result = svi.run(jax.random.key(seed), steps, *args, progress_bar=False)
    assert np.isfinite(result.losses).all()
    return Posterior.from_svi(guide, result.params, *args), result


def normal_component():
    loc = numpyro.sample("loc", dist.Normal(0.0, 1.0))
    return dist.Normal(loc, numpyro.sample("scale", dist.HalfNormal(1.0)))


def blob_component():
    loc = numpyro.sample("loc", dist.Normal(0.0, 5**0.5).expand([2]).to_event(1))
    return dist.Normal(loc, 1.0).to_event(1)


three_normals_model = observing(
    lambda: DPMixture("mix", normal_component, concentration=dist.Gamma(1.0, 1.0), truncation=10)
)
four_blobs_model = observing(
    lambda: DPMixture("mix", blob_component, concentration=0.1, truncation=10)
)


@contextmanager
def compilations():
    """A list that gains the name of each program that JAX compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
