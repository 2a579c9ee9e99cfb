# SPDX-License-Identifier: Apache-2.0
"""Checks on the arguments that several processes take."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.distributions.tfp import as_numpyro


def check_number(name: str, value: Any, requirement: str, holds: Callable[[float], bool]) -> None:
    if np.ndim(value) or not (isinstance(value, jax.core.Tracer) or holds(float(value))):
        raise ValueError(f"`{name}` must be one number, {requirement}; got {value}.")


def positive_prior(prior: Any, name: str = "concentration") -> Distribution:
    prior = as_numpyro(prior)
    if prior.shape() or prior.support is constraints.real or prior.support.is_discrete:
        raise ValueError(
            f"The prior of `{name}` must be over one positive real number, such as "
            f"`dist.Gamma(1.0, 1.0)`; got {type(prior).__name__} with shape {prior.shape()}."
        )
    return prior
