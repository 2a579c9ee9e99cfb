# SPDX-License-Identifier: Apache-2.0
"""The variational factors of a chain's weights and rows, which always have a closed form."""

from typing import Any

import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.allocations.chain import Chain, Concentrations, Counts
from numpyro_nonparam.allocations.topics import Prior
from numpyro_nonparam.distributions.transition_rows import TransitionRows
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.mixtures.block import is_plain, quadrature
from numpyro_nonparam.infer.mixtures.uses import fingerprint, refuse_changed_units
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.posterior.mixture import in_use


def _rows(fitted: Fitted, prior: Any, process: Any) -> Distribution:
    """
    The model's own rows, updated by the moves. They follow the sampled weights, so moves that were
    never made keep their prior.
    """
    return TransitionRows(prior.concentration + factors.counts(fitted), validate_args=False)


class Transitions:
    """
    :ivar learned: the site of each concentration that is sampled.
    :ivar latents: those sites, and those of the weights and the rows.
    """

    def __init__(self, sites: ChainSites) -> None:
        self.sites, structure = sites, sites.structure
        latents = structure.shapes.keys() & structure.samples.keys()
        by_value = {id(structure.run.sites[site]["value"]): site for site in latents}
        self.learned = {
            key: by_value[id(value)]
            for key, value in sites.process.concentrations._asdict().items()
            if id(value) in by_value
        }
        self.latents = [sites.sticks, sites.rows, *self.learned.values()]
        self._refuse_shared()
        self.factors = {sites.sticks: Factor(factors.sticks), sites.rows: Factor(_rows)}
        self.factors |= dict.fromkeys(self.learned.values(), Factor(factors.normal))
        self.sizes, self.listed, self.units = (
            f"{sites.name}/{key}" for key in ("sizes", "listed", "units")
        )
        self.factors |= dict.fromkeys((self.sizes, self.listed, self.units), Factor(None))

    def _refuse_shared(self) -> None:
        sites, structure, own = self.sites, self.sites.structure, set(self.learned.values())
        top = {self.learned.get("concentration")}
        allowed = {sites.sticks: top, sites.rows: own - top | {sites.sticks}}
        for site in self.latents:
            is_foreign = structure.parents[site] - {site} - allowed.get(site, set())
            is_read = site in own and structure.readers(site) - allowed.keys()
            if (
                is_foreign
                or is_read
                or len(own) < len(self.learned)
                or not is_plain(structure, site)
            ):
                sites.refuse(
                    "A concentration or the stickiness is tied to other sites (CRPGibbs and NUTS "
                    "allow for that)"
                )

    def _prior(self, key: str) -> Distribution:
        return self.sites.structure.constant(lambda run: run.sites[self.learned[key]]["fn"])

    def _fixed(self, learned: dict[str, Any]) -> Concentrations:
        values = self.sites.structure.constant(
            lambda run: run.processes[self.sites.name].concentrations._replace(**learned)
        )
        return Concentrations(*map(float, values))

    def chain(self, truncation: int | None) -> Chain:
        """The prior. Its learned concentrations start at their modes."""
        tables = {key: quadrature(self._prior(key)) for key in self.learned}
        grids = {key: Prior(*table) for key, table in tables.items()}
        modes = {key: grid.values[grid.log_mass.argmax()] for key, grid in grids.items()}
        return Chain(self._fixed(modes), grids, truncation)

    def starts(
        self, chain: Chain, counts: Counts, sizes: np.ndarray, listed: np.ndarray, slots: np.ndarray
    ) -> dict[str, np.ndarray]:
        """:param slots: where each state goes, as a matrix of shape ``(states, slots)``."""
        starts = {
            self.sites.sticks: counts.draws @ slots,
            self.sites.rows: slots.T @ counts.moves @ slots,
            self.sizes: sizes @ slots,
            self.listed: listed @ slots,
            self.units: fingerprint(self.sites.process),
        }
        return starts | {site: chain.peak(counts, key)[1:] for key, site in self.learned.items()}

    def posterior(self, fitted: dict[str, Fitted]) -> tuple[np.ndarray, ...]:
        """
        The slots of the regimes, largest first, and then of states too small to list; the regimes'
        sizes; and the mean chances of first states and of moves among those slots. The chances have
        a last state more, which stands for all the others.
        """
        sites = self.sites
        refuse_changed_units(sites.name, fitted[self.units].start, sites.process)
        sizes = fitted[self.sizes].start
        listed = in_use(sizes, fitted[self.listed].start)
        order = np.r_[listed, np.setdiff1d(np.flatnonzero(sizes >= 0.5), listed)]
        medians = {
            key: biject_to(self._prior(key).support)(factors.normal_parameters(fitted[site])[0])
            for key, site in self.learned.items()
        }
        own, chain = self._fixed(medians), Chain(Concentrations(0, 0, 0), truncation=len(sizes))
        draws, moves = (factors.counts(fitted[site]) for site in (sites.sticks, sites.rows))
        weights, rows = chain.means(moves, draws, own)
        weights = np.append(weights[order], np.delete(weights, order).sum())
        rows = np.vstack([rows[order][:, order], own.rows(weights)[-1, :-1] / own.total])
        rest = np.maximum(1 - rows.sum(axis=1, keepdims=True), 0)
        return order, sizes[listed], weights, np.hstack([rows, rest])
