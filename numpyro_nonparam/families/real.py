# SPDX-License-Identifier: Apache-2.0
"""What the families of real-valued data share: a covariance, working units and a learned scale."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families import moments
from numpyro_nonparam.families.base import Family, Hyper, Incomplete, Parameters, Scorer
from numpyro_nonparam.families.covariance import Diagonal, Full, Identity, Spherical
from numpyro_nonparam.families.gaussian_scale import LearnedScale
from numpyro_nonparam.families.predictive import Predictive
from numpyro_nonparam.families.units import Units, are_vast, without_outliers
from numpyro_nonparam.families.within import within_covariance
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_parameter, refuse
from numpyro_nonparam.ops.memory import refuse_large

_STRUCTURES = {"full": Full, "diagonal": Diagonal, "diag": Diagonal, "spherical": Spherical}
# With this many gaps a row costs several complete ones. Draws may stand in for up to this share.
_DEAR_GAPS, _MOST_FILLED = 10, 0.15


class RealFamily(Family):
    """
    Encoded rows are any covariates, then the data. Parameters have a ``df`` and a ``root``, as in
    :mod:`~numpyro_nonparam.families.covariance`.
    """

    is_real = True
    pytree_data_fields: ClassVar[tuple[str, ...]] = ("units", "noise", "fixed", "within")

    structure: Diagonal
    units: Units
    noise: Array
    """The variance of the rounding in each column."""
    fixed: Any = None
    within: Array = None
    """If the columns are strongly correlated within clusters, a multiple of their covariance."""
    learned: LearnedScale | None = None
    tails: float | None = None
    """The degrees of freedom of the data around a component, if they are not normal."""
    has_gaps = False
    """Whether data that JAX traces, and so that cannot be inspected, may have missing cells."""
    counted: tuple[int, ...] = ()
    """The columns that hold counts, to which a series' forecasts are rounded."""

    def _choose_structure(self, covariance: str | Array) -> Diagonal:
        structure = _structure(covariance, self.size)
        advice = 'Use fewer columns, or `covariance="diagonal"`.'
        refuse_large("The work on a full covariance", 2 * (structure.block,), 256, advice)
        # One column needs no matrix factors, though a regression's update has them anyway.
        return Diagonal(1) if structure == Full(1) and not self.takes_covariates else structure

    def _set_scale(self, centre: Array, df: Array, scale_matrix: Array, covariance: Any) -> Any:
        """Take the units and structure from a stated prior. Returns its ``df`` and ``root``."""
        known, size = not isinstance(covariance, str), self.size
        if (df is None, scale_matrix is None) != (known, known):
            raise ValueError("Give either `df` and `scale_matrix`, or a known `covariance`.")
        self.structure = structure = self._choose_structure(covariance)
        self.noise = np.zeros(size)
        if known:
            self.units = Units(centre, _known_root(covariance, size))
            return np.ones(()), np.ones(1)
        scale = positive_definite(scale_matrix, "scale_matrix", size)
        spread = structure.pool(scale.diagonal()) ** 0.5 * np.ones(size)
        self.units, root = Units(centre, spread), np.ones(structure.variances)
        if isinstance(structure, Full):
            root = structure.root(scale / spread / spread[:, None])
        elif isinstance(scale, np.ndarray) and np.any(np.triu(scale, 1)):
            raise ValueError(f"With covariance={covariance!r}, `scale_matrix` must be diagonal.")
        return one_number(df, "df", structure.block - 1), root

    def _learn_scale(self, y: Any, covariance: Any, least_rows: int, inputs: int = 1) -> None:
        """Take the units from data, and leave the prior to be learned."""
        self.units = Units(np.zeros(1), np.ones(1))
        table = self._shape_like(y)
        self.structure = structure = self._choose_structure(covariance)
        problem = "which is too far from the other rows. If it marks a missing value, use NaN"
        refuse(are_vast(table), table, "y", problem, self.columns)
        self.units, self.noise = Units.measure(without_outliers(table), structure.pool)
        if isinstance(structure, Identity):
            self.units = self.units._replace(scale=_known_root(covariance, self.size))
            self.noise = np.zeros(self.size)
        if isinstance(structure, Full) and not self.takes_covariates:
            self.within = within_covariance(table, self.units)
        is_correlated, self.fixed = self.within is not None, None
        self.learned = LearnedScale(structure, least_rows, inputs * self.size, is_correlated)
        self.has_gaps = bool(np.isnan(table).any())

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        if self.units.scale.ndim == 1:
            return []
        return [
            (np.isnan(values), "and a known covariance with correlations allows no missing cells")
        ]

    def is_linear(self, x: np.ndarray) -> bool:
        return self.compiles(x) and self.tails is None

    def compiles(self, x: np.ndarray) -> bool:
        return not np.isnan(x).any()

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        missing = np.isnan(x)
        if not missing.any():
            return x
        means = np.where(missing, 0, x).sum(axis=1) / np.maximum((~missing).sum(axis=1), 1)
        return np.where(missing, means[:, None], x)

    def log_base(self, x: Array) -> Array:
        return moments.log_base(x[-self.size :], self.units.log_scales())

    def _moment_structure(self) -> tuple[Diagonal, Array]:
        """The structure of the encoded rows' products, and each encoded column's rounding."""
        return self.structure, self.noise

    def features(self, x: Array) -> Array:
        structure, noise = self._moment_structure()
        return moments.moments(structure, x, noise)

    def sums(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        structure, noise = self._moment_structure()
        return moments.sums(structure, x, noise, weights)

    def scorer(self, x: Array) -> Scorer:
        structure, noise = self._moment_structure()
        step = moments.local_step(structure, x, noise)

        def score(natural: Array) -> Any:
            quadratic, log_volume, summarize = step(natural)
            total = quadratic if isinstance(log_volume, float) else quadratic + log_volume
            return total, lambda weights: summarize(weights, weights)

        return score

    @abstractmethod
    def _location(self, parameters: Parameters, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictive's centre, and the factor by which doubt about it inflates the scale."""

    def _predictive(self, parameters: Parameters, x: np.ndarray) -> Predictive:
        structure, df, (loc, inflation) = (
            self.structure,
            parameters.df,
            self._location(parameters, x),
        )
        if self.tails is not None:
            root = structure.spread(df, parameters.root)
            return Predictive(structure, loc, root, inflation, np.full_like(df, self.tails), True)
        root = structure.predictive_root(df, parameters.root)
        return Predictive(structure, loc, root, inflation, structure.tails(df), structure.group > 1)

    def log_predictive(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self._predictive(parameters, x).log_prob(x[-self.size :]) + self.log_base(x)

    def impute(
        self, parameters: Parameters, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        x = self.encode(rows.values, rows.covariates)
        filled = self._predictive(parameters, x).impute(x[-self.size :], rows.probs, rng)
        return self.units.restore(filled.T)

    def has_dear_gaps(self, x: np.ndarray) -> bool:
        lacking = np.isnan(x).sum(axis=0)
        is_dear = isinstance(self.structure, Full) and np.mean(lacking**3.0) > _DEAR_GAPS**3
        return bool(is_dear and lacking.mean() < _MOST_FILLED * self.size)

    def filled(self, parameters: Parameters, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        data, probs = x[-self.size :], np.ones((1, x.shape[1]))
        draws = self._predictive(parameters, x).impute(data, probs, rng)
        return np.vstack([x[: -self.size], np.where(np.isnan(data), draws, data)])

    def _covariance(self, covariance: Array) -> Array:
        """A covariance in the structure's form and working units, in the user's."""
        shape = (*covariance.shape[: -1 - isinstance(self.structure, Full)], self.size, self.size)
        refuse_large("The covariance matrices", shape, 8, "Use fewer columns, or fewer draws.")
        matrix = self.units.restore_covariance(self.structure.as_matrix(covariance))
        return matrix.reshape(matrix.shape[:-2] + 2 * self.event_shape)

    def _shift_scale(self, parameters: Parameters, step: Parameters) -> tuple[Array, Array]:
        """The ``df`` and ``root`` of :meth:`shift`. Changing ``df`` keeps the mean precision."""
        structure, df, xp = self.structure, parameters.df, namespace(step.df)
        lowest = structure.block - 1
        new_df = lowest + (df - lowest) * xp.exp(step.df / 2)
        stretch = structure.scaled(step.root, (2 * structure.group * df) ** -0.5)
        return new_df, structure.scaled(
            structure.shift(parameters.root, stretch), xp.sqrt(new_df / df)
        )

    def hyperpriors(self) -> dict[str, Distribution]:
        return self.learned.hyperpriors() if self.learned else {}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        return self.learned.log_hyperprior(hyper) if self.learned else 0.0

    def initial_hyper(self) -> Hyper:
        return self.learned.initial() if self.learned else {}

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        return self.learned.tune(self, hyper, statistics) if self.learned else hyper


def _structure(covariance: str | Array, columns: int) -> Diagonal:
    if not isinstance(covariance, str):
        return Identity(columns)
    if covariance not in _STRUCTURES:
        raise ValueError(
            '`covariance` must be "full", "diagonal", "spherical" or the known covariance; '
            f"got {covariance!r}."
        )
    return _STRUCTURES[covariance](columns)


def _known_root(covariance: Array, size: int) -> Array:
    matrix = positive_definite(covariance, "covariance", size)
    if np.ndim(covariance) < 2 or (isinstance(matrix, np.ndarray) and not np.triu(matrix, 1).any()):
        return matrix.diagonal() ** 0.5
    return Full(size).root(matrix)


def one_number(value: Array, name: str, above: float) -> Array:
    if np.ndim(value):
        raise ValueError(f"`{name}` must be one number; got {value}.")
    return as_parameter(value, name, above=above)


def positive_definite(value: Array, name: str, size: int) -> Array:
    """A matrix from itself, its diagonal or a multiple of the identity."""
    value = as_parameter(value, name)
    if value.shape not in ((), (size,), (size, size)):
        raise ValueError(f"`{name}` has shape {value.shape}, but there are {size} columns.")
    matrix = value if value.ndim == 2 else value * np.eye(size)
    if isinstance(matrix, np.ndarray):
        spread = np.sqrt(np.abs(matrix.diagonal())) + np.finfo(float).tiny
        scaled = matrix / spread / spread[:, None]
        if not np.allclose(scaled, scaled.T, atol=1e-5) or np.linalg.eigvalsh(scaled)[0] <= 0:
            raise ValueError(f"`{name}` must be symmetric and positive definite; got {value}.")
    return matrix
