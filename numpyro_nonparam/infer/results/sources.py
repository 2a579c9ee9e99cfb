# SPDX-License-Identifier: Apache-2.0
"""The two kinds of fit behind a posterior: a guide with its parameters, and a sampler's draws."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np

from numpyro_nonparam.infer.factors import Fitted
from numpyro_nonparam.infer.gibbs.features import nearest_slots
from numpyro_nonparam.infer.kinds import kind_of
from numpyro_nonparam.infer.plan import Plan, feature_sites
from numpyro_nonparam.infer.results.identity import Identity, refuse_model
from numpyro_nonparam.infer.results.pointwise import Unrounded, local_site, tabulate
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Call
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.digests import digests
from numpyro_nonparam.posterior.encoding import decode, encode
from numpyro_nonparam.posterior.source import Arguments, Draws, Source


class _OfModel(Source):
    def __init__(self, model: Callable[..., Any], origin: Call | Identity) -> None:
        """:param origin: the call that was fitted, or what a file kept of it."""
        self.model, self.origin = model, origin

    def state(self) -> dict[str, Any]:
        origin = self.origin
        if type(origin) is Call:
            # This refuses a prior that has changed since the fit.
            self.summaries(Arguments(origin.args, origin.kwargs))
            origin = Identity.of(origin._replace(model=self.model))
        return {"model": origin._asdict(), "fit": encode(self._fit())}

    @classmethod
    def restore(cls, state: dict[str, Any], model: Callable[..., Any]) -> Self:
        identity = Identity(**state["model"])
        return cls._from_fit(identity.restore(model), identity, **decode(state["fit"]))

    def _read_for_draws(self, arguments: Arguments) -> Structure:
        structure, origin = Structure(Unrounded(self.model), *arguments), self.origin
        if (site := local_site(structure)) and not (
            type(origin) is Call and _are_same(origin, arguments)
        ):
            raise ValueError(
                f"{site!r} describes the training rows, so only the fit itself has draws of it. "
                "To score these rows, use their summary's `log_density`."
            )
        return structure

    @abstractmethod
    def _fit(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def _from_fit(cls, model: Callable[..., Any], origin: Identity, **fit: Any) -> Self: ...


class Variational(_OfModel):
    """
    :param fitted: the values of each factor.
    :param local: the sites whose factors describe the training rows' own features. Other rows have
        theirs inferred afresh, so a file leaves these out.
    """

    method, title = "variational", "Variational posterior"
    make_guide: ClassVar[Any]
    """The guide of a loaded posterior. Its module imports this one, so it sets this."""
    params: dict[str, Any]

    def __init__(
        self,
        guide: Any,
        params: dict[str, Any],
        fitted: dict[str, Fitted],
        local: list[str],
        origin: Call | Identity,
    ) -> None:
        super().__init__(guide.model, origin)
        self.guide, self.params, self.local = guide, params, local
        self.fitted = {
            site: Fitted(*(array[:0] for array in own)) if site in local else own
            for site, own in fitted.items()
        }

    def summaries(self, arguments: Arguments) -> dict[str, Any]:
        plan = Plan(self.model, *arguments)
        if self.guide._plan is None:
            self.guide._adopt(plan)
        if type(self.origin) is Identity:
            rows = {features.z for features in plan.features}
            for site in sorted(plan.factors.keys() - self.fitted.keys() - rows):
                refuse_model(f"the file has no values for {site!r}")
        return plan.summaries(self.fitted, self.params)

    def draws(
        self, arguments: Arguments, summaries: dict[str, Any], rng_key: Any, num_samples: int
    ) -> Draws:
        structure, params = self._read_for_draws(arguments), dict(self.params)
        local = [features.z for features in feature_sites(structure)]
        for site in local:
            params |= dict.fromkeys(self.guide._names(site), np.zeros(structure.shapes[site].shape))
        own = {name: params[name] for name in structure.shapes.keys() - structure.samples.keys()}

        def draw(key: Any) -> dict[str, Any]:
            with self.guide._drawing(key, params):
                values = self.guide(*arguments.args, **arguments.kwargs)
            return {name: value for name, value in values.items() if name not in local}

        draws = programs.repeat(draw, rng_key, (num_samples,))
        samples = jax.tree.map(lambda a: np.asarray(a)[None], draws)
        return tabulate(structure, samples, own, summaries, {}, {})

    def _fit(self) -> dict[str, Any]:
        params = dict(self.params)
        for site, own in self.fitted.items():
            params |= zip(self.guide._names(site), own, strict=True)
        sites = list(self.fitted)
        return {"params": params, "sites": sites, "local": self.local, "prefix": self.guide.prefix}

    @classmethod
    def _from_fit(cls, model: Callable[..., Any], origin: Identity, **fit: Any) -> Self:
        guide, params = cls.make_guide(model, prefix=fit["prefix"]), fit["params"]
        if origin.densities is not None:
            # With a plan, the guide can simulate before it has seen any rows.
            with contextlib.suppress(ValueError):
                guide._adopt(Plan(*origin.call(model)[:3]))
        fitted = {site: Fitted(*(params[n] for n in guide._names(site))) for site in fit["sites"]}
        return cls(guide, params, fitted, fit["local"], origin)


class Sampled(_OfModel):
    """
    :param samples: the draws of the latent sites and the counts, and ``stats`` the sampler's own
        figures, by chain.
    :param condense: gives, by process, the arrays that its summaries are made from.
    """

    method, title = "sampled", "Sampled posterior"

    def __init__(
        self,
        model: Callable[..., Any],
        samples: dict[str, np.ndarray],
        stats: dict[str, np.ndarray],
        condense: Callable[[], dict[str, Any]],
        origin: Call | Identity,
    ) -> None:
        super().__init__(model, origin)
        self.samples, self.stats, self._condense = samples, stats, condense

    @cached_property
    def condensed(self) -> dict[str, Any]:
        return self._condense()

    def summaries(self, arguments: Arguments) -> dict[str, Any]:
        structure = Structure(self.model, *arguments)
        for name in sorted(self.condensed.keys() - structure.run.processes.keys()):
            refuse_model(f"it lacks the process {name!r}")
        return {
            name: kind_of(structure, name).from_draws(structure, name, arrays)
            for name, arrays in self.condensed.items()
        }

    def draws(
        self, arguments: Arguments, summaries: dict[str, Any], rng_key: Any, num_samples: int
    ) -> Draws:
        structure = self._read_for_draws(arguments)
        slots = {
            features.name: nearest_slots(features, self.samples, summaries[features.name].loadings)
            for features in feature_sites(structure)
        }
        return tabulate(structure, self.samples, {}, summaries, slots, self.stats)

    def _fit(self) -> dict[str, Any]:
        return {"samples": self.samples, "stats": self.stats, "condensed": self.condensed}

    @classmethod
    def _from_fit(cls, model: Callable[..., Any], origin: Identity, **fit: Any) -> Self:
        return cls(model, fit["samples"], fit["stats"], lambda: fit["condensed"], origin)


def _are_same(call: Call, arguments: Arguments) -> bool:
    is_fitted = call.args is arguments.args and call.kwargs is arguments.kwargs
    return is_fitted or digests(call.args, call.kwargs) == digests(*arguments)
