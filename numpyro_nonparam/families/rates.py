# SPDX-License-Identifier: Apache-2.0
"""What the families with a gamma prior on a rate for each column share."""

from typing import NamedTuple

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.ops.arrays import Array, digamma, gammaln, namespace
from numpyro_nonparam.ops.inputs import as_parameter


class Gamma(NamedTuple):
    concentration: Array
    rate: Array


class RateFamily(Family):
    r"""
    Likelihoods :math:`\lambda^n e^{-\lambda t}`: :math:`n` events in a time :math:`t`. Encoded rows
    hold each column's :math:`n`, then each column's :math:`t`. A missing cell has zero of both.

    :param concentration: the shape of the gamma prior: a number, or one for each column.
    :param rate: its rate.
    """

    pytree_data_fields = ("gamma",)

    def __init__(self, concentration: Array, rate: Array) -> None:
        concentration = as_parameter(concentration, "concentration", above=0)
        rate = as_parameter(rate, "rate", above=0)
        self.event_shape = np.broadcast_shapes(concentration.shape, rate.shape)
        if len(self.event_shape) > 1:
            raise ValueError("`concentration` and `rate` must be numbers or vectors.")
        self.gamma = Gamma(concentration * np.ones(self.size), rate * np.ones(self.size))

    @property
    def width(self) -> int:
        return 2 * self.size

    def prior(self, hyper: Hyper) -> Gamma:
        return self.gamma

    def update(self, prior: Gamma, statistics: Array) -> Gamma:
        events, time = statistics[..., 1 : 1 + self.size], statistics[..., 1 + self.size :]
        return Gamma(prior.concentration + events, prior.rate + time)

    def log_normalizer(self, parameters: Gamma) -> Array:
        a, b = parameters
        return (gammaln(a) - a * namespace(b).log(b)).sum(-1)

    def natural(self, parameters: Gamma) -> Array:
        (a, b), xp = parameters, namespace(*parameters)
        return xp.concatenate([xp.zeros_like(a[..., :1]), digamma(a) - xp.log(b), -a / b], axis=-1)

    def atoms(self, parameters: Gamma) -> Distribution:
        return LogGamma(*parameters, validate_args=False).to_event(1)

    def describe(self, atoms: Array) -> dict[str, Array]:
        return {"rate": namespace(atoms).exp(atoms).reshape(atoms.shape[:-1] + self.event_shape)}

    def estimate(self, parameters: Gamma) -> dict[str, Array]:
        return self.describe(np.log(parameters.concentration / parameters.rate))

    def shift(self, parameters: Gamma, step: Gamma) -> Gamma:
        (a, b), xp = parameters, namespace(*step)
        sharpen = xp.exp(step.concentration / 2)
        return Gamma(a * sharpen, b * sharpen * xp.exp(step.rate / xp.sqrt(a + 1)))

    def _drawn_rates(
        self, parameters: Gamma, probs: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        labels = probs.argmax(axis=0)
        return rng.gamma(parameters.concentration[labels]) / parameters.rate[labels]
