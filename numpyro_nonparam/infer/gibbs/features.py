# SPDX-License-Identifier: Apache-2.0
"""The sampler of a linear-Gaussian feature model."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.engine.gibbs.buffet import Intercept, LinearBuffet
from numpyro_nonparam.engine.gibbs.precision import in_float64
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.infer.block import Settings
from numpyro_nonparam.infer.factors import Fitted
from numpyro_nonparam.infer.features.form import LinearForm, NotLinear
from numpyro_nonparam.infer.features.linear import LinearFeatureBlock
from numpyro_nonparam.infer.features.sites import FeatureSites, check_resolution, vector_sites
from numpyro_nonparam.infer.gibbs.model import Evaluation, Shared, Values, evaluate
from numpyro_nonparam.infer.gibbs.part import Draw, Options, Part, PartState, Phase, Summarized
from numpyro_nonparam.infer.gibbs.summary import thinned
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import unwrap
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.truncation import TruncationWarning

_REFERENCES = 16
_update_loadings = in_float64(LinearBuffet.update_loadings)


class FeaturePart(Part):
    """
    A sweep is the loadings, changes of basis, then each row in turn. The labels are the binary
    features, and the parameters are the loadings, and any intercept.
    """

    counted = "num_features"

    def __init__(self, structure: Structure, name: str, options: Options) -> None:
        super().__init__(structure, name, options)
        if not vector_sites(structure, name):
            self.refuse("no latent site has it as its distribution")
        if options.start is not None or options.parallel or not options.may_grow:
            self.refuse("an IBP takes neither `start` nor `parallel`, and cannot be in `Gibbs`")
        try:
            self.block = LinearFeatureBlock(FeatureSites(structure, name))
        except NotLinear as obstacle:
            self.refuse(f"an IBP must be linear-Gaussian, but {obstacle}. Use StickVI")
        self.form, self.z = self.block.form, self.block.features.z
        self.model_size = self.process.size
        self.loadings, self.rows = self.form.normals["loadings"], self.block.features.num_rows
        self.latents, self.unreported = [self.sticks, self.z, self.loadings], (self.z,)
        self.intercept = self.form.normals.get("intercept")
        self.latents += [self.intercept] if self.intercept else []
        self.sites = {*self.latents, self.form.y}

    def prior_parameters(self, evaluation: Evaluation) -> tuple[Array, Array]:
        return evaluation.run.processes[self.name].concentration, 0.0

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        # Single flips cannot find features under low noise, so the chain starts at a fitted mode.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TruncationWarning)
            fit = self.block.fit(Settings(np.random.default_rng(0), Stopping(1e-4, 500), True))
        self.fitted = fit.starts[self.z].reshape(self.rows, -1) > 0
        self.fitted = self.fitted[:, self.fitted.any(axis=0)]
        shared_sites = self.block.sites - self.sites
        self.suggested = {name: fit.starts[name][0] for name in shared_sites}
        found, harmonic = self.fitted.shape[1], np.sum(1 / np.arange(1, self.rows + 1))
        self._set_sizes(found, concentration * harmonic, 0, found)
        refuse_large(f"A sweep of {self.name!r}", (self.rows, self.capacity), 16, "Use StickVI.")
        check_resolution(self.form.y, self.block.values, self.block.values.std(axis=0))

    def start(self) -> PartState:
        z = np.pad(self.fitted, ((0, 0), (0, self.capacity - self.fitted.shape[1])))
        loadings = np.zeros((self.capacity, self.form.num_columns))
        parameters = loadings, loadings[0] if self.intercept else None
        return PartState(z, z.sum(axis=0, dtype=np.int32), parameters)

    def _buffet(self, evaluation: Evaluation) -> LinearBuffet:
        """Without values, the features and loadings are zero, so the mean is just the offset."""
        form, sites = self.form, evaluation.run.sites
        rows, loadings = unwrap(sites[form.y]["fn"]), unwrap(sites[self.loadings]["fn"])
        return LinearBuffet(
            jnp.asarray(self.block.values) - form.as_table("noise", rows.loc),
            jnp.asarray(self.block.seen, float),
            jnp.asarray(form.as_table("noise", rows.scale)[0], float),
            jnp.asarray(form.as_table("loadings", loadings.loc)[0], float),
            jnp.asarray(form.as_table("loadings", loadings.scale)[0], float),
            jnp.asarray(self.prior_parameters(evaluation)[0], float),
        )

    def _intercept(self, evaluation: Evaluation) -> Intercept | None:
        if self.intercept is None:
            return None
        fn = unwrap(evaluation.run.sites[self.intercept]["fn"])
        tables = (self.form.as_table("intercept", own)[0] for own in (fn.loc, fn.scale))
        return Intercept(*(jnp.asarray(own, float) for own in tables))

    def _less_intercept(self, buffet: LinearBuffet, intercept: Array) -> LinearBuffet:
        return buffet._replace(values=buffet.values - intercept) if self.intercept else buffet

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        (loadings, intercept), prior = state.parameters, self._intercept(evaluation)
        total = self._buffet(evaluation).log_prior(state.counts, loadings)
        return total + (prior.log_prob(intercept) if prior else 0)

    def log_likelihood(self, shared: Shared, state: PartState) -> Array:
        (loadings, intercept), buffet = state.parameters, self._buffet(self.model.evaluate(shared))
        return self._less_intercept(buffet, intercept).log_likelihood(state.labels, loadings)

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        evaluation, keys = self.model.evaluate(shared), jax.random.split(key, 5)
        buffet, prior = self._buffet(evaluation), self._intercept(evaluation)
        loadings = _update_loadings(buffet, keys[0], state.labels, prior)
        z, loadings = buffet.change_basis(keys[4], state.labels, loadings, prior)
        loadings, intercept = loadings[: self.capacity], loadings[-1] if prior else None
        z, loadings = self._less_intercept(buffet, intercept).update_rows(keys[1], z, loadings)
        counts = z.sum(axis=0, dtype=np.int32)
        order, log_chances = buffet.leading(keys[2], counts, self.size)
        log_sticks = jnp.minimum(jnp.diff(log_chances, prepend=0), -1e-30)
        reported = jnp.vstack([loadings, buffet.fresh(keys[3], self.size)])[order]
        columns = np.delete(self.structure.shapes[self.loadings].shape, self.form.axis or 0)
        rows = jnp.pad(z, ((0, 0), (0, self.size)))[:, order].astype(float)
        sites = {
            self.sticks: log_sticks - jnp.log(-jnp.expm1(log_sticks)),
            self.loadings: jnp.moveaxis(reported.reshape(-1, *columns), 0, self.form.axis or 0),
            self.z: rows.reshape(*self.block.features.shape[:-1], -1),
            f"{self.name}/counts": rows.sum(axis=0).astype(np.int32),
        }
        if intercept is not None and self.intercept:
            sites[self.intercept] = intercept.reshape(self.structure.shapes[self.intercept].shape)
        state = PartState(z, counts, (loadings, intercept))
        density = self.log_prior(shared, evaluation, state) + self.log_likelihood(shared, state)
        return Draw(state, sites, density + buffet.log_patterns(counts), (counts > 0).all())

    def extras(self) -> dict[str, Any]:
        return {f"{self.name}/counts": jax.ShapeDtypeStruct((self.size,), np.int32)}

    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        """The draws' features are matched, and their moments go to the closed form's summary."""
        draws, axis = thinned(samples, 1), self.form.axis or 0
        loadings = np.moveaxis(draws[self.loadings], axis, 1).astype(float)
        counts, flat = draws[f"{self.name}/counts"], loadings.reshape(*loadings.shape[:2], -1)
        places, signs = _recurring(flat, counts, may_flip=self.intercept is not None)
        every, size = np.arange(len(flat))[:, None], places.shape[1]
        matched, counts = flat[every, places], counts[every, places]
        chances = _mean(np.where(signs < 0, self.rows - counts, counts), signs) / (self.rows + 1)
        order = np.argsort(-chances)
        chances, matched, signs = chances[order], matched[:, order], signs[:, order, None]
        means = _mean(signs * matched, signs)
        spreads = np.sqrt(_mean((signs * matched - means) ** 2, signs)) + 1e-30

        def moments(values: np.ndarray) -> np.ndarray:
            return np.stack([values.mean(axis=0), values.std(axis=0) + 1e-30])

        def unconstrained(draw: Values) -> Values:
            sites = evaluate(reported.call, Shared({}, draw)).run.sites
            return {n: biject_to(sites[n]["fn"].support).inv(draw[n]) for n in self.suggested}

        free = jax.device_get(programs.jit(jax.vmap(unconstrained), calls=1)(draws))
        starts = {name: moments(np.asarray(values, float)) for name, values in free.items()}
        starts[self.loadings] = self.block.as_site(np.stack([means, spreads]), self.size)
        if self.intercept:
            # Undoing a complement moves the intercept. Draws in another basis are left out.
            intercepts = draws[self.intercept]
            shifts = (matched * (signs < 0)).sum(axis=1).reshape(intercepts.shape)
            found = np.abs(signs).sum(axis=(1, 2))
            starts[self.intercept] = moments((intercepts + shifts)[found == found.max()])
        fractions = np.minimum(chances / np.append(1, chances[:-1]), 1 - 1e-9)
        logits = np.pad(np.log(fractions / (1 - fractions)), (0, self.size - size))
        # A logit's variance is about 1 / successes + 1 / failures.
        successes, failures = self.rows * chances, -self.rows * np.diff(chances, prepend=1)
        errors = np.sqrt(1 / (successes + 1) + 1 / (failures + 1))
        starts[self.sticks] = np.stack([logits, np.pad(errors, (0, self.size - size))])
        starts[self.block.features.listed] = 1.0 * (np.arange(self.size) < size)
        numbers = samples[f"{self.name}/{self.counted}"]
        arrays = {"starts": starts, "count_probs": np.bincount(numbers.ravel()) / numbers.size}
        return Summarized(features_from_draws(reported, self.name, arrays), lambda: arrays)


def features_from_draws(structure: Structure, name: str, arrays: dict[str, Any]) -> Any:
    fitted = {site: Fitted(start, np.zeros_like(start)) for site, start in arrays["starts"].items()}
    summary = LinearFeatureBlock(FeatureSites(structure, name)).summaries(fitted, {})[name]
    summary.num_features_probs = arrays["count_probs"]
    summary.stored = (*summary.stored, "num_features_probs")
    return summary


def nearest_slots(features: FeatureSites, samples: Values, loadings: np.ndarray) -> np.ndarray:
    """
    For each chain and draw, the slot whose loadings are nearest to each of these; or ``~slot``, if
    it holds the feature's complement.
    """
    form = LinearForm(features)
    drawn = np.moveaxis(samples[form.normals["loadings"]], form.axis or 0, 2).astype(float)
    drawn = drawn.reshape(*drawn.shape[:3], -1)
    products = drawn @ loadings.T
    closeness = np.abs(products) if "intercept" in form.normals else products
    slots = np.argmin((drawn**2).sum(axis=-1, keepdims=True) - 2 * closeness, axis=2)
    is_flipped = np.take_along_axis(products < closeness, slots[:, :, None], axis=2)[:, :, 0]
    return np.where(is_flipped, ~slots, slots)


def _mean(values: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Over the draws that have each feature."""
    return values.mean(axis=0, where=signs != 0)


