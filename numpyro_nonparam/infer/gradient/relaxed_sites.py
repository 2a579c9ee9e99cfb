# SPDX-License-Identifier: Apache-2.0
"""
Latent relaxed Bernoulli sites that belong to no process.

Their factor is a relaxed Bernoulli at the model's own temperature, so the ELBO is right at any
temperature. A cold site gives no gradient to fit by, so the fit that starts SVI warms it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from numpyro_nonparam.distributions import LogitRelaxedBernoulli, RelaxedBernoulli
from numpyro_nonparam.infer.factors import Fitted, normal_parameters
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Site, rows_of, unwrap
from numpyro_nonparam.ops.arrays import Array

_WARM = 0.5
# The scale of the normal that is nearest to the standard logistic.
_LOGISTIC_SCALE = 1.75


def is_relaxed(site: Site) -> bool:
    fn = unwrap(site["fn"]) if site["type"] == "sample" else None
    if isinstance(fn, dist.RelaxedBernoulliLogits):
        raise ValueError(
            f"{site['name']!r} is NumPyro's RelaxedBernoulli, whose density is wrong at the "
            "rounded "
            "draws of low temperatures. Use `numpyro_nonparam.RelaxedBernoulli`, which takes the "
            "same arguments."
        )
    return isinstance(fn, RelaxedBernoulli | LogitRelaxedBernoulli)


def warm_value(site: Site, noisy_logits: Array) -> tuple[Array, Array]:
    """The site's value, and the log prior density of the logistic variable behind it."""
    fn = unwrap(site["fn"])
    value = noisy_logits / jnp.maximum(fn.temperature, _WARM)
    log_probs = dist.Logistic(fn.logits, validate_args=False).log_prob(noisy_logits).ravel()
    weights = rows_of(site | {"value": value})[1]
    return jax.nn.sigmoid(value) if isinstance(fn, RelaxedBernoulli) else value, log_probs @ weights


def refuse_cold(structure: Structure, names: list[str]) -> None:
    """For StickVI, whose result would be that of the warmed model."""
    found = structure.constant(
        lambda run: {n: unwrap(run.sites[n]["fn"]).temperature for n in names}
    )
    for name, temperature in found.items():
        if np.min(temperature) < _WARM:
            raise ValueError(
                f"StickVI cannot fit {name!r} at a temperature under {_WARM}. Use SVI with "
                "AutoStickGuide, or an IBP for binary features."
            )


def factor(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    (loc, scale), fn = normal_parameters(fitted), unwrap(prior)
    logits = _LOGISTIC_SCALE * loc / scale
    return type(fn)(fn.temperature, logits=logits, validate_args=False).to_event(prior.event_dim)
