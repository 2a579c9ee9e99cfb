# SPDX-License-Identifier: Apache-2.0
"""The handler that turns a run of the model into a run of its guide."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger
from numpyro.util import identity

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
