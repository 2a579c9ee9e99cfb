# SPDX-License-Identifier: Apache-2.0
"""The rows-by-components terms of a mixture, read from runs of the model."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.engine.gradient.slot_start import Guess, gaussian_guess
from numpyro_nonparam.engine.gradient.slots import Labels
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.gradient.joint import Joint, Rerun
from numpyro_nonparam.infer.gradient.sampled_rows import SampledRows
from numpyro_nonparam.infer.mixtures.block import is_plain
from numpyro_nonparam.infer.mixtures.observed import observed, refuse_subsampled_groups
from numpyro_nonparam.infer.mixtures.uses import Use, fingerprint, refuse_changed_units
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, unwrap
from numpyro_nonparam.ops.arrays import Array, namespace, normalize
from numpyro_nonparam.ops.programs import bucket
from numpyro_nonparam.posterior.mixture import MixtureSummary, Observed, in_use


class Terms(ABC):
    """
    :ivar sites: the sample sites whose densities the terms are.
    :ivar parents: the latent sites that the components depend on.
    :ivar sticks: the site of the weights' sticks, if they can be integrated out.
    :ivar labels: the discrete sites that are summed out.
    :ivar picks_rows: whether :meth:`terms` reads only the rows that it is asked for.
    """

    structure: Structure
    name: str
    size: int
    truncation: int | None
    sites: list[str]
    parents: frozenset[str]
    sticks: str | None = None
    labels: tuple[str, ...] = ()
    family: Any = None
    process: Any = None
    is_gated = False
    picks_rows = False

    @abstractmethod
    def rows(self, run: Run) -> tuple[Array, Array]:
        """Numbers that place each row, and the rows' weights. The run's data must be concrete."""

    @abstractmethod
    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        """The log-likelihoods ``(K, rows)`` of the rows in ``index``, and their log weights."""

    def padded(self, index: np.ndarray | None, count: int) -> tuple[np.ndarray | None, int]:
        """An index of ``count`` rows, repeated to fill a bucket if that helps, and its length."""
        if not self.picks_rows:
            return index, count
        return np.resize(np.arange(count) if index is None else index, bucket(count)), bucket(count)

    def observed(self) -> Observed:
        return Observed(np.asarray(self.rows(self.structure.data_run(self.sites))[0], float))

    def atoms(self, run: Run) -> dict[str, Array]:
        return _by_component({name: run.sites[name]["value"] for name in self.parents}, self.size)

    @property
    def summed(self) -> list[Any]:
        """The latent sites that take no gradient steps."""
        return [self.sticks, *self.labels]

    @property
    def shares_labels(self) -> bool:
        """Whether all draws of the other sites share one set of labels, from :meth:`relabel`."""
        return self.structure.has_latent_data(self.sites)

    @np.errstate(all="ignore")
    def relabel(self, labels: Labels, logits: np.ndarray) -> Labels:
        """The best responsibilities for logits that were averaged over the draws."""
        shares = np.zeros_like(logits)
        shares[labels.active], evidence = normalize(logits[labels.active])
        return Labels(shares, labels.active, evidence)

    def guess(self, rng: np.random.Generator, table: np.ndarray, weights: np.ndarray) -> Guess:
        """Labels to start from, given :meth:`rows`."""
        return gaussian_guess(rng, table, weights)._replace(by_position=self.is_gated)

    @property
    def _keys(self) -> tuple[str, str, str]:
        return self.sticks or f"{self.name}/counts", f"{self.name}/listed", f"{self.name}/units"

    def factors(self) -> dict[str, Factor]:
        """Those of the summed sites, and the arrays that the summary reads."""
        own = dict.fromkeys(self._keys, Factor(None))
        return own | ({self.sticks: Factor(factors.sticks)} if self.sticks else {})

    def starts(self, labels: Labels, weights: np.ndarray, listed: np.ndarray) -> dict[str, Any]:
        arrays = labels.shares @ weights, 1.0 * listed, fingerprint(self.process)
        return dict(zip(self._keys, arrays, strict=True))

    def summary(self, joint: Joint, fitted: dict[str, Fitted], vectors: np.ndarray) -> Any:
        """:param vectors: draws of the joint's vector."""
        own, listed, units = (fitted[key] for key in self._keys)
        refuse_changed_units(self.name, units.start, self.process)
        order = in_use(counts := factors.counts(own), listed.start)
        scores = SampledRows(joint, self, counts, order, vectors)
        return MixtureSummary(counts[order], scores, self.family, self.observed)


class ProcessTerms(Terms):
    """A ``DPMixture``, whose labels are already summed out."""

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name = structure, name
        self.process = process = structure.run.processes[name]
        self.size, self.truncation = process.num_components, process.truncation
        self.sites = structure.uses[name]
        self.family, self.is_gated = process.family, process.gate is not None
        sticks = f"{name}/sticks"
        # Sticks that only weigh the components can be integrated out, given the counts.
        is_conjugate = is_plain(structure, sticks) and not (
            structure.readers(sticks) or self.is_gated
        )
        self.sticks = sticks if is_conjugate else None
        self.parents = frozenset().union(*(structure.parents[site] for site in self.sites))
        refuse_subsampled_groups(structure, name)
        tables = [Use(structure.samples[site]).by_row() for site in self.sites]
        forms = {own and tuple(part is None for part in own) for own in tables}
        self.picks_rows = len(forms) == 1 and None not in forms and not process.batch_shape

    def rows(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        uses = [Use(run.sites[site]) for site in self.sites]
        return np.vstack([use.table() for use in uses]), np.hstack([use.weights() for use in uses])

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        mixture, uses = run.processes[self.name], [Use(run.sites[site]) for site in self.sites]
        rows = slice(None) if index is None else index
        if self.picks_rows:
            parts = zip(*(use.by_row() for use in uses), strict=True)
            values, *given = (
                None if own[0] is None else namespace(*own).concatenate(own)[rows] for own in parts
            )
            mixture = mixture.given_checked(*given)
            log_weights = mixture.log_weights.reshape(-1, self.size)
            return mixture.component_log_probs(values).T, log_weights.T
        log_weights = mixture.log_weights[:, None]
        if self.is_gated:
            log_weights = jnp.concatenate([use.mixture.log_weights for use in uses]).T[:, rows]
        return jnp.hstack([use.log_likelihoods() for use in uses])[:, rows], log_weights

    def observed(self) -> Observed:
        return observed(self.structure, self.name)

    def atoms(self, run: Run) -> dict[str, Array]:
        """The component's own sites; or, if it came ready, its arguments."""
        plate = f"{self.name}/components"
        own = {
            name.removeprefix(f"{self.name}/"): site["value"]
            for name, site in run.sites.items()
            if site["type"] in ("sample", "deterministic")
            and name.startswith(f"{self.name}/")
            and name != f"{self.name}/atoms"
            and any(frame.name == plate for frame in site["cond_indep_stack"])
        }
        if own:
            return own
        arguments = unwrap(run.processes[self.name].component).get_args()
        return _by_component(
            arguments | {n: run.sites[n]["value"] for n in self.parents}, self.size
        )


def _by_component(values: dict[str, Any], size: int) -> dict[str, Array]:
    return {name: value for name, value in values.items() if np.shape(value)[:1] == (size,)}
