# SPDX-License-Identifier: Apache-2.0
"""What a model says of one HDP: its sites, its priors and its data."""

import hashlib
import numbers
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.topics import Prior
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.topics.groups import GroupedRows, members
from numpyro_nonparam.families.base import Hyper, Parameters
from numpyro_nonparam.families.multinomial import Multinomial
from numpyro_nonparam.infer.mixtures.block import is_plain, quadrature
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, masks, peel, rows_of, unwrap
from numpyro_nonparam.ops.batches import stacked
from numpyro_nonparam.posterior.groups import GroupScores, GroupSummary
from numpyro_nonparam.posterior.mixture import Observed
from numpyro_nonparam.posterior.topics import TopicSummary

CONCENTRATIONS = "concentration", "group_concentration"


class Found(NamedTuple):
    """The components in use, in the order in which they are listed."""

    posteriors: Parameters
    hyper: Hyper
    tables: np.ndarray
    spare: float
    """The weight of all the other components, in tables."""
    group_concentration: float
    counts: np.ndarray
    """Of each fitted group in each component. Documents need none."""
    keys: np.ndarray


class Data(NamedTuple):
    values: Any
    groups: np.ndarray
    weights: np.ndarray
    covariates: np.ndarray | None


class Reading:
    """
    :ivar own: the process's latent sites, without its concentrations.
    :ivar learned: for each concentration, the sample site whose value it is, if any.
    """

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name, self.uses = structure, name, structure.uses[name]
        self.process = process = structure.run.processes[name]
        self.sticks, self.group_sticks = f"{name}/sticks", f"{name}/group_sticks"
        self.atoms = f"{name}/atoms"
        self.hyper = {key: f"{name}/{key}" for key in process.family.initial_hyper()}
        self.own = [self.sticks, self.group_sticks, self.atoms, *self.hyper.values()]
        latents = structure.shapes.keys() & structure.samples.keys()
        values = {id(structure.samples[site]["value"]): site for site in latents}
        self.learned = {key: values.get(id(getattr(process, key))) for key in CONCENTRATIONS}

    def obstacle(self) -> str | None:
        """Why summing out the process's own sites would give some other model, if it would."""
        structure = self.structure
        if not self.uses:
            return "no site has it as its distribution"
        for site in self.own:
            if not is_plain(structure, site):
                return f"{site!r} is conditioned, masked, scaled or reparameterised"
            if others := structure.readers(site) - {*self.own, *self.uses}:
                return f"{min(others)!r} depends on {site!r}"
        for site in self.uses:
            if site in structure.shapes or structure.has_latent_data([site]):
                return f"{site!r} is not observed"
            if peel(structure.samples[site]["fn"])[0]:
                return f"{site!r} is censored or transformed"
        allowed = {site: {self.group_sticks, self.atoms} for site in self.uses}
        return self.foreign(allowed | {self.atoms: set(self.hyper.values())})

    def foreign(self, allowed: dict[str, Any]) -> str | None:
        """The first of these sites that depends on more than it may."""
        for site, parents in allowed.items():
            if others := self.structure.parents[site] - {site, *parents}:
                return f"{site!r} depends on the latent {min(others)!r}"
        return None

    @cached_property
    def family(self) -> Any:
        return self.structure.family(self.name)

    def prior(self, key: str) -> Prior:
        """That of one of the concentrations."""
        if (site := self.learned[key]) is None:
            value = self.structure.constant(lambda run: getattr(run.processes[self.name], key))
            return Prior.fixed(float(value))
        return Prior(*quadrature(self.structure.constant(lambda run: run.sites[site]["fn"])))

    @cached_property
    def data(self) -> Data:
        """The rows of all the sites that use the process, end to end."""

        def get(run: Run) -> Any:
            sites = [run.sites[site] for site in self.uses]
            own = [(unwrap(site["fn"]).index, unwrap(site["fn"]).covariates) for site in sites]
            return own, [(site["value"], site["scale"], masks(site["fn"])) for site in sites]

        parts = []
        for name, (index, covariates), (value, scale, _) in zip(
            self.uses, *self.structure.constant(get), strict=True
        ):
            site = self.structure.data_run([name]).sites[name]
            rows = value.shape[: value.ndim - len(self.family.event_shape)]
            values, weights = rows_of(site)
            if scale is not None and np.any(np.asarray(scale) != 1):
                raise ValueError(
                    f"The rows of {name!r} are scaled, but an HDP seats each exactly once. Repeat "
                    "them, or use NUTS."
                )
            groups = np.broadcast_to(index, rows).ravel()
            parts.append((values, groups, np.asarray(weights, float), covariates))
        values, index, weights, covariates = zip(*parts, strict=True)
        given = None
        if all(own is not None for own in covariates):
            given = stacked([np.asarray(own, float) for own in covariates])
        elif any(own is not None for own in covariates) and not self.process.has_tokens:
            raise ValueError(f"Only some of the sites that use {self.name!r} have covariates.")
        return Data(stacked([*values]), stacked([*index]), stacked([*weights]), given)

    def documents(self) -> scipy.sparse.csr_array:
        """Each group's counts. A masked row adds none."""
        values, index, weights, _ = self.data
        size = len(self.process.groups)
        if weights.all() and np.array_equal(index, np.arange(size)):
            return values
        counts = scipy.sparse.csr_array(members(index, size, weights) @ values)
        counts.sum_duplicates()
        counts.eliminate_zeros()
        return counts

    def rows(self, masked: bool = False) -> GroupedRows:
        """:param masked: whether to keep masked rows, with no weight."""
        (values, index, weights, covariates), size = self.data, len(self.process.groups)
        if not masked and isinstance(self.family, Multinomial) and np.bincount(index).max() == 1:
            raise ValueError(
                f"Each group of {self.name!r} is one `Multinomial` row, which has one label. For a "
                "topic model, in which each token has a label, use `families.Words`."
            )
        rows = Rows(self.family, self.family.encode(values, covariates), weights)
        if masked or weights.all():
            return GroupedRows(rows, index, size)
        kept = np.flatnonzero(weights)
        return GroupedRows(rows.take(kept), index[kept], size)

    def keys(self) -> np.ndarray:
        """A digest of each group's name, in two numbers that a float32 holds exactly."""
        names = () if self.process.has_tokens else self.process.groups
        is_whole = [isinstance(name, numbers.Real) and name == int(name) for name in names]  # type: ignore[call-overload]
        texts = [
            str(int(name) if whole else name) for name, whole in zip(names, is_whole, strict=True)
        ]
        digests = b"".join(hashlib.blake2s(text.encode(), digest_size=8).digest() for text in texts)
        return (np.frombuffer(digests, "<u4") >> 8).reshape(-1, 2).astype(float)

    def summary(self, found: Found) -> Any:
        """Of this reading's rows."""
        family, tables, concentration = self.family, found.tables, float(found.group_concentration)
        if self.process.has_tokens:
            topics = found.posteriors / found.posteriors.sum(axis=1, keepdims=True)
            smoothing = float(family.smoothing(found.hyper))
            return TopicSummary(
                tables, topics, concentration, smoothing, family.columns, self.documents
            )
        places = {tuple(key): place for place, key in enumerate(found.keys.tolist())}
        known = [places.get(tuple(key), -1) for key in self.keys().tolist()]
        data, weights = self.rows(masked=True), np.append(tables, found.spare + 1e-30)
        scores = GroupScores(
            family,
            data.rows,
            jax.tree.map(
                lambda a, b: np.concatenate([a, [b]]), found.posteriors, family.prior(found.hyper)
            ),
            weights / weights.sum(),
            np.log(tables / tables.sum()),
            data,
            concentration,
            np.pad(found.counts, ((0, 1), (0, 0)))[known],
        )
        return GroupSummary(scores, self._observed, tables, self.process.groups)

    def _observed(self) -> Observed:
        values, _, _, covariates = self.data
        given = [*self.structure.call.args, *self.structure.call.kwargs.values()]
        frames = (a for a in given if hasattr(a, "columns") and len(a) == values.shape[0])
        is_real = self.family.is_real and covariates is None
        return Observed(values, covariates, None, next(frames, None), is_real)
