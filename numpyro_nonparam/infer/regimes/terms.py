# SPDX-License-Identifier: Apache-2.0
"""A chain whose components have no closed form, as the gradient block sees it."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.allocations.chain import Chain
from numpyro_nonparam.engine.gradient.slot_start import Guess
from numpyro_nonparam.engine.gradient.slots import Labels
from numpyro_nonparam.engine.regimes.ascent import label
from numpyro_nonparam.engine.regimes.trials import guess_labels
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.gradient.joint import Joint, Rerun
from numpyro_nonparam.infer.gradient.mixture_terms import ProcessTerms
from numpyro_nonparam.infer.mixtures.uses import Use
from numpyro_nonparam.infer.regimes.drawn import Drawn
from numpyro_nonparam.infer.regimes.scores import MeanChain
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.infer.regimes.transitions import Transitions
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array


class ChainTerms(ProcessTerms):
    """The components take gradient steps. The labels, weights and rows keep their closed form."""

    shares_labels = True

    def __init__(self, structure: Structure, name: str) -> None:
        super().__init__(structure, name)
        self.own = ChainSites(structure, name)
        self.transitions, self.sticks = Transitions(self.own), None
        self.picks_rows = False
        if structure.has_latent_data(self.sites):
            self.own.refuse("The series is itself latent (NUTS allows for that)")

    @property
    def summed(self) -> list[str]:
        return self.transitions.latents

    @cached_property
    def chain(self) -> Chain:
        return self.transitions.chain(self.size)

    def rows(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        self.own.refuse_empty()
        _, values, _, scored, _ = self.own.reading
        return values.reshape(len(values), -1), 1.0 * scored

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        return jnp.hstack([Use(run.sites[site]).log_likelihoods() for site in self.sites]), 0.0

    def guess(self, rng: np.random.Generator, table: np.ndarray, weights: np.ndarray) -> Guess:
        points, labels = guess_labels(rng, *self.own.sketch(), self.chain.start)
        return Guess(points, weights, labels, is_fixed=False)

    def relabel(self, labels: Labels, logits: np.ndarray) -> Labels:
        active, starts, scored = labels.active, self.own.starts, self.own.reading.scored
        if not np.isfinite(logits[active]).all():
            return labels._replace(evidence=np.full(len(starts), np.nan))
        counts = labels.memory
        if counts is None:
            shares = labels.shares[active]
            moves = shares[:, :-1] @ (shares * ~starts)[:, 1:].T
            counts = self.chain.fit(moves, shares[:, starts].sum(axis=1))
        found, counts, bound = label(self.chain, logits[active], starts, counts, not labels.memory)
        shares = np.zeros_like(logits)
        shares[active] = found.probs
        # The steps share out what the bound has besides their own densities.
        rest = (bound - found.log_evidence @ scored) / scored.sum()
        return Labels(shares, active, found.log_evidence + rest, counts)

    def factors(self) -> dict[str, Factor]:
        return self.transitions.factors

    def starts(self, labels: Labels, weights: np.ndarray, listed: np.ndarray) -> dict[str, Any]:
        active, sizes = labels.active, labels.shares @ weights
        slots = np.eye(self.size)[active]
        return self.transitions.starts(
            self.chain, labels.memory, sizes[active], listed[active], slots
        )

    def summary(self, joint: Joint, fitted: dict[str, Fitted], vectors: np.ndarray) -> Any:
        order, *chain = self.transitions.posterior(fitted)
        return _Scores(self, joint, vectors, order, *chain).regimes()


class _Scores(MeanChain):
    def __init__(
        self, terms: ChainTerms, joint: Joint, vectors: np.ndarray, order: np.ndarray, *chain: Any
    ) -> None:
        super().__init__(terms.own, *chain)
        self.terms, self.run = terms, lambda vector: joint.run(vector)[0]
        self.held, self.order = order, order[self.listed]
        slots = np.tile(self.order, (len(vectors), 1))
        self.drawn = Drawn.of_model(terms.name, self.run, vectors, slots)

    @cached_property
    def _averages(self) -> tuple[np.ndarray, np.ndarray]:
        """Over the draws, the mean log-likelihood and the log of the mean likelihood."""
        count, mean, predictive = len(self.drawn.slots), 0.0, -np.inf
        # The last slot is the least likely to be in use, and then stands for a new regime.
        for terms in self.drawn.log_likelihoods(self.sites.reading)():
            mean += terms[self.order] / count
            predictive = np.logaddexp(predictive, terms[[*self.held, -1]] - np.log(count))
        return np.asarray(mean), np.asarray(predictive)

    def _expected(self) -> np.ndarray:
        return self._averages[0]

    def _predictive(self) -> np.ndarray:
        return self._averages[1]

    def _draw_atoms(self) -> dict[str, np.ndarray]:
        atoms = programs.jit(jax.vmap(lambda vector: self.terms.atoms(self.run(vector))), calls=1)
        draws = atoms(self.drawn.draws)
        return {name: np.asarray(value, float)[:, self.order] for name, value in draws.items()}
