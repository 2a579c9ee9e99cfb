# SPDX-License-Identifier: Apache-2.0
"""A reparameteriser that moves a site to logit space."""

from typing import Any

import numpyro
from numpyro.distributions import Distribution
from numpyro.infer.reparam import Reparam


class LogitReparam(Reparam):
    """
    Replace a latent site by a site ``<name>_logits`` on the real line, and a deterministic site
    under the old name. Apply it to the model and to a hand-written guide alike.

    It takes :class:`GEM` and the other :class:`StickWeights`, whose new site holds
    :class:`LogitBeta` sticks, and :class:`RelaxedBernoulli` and its straight-through form, whose
    new site is a :class:`LogitRelaxedBernoulli`. Any other distribution can join them by defining
    ``logit_form()`` and ``from_logits(logits)``.

    >>> from numpyro import handlers
    >>> from numpyro_nonparam.distributions import GEM
    >>> def model():
    ...     numpyro.sample("weights", GEM(0.01, 50))
    >>> model = handlers.reparam(model, config=LogitReparam.config)
    >>> list(handlers.trace(handlers.seed(model, 0)).get_trace())
    ['weights_logits', 'weights']
    """

    @classmethod
    def config(cls, site: dict[str, Any]) -> "LogitReparam | None":
        """A ``config`` for :class:`numpyro.handlers.reparam` that moves every site it can."""
        if site["value"] is not None or not isinstance(site["fn"], Distribution):
            return None
        reparam = cls()
        return reparam if hasattr(reparam._unwrap(site["fn"])[0], "from_logits") else None

    def __call__(self, name: str, fn: Distribution, obs: Any) -> tuple[None, Any]:
        if obs is not None:
            raise ValueError(f"LogitReparam moves only latent sites, and {name!r} has a value.")
        base, batch_shape, event_dim = self._unwrap(fn)
        if not hasattr(base, "from_logits"):
            raise TypeError(
                f"Site {name!r} holds a {type(base).__name__}, which has no logit form. "
                "LogitReparam takes GEM, SymmetricDirichlet, GeneralizedDirichlet and the relaxed "
                "Bernoullis of `numpyro_nonparam.distributions`."
            )
        logit_form = self._wrap(base.logit_form(), batch_shape, event_dim)
        return None, base.from_logits(numpyro.sample(f"{name}_logits", logit_form))
