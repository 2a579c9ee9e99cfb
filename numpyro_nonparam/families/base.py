# SPDX-License-Identifier: Apache-2.0
"""What a conjugate family supplies to the rest of the package."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_numbers, column_names, refuse, select_columns

Parameters = Any
"""A pytree of arrays that fixes a prior, or, with a leading axis, one posterior per component."""

Hyper = dict[str, Array]
"""Values of the hyperparameters that a family learns, by site name."""

Scorer = Callable[[Array], tuple[Array, Callable[[Array], Array]]]


class Incomplete(NamedTuple):
    """Rows with missing cells, each with its chances ``(K, n)``. For draws those are 0 or 1."""

    values: np.ndarray
    covariates: np.ndarray | None
    probs: np.ndarray


class Family(ABC):
    r"""
    An exponential-family likelihood :math:`h(x) \exp(\eta(\theta) \cdot t(x))` with its conjugate
    prior. It knows nothing of where responsibilities come from.

    Shapes use ``K`` components, ``F`` statistics, ``C`` encoded columns and ``n`` rows. Encoded
    data ``x`` has shape ``(C, n)``, with rows last. The first statistic is the count. Methods
    annotated with ``Array`` take NumPy or JAX arrays and answer in kind.

    A family is a pytree: the attributes named in ``pytree_data_fields`` hold its arrays, and all
    others must be hashable. Families that differ only in their arrays share compiled code.
    """

    pytree_data_fields: ClassVar[tuple[str, ...]] = ()

    event_shape: tuple[int, ...]
    """The shape of one observation."""
    columns: tuple[Any, ...] | None = None
    """The names by which a data frame's columns are matched."""
    takes_covariates = needs_covariates = False
    censors = False
    """Whether :meth:`encode` takes flags of right censoring in place of covariates."""
    is_real = False
    """Whether the data are unbounded real numbers."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        static = dict(vars(self))
        arrays = [static.pop(name, None) for name in self.pytree_data_fields]
        return arrays, tuple(sorted(static.items()))

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], arrays: Any) -> "Family":
        family = cls.__new__(cls)
        vars(family).update(static, **dict(zip(cls.pytree_data_fields, arrays, strict=True)))
        return family

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.columns) if self.columns else self.event_shape})"

    # Data

    def _shape_like(self, y: Any) -> np.ndarray:
        """For ``from_data``: take the shape and names of ``y``. Returns it as a checked table."""
        values = as_numbers(y, "y")
        if values.ndim not in (1, 2):
            raise ValueError(f"`y` must be a vector or a table; its shape is {values.shape}.")
        self.event_shape, self.columns = values.shape[1:], column_names(y)
        table = self.check(values, "y").reshape(len(values), -1)
        if (empty := np.isnan(table).all(axis=0)).any():
            column = int(empty.argmax())
            raise ValueError(
                f"Column {(self.columns or {column: column})[column]!r} of `y` is all missing."
            )
        return table

    @property
    def size(self) -> int:
        """The number of columns of data."""
        return math.prod(self.event_shape)

    def check(self, data: Any, name: str) -> np.ndarray:
        """The user's data as float64, with NaN for missing cells, or an error that says why not."""
        values = as_numbers(select_columns(data, self.columns, name), name)
        if self.event_shape and (values.ndim < 2 or values.shape[-1:] != self.event_shape):
            raise ValueError(
                f"`{name}` has shape {values.shape}, but the family expects rows of "
                f"{self.size} columns."
            )
        for bad, problem in self.faults(values):
            refuse(bad, values, name, problem, self.columns)
        return values

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        """Each way in which cells may be invalid: a mask of those that are, and what to say."""
        return []

    def check_covariates(self, covariates: Any) -> np.ndarray:
        """What was passed to ``given``, as an array with a leading axis over rows."""
        raise ValueError(f"The {type(self).__name__} family takes no covariates.")

    def present(self, values: np.ndarray) -> Any:
        """Checked rows in the form that the user gave them."""
        return values

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of encoded columns, ``C``."""

    @abstractmethod
    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        """Checked rows, of shape ``(n, *event_shape)``, in working units: shape ``(C, n)``."""

    def is_linear(self, x: np.ndarray) -> bool:
        """Whether the statistics of these rows are :meth:`features`, with no local latents."""
        return True

    def compiles(self, x: np.ndarray) -> bool:
        """Whether :meth:`scorer` can take these rows under ``jit``."""
        return True

    def has_dear_gaps(self, x: np.ndarray) -> bool:
        """Whether proposals should use :meth:`filled` rows. The bound stays exact."""
        return False

    def filled(self, parameters: Parameters, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Encoded rows, with their missing cells drawn from the predictive of one component."""
        return x

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Positions for the rows, such that near rows are likely to share a component."""
        return x

    @abstractmethod
    def log_base(self, x: np.ndarray) -> Array:
        r""":math:`\log h(x)`, with the Jacobian of the working units. Broadcasts to ``(n,)``."""

    def features(self, x: Array) -> Array:
        """:math:`t(x)`, of shape ``(F, n)``. By default a one, then the encoded row."""
        xp = namespace(x)
        return xp.concatenate([xp.ones_like(x[:1]), x])

    def sums(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The statistics ``(K, F)`` of rows with no local latents, under weights ``(K, n)``."""
        return weights @ self.features(x).T

    def scorer(self, x: Array) -> Scorer:
        """
        Prepare a chunk for local steps.

        The result maps expected natural parameters ``(K, F)`` to the expected log-likelihoods
        ``(K, n)``, without :meth:`log_base`, and to a function from responsibilities ``(K, n)`` to
        statistics ``(K, F)``. Override it where :math:`t(x)` is too long to write out, or holds
        local latent variables.
        """
        features = self.features(x)
        return lambda natural: (natural @ features, lambda weights: weights @ features.T)

    # Conjugacy

    @abstractmethod
    def prior(self, hyper: Hyper) -> Parameters:
        """The prior's parameters, given the learned hyperparameters."""

    @abstractmethod
    def update(self, prior: Parameters, statistics: Array) -> Parameters:
        """The posteriors after statistics of shape ``(..., F)``."""

    @abstractmethod
    def log_normalizer(self, parameters: Parameters) -> Array:
        """The log normaliser. Posterior minus prior is the log evidence, less :meth:`log_base`."""

    @abstractmethod
    def natural(self, parameters: Parameters) -> Array:
        r""":math:`E[\eta(\theta)]`, of shape ``(..., F)``."""

    def log_predictive(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """Each component's posterior predictive log density, in the user's units: ``(K, n)``."""
        return self.log_ratio(parameters, self.features(x)) + self.log_base(x)

    def log_ratio(self, parameters: Parameters, features: np.ndarray) -> np.ndarray:
        """What each column of ``features`` would add to each posterior's log normaliser."""
        each = jax.tree.map(lambda leaf: leaf[:, None], parameters)
        return self.log_normalizer(self.update(each, features.T)) - self.log_normalizer(each)

    @abstractmethod
    def impute(
        self, parameters: Parameters, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        """
        A value for each missing cell, in an array of shape ``(n, size)`` whose other cells are
        ignored. It is the conditional mean, or a draw if there is an ``rng``.
        """

    def log_evidence(self, hyper: Hyper, statistics: Array) -> Array:
        """Each component's log marginal likelihood, less :meth:`log_base`."""
        prior = self.prior(hyper)
        return self.log_normalizer(self.update(prior, statistics)) - self.log_normalizer(prior)

    # Learned hyperparameters

    def hyperpriors(self) -> dict[str, Distribution]:
        """The prior of each learned hyperparameter."""
        return {}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        """The log density of :meth:`hyperpriors`."""
        return 0.0

    def initial_hyper(self) -> Hyper:
        """Where the search for the hyperparameters starts."""
        return {}

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        """Hyperparameters whose :meth:`log_evidence` plus :meth:`log_hyperprior` is no lower."""
        return hyper

    def expand(self, hyper: Hyper, statistics: np.ndarray) -> tuple[Hyper, np.ndarray]:
        """Both, after a joint step with the rows' latent variables that should raise the bound."""
        return hyper, statistics

    # Sample sites

    @abstractmethod
    def atoms(self, parameters: Parameters) -> Distribution:
        """The distribution of a component's parameters, packed into one unconstrained vector."""

    @abstractmethod
    def component(self, atoms: Array, covariates: Array = None) -> Distribution:
        """
        The distribution of the data, in the user's units, given draws from :meth:`atoms`. Its
        ``log_prob`` integrates out NaN cells.

        :param covariates: with a leading axis over rows, which then leads the batch shape.
        """

    @abstractmethod
    def describe(self, atoms: Array) -> dict[str, Array]:
        """Draws from :meth:`atoms` as named parameters in the user's units."""

    @abstractmethod
    def estimate(self, parameters: Parameters) -> dict[str, Array]:
        """Posterior point estimates, under the names that :meth:`describe` uses."""

    @abstractmethod
    def shift(self, parameters: Parameters, step: Parameters) -> Parameters:
        """
        Move a posterior by an unconstrained ``step`` of the same structure. Zero is no move, and
        one is about one posterior standard deviation, so any learning rate suits any units.
        """
