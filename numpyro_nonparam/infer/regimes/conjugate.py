# SPDX-License-Identifier: Apache-2.0
"""The block for a chain of a conjugate family that nothing else in the model touches."""

from typing import Any

import jax
import numpy as np

from numpyro_nonparam.engine.regimes.search import MOST_REGIMES, fit_chain
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.regimes.scores import ConjugateScores
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.infer.regimes.transitions import Transitions
from numpyro_nonparam.infer.structure import Structure


class ConjugateChain(Block):
    """Closed-form passes and moves. Use :meth:`obstacle` first, to see that they are valid."""

    method = "closed form"

    def __init__(self, structure: Structure, name: str) -> None:
        self.own = own = ChainSites(structure, name)
        self.transitions = Transitions(own)
        self.factors = self.transitions.factors | {own.atoms: Factor(factors.atoms, name)}
        self.factors |= dict.fromkeys(own.hyper.values(), Factor(factors.point))
        self.sites = {*self.transitions.latents, own.atoms, *own.hyper.values(), *own.uses}

    def obstacle(self) -> str | None:
        return self.own.obstacle()

    def fit(self, settings: Settings) -> BlockFit:
        own = self.own
        own.refuse_empty()
        size, cap = own.process.num_components, own.process.truncation
        chain = self.transitions.chain(None if settings.may_grow and cap is None else size)
        limit = MOST_REGIMES if cap is None else max(cap + 2, 16)
        state, progress, listed, needed = fit_chain(
            settings.rng, own.steps, chain, settings.stopping, limit=limit
        )
        if chain.truncation is None:
            if state.size >= MOST_REGIMES:
                report_full(own.name, MOST_REGIMES, MOST_REGIMES, None)
            size = size if state.size < size else roomy_size(state.size)
        elif needed > size - (cap is None):
            report_full(own.name, cap, size, needed)

        slots = np.eye(size)[np.argsort(np.argsort(-state.counts.draws, kind="stable"))]
        starts = self.transitions.starts(chain, state.counts, state.statistics[:, 0], listed, slots)
        starts |= {site: state.hyper[key] for key, site in own.hyper.items()}
        posteriors = own.family.update(own.family.prior(state.hyper), slots.T @ state.statistics)
        starts[own.atoms] = factors.pack(posteriors)
        return BlockFit(
            starts, progress, {own.name: size} if size != own.process.num_components else {}
        )

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        own, family = self.own, self.own.family
        order, *chain = self.transitions.posterior(fitted)
        prior = family.prior({key: fitted[site].start for key, site in own.hyper.items()})
        posteriors = factors.posteriors(fitted[own.atoms], family, prior)
        parameters = jax.tree.map(lambda a, b: np.concatenate([a[order], [b]]), posteriors, prior)
        return {own.name: ConjugateScores(own, parameters, *chain).regimes()}
