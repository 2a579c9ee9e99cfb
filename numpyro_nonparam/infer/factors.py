# SPDX-License-Identifier: Apache-2.0
"""
The guide's distribution at each kind of site.

Each has two ``param`` sites. Its *start* is what the fit found, and takes no gradient. Its *step*
begins at zero and moves it in units of its own width, so that no optimiser's first steps can throw
it off, whatever the units of the data. Between them they hold the whole fit.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.allocations.mixture import beta_parameters, stick_posterior
from numpyro_nonparam.distributions import GeneralizedDirichlet, LogitBeta, StickWeights
from numpyro_nonparam.families.base import Parameters
from numpyro_nonparam.infer.tracing import unwrap
from numpyro_nonparam.ops.arrays import Array, namespace


class Fitted(NamedTuple):
    """The values of a factor's two ``param`` sites."""

    start: Array
    step: Array


class Factor(NamedTuple):
    """
    :param build: from the fitted values, the model's distribution at the site, and the process that
        issued the site, to the guide's distribution. ``None`` for values that only summaries read.
    :param process: the name of that process, if ``build`` needs it.
    :param axis: the axis of the fitted arrays at which the site's batch begins.
    """

    build: Callable[[Fitted, Distribution, Any], Distribution] | None
    process: str | None = None
    axis: int | None = None


def normal_parameters(fitted: Fitted) -> tuple[Array, Array]:
    """The location and scale, stacked in ``start``, of a normal in unconstrained space."""
    (loc, scale), (shift, stretch) = fitted
    return loc + scale * shift, scale * namespace(stretch).exp(stretch / 2)


def normal(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    loc, scale = normal_parameters(fitted)
    transform = biject_to(prior.support)
    event_dim = loc.ndim - len(prior.batch_shape)
    base = dist.Normal(loc, scale, validate_args=False).to_event(event_dim)
    if getattr(prior.support, "base_constraint", prior.support) is dist.constraints.real:
        return base
    return dist.TransformedDistribution(base, transform, validate_args=False)


def point(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """A point estimate that SVI leaves alone."""
    return dist.Delta(fitted.start, event_dim=prior.event_dim, validate_args=False)


def counts(fitted: Fitted) -> Array:
    """The number of rows in each component."""
    xp = namespace(*fitted)
    return fitted.start * xp.exp(fitted.step / xp.sqrt(1 + fitted.start))


def stick_parameters(fn: Distribution) -> tuple[Array, Array]:
    """The beta parameters of a site that holds weights, or the logits of their sticks."""
    return beta_parameters(fn.sticks if isinstance(fn, StickWeights) else unwrap(fn))


def sticks(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """
    The model's own sticks, updated by the counts. They follow a sampled concentration, so sticks
    past the last cluster are exactly the prior, and no cap pulls on the concentration.
    """
    taken, left = stick_posterior(*stick_parameters(prior), counts(fitted))
    if isinstance(prior, StickWeights):
        return GeneralizedDirichlet(taken, left, validate_args=False)
    return LogitBeta(taken, left, validate_args=False).to_event(1)


def pack(parameters: Parameters) -> Array:
    """A family's posteriors as one row for each component."""
    leaves = jax.tree.leaves(parameters)
    return namespace(*leaves).concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


def posteriors(fitted: Fitted, family: Any, like: Parameters) -> Parameters:
    """A family's posteriors. ``like`` is any of its priors, for the shapes."""
    leaves, tree = jax.tree.flatten(like)

    def unpack(rows: Array) -> Parameters:
        end, parts = 0, []
        for leaf in leaves:
            shape = jax.numpy.shape(leaf)
            parts.append(rows[:, end : (end := end + math.prod(shape))].reshape(len(rows), *shape))
        return jax.tree.unflatten(tree, parts)

    with jax.default_matmul_precision("highest"):
        return family.shift(unpack(fitted.start), unpack(fitted.step))


def atoms(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    return process.family.atoms(posteriors(fitted, process.family, process.base_measure))
