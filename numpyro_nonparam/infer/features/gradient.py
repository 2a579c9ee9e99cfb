# SPDX-License-Identifier: Apache-2.0
"""The block for a feature model that has no closed form."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy.special import expit

from numpyro_nonparam.engine.features import proposals
from numpyro_nonparam.engine.features.fit import linear_guess
from numpyro_nonparam.engine.features.relaxed import RelaxedFeatures, State
from numpyro_nonparam.engine.features.search import (
    MOST_FEATURES,
    FeatureSearch,
    elbow_room,
)
from numpyro_nonparam.engine.features.sticks import rough_sticks
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted, normal_parameters
from numpyro_nonparam.infer.features import factors as feature_factors
from numpyro_nonparam.infer.features.joint import FeatureJoint
from numpyro_nonparam.infer.features.sites import (
    FeatureSites,
    as_float64,
    check_resolution,
    is_unscaled,
)
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import masks
from numpyro_nonparam.ops import programs
from numpyro_nonparam.processes.messages import Capacities

_ATOM_DRAWS = 64


class RelaxedFeatureBlock(Block):
    """
    Annealed gradient steps and moves, from the features that a linear model finds in the data.

    :param obstacle: why there is no closed form.
    :param ignored: observed sites whose densities are left out.
    """

    def __init__(
        self, features: FeatureSites, obstacle: str, ignored: Collection[str] = ()
    ) -> None:
        self.ignored = ignored
        self.features, self.reason, self.sites = features, obstacle, features.connected
        structure = features.structure
        if not (features.is_plain(features.sticks) and is_unscaled(structure.samples[features.z])):
            raise ValueError(
                f"{features.sticks!r} must not be conditioned, masked or reparameterised, and "
                f"neither it nor {features.z!r} may be under `handlers.scale`."
            )
        for name in sorted(self.sites & structure.shapes.keys() & structure.samples.keys()):
            if name != features.z and structure.samples[name]["fn"].is_discrete:
                raise ValueError(
                    f"The latent site {name!r} is discrete and is tied to {features.z!r}. Only one "
                    "discrete site can be fitted in a feature model; sum the other out."
                )
        self.joint = joint = FeatureJoint(features, ignored)
        for name in joint.in_rows:
            if name in structure.shapes and masks(structure.samples[name]["fn"]):
                raise ValueError(
                    f"The latent site {name!r} is masked, so some of its values have no density "
                    "and the bound has no maximum. For missing cells, mask the data's distribution "
                    "alone, as in `Normal(...).mask(seen).to_event(1)`, and leave out `obs_mask`."
                )
        # What belongs to a feature or a row is fitted with the features, never by another guide.
        is_own = joint.owners >= 0
        is_own[joint.slots] = True
        self.factors = {
            name: Factor(factors.normal, features.name if is_own[positions].any() else None, axis=1)
            for name, positions in joint.layout.coordinates.items()
            if name in joint.layout.latents
        }
        self.factors |= features.factors(feature_factors.draws)
        self.method = (
            f"relaxed gradient steps ({features.name!r} has no closed form, as {obstacle})"
        )

    @serial_blas()
    def fit(self, settings: Settings, guess: np.ndarray | None = None) -> BlockFit:
        features, joint, rng = self.features, self.joint, settings.rng
        for name, (values, seen) in zip(joint.observed, joint.data, strict=True):
            table = joint.by_row(name, values)[joint.by_row(name, seen).all(axis=1)]
            if len(table):
                check_resolution(name, table, table.std(axis=0))
        problem = RelaxedFeatures(joint)
        empty = problem.start(joint.layout.initial_point(rng))
        problem.log_concentration = float(np.log(joint.describe(empty.point[0], empty.probs)[1]))
        if guess is None:
            table = problem.residuals(empty)
            guess = (
                proposals.sparse_sources(rng, table)
                if problem.weighted
                else linear_guess(rng, table, elbow_room(features.size))
            )
        guess = guess[np.argsort(-guess.sum(axis=1), kind="stable")][: features.size]
        state = problem.anneal(problem.refit(empty, *proposals.added(empty.probs, guess)))
        if not np.isfinite(state.bound):
            raise ValueError(
                f"The log density of {joint.observed[0]!r} is not finite. Check that the data lie "
                "in its support, and that it is a proper distribution for a row with no features."
            )
        search = FeatureSearch(rng, problem, settings.stopping, features.size, problem.weighted)
        search.fine = max(search.fine, problem.tolerance)  # the bound is only known to about this
        state = search.converge(search.run(state))

        cap = features.process.truncation
        if len(state.probs) == features.size:
            if settings.may_grow and cap is None and features.size < MOST_FEATURES:
                return self._grown(settings, state)
            if search.wants_more(state):
                report_full(features.name, cap, features.size, None)
        state = self._with_sticks(problem, state)
        starts, params = joint.layout.unpack(state.point)
        starts |= features.starts(state.probs, features.size)
        return BlockFit(starts, search.finish(state.bound), {}, params)

    def _with_sticks(self, problem: RelaxedFeatures, state: State) -> State:
        """Sort the features, as the sticks prefer, and refit under the model's own prior."""
        order, features = np.argsort(-state.probs.sum(axis=1), kind="stable"), self.features
        point, probs = problem.arrange(state.point, order), state.probs[order]
        counts = np.pad(probs.sum(axis=1), (0, features.size - len(probs)))
        sticks = self.joint.layout.coordinates[features.sticks]
        point[:, sticks] = rough_sticks(counts, features.num_rows)
        problem.tolerance /= 10
        return problem.maximize(probs, point, steps=300, with_prior=True)

    def _grown(self, settings: Settings, state: State) -> BlockFit:
        name, size = self.features.name, roomy_size(3 * self.features.size // 2)
        model, args, kwargs, _ = self.features.structure.call
        features = FeatureSites(Structure(Capacities(model, {name: size}), args, kwargs), name)
        fit = RelaxedFeatureBlock(features, self.reason, self.ignored).fit(settings, state.probs)
        return fit._replace(sizes={name: size} | fit.sizes)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        return self.features.summary(fitted, _RelaxedScores(self.joint, fitted, params))


class _RelaxedScores:
    def __init__(self, joint: FeatureJoint, fitted: dict[str, Fitted], params: Any) -> None:
        self.joint, self.features, layout = joint, joint.features, joint.layout
        self.log_odds, self.hints = self.features.log_odds(fitted), self.features.hints(fitted)
        shared = [name for name in layout.latents if name not in joint.in_rows]
        self.features.check_shapes(fitted, shared)
        self.point = np.stack([np.zeros(layout.size), np.full(layout.size, np.log(0.1))])
        layout.place_params(self.point[0], params)
        for name in shared:
            loc, scale = normal_parameters(fitted[name])
            self.point[:, layout.coordinates[name]] = loc, np.log(scale)

    @cached_property
    def _atom_draws(self) -> dict[str, np.ndarray]:
        features, joint = self.features, self.joint

        def atoms(vector: Any) -> dict[str, Any]:
            found = {}
            run = joint.run(vector, np.zeros((features.size, features.num_rows)))[0]
            for name, site in run.sites.items():
                is_inside = name in features.connected or site["type"] == "deterministic"
                if (
                    is_inside
                    and joint.is_atom(name)
                    and features.axis(site, features.plate) is None
                ):
                    axis = features.feature_axis(site, getattr(site["value"], "shape", ()))
                    if axis is not None:
                        found[name] = jax.numpy.moveaxis(site["value"], axis, 0)
            return found

        noise = np.random.default_rng(0).normal(size=(_ATOM_DRAWS // 2, joint.layout.size))
        steps = np.concatenate([noise, -noise]) * np.exp(self.point[1]) * joint.layout.is_random
        draws = as_float64(programs.jit(jax.vmap(atoms), calls=1)(self.point[0] + steps))
        return {name: value[:, : len(self.log_odds)] for name, value in draws.items()}

    def atoms(self) -> dict[str, np.ndarray]:
        return {name: draws.mean(axis=0) for name, draws in self._atom_draws.items()}

    def loadings(self) -> np.ndarray:
        return self._loading_draws().mean(axis=0)

    def loading_errors(self) -> np.ndarray:
        return self._loading_draws().std(axis=0)

    def _loading_draws(self) -> np.ndarray:
        if not (draws := self._atom_draws):
            raise ValueError(f"No site has a value for each feature of {self.features.name!r}.")
        sizes = {name: int(np.prod(atom.shape[2:])) for name, atom in draws.items()}
        name = max(sizes, key=lambda name: (name.rpartition("/")[2] == "loadings", sizes[name]))
        return draws[name].reshape(*draws[name].shape[:2], sizes[name])

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        return RelaxedFeatures(self.joint).infer_afresh(self.point, self.log_odds, self.hints)

    def probs(self) -> np.ndarray:
        return expit(self._rows[0].T)

    def log_density(self) -> np.ndarray:
        raise ValueError(
            "Only a linear-Gaussian feature model has a closed-form bound for each row. "
            "`post.to_arviz()` gives any model's pointwise log-likelihoods."
        )

    def imputed(self) -> np.ndarray:
        joint, (logits, point) = self.joint, self._rows
        draws = RelaxedFeatures(joint).draws(logits)
        means = np.mean([joint.describe(point[0], z)[0][0] for z in draws], axis=0)
        values, seen = joint.data[0]
        return np.where(seen, values, means)
