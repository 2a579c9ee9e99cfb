# SPDX-License-Identifier: Apache-2.0
"""The handler that turns a run of the model into a run of its guide."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger
from numpyro.util import identity

from numpyro_nonparam.distributions import LogitBeta
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.tracing import Site, placeholder
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.processes.messages import announced_name


class Proposal(Messenger):
    """
    Swaps each latent site's distribution for its factor, and hides every other sample site.

    The guide thus has the model's order, plates, scopes and supports by construction. Entering it
    gives a dict that fills with the draws.

    :param given: values that another guide has drawn.
    :param plates: plate sites that the guide has already entered.
    :param initial: fitted starting values for the model's ``param`` sites.
    """

    def __init__(
        self,
        factors: dict[str, Factor],
        fitted: dict[str, Fitted],
        given: dict[str, Array],
        plates: dict[str, Site],
        initial: dict[str, Any],
    ) -> None:
        super().__init__()
        self.factors, self.fitted, self.given = factors, fitted, given
        self.plates, self.initial = dict(plates), initial
        self.processes: dict[str, Any] = {}
        self.drawn: dict[str, Array] = {}
        self.observed: dict[str, Site] = {}

    def __enter__(self) -> dict[str, Array]:
        self._key: Any = numpyro.prng_key()
        super().__enter__()
        return self.drawn

    def process_message(self, msg: Site) -> None:
        kind, name = msg["type"], msg.get("name")
        if kind == "process":
            self.processes[announced_name(msg)] = msg["process"]
        elif kind == "plate" and name in self.plates:
            msg.update(value=self.plates[name]["value"], args=self.plates[name]["args"], stop=True)
        elif kind == "param" and name in self.initial:
            msg.update(fn=identity, args=(self.initial[name],))
        elif kind == "deterministic":
            msg["stop"] = True
        elif kind == "sample":
            if name in self.factors and self.factors[name].build and msg["value"] is None:
                msg["fn"], self.drawn[name] = self._distribution(msg), None
                self._provide_noise(msg)
                return
            msg["stop"] = True
            if msg["value"] is None:
                msg["value"] = self.given[name] if name in self.given else placeholder(msg)
            else:
                self.observed[name] = msg  # type: ignore[index]

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            self.plates[msg["name"]] = msg
        elif msg["type"] == "sample" and msg["name"] in self.drawn:
            self.drawn[msg["name"]] = msg["value"]

    def _provide_noise(self, site: Site) -> None:
        """Randomness for a site, in the way that leaves JAX the least to compile."""
        if self._key is None or site["kwargs"]["rng_key"] is not None:
            return
        if self.initial and not isinstance(self._key, jax.core.Tracer):
            # The call that starts SVI is not jitted, so JAX would compile each of its operations.
            seed = [*np.asarray(jax.random.key_data(self._key)), len(self.drawn)]
            site["value"] = _numpy_draw(np.random.default_rng(seed), site["fn"])
        else:
            site["kwargs"]["rng_key"] = self._keys[len(self.drawn) - 1]

    @cached_property
    def _keys(self) -> Array:
        return jax.random.split(self._key, len(self.factors))

    def _distribution(self, site: Site) -> Any:
        (build, process, axis), fitted = self.factors[site["name"]], self.fitted[site["name"]]
        assert build is not None
        prior = site["fn"]
        for frame in site["cond_indep_stack"]:
            plate = self.plates.get(frame.name)
            if axis is not None and plate is not None and plate["args"][0] != frame.size:
                position = axis + len(prior.batch_shape) + frame.dim
                fitted = jax.tree.map(lambda a: jnp.take(a, plate["value"], position), fitted)  # noqa: B023
        try:
            fn = build(fitted, prior, self.processes.get(process))  # type: ignore[arg-type]
            if fn.shape() != prior.shape():
                raise ValueError(f"the parameters give it shape {fn.shape()}")
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The guide's parameters do not suit the site {site['name']!r}, of shape "
                f"{prior.shape()}. They were fitted to other rows or another model; after StickVI, "
                "use `post.model`."
            ) from error
        return fn


def _numpy_draw(rng: np.random.Generator, fn: Any) -> np.ndarray | None:
    """A draw from one of the commonest factors, or ``None`` to leave it to JAX."""
    if type(fn) is dist.TransformedDistribution and len(fn.transforms) == 1:
        base = _numpy_draw(rng, fn.base_dist)
        return None if base is None else np.asarray(fn.transforms[0](base))
    if isinstance(fn, dist.Independent):
        return _numpy_draw(rng, fn.base_dist)
    if type(fn) is dist.Normal:
        draw = rng.normal(fn.loc, fn.scale, fn.shape())
    elif type(fn) is LogitBeta:
        shapes = np.array(np.broadcast_arrays(fn.concentration1, fn.concentration0))
        draw = np.subtract(*(np.log(rng.gamma(shapes + 1)) - rng.exponential(1 / shapes)))
    else:
        return None
    return np.asarray(draw, jnp.result_type(float))
