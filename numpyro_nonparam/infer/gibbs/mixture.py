# SPDX-License-Identifier: Apache-2.0
"""What the samplers of a mixture share: checks on the model, the start and the sizes."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.gradient.slot_start import gaussian_guess
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.mixtures.search import fit_mixture
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.infer.gibbs.model import Evaluation, Shared, Values
from numpyro_nonparam.infer.gibbs.part import Options, Part, PartState, Summarized
from numpyro_nonparam.infer.gibbs.summary import DrawnRows, TrainingRows
from numpyro_nonparam.infer.mixtures.block import ConjugateMixture, is_plain
from numpyro_nonparam.infer.mixtures.observed import uses_with_data
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.partitions import mean_num_clusters

# Past this many rows, moving them all at once gains more in speed than it loses in mixing.
_SEQUENTIAL_ROWS = 2000
# Components of another shape may need more clusters than a Gaussian guess has.
_FEWEST_FOUND = 8
# Each chain starts from a fit to this share of the rows.
_START_SHARE = 0.7


class ClosedForm(ConjugateMixture):
    """The encoded rows of a conjugate mixture that nothing else in the model touches."""

    @classmethod
    def of(cls, structure: Structure, name: str) -> Self | None:
        """The closed form, if the mixture has one."""
        closed = cls(structure, name) if structure.uses[name] else None
        return None if closed is None or closed.obstacle() else closed

    @cached_property
    def rows(self) -> Rows:
        rows = self._rows
        return rows if rows.weights.all() else rows.take(np.flatnonzero(rows.weights))

    @property
    def family(self) -> Any:
        return self._family

    @property
    def collapses(self) -> bool:
        """Whether every row has fixed statistics, once any missing cells are filled in."""
        rows = self.rows
        return rows.is_linear or rows.family.is_linear(np.nan_to_num(rows.x))

    def is_large_and_plain(self, units: int) -> bool:
        """Whether there are many rows, all dense, complete, unmasked and in no group."""
        rows = self.rows
        is_plain = rows.family is self.family and isinstance(rows.x, np.ndarray) and rows.is_linear
        return is_plain and len(rows) == units and not rows.on_host


class MixturePart(Part):
    """
    :ivar own: the sample sites in the component plate.
    :ivar kept: the places of the rows, or groups, that are not masked. Only they have labels.
    :ivar refit: from some of the rows, labels for them all.
    """

    refit: Callable[[np.random.Generator, np.ndarray], np.ndarray] | None = None

    def __init__(
        self, structure: Structure, name: str, options: Options, closed: ClosedForm | None
    ) -> None:
        super().__init__(structure, name, options)
        self.closed, self.uses = closed, structure.uses[name]
        self.axes = {
            site: len(message["fn"].batch_shape) + frame.dim
            for site, message in structure.samples.items()
            for frame in message["cond_indep_stack"]
            if frame.name == f"{name}/components"
        }
        self.own, self.model_size = list(self.axes), self.process.num_components
        self.latents = [self.sticks, *self.own]
        self.sites = {*self.latents, *self.uses}
        self._refuse_other_models()
        weights = np.hstack([use.weights() for use in uses_with_data(structure, name)])
        if not np.isin(weights, (0, 1)).all():
            self.refuse("its rows are scaled, and a seat holds exactly one row")
        if not weights.any():
            self.refuse("every row is masked")
        self.units, self.kept = len(weights), np.flatnonzero(weights)
        self.rows = len(self.kept)
        self.parallel = (
            self.rows > _SEQUENTIAL_ROWS if options.parallel is None else options.parallel
        )

    def _refuse_other_models(self) -> None:
        structure, process = self.structure, self.process
        if not self.uses:
            self.refuse("no site has it as its distribution")
        if process.gate is not None or process.symmetric:
            self.refuse("its weights are not those of a Dirichlet or Pitman-Yor process")
        if not self.own:
            self.refuse(
                "new clusters need new parameters, so `component` must be a family, or a function "
                "that samples them"
            )
        for site in self.latents:
            if not is_plain(structure, site):
                self.refuse(f"{site!r} is observed, masked, scaled or reparameterised")
            if structure.samples[site]["fn"].support.is_discrete:
                self.refuse(f"{site!r} is discrete")
            allowed = set() if site == self.sticks else self.sites
            if others := structure.readers(site) - allowed:
                self.refuse(
                    f"{min(others)!r} depends on {site!r}, whose length has no limit in the "
                    "untruncated model"
                )

    def prior_parameters(self, evaluation: Evaluation) -> tuple[Array, Array]:
        return evaluation.restaurant(self.name)

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        self.labels, found = self._quick_fit(concentration, discount)
        if self.options.start is not None:
            self.labels = self._chosen_start()
        expected = float(mean_num_clusters(self.rows, concentration, discount))
        # With a discount, the number of clusters varies in proportion to its mean.
        spread = expected * discount / np.sqrt(concentration + 1)
        self._set_sizes(found, expected, spread, self.labels.max() + 1)
        if not self.parallel or self.closed is None:
            shape = (self.rows, self.capacity)
            refuse_large(
                f"A sweep of {self.name!r}", shape, 16, "Use a family, with `parallel=True`."
            )

    def _quick_fit(self, concentration: float, discount: float) -> tuple[np.ndarray, int]:
        """Labels to start from, and how many clusters there seem to be."""
        rng, chosen = np.random.default_rng(0), np.arange(self.rows)
        if self.closed is None:
            table = np.vstack([use.table() for use in uses_with_data(self.structure, self.name)])

            # Slices of one large cluster would take the chain very long to merge again.
            def guess(rng: np.random.Generator, chosen: np.ndarray) -> np.ndarray:
                weights = np.bincount(chosen, minlength=self.rows).astype(float)
                return gaussian_guess(rng, table[self.kept], weights).labels

            self.refit, labels = guess, _compact(guess(rng, chosen))
            return labels, max(labels.max() + 1, _FEWEST_FOUND)
        rows, sticks = self.closed.rows, Sticks(np.array([concentration]), np.zeros(1), discount)

        def fit(rng: np.random.Generator, chosen: np.ndarray) -> Any:
            if not rows.on_host:
                chosen = rng.choice(chosen, HOST_ROWS // 2, replace=False)
            return fit_mixture(rng, rows.take(chosen), sticks, Stopping(1e-4, 200)).state

        def label(state: Any) -> np.ndarray:
            natural = expectations(rows.family, state.hyper, state.statistics)[0]
            return rows.labels(natural, np.log(state.counts + 1e-10))

        state, self.refit = fit(rng, chosen), lambda rng, chosen: label(fit(rng, chosen))
        self.hyper = state.hyper
        return _compact(label(state)) if self.options.start is None else chosen, state.size

    def own_start(self, rng: np.random.Generator) -> PartState:
        """Chains that start from fits to different rows disagree where the data leave doubt."""
        if self.refit is None or self.options.start is not None:
            return self.start()
        chosen = np.sort(rng.permutation(self.rows)[: int(np.ceil(_START_SHARE * self.rows))])
        own = copy.copy(self)
        own.labels = _compact(self.refit(rng, chosen)) % (self.capacity - 1)
        return own.start()

    def _chosen_start(self) -> np.ndarray:
        start = self.options.start
        if isinstance(start, str):
            return np.arange(self.rows) * (start == "apart")
        if start.shape != (self.units,):
            raise ValueError(f"`start` has shape {start.shape}, but there are {self.units} rows.")
        return _compact(start[self.kept])

    def _start(self, parameters: Any) -> PartState:
        counts = np.bincount(self.labels, minlength=self.capacity)
        return PartState(self.labels.astype(np.int32), counts.astype(np.int32), parameters)

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        return evaluation.restaurant(self.name).log_prob(state.counts)

    def _log_partition(self, evaluation: Evaluation, counts: Array) -> Array:
        """The log probability of the partition."""
        restaurant = evaluation.restaurant(self.name)
        plain = restaurant._replace(discount=0.0).log_cohesion(jnp.append(counts, counts.sum()))
        return restaurant.log_prob(counts) + plain[:-1].sum() - plain[-1]

    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        rows = TrainingRows(reported, self.name, self.kept, samples, labels, self.closed)
        return Summarized(rows.summary(), rows.condense)


def _compact(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def mixture_from_draws(structure: Structure, name: str, arrays: dict[str, Any]) -> Any:
    return DrawnRows(structure, name, arrays, ClosedForm.of(structure, name)).summary()
