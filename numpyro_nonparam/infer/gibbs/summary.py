# SPDX-License-Identifier: Apache-2.0
"""From a sampler's draws of a mixture to results for rows that ignore the order of components."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.engine.gibbs.collapsed import natural_at
from numpyro_nonparam.engine.gibbs.restaurant import pick
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.threads import spread
from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.infer.gibbs.model import Shared, Values, evaluate
from numpyro_nonparam.infer.gradient.mixture_terms import ProcessTerms
from numpyro_nonparam.infer.mixtures.uses import Use, fingerprint, refuse_changed_units
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, normalize, take
from numpyro_nonparam.ops.sticks import log_stick_weights
from numpyro_nonparam.posterior.drawn_atoms import DrawnAtoms
from numpyro_nonparam.posterior.forecast import Forecast, OverDraws
from numpyro_nonparam.posterior.partitions import PartitionDraws
from numpyro_nonparam.posterior.sampled_mixture import SampledMixture

# A summary reads evenly spaced draws: as many as make this many labels, within these limits.
_LABELS, _FEWEST, _MOST = 2**20, 8, 1000
_BATCH_CELLS, _BATCH_DRAWS, _CHUNK = 2**22, 50, 512

_naturals = jax.jit(jax.vmap(natural_at, (None, None, None, 0)))


def thinned(samples: Any, rows: int) -> Any:
    """From draws by chain, to as many as a summary of that many rows reads."""
    flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), samples)
    total = len(jax.tree.leaves(flat)[0])
    count = min(total, np.clip(_LABELS // rows, _FEWEST, _MOST))
    return take(flat, np.linspace(total - 1, 0, count).astype(int)[::-1])


class DrawnRows(DrawnAtoms):
    """
    The scores of some rows, averaged over the draws.

    :param arrays: the result of :meth:`TrainingRows.condense`.
    :param closed: the mixture's closed form, if it has one.
    """

    def __init__(
        self, structure: Structure, name: str, arrays: dict[str, Any], closed: Any
    ) -> None:
        self.structure, self.name, self.arrays, self.closed = structure, name, arrays, closed
        self.terms, self.draws = ProcessTerms(structure, name), arrays["draws"]
        refuse_changed_units(name, arrays["units"], structure.run.processes[name])
        for site, value in self.draws.items():
            if site not in structure.shapes or structure.shapes[site].shape != value.shape[1:]:
                raise ValueError(
                    f"{site!r} was sampled for other rows, so the draws cannot score these."
                )
        uses = structure.data_run(self.terms.sites).sites
        self.rows = sum(len(Use(uses[site]).weights()) for site in self.terms.sites)

    def summary(self) -> SampledMixture:
        sizes, counts = self.arrays["sizes"], self.arrays["counts"]
        return SampledMixture(sizes, self, self.terms.family, self.terms.observed, counts)

    def _run(self, draw: Values) -> Run:
        return evaluate(self.structure.call, Shared({}, draw)).run

    @cached_property
    def _score(self) -> tuple[Any, int]:
        """A function of a batch of draws, and the number of rows that it pads to."""
        index, width = self.terms.padded(None, self.rows)

        def score(own: tuple[Values, Array]) -> tuple[Array, Array, Array]:
            log_likelihoods, log_weights = self.terms.terms(self._run(own[0]), self._run, index)
            logits = jnp.where(log_likelihoods > -1e30, log_likelihoods + log_weights, -1e30)
            return *normalize(logits), pick(logits, own[1])

        return programs.jit(lambda *batch: jax.lax.map(score, batch)), width

    def _batches(self) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """The draws' places, with the rows' responsibilities, log densities and drawn labels."""
        count, rng = len(self.draws[f"{self.name}/sticks"]), np.random.default_rng(0)
        score, width = self._score
        size = int(np.clip(_BATCH_CELLS // (width * self.terms.size), 1, _BATCH_DRAWS))
        for start in range(0, count, size):
            # The last batch is padded to the same shape, which spares a compilation.
            places, uniform = np.arange(start, start + size), rng.random((size, width), np.float32)
            results = jax.device_get(score(take(self.draws, places % count), uniform))
            yield places[: count - start], [r[: count - start, ..., : self.rows] for r in results]

    @cached_property
    def drawn(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's component in each draw, and its log predictive density."""
        if self.closed and self.closed.is_large_and_plain(self.rows):
            return self._drawn_from_statistics(self.closed)
        densities, labels = zip(*(results[1:] for _, results in self._batches()), strict=True)
        densities = np.concatenate(densities, dtype=float)
        return np.concatenate(labels), normalize(densities)[1] - np.log(len(densities))

    def _drawn_from_statistics(self, closed: Any) -> tuple[np.ndarray, np.ndarray]:
        """The same, by one matrix product for each chunk, several times faster than the model."""
        rows, size = closed.rows, self.terms.size
        hyper = {key: value.astype(float) for key, value in closed.family.initial_hyper().items()}
        zeros = np.zeros((size, len(closed.family.features(rows.x[:, :1]))))
        family = jax.tree.map(np.array, closed.family)
        with jax.enable_x64():
            atoms = self.draws[closed.atoms].astype(float)
            natural = np.asarray(_naturals(family, hyper, zeros, atoms))
        log_weights = np.asarray(log_stick_weights(self.draws[closed.sticks]))[..., None]
        uniform = np.random.default_rng(0).random((len(natural), len(rows)), np.float32)

        def score(start: int) -> tuple[np.ndarray, np.ndarray]:
            own = slice(start, start + _CHUNK)
            logits = natural @ closed.family.features(rows.x[:, own]) + log_weights
            chances, densities = normalize(logits.swapaxes(0, 1))
            labels = (chances.cumsum(axis=0)[:-1] < uniform[:, own]).sum(axis=0)
            return labels, normalize(densities)[1] - np.log(len(natural))

        labels, densities = zip(*spread(score, range(0, len(rows), _CHUNK)), strict=True)
        return np.hstack(labels), np.hstack(densities) + rows.log_bases

    def partitions(self) -> np.ndarray:
        return self.drawn[0]

    def log_density(self) -> np.ndarray:
        return self.drawn[1]

    @cached_property
    def _probs(self) -> np.ndarray:
        overlaps = self.arrays["overlaps"]
        # A component without rows belongs to no cluster, and gets their overall shares.
        overlaps = overlaps + 1e-9 * overlaps.mean(axis=1, keepdims=True) / overlaps[0].sum()
        shares = (overlaps / overlaps.sum(axis=2, keepdims=True)).astype(np.float32)
        total = np.zeros((self.rows, shares.shape[2]))
        for places, (responsibilities, *_) in self._batches():
            total += np.tensordot(responsibilities, shares[places], ((0, 1), (0, 1)))
        return total / total.sum(axis=1, keepdims=True)

    def probs(self) -> np.ndarray:
        return self._probs

    def labels(self) -> np.ndarray:
        return self._probs.argmax(axis=1)

    @cached_property
    def _atom_draws(self) -> dict[str, np.ndarray]:
        """Each cluster takes, from each draw, the component that holds most of its rows."""
        atoms = jax.vmap(lambda draw: self.terms.atoms(self._run(draw)))
        values = programs.jit(atoms, calls=1)(self.draws)
        chosen = self.arrays["overlaps"].argmax(axis=1)
        draws = np.arange(len(chosen))[:, None]
        return {k: np.asarray(v, float)[draws, chosen] for k, v in values.items()}

    def log_density_at(self, values: np.ndarray) -> np.ndarray:
        return Forecast(*self.mixtures(None, None), np.asarray).log_density(values)

    @cached_property
    def _posteriors(self) -> Any:
        family = self.closed.family
        return family.update(family.prior(self.arrays.get("hyper", {})), self._statistics)

    @cached_property
    def _statistics(self) -> np.ndarray:
        return self.arrays["statistics"]

    def impute(self, rows: Incomplete, rng: np.random.Generator | None) -> np.ndarray:
        if self.closed is None:
            raise ValueError(
                f"Missing cells of {self.name!r} are integrated out, but other sites touch "
                "its components, so they have no closed form to fill them by. Use `predictive()`."
            )
        return self.closed.family.impute(self._posteriors, rows, rng)

    def mixtures(self, x: Any, gate_x: Any) -> tuple[OverDraws, np.ndarray]:
        if x is None and not self.terms.process.is_ready:
            raise ValueError("This mixture depends on covariates, so pass them as `x`.")

        def make(draw: Values) -> StickMixture:
            mixture = self._run(draw).processes[self.name]
            mixture = mixture if x is None else mixture.given(x, gate_x=gate_x)
            return StickMixture(mixture.log_weights, mixture.component, validate_args=False)

        return OverDraws(make, self.arrays["forecast_draws"]), np.arange(self.terms.size)


