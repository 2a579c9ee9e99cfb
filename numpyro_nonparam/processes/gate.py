# SPDX-License-Identifier: Apache-2.0
"""Sticks that depend on covariates."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr

from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.sticks import break_sticks

# Each link's log CDF, and the factor that gives it about the logistic's slope.
_LINKS: dict[str, tuple[Any, float]] = {
    "logit": (jax.nn.log_sigmoid, 1.0),
    "probit": (log_ndtr, 1 / 1.7),
}


class Gate:
    r"""
    Makes a mixture's weights depend on covariates, for density regression. Pass it to
    :class:`DPMixture` as ``gate``. The stick fractions become

    .. math:: v_k(x) = F(a_k + b_k \cdot x), \qquad a_k, b_{kj} \sim N(0, s^2),

    with :math:`x` in standard units. So each component in turn claims one side of a soft plane.

    :param x: the training covariates, which fix only their units.
    :param link: :math:`F`: ``"logit"`` or ``"probit"``.
    :param scale: :math:`s`, on the logit's scale. Larger values allow sharper borders.
    """

    def __init__(
        self, x: Any, link: Literal["logit", "probit"] = "logit", scale: float = 20.0
    ) -> None:
        if link not in _LINKS or not scale > 0:
            raise ValueError(
                '`link` must be "logit" or "probit", and `scale` positive; '
                f"got {link!r} and {scale}."
            )
        self.inputs, self.link, self.scale = Inputs.measure(x), link, scale

    def prior(self, size: int) -> dist.Distribution:
        """Of the intercept and slopes of each of ``size - 1`` sticks."""
        zeros = np.zeros((size - 1, 1 + self.inputs.size))
        return dist.Normal(zeros, self.scale * _LINKS[self.link][1], validate_args=False).to_event(
            2
        )

    def log_weights(self, coefficients: Array, x: Array) -> Array:
        """For checked covariates: ``(rows, size)``."""
        log_cdf = _LINKS[self.link][0]
        scores = jnp.matmul(self.inputs.design(x), coefficients.T, precision="highest")
        return break_sticks(log_cdf(scores), log_cdf(-scores))
