# SPDX-License-Identifier: Apache-2.0
"""From a sampler's draws of a chain to a summary that ignores the order of the states."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.infer.gibbs.model import Shared, Values, evaluate
from numpyro_nonparam.infer.gibbs.summary import thinned
from numpyro_nonparam.infer.gradient.mixture_terms import ProcessTerms
from numpyro_nonparam.infer.mixtures.uses import fingerprint, refuse_changed_units
from numpyro_nonparam.infer.regimes.drawn import Drawn
from numpyro_nonparam.infer.regimes.scores import Scores
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.smoothing import Smoothed
from numpyro_nonparam.posterior.regimes import Regimes

# A summary reads as many draws as it would of a series at least this long.
_SHORTEST = 4096
_LEAST_STEPS = 5
# Copies of a regime come and go. One is listed only if at most this share of the draws lack it.
_DOUBT = 0.2


class _Scores(Scores):
    """
    :param arrays: ``draws`` of the latent sites, the ``weights`` and ``transitions`` in each, and
        ``overlaps``: how many training steps each of its states shares with each regime.
    """

    def __init__(self, structure: Structure, name: str, arrays: dict[str, Any]) -> None:
        super().__init__(sites := ChainSites(structure, name))
        self.arrays, draws = arrays, arrays["draws"]
        for site, value in draws.items():
            if site not in structure.shapes or structure.shapes[site].shape != value.shape[1:]:
                raise ValueError(f"{site!r} was sampled for other steps, so cannot score these.")
        slots = arrays["overlaps"].argmax(axis=1)
        if sites.obstacle() is None:
            self.drawn = Drawn.of_family(sites.family, draws[sites.atoms], slots)
        else:
            self.drawn = Drawn.of_model(name, self._run, draws, slots)

    def _run(self, draw: Values) -> Run:
        return evaluate(self.sites.structure.call, Shared({}, draw)).run

    @cached_property
    def _terms(self) -> Any:
        return self.drawn.log_likelihoods(self.sites.reading)

    def _chains(self) -> Iterator[tuple[np.ndarray, ...]]:
        return zip(self._terms(), self.arrays["weights"], self.arrays["transitions"], strict=True)

    def passes(self) -> Iterator[Smoothed]:
        return (self._smooth(*chain) for chain in self._chains())

    def _label(self) -> tuple[np.ndarray, np.ndarray]:
        probs, changes, overlaps = 0.0, 0.0, self.arrays["overlaps"]
        for (terms, weights, transitions), own in zip(self._chains(), overlaps, strict=True):
            held = np.flatnonzero(own.sum(axis=1) >= min(0.5, own.sum(axis=1).max()))
            regimes = own[held].argmax(axis=1)
            chain = terms[held], weights[held], transitions[held][:, held]
            found = self._smooth(*chain, differ=regimes[:, None] != regimes)
            probs += found.probs.T @ np.eye(own.shape[1])[regimes]
            changes += found.changes  # type: ignore[operator]
        return np.divide(probs, len(overlaps)), np.minimum(changes / len(overlaps), 1)

    def _score(self) -> np.ndarray:
        terms = [found.log_evidence for found in self.passes()]
        return np.logaddexp.reduce(terms) - np.log(len(terms))

    def _draw_atoms(self) -> dict[str, np.ndarray]:
        """Each regime takes, from each draw, the state that holds most of its steps."""
        terms, slots = ProcessTerms(self.sites.structure, self.sites.name), self.drawn.slots
        atoms = programs.jit(jax.vmap(lambda draw: terms.atoms(self._run(draw))), calls=1)
        values = atoms(self.arrays["draws"])
        every = np.arange(len(slots))[:, None]
        return {name: np.asarray(own, float)[every, slots] for name, own in values.items()}


def condense(structure: Structure, name: str, samples: Values) -> dict[str, Any]:
    """
    The regimes are the states of one draw: of those with as many states that are not tiny as most
    draws reach, the one that fits best. Every other draw's states join the regime that they overlap
    most.
    """
    sites = ChainSites(structure, name)
    scored, counts = sites.reading.scored, np.bincount(samples[f"{name}/num_regimes"].ravel())
    kept = thinned(samples, max(len(scored), _SHORTEST))
    arrays = {key: kept[f"{name}/{key}"].astype(float) for key in ("weights", "transitions")}
    arrays["draws"] = {site: own for site, own in kept.items() if site in structure.shapes}
    scores = _Scores(structure, name, arrays | {"overlaps": arrays["weights"][..., None]})

    sizes: list[int] = []
    best: dict[int, tuple[float, np.ndarray]] = {}
    for found in scores.passes():
        steps = found.probs @ scored
        large = np.flatnonzero(steps >= min(_LEAST_STEPS, steps.max()))
        sizes.append(len(large))
        fit = found.log_evidence.sum()
        if len(large) not in best or fit > best[len(large)][0]:
            best[len(large)] = fit, found.probs[large] * scored
    reference = best[int(np.quantile(sizes, _DOUBT, method="lower"))][1]

    overlaps, transitions = [], 0.0
    for found, own in zip(scores.passes(), arrays["transitions"], strict=True):
        overlaps.append(found.probs @ reference.T)
        steps = overlaps[-1].sum(axis=1)
        members = np.eye(len(reference))[overlaps[-1].argmax(axis=1)] * (steps >= 0.5)[:, None]
        transitions += (members.T * steps) @ own @ members
    totals = np.mean(
        [np.bincount(own.argmax(1), own.sum(1), len(reference)) for own in overlaps], 0
    )
    order = np.argsort(-totals, kind="stable")
    return arrays | {
        "overlaps": np.array(overlaps)[..., order],
        "sizes": totals[order],
        "moves": (transitions + 1e-300 * np.eye(len(order)))[order][:, order],
        "counts": counts / counts.sum(),
        "units": fingerprint(sites.process),
    }


def regimes_from_draws(structure: Structure, name: str, arrays: dict[str, Any]) -> Regimes:
    refuse_changed_units(name, arrays["units"], structure.run.processes[name])
    return _Scores(structure, name, arrays).summary(
        arrays["sizes"], arrays["moves"], arrays["counts"]
    )
