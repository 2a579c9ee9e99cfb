# SPDX-License-Identifier: Apache-2.0
"""The block for a mixture of a conjugate family that nothing else in the model touches."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows, blaming_outliers
from numpyro_nonparam.engine.mixtures.search import MOST_COMPONENTS, fit_mixture
from numpyro_nonparam.engine.mixtures.sources import PooledRows, StreamedRows
from numpyro_nonparam.families.grouped import encode_groups
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Mode, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.mixtures.observed import (
    observed,
    refuse_subsampled_groups,
    uses_with_data,
)
from numpyro_nonparam.infer.mixtures.past import Past, prior_natural, signature
from numpyro_nonparam.infer.mixtures.uses import Use, fingerprint, refuse_changed_units
from numpyro_nonparam.infer.quadrature import quadrature
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import masks
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.batches import stacked
from numpyro_nonparam.posterior.conjugate_rows import ConjugateRows
from numpyro_nonparam.posterior.mixture import MixtureSummary, in_use


def is_plain(structure: Structure, site: str) -> bool:
    """Whether a process's site is latent, with the density that the process gave it."""
    if site not in structure.shapes:
        return False
    message = structure.samples[site]
    return message["scale"] is None and not masks(message["fn"])


class ConjugateMixture(Block):
    """Closed-form passes and moves. Use :meth:`obstacle` first, to see that they are valid."""

    method = "closed form"

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name = structure, name
        self.process = process = structure.run.processes[name]
        self.sticks, self.atoms = f"{name}/sticks", f"{name}/atoms"
        self.factors = {
            self.sticks: Factor(factors.sticks),
            self.atoms: Factor(factors.atoms, name),
        }
        self.hyper = {}
        if process.family is not None:
            self.hyper = {key: f"{name}/{key}" for key in process.family.initial_hyper()}
        self.factors |= dict.fromkeys(self.hyper.values(), Factor(factors.point))
        values = {id(structure.run.sites[site]["value"]): site for site in structure.shapes}
        self.concentration: Any = values.get(id(process.concentration))
        if self.concentration in structure.samples:
            self.factors[self.concentration] = Factor(factors.normal)
        self.latents = list(self.factors)
        self.sites = {*self.latents, *structure.uses[name]}
        kept = "listed", "units", "statistics", "constant"
        self.factors |= {f"{name}/{key}": Factor(None) for key in kept}
        uses = [Use(structure.samples[site]) for site in structure.uses[name]]
        modes: set[Mode] = {"checkpoint", "update"}
        if not any(use.grouped for use in uses):  # a group could span pieces, or processes
            modes |= {"processes", "batches"} if len(uses) == 1 else {"processes"}
        self.modes = frozenset(modes)

    def obstacle(self) -> str | None:
        """Why the closed form would fit some other model than this one, if it would."""
        structure, uses = self.structure, self.structure.uses[self.name]
        if self.process.family is None:
            return "its component is not a conjugate family"
        if self.process.gate is not None:
            return "its weights depend on covariates"
        refuse_subsampled_groups(structure, self.name)
        for site in uses:
            use = Use(structure.samples[site])
            if use.wrappers and (use.censored is None or not self.process.family.censors):
                return f"{site!r} is censored or transformed"
        allowed = {site: {self.atoms} for site in uses}
        allowed |= {site: {site} for site in self.latents}
        allowed[self.atoms] = {self.atoms, *self.hyper.values()}
        allowed[self.sticks] = {self.sticks} | ({self.concentration} & self.factors.keys())
        for site in self.latents:
            if not is_plain(structure, site):
                return f"{site!r} is conditioned, masked, scaled or reparameterised"
            if others := structure.readers(site) - self.sites:
                return f"{min(others)!r} depends on {site!r}"
        for site, parents in allowed.items():
            if foreign := structure.parents[site] - parents:
                return f"{site!r} depends on the latent {min(foreign)!r}"
        return None

    @cached_property
    def _family(self) -> Any:
        return self.structure.family(self.name)

    @cached_property
    def _rows(self) -> Rows:
        uses, family = uses_with_data(self.structure, self.name), self._family
        if tables := uses[0].batches():
            return StreamedRows(family, tables, uses[0].weights())
        encoded = []
        for use in uses:
            given = use.mixture.covariates if use.censored is None else use.censored
            encoded.append(
                family.encode(use.values(), None if given is None else np.asarray(given, float))
            )
        x = stacked(encoded, axis=1)
        if any(use.grouped for use in uses):
            kept = stacked(
                [
                    np.asarray(u.grouped.kept, float) if u.grouped else np.ones(e.shape[1])
                    for u, e in zip(uses, encoded, strict=True)
                ]
            )
            family, x = encode_groups(family, x, observed(self.structure, self.name).groups, kept)
        return Rows(family, x, stacked([use.weights() for use in uses]))

    def _weights_prior(self, concentration: float | None = None) -> Sticks:
        def get(run: Any) -> Any:
            process = run.processes[self.name]
            return (
                process.concentration if concentration is None else concentration,
                process.discount,
            )

        value, discount = map(float, self.structure.constant(get))
        size, symmetric = self.process.num_components, self.process.symmetric
        return Sticks(np.array([value]), np.zeros(1), discount, size, symmetric)

    def _concentration_prior(self) -> Distribution:
        return self.structure.constant(lambda run: run.sites[self.concentration]["fn"])

    def _fitted_rows(self, settings: Settings) -> Rows:
        """The rows that count, on every process."""
        rows = copy.copy(self._rows)
        rows.devices = settings.devices
        if not rows.weights.any():
            raise ValueError(f"Every row of {self.name!r} is masked, so there is nothing to fit.")
        if not (isinstance(rows, StreamedRows) or rows.weights.all()):
            rows = rows.take(np.flatnonzero(rows.weights))
        if distributed.count() > 1:
            distributed.agree(fingerprint(self.process), f"prior of {self.name!r}")
            rows = PooledRows(rows)
        is_elsewhere = isinstance(rows, StreamedRows | PooledRows)
        return rows.take(np.arange(len(rows))) if is_elsewhere and len(rows) <= HOST_ROWS else rows

    def _past(self, settings: Settings, rows: Rows) -> Past:
        if not (starts := settings.earlier):
            return Past()
        refuse_changed_units(self.name, starts[f"{self.name}/units"], self.process)
        if starts[f"{self.name}/statistics"].shape[1] != prior_natural(rows.family).size:
            raise ValueError(f"The posterior of {self.name!r} is of another family than the model.")
        past = Past.of(
            starts[f"{self.name}/statistics"],
            {key: starts[site] for key, site in self.hyper.items()},
            float(starts[f"{self.name}/constant"]),
            numbered(starts[self.sticks], starts[f"{self.name}/listed"]),
            settings.memory.get(self.name) if "processes" in self.modes else None,
            rows,
        )
        if past.earlier and len(past.earlier.statistics) > (self.process.truncation or np.inf):
            cap = self.process.truncation
            raise ValueError(f"The posterior has more than the {cap} components of {self.name!r}.")
        return past

    def fit(self, settings: Settings) -> BlockFit:
        size, cap = self.process.num_components, self.process.truncation
        new = self._fitted_rows(settings)
        past = self._past(settings, new)
        rows = past.reopened(new)
        if self.concentration is None:
            sticks = self._weights_prior()
        else:
            grid, concentration, log_prior = quadrature(self._concentration_prior())
            sticks = replace(
                self._weights_prior(1.0), concentration=concentration, log_prior=log_prior
            )
        sticks = replace(sticks, truncation=None if settings.may_grow and cap is None else size)

        limit = MOST_COMPONENTS if cap is None else max(cap + 2, 24)
        prior = np.hstack([sticks.concentration, sticks.log_prior, sticks.discount, cap or 0])
        distributed.agree(prior, f"prior of {self.name!r}")
        identity = prior, sticks.symmetric, signature(self._family), rows.sums, rows.log_base
        place = settings.checkpoint.within("mixture", identity, rows.total_weight)
        with blaming_outliers(self._rows, new.sums, self.name):
            state, progress, listed, needed = fit_mixture(
                settings.rng, rows, sticks, settings.stopping, limit, past.earlier, place
            )
        if sticks.truncation is None:
            if state.size >= MOST_COMPONENTS:
                report_full(self.name, MOST_COMPONENTS, MOST_COMPONENTS, None)
            size = size if state.size < size else roomy_size(state.size)
        elif needed > size - (cap is None or (sticks.symmetric and size > 1)):
            report_full(self.name, cap, size, needed)

        family, ranks = rows.family, past.ranks(state, listed)
        order = sticks.order(state.statistics[:, 0]) if past.earlier else np.arange(state.size)
        statistics, totals = (
            np.pad(array[order], ((0, size - state.size), (0, 0)))
            for array in (state.statistics, state.totals.statistics)
        )
        starts = {site: state.hyper[key] for key, site in self.hyper.items()}
        starts[self.sticks], starts[f"{self.name}/units"] = (
            statistics[:, 0],
            fingerprint(self.process),
        )
        starts[f"{self.name}/listed"] = np.pad(ranks[order], (0, size - state.size))
        # An update needs the rows' statistics, and the part of their bound that it cannot change.
        progress.bounds = [bound + past.constant for bound in progress.bounds]
        starts[f"{self.name}/statistics"] = totals
        starts[f"{self.name}/constant"] = np.array(past.constant + rows.log_base + state.entropy)
        starts[self.atoms] = factors.pack(family.update(family.prior(state.hyper), statistics))
        if self.concentration is not None:
            chances = sticks.posterior(statistics[: state.size, 0])[0]
            mean = chances @ grid
            variance = chances @ (grid - mean) ** 2 + (grid[1] - grid[0]) ** 2 / 12
            starts[self.concentration] = np.array([mean, np.sqrt(variance)])
        grown = {self.name: size} if size != self.process.num_components else {}
        reopens = rows.on_host and "processes" in self.modes  # groups are not reopened
        memory = {self.name: past.following(state, rows).select(order)} if reopens else {}
        return BlockFit(starts, progress, grown, memory=memory)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        refuse_changed_units(self.name, fitted[f"{self.name}/units"].start, self.process)
        concentration, family, counts = None, self._family, factors.counts(fitted[self.sticks])
        if self.concentration is not None:
            median = factors.normal_parameters(fitted[self.concentration])[0]
            concentration = float(biject_to(self._concentration_prior().support)(median))
        sticks = self._weights_prior(concentration)
        prior = family.prior({key: fitted[site].start for key, site in self.hyper.items()})
        posteriors = factors.posteriors(fitted[self.atoms], family, prior)
        order, weights = (
            numbered(counts, fitted[f"{self.name}/listed"].start),
            sticks.mean_weights(counts),
        )
        parameters = jax.tree.map(lambda a, b: np.concatenate([a[order], [b]]), posteriors, prior)
        spare = np.delete(weights, order).sum() + 1e-30
        scores = ConjugateRows(
            family,
            self._rows,
            parameters,
            np.append(weights[order], spare),
            sticks.expectations(counts)[0][order],
        )
        read = partial(observed, self.structure, self.name)
        return {
            self.name: MixtureSummary(weights[order], scores, family, read, None, counts[order])
        }


def numbered(counts: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The clusters by rank, then by size. An update ranks the earlier ones to keep their order."""
    order = in_use(counts, ranks)
    return order[np.argsort(ranks[order], kind="stable")]
