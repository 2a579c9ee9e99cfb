# SPDX-License-Identifier: Apache-2.0
"""Which of a model's sites make up a feature model, and what both ways of fitting one share."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

from numpyro_nonparam.engine.features.relaxed import CERTAIN
from numpyro_nonparam.engine.features.sticks import stick_log_odds
from numpyro_nonparam.infer.factors import Factor, Fitted, normal_parameters
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Site, masks, unwrap
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_numbers, column_names, refuse
from numpyro_nonparam.posterior.features import FeatureScores, FeatureSummary
from numpyro_nonparam.processes.messages import Capacities


def vector_sites(structure: Structure, name: str) -> list[str]:
    """The latent sites that have an ``IBP`` as their distribution."""
    rows = structure.run.processes[name].rows
    return [
        site
        for site, message in structure.samples.items()
        if unwrap(message["fn"]) is rows and site in structure.shapes
    ]


class FeatureSites:
    """
    :ivar z: the site of the rows' feature vectors.
    :ivar connected: the sample and ``param`` sites that any chain of dependence ties to it.
    """

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name = structure, name
        self.process = structure.run.processes[name]
        self.size, self.sticks, self.listed = self.process.size, f"{name}/sticks", f"{name}/listed"
        self.z, *others = vector_sites(structure, name)
        if others:
            raise ValueError(
                f"{self.z!r} and {others[0]!r} both hold rows of {name!r}. Sample all the rows at "
                "one site, and slice its value."
            )
        frames = structure.samples[self.z]["cond_indep_stack"]
        self.shape = structure.shapes[self.z].shape
        if len(frames) != 1 or math.prod(self.shape) != frames[0].size * self.size:
            raise ValueError(
                f"{self.z!r} must be sampled inside exactly one plate, over the rows; it is in "
                f"{[frame.name for frame in frames]} and has shape {self.shape}."
            )
        self.plate, self.num_rows = frames[0].name, frames[0].size
        self.connected = _connected(structure, self.z)
        samples = [site for site in structure.samples if site in self.connected]
        self.observed = [site for site in samples if structure.samples[site]["is_observed"]]
        if not self.observed:
            raise ValueError(f"Nothing observed depends on {self.z!r}, so there is nothing to fit.")

    def is_plain(self, name: str) -> bool:
        """Whether a site is latent, and neither masked nor scaled."""
        site = self.structure.run.sites[name]
        is_latent = site["type"] == "sample" and name in self.structure.shapes
        return is_latent and is_unscaled(site) and not masks(site["fn"])

    def axis(self, site: Site, plate: str) -> int | None:
        """The axis of a site's value along which a plate runs, counted from the end."""
        event_dim = site["fn"].event_dim if site["type"] == "sample" else 0
        return next((f.dim - event_dim for f in site["cond_indep_stack"] if f.name == plate), None)

    def feature_axis(self, site: Site, shape: tuple[int, ...]) -> int | None:
        """The axis that runs over the features: that of their plate, or else one of their size."""
        axis, rows = self.axis(site, f"{self.name}/features"), self.axis(site, self.plate)
        # Only a sample site says how many event dimensions follow its plates.
        if axis is not None and site["type"] == "sample":
            return axis
        fitting = [a for a in range(-len(shape), 0) if shape[a] == self.size and a != rows]
        if fitting and site["name"] != self.sticks and site["name"] in self._wider:
            wider = getattr(self._wider[site["name"]]["value"], "shape", ())
            if len(wider) == len(shape):
                fitting = [a for a in fitting if wider[a] != self.size]
        return next(iter(fitting), None)

    @cached_property
    def _wider(self) -> dict[str, Site]:
        """
        The sites with room for one more feature, which tells the features from as many columns.
        Empty if the model's shapes are fixed.
        """
        model, args, kwargs, _ = self.structure.call
        try:
            return Structure(Capacities(model, {self.name: self.size + 1}), args, kwargs).run.sites
        except (TypeError, ValueError, AssertionError):
            return {}

    def data(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """An observed site's values, with 0 in masked cells, and which cells are not masked."""
        site = self.structure.data_run([name]).sites[name]
        seen = observed_cells(site)
        values = as_numbers(np.where(seen, site["value"], 0), name)
        problem = "but a missing cell must be masked, as in `Normal(...).mask(~isnan(y))`"
        refuse(np.isnan(values), values, name, problem)
        return values, seen

    def factors(self, build: Any) -> dict[str, Factor]:
        return {self.z: Factor(build, self.name, axis=0), self.listed: Factor(None)}

    def starts(self, probs: np.ndarray, size: int) -> dict[str, np.ndarray]:
        """The starts of those factors, for ``size`` slots of which ``probs`` fills the first."""
        logits = logit(np.pad(probs, ((0, size - len(probs)), (0, 0)))).clip(-CERTAIN, CERTAIN)
        listed = 1.0 * (np.arange(size) < len(probs))
        return {self.z: logits.T.reshape(-1, *self.shape[1:-1], size), self.listed: listed}

    def log_odds(self, fitted: dict[str, Fitted]) -> np.ndarray:
        """The prior log odds of the features in use, which come first."""
        used = np.count_nonzero(fitted[self.listed].start)
        return stick_log_odds(normal_parameters(fitted[self.sticks])[0][:used])

    @staticmethod
    def numbered(ranks: np.ndarray) -> np.ndarray:
        """
        Those features as they are numbered. After an update, the earlier ones lead.

        :param ranks: the start of ``listed``. It is negative where a feature only cuts up noise.
        """
        return np.argsort(np.abs(ranks[ranks != 0]), kind="stable")

    def summary(
        self, fitted: dict[str, Fitted], scores: FeatureScores, order: Any = None
    ) -> dict[str, Any]:
        """:param order: the features to list, if not all that are in use."""
        call, sticks = self.structure.call, np.array(normal_parameters(fitted[self.sticks]))
        tables = [
            a.head if isinstance(a, Batches) else a for a in (*call.args, *call.kwargs.values())
        ]
        columns = next(filter(None, map(column_names, tables)), None)
        order = self.numbered(fitted[self.listed].start) if order is None else order
        chances = expit(self.log_odds(fitted))[order]
        return {self.name: FeatureSummary(chances, scores, sticks, columns, order)}

    def check_shapes(self, fitted: dict[str, Fitted], names: list[str]) -> None:
        """Refuse arguments that give these sites other shapes than they were fitted with."""
        for name in names:
            found, shape = fitted[name].start.shape[1:], self.structure.shapes[name].shape
            if found != shape:
                raise ValueError(
                    f"{name!r} was fitted with shape {found}, but these arguments give it shape "
                    f"{shape}. New rows must have the same columns."
                )

    def hints(self, fitted: dict[str, Fitted]) -> list[np.ndarray]:
        """The guide's own chances, if they could be for these rows, for a search to improve on."""
        if self.z not in fitted or fitted[self.z].start.shape != self.shape:
            return []
        logits = np.add(*fitted[self.z]).reshape(self.num_rows, self.size)
        return [expit(logits.T[: len(self.log_odds(fitted))])]


def is_unscaled(site: Site) -> bool:
    """Reading a minibatch as if it were all the data leaves its sites with a scale of 1."""
    return site["scale"] is None or (isinstance(site["scale"], float) and site["scale"] == 1)


def observed_cells(site: Site) -> Array:
    """For each cell of a site's value, whether no mask hides it."""
    found = masks(site["fn"])
    xp = namespace(*(mask for mask, _ in found))
    seen = xp.ones(np.shape(site["value"]), bool)
    for mask, event_dim in found:
        seen = seen & xp.reshape(mask, np.shape(mask) + (1,) * event_dim).astype(bool)
    return seen


def check_resolution(name: str, values: np.ndarray, spread: np.ndarray) -> None:
    """Refuse data whose offset leaves JAX's float type too coarse for their noise."""
    dtype = jnp.result_type(float)
    if np.any((spread > 0) & (spread < 10 * np.spacing(np.abs(values.mean(axis=0)).astype(dtype)))):
        raise ValueError(
            f"`{name}` lies too far from zero, for how little noise it has, to take gradient steps "
            f"in {dtype}. Centre the data, or call `numpyro.enable_x64()`."
        )


def as_float64(tree: Any) -> Any:
    return jax.tree.map(lambda array: np.asarray(array, float), tree)


def _connected(structure: Structure, start: str) -> set[str]:
    groups = [{site, *parents} for site, parents in structure.parents.items()]
    groups += [{*uses, f"{name}/sticks"} for name, uses in structure.uses.items()]
    found = {start}
    while more := set().union(*(group for group in groups if group & found)) - found:
        found |= more
    return found
