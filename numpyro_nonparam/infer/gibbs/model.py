# SPDX-License-Identifier: Apache-2.0
"""A model as the sampler sees it: one component at a time, given the sites that all share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.engine.gibbs.restaurant import Restaurant
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Call, Run, Site, execute, placeholder, site_log_prob
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.processes import DPMixture
from numpyro_nonparam.processes.messages import Capacities

Values = dict[str, Array]

_START_DRAWS = 16


class Shared(NamedTuple):
    """The values of the latent sites that belong to no process."""

    free: Values
    """Those that this kernel samples, unconstrained."""
    given: Values
    """Those that other kernels sample, as the model sees them."""


class Evaluation(NamedTuple):
    run: Run
    log_jacobians: Values

    def log_density(self, sites: Any) -> Array:
        """Of these sites, in unconstrained space for those that were given in it."""
        terms = [jnp.sum(site_log_prob(self.run.sites[name])) for name in sites]
        return sum(terms + [self.log_jacobians.get(name, 0.0) for name in sites], jnp.zeros(()))

    def restaurant(self, name: str) -> Restaurant:
        process = self.run.processes[name]
        pair = process.concentration, process.discount
        return Restaurant(*(jnp.asarray(value, float) for value in pair))


class OneComponent:
    """Runs a model with a single component in each mixture. ``vmap`` then gives any number."""

    def __init__(self, structure: Structure) -> None:
        call, processes = structure.call, structure.run.processes
        sizes = {name: 1 for name, process in processes.items() if isinstance(process, DPMixture)}
        self.call = call._replace(model=Capacities(call.model, sizes))

    def evaluate(self, shared: Shared, own: Values | None = None) -> Evaluation:
        """
        :param own: unconstrained values for a component's sites. Any site without a value gets a
            placeholder.
        """
        return evaluate(self.call, Shared(shared.free | (own or {}), shared.given))

    def draw(self, key: Array, shared: Shared, sites: list[str]) -> Values:
        """Unconstrained draws of these sites from their priors."""
        keys, drawn = dict(zip(sites, jax.random.split(key, len(sites)), strict=True)), {}

        def otherwise(site: Site) -> Array:
            if site["name"] not in keys:
                return placeholder(site)
            value = site["fn"].sample(keys[site["name"]])
            # A draw that rounds to the edge of its support has no finite inverse.
            free = biject_to(site["fn"].support).inv(value)
            drawn[site["name"]] = jnp.nan_to_num(free, posinf=80.0, neginf=-80.0)
            return value

        evaluate(self.call, shared, otherwise)
        return drawn

    def survey(self, key: Array, sites: list[str]) -> tuple[Values, Values]:
        """The middle of each of these sites' priors, and its spread, in unconstrained space."""
        middles, spreads = {}, {}

        def choose(site: Site) -> Array:
            if (name := site["name"]) not in sites:
                return placeholder(site)
            transform = biject_to(support := site["fn"].support)
            try:
                shape = (_START_DRAWS, *site["kwargs"]["sample_shape"])
                draws = site["fn"].sample(jax.random.fold_in(key, sites.index(name)), shape)
            except NotImplementedError:
                middles[name] = jnp.asarray(transform.inv(placeholder(site)), float)
                spreads[name] = jnp.ones_like(middles[name])
            else:
                low, middle, high = jnp.sort(transform.inv(draws), axis=0)[np.array([3, 8, 12])]
                # A vague prior, such as Gamma(0.001, 0.001), has its middle where floats run out.
                is_usable = jnp.isfinite(high - low) & (high > low)
                if getattr(support, "base_constraint", support) is not constraints.real:
                    is_usable &= jnp.abs(middle) < 20
                middles[name] = jnp.where(is_usable, middle, 0)
                spreads[name] = jnp.where(is_usable, high - low, 2)
            return transform(middles[name])

        execute(self.call, choose)
        return middles, spreads


def evaluate(
    call: Call, values: Shared, otherwise: Callable[[Site], Array] = placeholder
) -> Evaluation:
    log_jacobians = {}

    def choose(site: Site) -> Array:
        name = site["name"]
        if name in values.given:
            return values.given[name]
        if name not in values.free:
            return otherwise(site)
        transform, free = biject_to(site["fn"].support), values.free[name]
        value = transform(free)
        log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(free, value))
        return value

    return Evaluation(execute(call, choose), log_jacobians)


class Layout(NamedTuple):
    """Named arrays, end to end in a vector."""

    shapes: dict[str, tuple[int, ...]]

    def pack(self, values: Values) -> Array:
        return jnp.concatenate([jnp.ravel(values[name]) for name in self.shapes], dtype=float)

    def unpack(self, vector: Array) -> Values:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), jnp.split(vector, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}
