# SPDX-License-Identifier: Apache-2.0
"""The variational fit of an HDP."""

from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.allocations.mixture import beta_parameters
from numpyro_nonparam.allocations.topics import Franchise, later_sums
from numpyro_nonparam.distributions import LogitBeta
from numpyro_nonparam.engine.progress import Progress
from numpyro_nonparam.engine.topics.groups import GroupSearch
from numpyro_nonparam.engine.topics.passes import Corpus, Earlier
from numpyro_nonparam.engine.topics.refine import Estimates, refine, refine_groups
from numpyro_nonparam.engine.topics.search import MOST_TOPICS, Search
from numpyro_nonparam.families.base import Hyper, Parameters
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.mixtures.block import is_plain, numbered
from numpyro_nonparam.infer.mixtures.uses import fingerprint, refuse_changed_units
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.topics.reading import CONCENTRATIONS, Found, Reading
from numpyro_nonparam.infer.tracing import unwrap
from numpyro_nonparam.ops import distributed


class Solution(NamedTuple):
    """What either search found."""

    statistics: np.ndarray
    hyper: Hyper
    counts: np.ndarray
    """Of each group in each component."""
    tables: np.ndarray
    group_concentration: np.ndarray
    """As :meth:`.Prior.peak` gives it."""
    progress: Progress
    binds: bool


def solve(
    reading: Reading, franchise: Franchise, settings: Settings, cap: int, earlier: Any = None
) -> Solution:
    """Run the search that suits the family."""
    rng, stopping = settings.rng, settings.stopping
    if not reading.process.has_tokens:
        if not reading.data.weights.any():
            raise ValueError(
                f"Every row of {reading.name!r} is masked, so there is nothing to fit."
            )
        search = GroupSearch(rng, reading.rows(), franchise, stopping, cap)
        rows, peak = refine_groups(rng, search.data, franchise, search.run())
        counts, progress = rows.counts.sum(axis=0, dtype=float), search.progress
        return Solution(
            rows.statistics, rows.hyper, counts, rows.tables, peak, progress, search.binds
        )
    documents, seed = reading.documents(), int(rng.integers(2**63))
    corpus = Corpus(documents, reading.family, franchise, seed, earlier)
    place = settings.checkpoint.within("topics", franchise, cap, corpus.identity)
    topics = Search(rng, corpus, stopping, cap, place)
    state, _, binds = topics.run()
    if topics.progress.converged:
        found, is_short = refine(np.random.default_rng([seed, 1]), corpus, documents, state, cap)
    else:
        found, is_short = Estimates.of(corpus, state), False
    return Solution(
        np.vstack([found.words.sum(axis=0, dtype=float), found.words], dtype=float).T,
        reading.family.hyper(found.smoothing),
        found.documents,
        found.tables,
        found.group_concentration,
        topics.progress,
        binds or is_short,
    )


