# SPDX-License-Identifier: Apache-2.0
"""What a conjugate family supplies to the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.ops.arrays import Array

Parameters = Any
"""A pytree of arrays that fixes a prior, or, with a leading axis, one posterior per component."""

Hyper = dict[str, Array]
"""Values of the hyperparameters that a family learns, by site name."""

Scorer = Callable[[Array], tuple[Array, Callable[[Array], Array]]]


class Family(ABC):
    r"""
    An exponential-family likelihood :math:`h(x) \exp(\eta(\theta) \cdot t(x))` with its conjugate
    prior. It knows nothing of where responsibilities come from.

    Shapes use ``K`` components, ``F`` statistics, ``C`` encoded columns and ``n`` rows. Encoded
    data ``x`` has shape ``(C, n)``, with rows last. The first statistic is the count. Formulas
    take NumPy or JAX arrays and answer in kind.

    A family is a pytree: the attributes named in ``pytree_data_fields`` hold its arrays, and all
    others must be hashable. Families that differ only in their arrays share compiled code.
    """

    pytree_data_fields: ClassVar[tuple[str, ...]] = ()

    event_shape: tuple[int, ...]
    """The shape of one observation."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        static = dict(vars(self))
        return [static.pop(name) for name in self.pytree_data_fields], tuple(sorted(static.items()))

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], arrays: Any) -> "Family":
        family = cls.__new__(cls)
        vars(family).update(static, **dict(zip(cls.pytree_data_fields, arrays, strict=True)))
        return family

    # Data

    @abstractmethod
    def check(self, data: Any, name: str) -> np.ndarray:
        """The user's data as a float64 array that ends in ``event_shape``, or a clear error."""

    @abstractmethod
    def encode(self, values: np.ndarray) -> np.ndarray:
        """Checked rows, of shape ``(n, *event_shape)``, in working units: shape ``(C, n)``."""

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Positions for the rows, such that near rows are likely to share a component."""
        return x

    @abstractmethod
    def log_base(self, x: Array) -> Array:
        r""":math:`\log h(x)`, with the Jacobian of the working units. Broadcasts to ``(n,)``."""

    @abstractmethod
    def features(self, x: Array) -> Array:
        """:math:`t(x)`, of shape ``(F, n)``."""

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

    @abstractmethod
    def log_predictive(self, parameters: Parameters, x: Array) -> Array:
        """Each component's posterior predictive log density, in the user's units: ``(K, n)``."""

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

    # Sample sites

    @abstractmethod
    def atoms(self, parameters: Parameters) -> Distribution:
        """The distribution of a component's parameters, packed into one unconstrained vector."""

    @abstractmethod
    def component(self, atoms: Array) -> Distribution:
        """The distribution of the data, in the user's units, given draws from :meth:`atoms`."""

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
