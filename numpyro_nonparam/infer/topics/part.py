# SPDX-License-Identifier: Apache-2.0
"""The sampler of an HDP."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from numpyro_nonparam.allocations.topics import Franchise, Prior
from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, of_leading
from numpyro_nonparam.engine.gibbs.precision import in_float64
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.topics.corpus import tokens_of
from numpyro_nonparam.engine.topics.gibbs import RowItems, Seating, TokenItems
from numpyro_nonparam.engine.topics.search import MOST_TOPICS
from numpyro_nonparam.engine.topics.tokens import Tokens
from numpyro_nonparam.infer.block import Settings
from numpyro_nonparam.infer.gibbs.model import Evaluation, Shared, Values
from numpyro_nonparam.infer.gibbs.part import (
    Draw,
    Options,
    Part,
    PartState,
    Phase,
    Summarized,
    fills_slots,
)
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.topics.block import Solution, solve
from numpyro_nonparam.infer.topics.consensus import condense, from_draws
from numpyro_nonparam.infer.topics.reading import CONCENTRATIONS, Reading
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.partitions import mean_num_clusters
from numpyro_nonparam.ops.special import log_rising_factorial


class HDPPart(Part):
    """
    A sweep draws the shared weights, each item's label, the tables and the hyperparameters. The
    concentrations are shared sites, drawn given the tables with the weights integrated out.

    :ivar values: each token's word, or each row's statistics.
    :ivar groups: each item's group.
    """

    log_base = 0.0

    def __init__(self, structure: Structure, name: str, options: Options) -> None:
        super().__init__(structure, name, options)
        self.reading = reading = Reading(structure, name)
        if reason := reading.obstacle():
            self.refuse(reason)
        if options.parallel:
            self.refuse("an HDP's items move one at a time, so leave out `parallel`")
        self.latents, self.sites = reading.own, {*reading.own, *reading.uses}
        self.model_size, self.num_groups = self.process.num_components, len(self.process.groups)
        if self.process.has_tokens:
            self.counted, counts = "num_topics", reading.documents()
            refuse_large(f"The tokens of {name!r}", (int(counts.sum()),), 100, "Use StickVI.")
            self.groups, self.values = tokens_of(counts)
        else:
            rows, self.groups, _ = reading.rows()
            x = rows.x.toarray() if scipy.sparse.issparse(rows.x) else rows.x  # type: ignore[attr-defined]
            if not reading.family.is_linear(x):
                self.refuse("its rows have missing cells or latent scales; use StickVI")
            self.values, self.log_base = reading.family.features(x).T, rows.log_base
        if not len(self.groups):
            self.refuse("it observes nothing")

    def prior_parameters(self, evaluation: Evaluation) -> tuple[Array, Array]:
        r""":math:`\gamma` and :math:`\alpha`."""
        process = evaluation.run.processes[self.name]
        top, group = (jnp.asarray(getattr(process, key), float) for key in CONCENTRATIONS)
        return top, group

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        reading, values = self.reading, (concentration, discount)
        # The quick fit learns a concentration only if its prior stands alone.
        sites = [
            site if site is not None and self.structure.parents[site] == {site} else None
            for site in reading.learned.values()
        ]
        priors = (
            reading.prior(key) if site else Prior.fixed(value)
            for key, site, value in zip(CONCENTRATIONS, sites, values, strict=True)
        )
        franchise, rng = Franchise(*priors), np.random.default_rng(0)
        fit = solve(reading, franchise, Settings(rng, Stopping(1e-5), True), MOST_TOPICS)
        peaks = franchise.concentration(fit.tables), fit.group_concentration
        self.suggested = {site: peak[1] for site, peak in zip(sites, peaks, strict=True) if site}
        self.hyper, self.labels = fit.hyper, self._first_labels(rng, fit)
        expected = float(mean_num_clusters(int(fit.tables.sum()) + 1, peaks[0][0], 0.0))
        self._set_sizes(len(fit.tables), expected, 0.0, self.labels.max() + 1)
        shape = self.capacity, self.num_groups + fit.statistics.shape[1]
        refuse_large(f"A sweep of {self.name!r}", shape, 300, "Use StickVI.")
        self._sweep = in_float64(self.sweep)

    def _first_labels(self, rng: np.random.Generator, fit: Solution) -> np.ndarray:
        start, family, items = self.options.start, self.reading.family, len(self.groups)
        shares = fit.counts + fit.group_concentration[0] * fit.tables / fit.tables.sum()
        if isinstance(start, str):
            labels = np.arange(items) * (start == "apart")
        elif start is not None:
            if (labels := start).shape != (items,):
                raise ValueError(f"`start` has shape {start.shape}, but there are {items} labels.")
        elif self.process.has_tokens:
            topics = family.estimate(family.update(family.prior(fit.hyper), fit.statistics))
            tokens = Tokens(rng, self.reading.documents(), topics["probs"].T, shares)
            labels = tokens.labels[np.lexsort((tokens.words, tokens.documents))]
        else:
            natural = expectations(family, fit.hyper, fit.statistics)[0]
            labels = self.reading.rows().logits(natural, np.log(shares), lambda a: a.argmax(axis=0))
        return np.unique(labels, return_inverse=True)[1].astype(np.int32)

    def start(self) -> PartState:
        cells = np.unique(self.groups.astype(int) * self.capacity + self.labels)
        counts, tables = (
            np.bincount(slots, minlength=self.capacity).astype(np.int32)
            for slots in (self.labels, cells % self.capacity)
        )
        return PartState(self.labels, counts, (self.hyper, tables))

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        (top, group), tables = self.prior_parameters(evaluation), state.parameters[1]
        sizes, repeats = np.unique(np.bincount(self.groups), return_counts=True)
        seating = tables.sum() * jnp.log(group) - log_rising_factorial(group, 1.0 * sizes) @ repeats
        return Restaurant(top, 0.0).log_prob(tables) + seating

    def extras(self) -> dict[str, Any]:
        real, width = jnp.result_type(float), self.values.shape[1:]
        shapes = {"counts": (self.size,), "tables": (self.size + 1,), "group_concentration": ()}
        if not self.process.has_tokens:
            shapes |= {"group_counts": (self.num_groups, self.size)}
            shapes |= {"statistics": (2, self.size, *width)}
        return {f"{self.name}/{k}": jax.ShapeDtypeStruct(v, real) for k, v in shapes.items()}

    def sweep(self, key: Array, concentrations: Any, labels: Array, parameters: Any) -> Any:
        (hyper, tables), reading, capacity = parameters, self.reading, self.capacity
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        family, data = jax.tree.map(
            lambda leaf: jnp.asarray(np.array(leaf)), (reading.family, (self.values, self.groups))
        )
        values, groups = lax.optimization_barrier(data)
        items = (TokenItems if self.process.has_tokens else RowItems)(family, hyper, values)
        (top, group), keys = concentrations, jax.random.split(key, 7)
        seating = Seating(top, group, groups, self.num_groups)
        labels, weights = seating.assign(keys[0], items, labels, seating.weights(keys[1], tables))
        tables, counts = seating.tables(keys[2], labels, weights), seating.counts(labels, capacity)
        statistics = items.statistics(labels, capacity)
        moves = Collapsed(family, groups[None], family.features, capacity)
        hyper = moves.update_hyper(keys[3], hyper, statistics)
        log_density = moves.log_evidence(hyper, statistics) + seating.log_prob(counts, weights)

        leading = Restaurant(top, 0.0).leading(keys[4], tables, self.size)
        statistics, own = of_leading(statistics, leading), of_leading(counts.T, leading)
        sites = {site: hyper[key] for key, site in reading.hyper.items()} | {
            reading.sticks: leading.sticks(self.size),
            reading.group_sticks: seating.group_sticks(keys[5], leading, counts),
            reading.atoms: moves.draw_atoms(keys[6], hyper, statistics),
        }
        rounded = lax.reduce_precision(statistics, 8, 23)
        extras = {
            "counts": own.sum(axis=1),
            "tables": jnp.append(of_leading(tables, leading), top),
            "group_concentration": group,
            "group_counts": own.T,
            # Two float32s, since one would lose the spread of a tight cluster.
            "statistics": jnp.stack([rounded, statistics - rounded]),
        }
        sites |= {site: extras[site.rpartition("/")[2]] for site in self.extras()}
        return labels, (hyper, tables), sites, log_density + self.log_base

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        concentrations = self.prior_parameters(self.model.evaluate(shared))
        labels, parameters, sites, log_density = self._sweep(
            key, concentrations, state.labels, state.parameters
        )
        state = PartState(labels, count(labels, self.capacity), parameters)
        return Draw(state, sites, log_density, fills_slots(state.counts, len(labels)))

    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        arrays = condense(Reading(reported, self.name), samples, self.counted)
        return Summarized(from_draws(reported, self.name, arrays), lambda: arrays)
