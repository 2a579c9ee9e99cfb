"""The hand-written relaxed guide that tutorials give for the five-features problem."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO

FEATURES, TEMPERATURE = 5, 1e-6


def relaxed(logits):
    """NumPyro's own relaxed Bernoulli."""
    return dist.RelaxedBernoulliLogits(TEMPERATURE, logits, validate_args=False).to_event(1)


def model(y):
    with numpyro.plate("features", FEATURES):
        sticks = numpyro.sample("sticks", dist.Beta(5.0, 1.0))
        loadings = numpyro.sample("loadings", dist.Normal(jnp.zeros(y.shape[1]), 3.0).to_event(1))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", relaxed(jax.scipy.special.logit(jnp.cumprod(sticks))))
        numpyro.sample("y", dist.Normal(z @ loadings, 0.1).to_event(1), obs=y)


def guide(y):
    def positive(name, shape):
        return numpyro.param(name, jnp.ones(shape), constraint=constraints.positive)

    shape = (FEATURES, y.shape[1])
    with numpyro.plate("features", FEATURES):
        numpyro.sample("sticks", dist.Beta(positive("a", FEATURES), positive("b", FEATURES)))
        loc = numpyro.param("loc", jnp.zeros(shape))
        numpyro.sample("loadings", dist.Normal(loc, positive("width", shape)).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("z", relaxed(numpyro.param("logits", jnp.zeros((len(y), FEATURES)))))


def fit(y):
    """Return the rows' chances and the loadings after 20,000 steps with 20 particles."""
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(20))
    params = svi.run(jax.random.key(0), 20_000, y, progress_bar=False).params
    return np.asarray(jax.nn.sigmoid(params["logits"])), np.asarray(params["loc"])
