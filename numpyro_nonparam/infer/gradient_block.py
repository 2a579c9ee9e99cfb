# SPDX-License-Identifier: Apache-2.0
"""The block for all that has no closed form: gradient steps on normal factors, with moves."""

from typing import Any

import jax
import numpy as np
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.passes import Rows
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.search import MOST_COMPONENTS, fit_mixture
from numpyro_nonparam.engine.slots import Labels, Mixture, Objective, SlotSearch, State, arrange
from numpyro_nonparam.families import Gaussian
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.joint import FLOOR, Joint
from numpyro_nonparam.infer.mixture_terms import LabelTerms, ProcessTerms
from numpyro_nonparam.infer.sampled_rows import SampledRows
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import support_of
from numpyro_nonparam.posterior import MixtureSummary
from numpyro_nonparam.processes.messages import Capacities

# Moves are sought on about this many rows of a mixture; the fit then converges on all of them.
_SEARCH_ROWS = 3000


class GradientBlock(Block):
    """
    :param solved: the sample sites that closed-form blocks account for.
    :param obstacles: for each other process, why it has no closed form.
    """

    def __init__(self, structure: Structure, solved: set[str], obstacles: dict[str, str]) -> None:
        self.structure, self.solved, self.obstacles = structure, solved, obstacles
        self.sites = structure.samples.keys() - solved
        self.mixtures: list[Any] = [ProcessTerms(structure, name) for name in obstacles]
        for name, site in structure.samples.items():
            if name in structure.shapes and getattr(site["fn"].support, "is_discrete", True):
                self.mixtures.append(LabelTerms(structure, name))
        sites = [site for mixture in self.mixtures for site in mixture.sites]
        if shared := {site for site in sites if sites.count(site) > 1}:
            raise ValueError(f"{min(shared)!r} depends on more than one label, which is not supported.")
        self.joint = Joint(structure, solved, self.mixtures)
        self.factors = dict.fromkeys(self.joint.latents, Factor(factors.normal, axis=1))
        for mixture in self.mixtures:
            self.factors[_counts_key(mixture)] = Factor(factors.sticks if mixture.sticks else None)
        reasons = [f"{name!r} has no closed form, as {why}" for name, why in obstacles.items()]
        self.method = "gradient steps" + (f" ({'; '.join(reasons)})" if reasons else "")

    def fit(self, settings: Settings) -> BlockFit:
        if self.structure.call.is_batch:
            self._refuse_local_latents()
        tables = [
            jax.tree.map(lambda a: np.asarray(a, float), self.structure.constant(mixture.rows))
            for mixture in self.mixtures
        ]
        guesses = [_first_guess(settings.rng, *table) for table in tables]
        block, sizes = self, {}
        wanted = [len(np.unique(labels)) for _, labels in guesses]
        while True:
            if settings.may_grow:
                grown = {
                    mixture.name: roomy_size(2 * needed if sizes else needed + 2)
                    for mixture, needed in zip(block.mixtures, wanted, strict=True)
                    if mixture.truncation is None and mixture.size - 1 <= needed < MOST_COMPONENTS
                }
                if grown:
                    sizes |= grown
                    block = self._resized(sizes)
            search, state = block._search(settings, [weights for _, weights in tables], guesses)
            counts = [ls.shares @ m.weights for ls, m in zip(state.evaluation.labels, search.mixtures, strict=True)]
            wanted = [int(np.sum(count >= 0.5)) for count in counts]
            full = [i for i, m in enumerate(block.mixtures) if wanted[i] == m.size]
            if not (settings.may_grow and any(block.mixtures[i].truncation is None and wanted[i] < MOST_COMPONENTS for i in full)):
                break
            guesses = [(m.points, ls.shares.argmax(axis=0)) for m, ls in zip(search.mixtures, state.evaluation.labels, strict=True)]
        for i in full:
            # With no slot left to try a split in, the Gaussian guess is the only second opinion.
            mixture, guessed = block.mixtures[i], len(np.unique(guesses[i][1]))
            if mixture.truncation is None or guessed != mixture.size:
                report_full(mixture.name, mixture.truncation, mixture.size, guessed if guessed > mixture.size else None)
        starts, params = block._unpack(state.point)
        starts |= {_counts_key(m): count for m, count in zip(block.mixtures, counts, strict=True)}
        return BlockFit(starts, search.progress, sizes, params)

    def _resized(self, sizes: dict[str, int]) -> "GradientBlock":
        model, args, kwargs, _ = self.structure.call
        structure = Structure(Capacities(model, sizes), args, kwargs)
        return GradientBlock(structure, self.solved, self.obstacles)

    def _refuse_local_latents(self) -> None:
        sites = self.structure.run.sites
        for name in self.joint.latents:
            for frame in sites[name]["cond_indep_stack"]:
                if sites[frame.name]["args"][0] != frame.size:
                    raise ValueError(
                        f"{name!r} has a value for each row, so the guide needs all the rows. Pass "
                        "them, and select the minibatch in the model with `numpyro.subsample`."
                    )

    def _search(
        self, settings: Settings, weights: list[np.ndarray], guesses: list[Any]
    ) -> tuple[SlotSearch, State]:
        indices = [_search_rows(settings.rng, labels) for _, labels in guesses]
        rows = [slice(None) if index is None else index for index in indices]
        objective = self.joint.objective(indices, [w[i] for w, i in zip(weights, rows, strict=True)])
        point = self._initial_point(settings.rng)
        whole = [Mixture(points, w, None) for (points, _), w in zip(guesses, weights, strict=True)]
        mixtures = [Mixture(m.points[:, i], m.weights[i], None) for m, i in zip(whole, rows, strict=True)]
        labels = [_all_in_first(terms.size, len(m.weights)) for terms, m in zip(self.mixtures, mixtures, strict=True)]
        for i, terms in enumerate(self.mixtures):
            slots = self.joint.slot_coordinates(terms)
            point[0, slots] = point[0, slots[0]]
            if _are_interchangeable(objective, point, labels, i, slots, settings.rng):
                mixtures[i], whole[i] = (m[i]._replace(coordinates=slots) for m in (mixtures, whole))
        for i, (mixture, (_, guess), index) in enumerate(zip(mixtures, guesses, rows, strict=True)):
            columns = _columns(mixture.points, guess[index], self.mixtures[i].size)
            point, labels[i] = arrange(mixture, point, labels[i], columns)

        sampled = any(index is not None for index in indices)
        search = SlotSearch(objective, mixtures, Stopping(1e-4) if sampled else settings.stopping)
        state = search.refit(point, labels)
        if state.bound < FLOOR / 1e6:
            raise ValueError(
                "The model's log density or its gradient is not finite. Check that the data lie "
                "in the support of the likelihood, and that every scale is positive."
            )
        state = search.run(state)
        if not sampled:
            return search, state
        objective = self.joint.objective([None] * len(whole), weights)
        labels = [
            old._replace(shares=np.outer(old.shares.mean(axis=1), np.ones(len(w))))
            for old, w in zip(state.evaluation.labels, weights, strict=True)
        ]
        search = SlotSearch(objective, whole, settings.stopping)
        labels = objective(state.point, labels, False).labels
        return search, search.run(search.settle(state.point, labels, False), births_only=True)

    def _initial_point(self, rng: np.random.Generator) -> np.ndarray:
        joint = self.joint
        # A little noise takes models such as neural networks off the saddle at zero.
        point = np.stack([0.1 * rng.normal(size=joint.size), np.full(joint.size, np.log(0.1))])
        for name in joint.coordinates.keys() - joint.latents:
            value, support = self.structure.constant(
                lambda run: (run.sites[name]["value"], support_of(run.sites[name]))  # noqa: B023
            )
            for positions, leaf in zip(*map(jax.tree.leaves, (joint.coordinates[name], value)), strict=True):
                point[0, positions] = biject_to(support).inv(leaf)
        return point

    def _unpack(self, point: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        joint, moments = self.joint, np.stack([point[0], np.exp(point[1])])
        params = {
            name: joint.constrain(self.structure.constant(lambda run: _bare(run.sites[name])), point[0])[0]  # noqa: B023
            for name in joint.coordinates.keys() - joint.latents
        }
        return {name: moments[:, joint.coordinates[name]] for name in joint.latents}, params

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        summaries = {}
        for mixture in self.mixtures:
            scores = SampledRows(self.joint, mixture, factors.counts(fitted[_counts_key(mixture)]), fitted, params)
            summaries[mixture.name] = MixtureSummary(scores.weights, scores)
        return summaries


def _bare(site: dict[str, Any]) -> dict[str, Any]:
    return {key: site[key] for key in ("type", "name", "kwargs")}


def _counts_key(mixture: Any) -> str:
    return mixture.sticks or f"{mixture.name}/counts"


def _first_guess(
    rng: np.random.Generator, table: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in standard units, and their labels under a Gaussian mixture, which is quick."""
    family = Gaussian.from_data(table, covariance="full" if table.shape[1] <= 20 else "diagonal")
    rows = Rows(family, family.encode(table), weights)
    counted = rows.take(np.flatnonzero(weights))
    state = fit_mixture(rng, counted, Sticks.fixed(1.0), Stopping(1e-3)).state
    labels = rows.by_chunk(
        lambda x: (family.scorer(x)(state.natural)[0] + state.log_weights[:, None]).argmax(axis=0),
        state.size,
    )
    return rows.x, labels


def _search_rows(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray | None:
    """A sample of the rows that keeps some of even the smallest clusters; ``None`` for all."""
    if len(labels) <= 2 * _SEARCH_ROWS:
        return None
    chances = np.maximum(_SEARCH_ROWS / len(labels), 30 / np.bincount(labels)[labels])
    return np.flatnonzero(rng.random(len(labels)) < chances)


def _all_in_first(slots: int, rows: int) -> Labels:
    active = np.arange(slots) == 0
    return Labels(np.outer(active, np.ones(rows)), active, np.zeros(rows))


def _columns(points: np.ndarray, labels: np.ndarray, slots: int) -> list[tuple[int, np.ndarray]]:
    """Hard responsibilities for at most ``slots`` clusters; the smallest join their nearest."""
    clusters = [labels == label for label in np.unique(labels)]
    while len(clusters) > slots:
        clusters.sort(key=np.sum, reverse=True)
        centres = np.array([points[:, rows].mean(axis=1) for rows in clusters])
        clusters[((centres[:-1] - centres[-1]) ** 2).sum(axis=1).argmin()] |= clusters[-1]
        clusters.pop()
    return [(0, rows.astype(float)) for rows in clusters]


def _are_interchangeable(
    objective: Objective,
    point: np.ndarray,
    labels: list[Labels],
    index: int,
    slots: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Whether reversing the slots' coordinates, and their rows with them, leaves the bound alone."""
    size, rows = labels[index].shares.shape
    # Every slot gets an equal count, so that the sticks have no preference.
    shares = np.full((size, rows), 1 / size)
    point = point.copy()
    point[0, slots] += 0.3 * rng.normal(size=slots.shape)
    swapped = point.copy()
    swapped[:, slots] = point[:, np.roll(slots, 1, axis=0)]
    labels = [*labels[:index], Labels(shares, np.ones(size, bool), np.zeros(rows)), *labels[index + 1 :]]
    before, after = (objective(p, labels, True) for p in (point, swapped))
    moved = after.gradient[:, slots], before.gradient[:, np.roll(slots, 1, axis=0)]
    return slots.size > 0 and np.allclose(*moved, rtol=1e-3, atol=1e-5 * np.abs(moved[0]).max(initial=0))
