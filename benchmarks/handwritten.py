"""The hand-written guide that tutorials give for the three-normals problem."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import OrderedTransform
from numpyro.infer import SVI, Trace_ELBO

STICKS = 10


def break_sticks(fractions):
    remaining = jnp.cumprod(1 - fractions, -1)
    return jnp.append(fractions, 1.0) * jnp.append(1.0, remaining)


def model(y):
    concentration = numpyro.sample("concentration", dist.Gamma(1.0, 1.0))
    with numpyro.plate("sticks", STICKS - 1):
        fractions = numpyro.sample("fractions", dist.Beta(1.0, concentration))
    with numpyro.plate("components", STICKS):
        loc = numpyro.sample("loc", dist.Normal(0.0, 1.0))
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    labels = dist.Categorical(break_sticks(fractions))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.MixtureSameFamily(labels, dist.Normal(loc, scale)), obs=y)


def guide(y):
    def positive(name, shape=()):
        return numpyro.param(name, jnp.ones(shape), constraint=constraints.positive)

    numpyro.sample("concentration", dist.Gamma(positive("shape"), positive("rate")))
    with numpyro.plate("sticks", STICKS - 1):
        numpyro.sample("fractions", dist.Beta(positive("a", STICKS - 1), positive("b", STICKS - 1)))
    centre = OrderedTransform()(numpyro.param("centre", jnp.full(STICKS, -1.0)))
    with numpyro.plate("components", STICKS):
        numpyro.sample("loc", dist.Normal(centre, positive("width", STICKS)))
        numpyro.sample("scale", dist.HalfNormal(positive("spread", STICKS)))


def fit(y):
    """Return the mean weights after 20,000 steps with 20 particles."""
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(20))
    params = svi.run(jax.random.key(0), 20_000, y, progress_bar=False).params
    return np.asarray(break_sticks(params["a"] / (params["a"] + params["b"])))