def _recurring(
    loadings: np.ndarray, counts: np.ndarray, may_flip: bool
) -> tuple[np.ndarray, np.ndarray]:
    """
    For each feature that most draws have, its place in every draw, and a sign: 1 if the draw has
    it, -1 if it has its complement, and otherwise 0. Most draws that have a feature have it as 1.

    Each draw's features are matched one to one to those of a reference draw. A match counts if it
    is in use, and nearer than half the feature's own length, so those that come and go with faint
    loadings drop out. The reference is the one, of a few, with the most matches.
    """
    from scipy.optimize import linear_sum_assignment  # these are slow to import
    from scipy.spatial.distance import cdist

    far = 1e6 * np.abs(loadings).max()

    def match(draw: int, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reference, matches = loadings[draw][counts[draw] > 0], []
        for own, used in zip(loadings[among], counts[among] > 0, strict=True):
            same, flipped = cdist(reference, own), cdist(-reference, own) if may_flip else far
            distances = np.where(used, np.minimum(same, flipped), far)
            pairs = linear_sum_assignment(distances)
            is_near = distances[pairs] < np.linalg.norm(reference, axis=1) / 2
            matches.append((pairs[1], np.where(same <= flipped, 1, -1)[pairs] * is_near))
        places, signs = map(np.array, zip(*matches, strict=True))
        recurs = np.abs(signs).mean(axis=0) > 0.5
        return places[:, recurs], (signs * np.where(signs.sum(axis=0) < 0, -1, 1))[:, recurs]

    few = np.linspace(len(loadings) - 1, 0, _REFERENCES).astype(int)
    best = max(few, key=lambda draw: np.abs(match(draw, few)[1]).sum())
    return match(best, np.arange(len(loadings)))
