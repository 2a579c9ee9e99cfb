# SPDX-License-Identifier: Apache-2.0
r"""
The moves of the linear-Gaussian feature model, :math:`y_{nd} \sim N(z_n^\top a_d, \sigma_d^2)` with
:math:`a_{kd} \sim N(m_d, s_d^2)`, under the Indian buffet process. An intercept is a feature that
every row has, with a normal prior of its own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, ndtri
from jax.scipy.stats import norm

from numpyro_nonparam.engine.gibbs.restaurant import pick, uniforms
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws


class Intercept(NamedTuple):
    """The prior of each column's intercept."""

    mean: Array
    scale: Array

    def log_prob(self, value: Array) -> Array:
        return norm.logpdf(value, *self).sum()


class LinearBuffet(NamedTuple):
    """
    Features ``z`` have shape ``(rows, capacity)``, and ``loadings`` ``(capacity, columns)``.

    :param values: the table, less any offset.
    :param seen: 1 for each cell that is not missing.
    """

    values: Array
    seen: Array
    noise: Array
    mean: Array
    scale: Array
    concentration: Array

    def log_prior(self, counts: Array, loadings: Array) -> Array:
        """Less the terms that depend on nothing but the features."""
        harmonic = np.sum(1 / np.arange(1, len(self.values) + 1))
        each = jnp.log(self.concentration) + self._log_loadings(loadings)
        return jnp.where(counts > 0, each, 0).sum() - self.concentration * harmonic

    def _log_loadings(self, loadings: Array) -> Array:
        return norm.logpdf(loadings, self.mean, self.scale).sum(axis=-1)

    def log_patterns(self, counts: Array) -> Array:
        """Those other terms, for features in no particular order."""
        each = jnp.where(counts > 0, self._log_pattern(counts), 0)
        return each.sum() - gammaln(1.0 + (counts > 0).sum())

    def _log_pattern(self, counts: Array) -> Array:
        """The rate at which the prior gives a feature to just these many given rows."""
        rows = len(self.values)
        each = gammaln(1.0 * counts) + gammaln(rows + 1.0 - counts) - gammaln(rows + 1.0)
        return jnp.where(counts > 0, each, -jnp.inf)

    def log_likelihood(self, z: Array, loadings: Array) -> Array:
        means = jnp.matmul(z, loadings, precision="highest")
        return (self.seen * norm.logpdf(self.values, means, self.noise)).sum()

    def fresh(self, key: Array, size: int) -> Array:
        """Loadings from their prior."""
        return self.mean + self.scale * ndtri(uniforms(key, size, len(self.mean)))

    def update_rows(self, key: Array, z: Array, loadings: Array) -> tuple[Array, Array]:
        r"""
        Gibbs steps for each row in turn. It takes a feature that :math:`m` other rows have with
        prior chance :math:`m / n`. It then redraws how many it has alone, a priori
        :math:`\mathrm{Poisson}(\alpha / n)`, with their loadings integrated out, and draws those.
        """
        (rows, capacity), columns = z.shape, len(self.mean)
        numbers = np.arange(capacity + 1)
        log_poisson = numbers * jnp.log(self.concentration / rows) - gammaln(numbers + 1.0)

        def update(state: Any, row: Any) -> Any:
            (counts, loadings), (own, values, seen, key) = state, row
            uniform = uniforms(key, capacity + 1, columns + 2)
            counts, precision = counts - own, seen / self.noise**2

            def flip(residual: Array, feature: Any) -> tuple[Array, Array]:
                is_on, loading, threshold = feature
                residual += is_on * loading
                is_on = (precision * loading * (residual - loading / 2)).sum() > threshold
                return residual - is_on * loading, is_on

            is_shared, logit = counts > 0, jax.scipy.special.logit
            thresholds = logit(uniform[1:, 0]) - logit(counts / rows)
            thresholds = jnp.where(is_shared, thresholds, jnp.where(own, -jnp.inf, jnp.inf))
            residual = values - (own[:, None] * loadings).sum(axis=0)
            own = lax.scan(flip, residual, (own, loadings, thresholds))[1] & is_shared

            residual = values - (own[:, None] * loadings).sum(axis=0)
            variances = self.noise**2 + numbers[:, None] * self.scale**2
            fits = norm.logpdf(residual, numbers[:, None] * self.mean, jnp.sqrt(variances))
            logits = log_poisson + (seen * fits).sum(axis=1)
            number = pick(jnp.where(numbers <= (~is_shared).sum(), logits, -jnp.inf), uniform[0, 0])
            # Random slots keep the order of the scan above independent of the features' history.
            priority = jnp.where(is_shared, 2, uniform[1:, 1])
            is_new = jnp.zeros(capacity, bool).at[jnp.argsort(priority)].set(numbers[:-1] < number)
            # Draws from the prior, moved by how far a simulated row misses, follow the posterior.
            normals = ndtri(uniform[:, 2:])
            drawn = self.mean + self.scale * normals[1:]
            miss = residual - (is_new[:, None] * drawn).sum(axis=0) - self.noise * normals[0]
            drawn += seen * miss * self.scale**2 / variances[number]
            own |= is_new
            return (counts + own, jnp.where(is_new[:, None], drawn, loadings)), own

        each = z, self.values, self.seen, jax.random.split(key, rows)
        (_, loadings), z = lax.scan(update, (z.sum(axis=0, dtype=np.int32), loadings), each)
        return z, loadings

    @jax.default_matmul_precision("highest")
    def update_loadings(self, key: Array, z: Array, intercept: Intercept | None = None) -> Array:
        """
        Each column's loadings from their normal posterior. It should run in float64.

        :param intercept: if given, ``values`` still hold it, and it is drawn as a last loading.
        """
        z = z.astype(self.values.dtype)
        mean, scale = (jnp.tile(own, (z.shape[1], 1)) for own in (self.mean, self.scale))
        if intercept is not None:
            z = jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)
            mean, scale = jnp.vstack([mean, intercept.mean]), jnp.vstack([scale, intercept.scale])

        def draw(column: Any) -> Array:
            weights, residuals, scale, normals = column
            root = jnp.linalg.cholesky(
                jnp.eye(len(scale)) + (z.T * weights) @ z * jnp.outer(scale, scale)
            )
            white = solve_triangular(root, (weights * residuals) @ z * scale, lower=True)
            return solve_triangular(root.T, white + normals)

        weights, residuals = self.seen / self.noise**2, self.values - z @ mean
        columns = weights.T, residuals.T, scale.T, ndtri(uniforms(key, *mean.T.shape))
        return mean + scale * lax.map(draw, columns).T

    def change_basis(
        self, key: Array, z: Array, loadings: Array, intercept: Intercept | None = None
    ) -> tuple[Array, Array]:
        r"""
        Metropolis moves between features that give every row the same mean. Under low noise these
        are modes that no single flip can pass between.

        Feature :math:`j` becomes its exclusive-or with :math:`k`, if their rows are disjoint or
        nested. Then :math:`a_k` becomes :math:`a_k - a_j` or :math:`a_k + a_j`, and :math:`a_j`
        changes sign if :math:`j` is within :math:`k`. With the intercept as :math:`k`, that is the
        complement. Each move is its own inverse, so only the prior judges it.

        :param loadings: with the intercept last, if there is one.
        """
        capacity, has_intercept = z.shape[1], intercept is not None
        z = jnp.pad(z.T, ((0, has_intercept), (0, 0)), constant_values=1)
        uniform = uniforms(key, 3, capacity)
        # Slots in use stay in use, so the choice among them does not depend on the move.
        is_used = z.any(axis=1)[:capacity]
        others = pick(jnp.where(is_used, 0, -jnp.inf)[:, None], uniform[0])
        others = jnp.where(has_intercept & (uniform[1] < 0.5), capacity, others)

        def log_prior(feature: Array, own: Array, other: Array, k: Array) -> Array:
            of_other = self._log_loadings(other)
            if intercept is not None:
                of_other = jnp.where(k == capacity, intercept.log_prob(other), of_other)
            return self._log_pattern(feature.sum()) + self._log_loadings(own) + of_other

        def move(state: Any, proposal: Any) -> Any:
            (z, loadings), (j, k, threshold) = state, proposal
            is_within, is_around = ~(z[j] & ~z[k]).any(), ~(z[k] & ~z[j]).any()
            is_nested, old = is_within | is_around, (z[j], loadings[j], loadings[k])
            new = (
                z[j] ^ z[k],
                jnp.where(is_within, -loadings[j], loadings[j]),
                loadings[k] + jnp.where(is_nested, loadings[j], -loadings[j]),
            )
            is_valid = (is_nested | ~(z[j] & z[k]).any()) & z[j].any()
            accepts = is_valid & (threshold < log_prior(*new, k) - log_prior(*old, k))
            feature, own, other = (jnp.where(accepts, *pair) for pair in zip(new, old, strict=True))
            return (z.at[j].set(feature), loadings.at[j].set(own).at[k].set(other)), None

        proposals = np.arange(capacity), others, jnp.log(uniform[2])
        z, loadings = lax.scan(move, (z, loadings), proposals)[0]
        return z[:capacity].T, loadings

    def leading(self, key: Array, counts: Array, size: int) -> tuple[Array, Array]:
        r"""
        The ``size`` likeliest features: their slots, numbered on from the capacity for those that
        no row has, and their log chances. A feature of :math:`m` rows has a :math:`\mathrm{Beta}(m,
        n - m + 1)` chance. The others are the prior's, each kept with probability :math:`(1 -
        \pi)^n`.
        """
        rows, (gamma_key, key) = len(self.values), jax.random.split(key)
        on, off = log_gamma_draws(gamma_key, jnp.stack([counts.clip(1), rows + 1.0 - counts]))
        used = jnp.where(counts > 0, jax.nn.log_sigmoid(on - off), -jnp.inf)

        def extend(state: Any) -> Any:
            step, last, found, unused = state
            sticks, tests = jnp.log(uniforms(jax.random.fold_in(key, step), 2, size))
            points = last + jnp.cumsum(sticks) / self.concentration
            is_kept = ~(tests > rows * jnp.log1p(-jnp.exp(points)))
            places = jnp.where(is_kept, found + jnp.cumsum(is_kept) - 1, size)
            return step + 1, points[-1], found + is_kept.sum(), unused.at[places].set(points)

        start = 0, jnp.zeros(()), 0, jnp.zeros(size)
        log_chances = jnp.append(used, lax.while_loop(lambda s: s[2] < size, extend, start)[3])
        order = jnp.argsort(-log_chances)[:size]
        return order, log_chances[order]