class TrainingRows(DrawnRows):
    """
    The rows that were sampled. Their best partition defines the clusters.

    :param kept: the places of the rows that are not masked.
    :param samples: the draws by chain, and ``labels`` likewise if the run kept them.
    """

    def __init__(
        self,
        structure: Structure,
        name: str,
        kept: np.ndarray,
        samples: Values,
        labels: Array,
        closed: Any,
    ) -> None:
        latents = {site: samples[site] for site in structure.shapes if site in samples}
        draws, self._labels = thinned((latents, labels), len(kept))
        arrays = {
            "draws": draws,
            "forecast_draws": thinned(latents, 1),  # their cost does not depend on the rows
            "counts": samples[f"{name}/num_clusters"],
            "units": fingerprint(structure.run.processes[name]),
        }
        super().__init__(structure, name, arrays, closed)
        components, self.kept = self.drawn[0][:, kept], kept
        self.point = PartitionDraws(components if labels is None else self._labels).best()
        shape = self.terms.size, self.point.max() + 1
        # For each draw, the rows that each component shares with each cluster.
        arrays["overlaps"] = np.array(
            [
                np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
                for cells in components * shape[1] + self.point
            ]
        )
        arrays["sizes"] = np.bincount(self.point).astype(float)
        if closed is not None:
            arrays["hyper"] = {
                key: draws[site].mean(axis=0, dtype=float) for key, site in closed.hyper.items()
            }

    def condense(self) -> dict[str, Any]:
        return self.arrays | ({} if self.closed is None else {"statistics": self._statistics})

    @cached_property
    def _statistics(self) -> np.ndarray:
        """Each cluster's, with missing cells filled in at the mean of the hyperparameters."""
        rows, hyper = self.closed.rows, self.arrays["hyper"]
        family, clusters = rows.family, np.arange(self.point.max() + 1)
        members = [rows.take(np.flatnonzero(self.point == cluster)) for cluster in clusters]

        def statistics(own: Rows, natural: np.ndarray) -> np.ndarray:
            return own.numpy_sweep(natural[None], np.zeros(1)).statistics[0]

        natural = np.tile(family.natural(family.prior(hyper)), (len(clusters), 1))
        for _ in range(1 if rows.is_linear else 30):
            totals = np.array(list(map(statistics, members, natural)))
            natural = expectations(family, hyper, totals)[0]
        return totals

    def partitions(self) -> np.ndarray:
        is_whole = self._labels is not None and len(self.kept) == self.rows
        return self._labels if is_whole else super().partitions()

    def labels(self) -> np.ndarray:
        labels = np.empty(self.rows, int) if len(self.kept) == self.rows else super().labels()
        labels[self.kept] = self.point
        return labels
