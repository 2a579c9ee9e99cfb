# SPDX-License-Identifier: Apache-2.0
"""The autoguide."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.autoguide import AutoGuide

from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.infer.block import Settings
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.plan import Fit, Plan, seeded
from numpyro_nonparam.infer.proposal import Proposal
from numpyro_nonparam.infer.results.sources import Variational
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import AllRows, placeholder
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.posterior.source import Arguments

_QUANTILE_DRAWS = 2000


class AutoStickGuide(AutoGuide):
    """
    A guide for models with nonparametric processes, for stock :class:`~numpyro.infer.SVI`.

    Gradient steps cannot add or remove a cluster. So whenever SVI asks for initial parameters, the
    guide first fits the model to that data as :class:`StickVI` would, and starts from the result.
    Its parameters are in units of the posterior's width, so no learning rate has to suit the
    data's units. They hold the whole fit: one guide may be fitted to several data sets in turn.

    Conjugate components and sticks get their exact conjugate factors. Every other latent site gets
    independent normals in unconstrained space.

    :param model: a NumPyro model.
    :param prefix: part of the name of each ``param`` site.
    :param other_guide: a stock autoguide class, such as ``AutoMultivariateNormal``, or a function
        from a model to a guide, for the latent sites that belong to no process.
    :param create_plates: as for any autoguide. The model's own subsampling plates need none.

    >>> from numpyro.infer import SVI, Trace_ELBO
    >>> from numpyro_nonparam import models
    >>> y = np.random.default_rng(0).normal(np.repeat([-5.0, 5.0], 50))
    >>> model = models.mixture(y)
    >>> guide = AutoStickGuide(model)
    >>> svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    >>> params = svi.run(jax.random.key(0), 100, y, progress_bar=False).params
    >>> Posterior.from_svi(guide, params, y)["mix"].num_clusters
    2
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        prefix: str = "auto",
        other_guide: Callable[[Any], Any] | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, prefix=prefix, create_plates=create_plates)
        self._make_other, self._other = other_guide, None
        self._plan: Plan | None = None
        self._fit: Fit | None = None

    def _adopt(self, plan: Plan, fit: Fit | None = None) -> None:
        self._plan, self._fit = plan, fit
        self.prototype_trace = plan.structure.run.sites
        self._factors = self._choose_factors(plan)
        if self._make_other is not None:
            processes = tuple(f"{name}/" for name in plan.structure.run.processes)
            self._others = [
                name
                for name, factor in self._factors.items()
                if factor.axis is not None and not (factor.process or name.startswith(processes))
            ]
            self._factors = {k: v for k, v in self._factors.items() if k not in self._others}

    def _choose_factors(self, plan: Plan) -> dict[str, Factor]:
        if plan.features and plan.structure.call.is_batch:
            raise ValueError(
                f"{plan.features[0].z!r} has a value for each row, so the guide needs all the "
                "rows. Pass them, and select the minibatch in the model with `numpyro.subsample`, "
                "or use `AutoIBPGuide(model, encoder=True)`."
            )
        return dict(plan.factors)

    def _names(self, site: str) -> Fitted:
        return Fitted(f"{site}_{self.prefix}_start", f"{site}_{self.prefix}_step")

    def _initial_params(self, fit: Fit) -> dict[str, Any]:
        return fit.params | self._resting({site: fit.starts[site] for site in self._factors})

    def _resting(self, starts: dict[str, np.ndarray]) -> dict[str, Any]:
        """The parameters of factors that are at their starts."""
        return {
            name: value
            for site, start in starts.items()
            for name, value in zip(self._names(site), (start, np.zeros_like(start)), strict=True)
        }

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        fresh = self._plan is None
        if fresh:
            with jax.core.eval_context():
                self._adopt(Plan(self.model, args, kwargs, streams=False))
        initial: dict[str, Any] = {}

        # NumPyro calls this only for a parameter that has no value yet. So every new run of SVI
        # fits its own data, and nothing else does.
        def initialize(name: str, rng_key: Array) -> Array:
            if not initial:
                with jax.core.eval_context():
                    plan = self._plan if fresh else Plan(self.model, args, kwargs, streams=False)
                    assert plan is not None
                    fit = plan.fit(Settings(seeded(rng_key), Stopping(), may_grow=False))
                self._adopt(plan, fit)
                initial.update(self._initial_params(fit))
            return initial[name]

        fitted = {}
        for site in list(self._factors):
            start, step = (numpyro.param(n, partial(initialize, n)) for n in self._names(site))
            if isinstance(start, jax.core.Tracer):
                start = jax.lax.stop_gradient(start)
            fitted[site] = Fitted(start, step)

        given: dict[str, Array] = {}
        with handlers.trace() as earlier:
            if self.create_plates is not None:
                self.create_plates(*args, **kwargs)
            if self._make_other is not None and self._others:
                given = self._other_guide()(*args, **kwargs)
        plates = {name: site for name, site in earlier.items() if site["type"] == "plate"}
        return self._propose(Proposal(self._factors, fitted, given, plates, initial), args, kwargs)

    def _propose(self, proposal: Proposal, args: Any, kwargs: Any) -> dict[str, Array]:
        with proposal as drawn:
            self.model(*args, **kwargs)
        return proposal.given | drawn

    def _other_guide(self) -> Any:
        if self._other is None:
            assert self._make_other is not None and self._plan is not None
            structure = self._plan.structure
            own = {
                name: placeholder(structure.samples[name])
                for name in self._plan.factors
                if name in structure.shapes and name not in self._others
            }
            hidden = [
                name
                for name, site in structure.run.sites.items()
                if name in own or site["type"] == "deterministic"
            ]
            model = handlers.block(handlers.substitute(self.model, own), hide=hidden)
            self._other = self._make_other(model)
        return self._other

    def _require_plan(self) -> Plan:
        if self._plan is None:
            raise RuntimeError("The guide has not seen any data yet. Run SVI with it first.")
        return self._plan

    def explain(self) -> str:
        """Which way each latent site is fitted, and why."""
        lines = []
        for block in self._require_plan().blocks:
            for site, factor in block.factors.items():
                if factor.build is not None:
                    lines.append(
                        f"{site}: {block.method if site in self._factors else 'other_guide'}"
                    )
        return "\n".join(lines)

    def posterior(self, params: dict[str, Any], /, *args: Any, **kwargs: Any) -> Posterior:
        """The same as :meth:`Posterior.from_svi`."""
        plan = Plan(self.model, args, kwargs)
        if self._plan is None:
            self._adopt(plan)
        elif _completes(plan.structure, self._plan.structure):
            params = params | self._missed(params, plan)
        return self._posterior(params, plan)

    def _missed(self, params: dict[str, Any], plan: Plan) -> dict[str, Any]:
        """
        The search saw one batch, and SVI adds no clusters. So each block is searched again on these
        rows, and its parameters are replaced if that finds more.
        """
        found: dict[str, Any] = {}
        structure = plan.structure
        trained = structure.shapes.keys() - structure.samples.keys()
        for block in plan.blocks:
            lists = {site: self._names(site).start for site in block.factors if "/listed" in site}
            is_own = block.factors.keys() <= self._factors.keys()
            if lists and is_own and not any(structure.parents[s] & trained for s in block.sites):
                starts = block.fit(Settings(seeded(jax.random.key(0)), Stopping(), False)).starts
                if any((starts[s] > 0).sum() > (params[n] > 0).sum() for s, n in lists.items()):
                    found |= self._resting({site: starts[site] for site in block.factors})
        return found

    def _posterior(self, params: dict[str, Any], plan: Plan) -> Posterior:
        missing = [
            name for site in self._factors for name in self._names(site) if name not in params
        ]
        if missing:
            raise ValueError(f"`params` lacks {missing[0]!r}, so it is not from this guide.")
        fitted = {site: Fitted(*(params[n] for n in self._names(site))) for site in self._factors}
        if self._other is not None:
            fitted |= self._other_marginals(params)
        call, local = plan.structure.call, [features.z for features in plan.features]
        return Posterior(
            Variational(self, params, fitted, local, call),
            plan.summaries(fitted, params),
            Arguments(call.args, call.kwargs),
            converged=self._fit is None or self._fit.converged,
            losses=None if self._fit is None else self._fit.losses,
        )

    def _other_marginals(self, params: dict[str, Any]) -> dict[str, Fitted]:
        """Normal stand-ins for the other guide's marginals, which is all that summaries use."""
        draws = self.sample_posterior(jax.random.key(0), params, sample_shape=(200,))
        supports = self._require_plan().structure.constant(
            lambda run: {name: run.sites[name]["fn"].support for name in self._others}
        )
        marginals = {}
        for name, support in supports.items():
            values = np.asarray(biject_to(support).inv(draws[name]))
            start = np.stack([values.mean(axis=0), values.std(axis=0)])
            marginals[name] = Fitted(start, np.zeros_like(start))
        return marginals

    def sample_posterior(
        self,
        rng_key: Array,
        params: dict[str, Any],
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draw the latent and deterministic sites. Without arguments, the fitted ones are used."""
        if not (args or kwargs):
            _, args, kwargs, _ = self._require_plan().structure.call

        def draw(key: Array) -> dict[str, Array]:
            with self._drawing(key, params):
                values = self(*args, **kwargs)
                model = handlers.substitute(self.model, values)
                sites = handlers.trace(model).get_trace(*args, **kwargs)
            return values | {
                k: s["value"] for k, s in sites.items() if s["type"] == "deterministic"
            }

        return programs.repeat(draw, rng_key, sample_shape)

    @contextmanager
    def _drawing(self, key: Array, params: dict[str, Any]) -> Iterator[None]:
        """Within this, the guide draws for all the rows, unseen by the caller's handlers."""
        is_batch = self._plan is not None and self._plan.structure.call.is_batch
        seed, substitute = handlers.seed(rng_seed=key), handlers.substitute(data=params)
        with handlers.block(), seed, AllRows(is_batch), substitute:
            yield

    def quantiles(self, params: dict[str, Any], quantiles: Any) -> dict[str, Array]:
        """Marginal quantiles of each site, estimated from 2,000 draws."""
        draws = self.sample_posterior(jax.random.key(0), params, sample_shape=(_QUANTILE_DRAWS,))
        return {name: np.quantile(value, quantiles, axis=0) for name, value in draws.items()}

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """The marginal median of each site, estimated from 2,000 draws."""
        return self.quantiles(params, 0.5)


def _completes(whole: Structure, batch: Structure) -> bool:
    """Whether one call has all the rows that the other's minibatch stood for."""
    sizes = [
        {name: site["args"][0] for name, site in own.run.sites.items() if site["type"] == "plate"}
        for own in (whole, batch)
    ]
    return batch.call.is_batch and not whole.call.is_batch and sizes[0] == sizes[1]


Variational.make_guide = AutoStickGuide
