# SPDX-License-Identifier: Apache-2.0
"""The autoguide for what only latent features need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from numpyro_nonparam.engine.features.encoder import encode, fit_encoder
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.features import factors as feature_factors
from numpyro_nonparam.infer.features.sites import FeatureSites, observed_cells
from numpyro_nonparam.infer.guide import AutoStickGuide
from numpyro_nonparam.infer.plan import Fit, Plan
from numpyro_nonparam.infer.proposal import Proposal
from numpyro_nonparam.infer.tracing import Site
from numpyro_nonparam.ops.arrays import Array, namespace

_PARTS = ("units", "hidden", "output")


class AutoIBPGuide(AutoStickGuide):
    """
    An :class:`AutoStickGuide` with a choice of how the rows' features are drawn.

    :param model: a NumPyro model with an :class:`~numpyro_nonparam.IBP`.
    :param temperature: of the relaxed draws. Lower has less bias and more variance.
    :param straight_through: whether to round the draws to 0 or 1 and relax only their gradient. The
        model then sees nothing but binary vectors, and the loss is a true bound.
    :param encoder: whether a small network gives each row's log odds from its observed values. No
        parameter then belongs to one row, so the model may be passed a minibatch at a time. The
        network starts from a regression on the features that the initial fit found.
    :param options: as for :class:`AutoStickGuide`.

    >>> import jax, numpyro
    >>> from numpyro.infer import SVI, Trace_ELBO
    >>> from numpyro_nonparam import Posterior, models
    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal((rng.random((200, 2)) < 0.4) @ rng.normal(size=(2, 8)), 0.1)
    >>> model = models.latent_features(y)
    >>> guide = AutoIBPGuide(model, straight_through=True, encoder=True)
    >>> svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    >>> params = svi.run(jax.random.key(0), 100, y, progress_bar=False).params
    >>> Posterior.from_svi(guide, params, y)["features"].num_features
    2
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        temperature: float = feature_factors.TEMPERATURE,
        straight_through: bool = False,
        encoder: bool = False,
        **options: Any,
    ) -> None:
        if not 0 < temperature < np.inf:
            raise ValueError(f"`temperature` must be positive and finite; got {temperature}.")
        super().__init__(model, **options)
        self.encoder = encoder
        self._draws = partial(
            feature_factors.draws, temperature=float(temperature), straight_through=straight_through
        )

    def _choose_factors(self, plan: Plan) -> dict[str, Factor]:
        if not plan.features:
            raise ValueError("No latent site of the model has an IBP. Use AutoStickGuide.")
        factors = dict(plan.factors) if self.encoder else super()._choose_factors(plan)
        self._encoded = {}
        for features in plan.features:
            factors[features.z] = factors[features.z]._replace(build=self._draws)
            if self.encoder:
                self._encoded[features.z] = factors.pop(features.z)._replace(axis=None)
                factors |= dict.fromkeys(_names(features), Factor(None))
        return factors

    def _initial_params(self, fit: Fit) -> dict[str, Any]:
        starts = dict(fit.starts)
        for features in self._require_plan().features if self.encoder else ():
            sites = features.structure.data_run(features.observed).sites
            logits = starts[features.z].reshape(features.num_rows, -1)
            network = fit_encoder(*_inputs(features, sites), logits)
            starts |= zip(_names(features), network, strict=True)
        return super()._initial_params(fit._replace(starts=starts))

    def _propose(self, proposal: Proposal, args: Any, kwargs: Any) -> dict[str, Array]:
        if self.encoder:
            # The features come before the data in the model, so a first run picks the minibatch.
            preview = Proposal({}, {}, proposal.given, proposal.plates, proposal.initial)
            with preview:
                self.model(*args, **kwargs)
            proposal.plates, proposal.factors = preview.plates, proposal.factors | self._encoded
            for features in self._require_plan().features:
                network = [proposal.fitted[name] for name in _names(features)]
                logits = encode(*_inputs(features, preview.observed), network)
                logits = logits.reshape(-1, *features.shape[1:])
                proposal.fitted[features.z] = Fitted(logits, 0.0)
        return super()._propose(proposal, args, kwargs)

    def explain(self) -> str:
        lines = [
            f"{site}: an encoder" for site in self._require_plan().factors if site in self._encoded
        ]
        others = super().explain().splitlines()
        return "\n".join(
            [line for line in others if line.partition(": ")[0] not in self._encoded] + lines
        )


def _names(features: FeatureSites) -> list[str]:
    return [f"{features.name}/encoder_{part}" for part in _PARTS]


def _inputs(features: FeatureSites, sites: dict[str, Site]) -> tuple[Array, Array]:
    """The rows' observed values as one table, and which of its cells are not masked."""
    tables = []
    for name in features.observed:
        if name not in sites:
            raise ValueError(
                f"The encoder reads {name!r}, so the guide needs the data. To simulate, pass draws "
                "from `guide.sample_posterior` to `Predictive` as `posterior_samples`."
            )
        axis, value = features.axis(sites[name], features.plate), sites[name]["value"]
        if axis is not None or name in features.structure.readers(features.z):
            pair = (value, observed_cells(sites[name]))
            pair = (namespace(array).moveaxis(array, axis or 0, 0) for array in pair)  # type: ignore[assignment]
            tables.append([array.reshape(len(array), -1) for array in pair])
    values, seen = (
        namespace(*parts).concatenate(parts, axis=1) for parts in zip(*tables, strict=True)
    )
    return values, seen