def _group_sticks(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """The model's own sticks, updated by the counts, so that unused ones are exactly the prior."""
    (taken, left), counts = beta_parameters(unwrap(prior)), factors.counts(fitted)
    if counts.shape[0] != taken.shape[0]:
        if process.has_tokens and isinstance(process.groups, range):
            return prior  # these are new documents
        raise ValueError(f"the parameters are of {counts.shape[0]} groups")
    sticks = LogitBeta(taken + counts[:, :-1], left + later_sums(counts), validate_args=False)
    return sticks.to_event(1)


class HDPBlock(Block):
    """An HDP with its concentrations and its rows. Nothing else in the model may touch them."""

    method = "closed form"

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name = structure, name
        self.reading = reading = Reading(structure, name)
        self.learned = [site for site in reading.learned.values() if site is not None]
        self.factors = {
            reading.sticks: Factor(factors.sticks),
            reading.group_sticks: Factor(_group_sticks, name),
            reading.atoms: Factor(factors.atoms, name),
        }
        self.factors |= dict.fromkeys(reading.hyper.values(), Factor(factors.point))
        self.factors |= dict.fromkeys(self.learned, Factor(factors.normal))
        self.sites = {*self.factors, *reading.uses}
        self.factors |= {f"{name}/{key}": Factor(None) for key in ("listed", "units", "keys")}
        if reading.process.has_tokens:
            self.modes = frozenset({"processes", "checkpoint", "update"})
        if reason := reading.obstacle() or self._tied():
            raise ValueError(
                f"The HDP {name!r} has no variational fit here, as {reason}. NUTS and NumPyro's "
                "own autoguides take any model, given a `truncation`."
            )

    def _tied(self) -> str | None:
        reading, structure = self.reading, self.structure
        top, group = reading.learned.values()
        readers = {top: reading.sticks, group: reading.group_sticks}
        if top is not None and top == group:
            return f"{top!r} is both of its concentrations"
        for site in self.learned:
            if not is_plain(structure, site):
                return f"{site!r} is masked or scaled"
            if others := structure.readers(site) - {readers[site]}:
                return f"{min(others)!r} depends on {site!r}"
        allowed = {reading.sticks: {top}, reading.group_sticks: {reading.sticks, group}}
        return reading.foreign(allowed | dict.fromkeys(self.learned, ()))

    def fit(self, settings: Settings) -> BlockFit:
        reading, name, process = self.reading, self.name, self.reading.process
        if self.structure.call.is_batch:
            raise ValueError(
                f"{name!r} has proportions for each group, so the guide needs all the rows. Pass "
                "them, and select the minibatch in the model with `hdp[rows]`."
            )
        franchise = Franchise(*map(reading.prior, CONCENTRATIONS))
        size, cap, family = process.num_components, process.truncation, reading.family
        prior = [fingerprint(process), *franchise.top, *franchise.group, cap or 0, family.size]
        distributed.agree(np.hstack(prior), f"prior of {name!r}")
        earlier = self._earlier(settings.earlier) if settings.earlier else None
        fit = solve(reading, franchise, settings, cap or MOST_TOPICS, earlier)
        found = len(fit.tables)
        if fit.binds:
            report_full(name, cap or MOST_TOPICS, cap or MOST_TOPICS, None)
        if cap is None and found >= size:
            if not settings.may_grow:
                report_full(name, None, size, found)
            size = roomy_size(found)

        order, spare = np.argsort(-fit.tables, kind="stable"), (0, size - found)
        known = 0 if earlier is None else len(earlier.tables)
        statistics = np.pad(fit.statistics[order], (spare, (0, 0)))
        starts = {site: fit.hyper[key] for key, site in reading.hyper.items()} | {
            reading.sticks: np.pad(fit.tables[order], spare),
            reading.group_sticks: np.pad(fit.counts[:, order], ((0, 0), spare)),
            reading.atoms: factors.pack(family.update(family.prior(fit.hyper), statistics)),
            f"{name}/listed": np.pad(1.0 + np.minimum(order, known), spare),
            f"{name}/units": fingerprint(process),
            f"{name}/keys": reading.keys(),
        }
        peaks = franchise.concentration(fit.tables), fit.group_concentration
        for site, peak in zip(reading.learned.values(), peaks, strict=True):
            starts |= {} if site is None else {site: peak[1:]}
        return BlockFit(
            starts, fit.progress, {name: size} if size != process.num_components else {}
        )

    def _earlier(self, starts: dict[str, np.ndarray]) -> Earlier:
        found = self._found({site: Fitted(a, np.zeros_like(a)) for site, a in starts.items()})
        cap, smoothing = self.reading.process.truncation, self.reading.family.smoothing(found.hyper)
        if cap and len(found.tables) > cap:
            raise ValueError(f"The posterior has more than the {cap} components of {self.name!r}.")
        words = np.ascontiguousarray(np.maximum(found.posteriors - smoothing, 0).T, np.float32)
        return Earlier(words, found.tables, float(found.group_concentration), float(smoothing))

    def _concentration(self, key: str, fitted: dict[str, Fitted]) -> float:
        if (site := self.reading.learned[key]) is None:
            return self.reading.prior(key).values[0]
        prior = self.reading.prior(key)
        return np.interp(factors.normal_parameters(fitted[site])[0], prior.free, prior.values)

    def _found(self, fitted: dict[str, Fitted]) -> Found:
        reading, name, family = self.reading, self.name, self.reading.family
        refuse_changed_units(name, fitted[f"{name}/units"].start, reading.process)
        hyper = {key: fitted[site].start for key, site in reading.hyper.items()}
        tables = factors.counts(fitted[reading.sticks])
        order = numbered(tables, fitted[f"{name}/listed"].start)
        atoms = Fitted(*(array[order] for array in fitted[reading.atoms]))
        posteriors: Parameters = factors.posteriors(atoms, family, family.prior(hyper))
        keys = fitted[f"{name}/keys"].start
        counts = factors.counts(
            Fitted(*(a[: len(keys), order] for a in fitted[reading.group_sticks]))
        )
        top, group = (self._concentration(key, fitted) for key in CONCENTRATIONS)
        return Found(posteriors, hyper, tables[order], top, group, counts, keys)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        return {self.name: self.reading.summary(self._found(fitted))}
