# SPDX-License-Identifier: Apache-2.0
"""The Dirichlet-process mixture."""

import copy
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution

from numpyro_nonparam.allocations.mixture import stick_prior
from numpyro_nonparam.distributions.tfp import as_numpyro
from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.families import Family
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_covariates
from numpyro_nonparam.ops.sticks import log_stick_weights
from numpyro_nonparam.processes.arguments import check_number, positive_prior
from numpyro_nonparam.processes.conditional import NeedsCovariates, PerRow, RowMixture
from numpyro_nonparam.processes.gate import Gate
from numpyro_nonparam.processes.messages import announce, component_plate, remember
from numpyro_nonparam.truncation import components_needed, tail_mass

# The size of an uncapped mixture, until inference asks for another. Data often hold more clusters
# than a small concentration expects, and a heavy tail would ask for more than memory holds.
_FEWEST, _MOST = 20, 200


class DPMixture(RowMixture):
    r"""
    A mixture with as many components as the data need:

    .. math:: v_k \sim \mathrm{Beta}(1 - d, \alpha + k d), \quad
        w_k = v_k \prod_{j<k} (1 - v_j), \quad y \sim \sum_k w_k \, p(y \mid \theta_k).

    Call it inside a model and outside the data plate. It samples the weights and the components,
    and is itself the distribution of one row, with the label summed out.

    Its sites are ``<name>/sticks`` (the logits of :math:`v`), the deterministic ``<name>/weights``,
    ``<name>/concentration`` if that is given a prior, and the components' sites, as
    ``<name>/<site>`` in the plate ``<name>/components``.

    :param name: the prefix of the sites' names, and the key of the posterior's summary.
    :param component: a family from :mod:`~numpyro_nonparam.families`; or a callable that samples a
        component's parameters and returns its distribution, or a function from covariates to it,
        and which runs inside the component plate; or a ready distribution whose last batch
        dimension is the component.
    :param concentration: :math:`\alpha > 0`: a number, a sampled value, or a prior.
    :param discount: :math:`0 \le d < 1`. Above 0 this is the Pitman-Yor process.
    :param truncation: a cap on the number of components. With ``None``, ``StickVI`` finds room
        for as many as there are. Other inference needs fixed shapes, and gets enough components to
        hold 99.9% of the prior's mass, but no fewer than 20 and no more than 200.
    :param prior: ``"dirichlet"`` replaces the weights by the finite approximation
        :math:`w \sim \mathrm{Dirichlet}(\alpha / K, \ldots)`, with ``K = truncation``.
    :param gate: a :class:`Gate`, which makes the weights depend on covariates. ``<name>/sticks``
        then holds its coefficients.

    >>> import numpyro.distributions as dist
    >>> def model(y):
    ...     mix = DPMixture("mix", lambda: dist.Normal(numpyro.sample("loc", dist.Normal()), 0.1))
    ...     with numpyro.plate("rows", len(y)):
    ...         numpyro.sample("y", mix, obs=y)
    >>> trace = handlers.trace(handlers.seed(model, 0)).get_trace(np.zeros(5))
    >>> trace["mix/loc"]["value"].shape
    (20,)
    """

    def __init__(
        self,
        name: str,
        component: Family | Callable[[], Distribution] | Distribution,
        *,
        concentration: Array | Distribution = 1.0,
        discount: Array = 0.0,
        truncation: int | None = None,
        prior: Literal["sticks", "dirichlet"] = "sticks",
        gate: Gate | None = None,
    ) -> None:
        kind = type(self).__name__
        if not isinstance(name, str):
            raise TypeError(f"{kind} takes a name first, then the component; got {name!r}.")
        if truncation is not None:
            truncation = check_size("truncation", truncation)
        if hasattr(component, "log_prob"):
            component = as_numpyro(component)
            truncation = _ready_size(component, truncation)
        elif isinstance(component, type) or not (
            isinstance(component, Family) or callable(component)
        ):
            raise TypeError(
                "`component` must be a family, such as `families.Gaussian.from_data(y)`, a "
                f"function of no arguments, or a distribution; got {component!r}."
            )
        if isinstance(component, Family):
            component = remember(f"{name}/family", component)
        self.family: Any = component if isinstance(component, Family) else None
        self.truncation, self.symmetric = truncation, _is_symmetric(prior, discount, truncation)
        check_number("discount", discount, "at least 0 and under 1", lambda d: 0 <= d < 1)
        if not hasattr(concentration, "log_prob"):
            check_number("concentration", concentration, "positive", lambda a: 0 < a < np.inf)

        if gate is not None and not (
            isinstance(gate, Gate) and _is_default(concentration, discount, prior)
        ):
            raise ValueError(
                "`gate` must be a `Gate`. It replaces the prior on the weights, so leave out "
                "`concentration`, `discount` and `prior`."
            )

        if gate is not None:
            gate = copy.copy(gate)
            gate.inputs = remember(f"{name}/gate", gate.inputs)

        size = announce(self, name, "sticks", truncation or default_size(concentration, discount))
        plate = component_plate(f"{name}/components", size, f"{kind}({name!r})")
        if hasattr(concentration, "log_prob"):
            concentration = numpyro.sample(f"{name}/concentration", positive_prior(concentration))
        self.concentration, self.discount = concentration, discount
        self.gate, self.origin = gate, self
        if gate is None:
            sticks = stick_prior(concentration, discount, size, self.symmetric)
            log_weights = log_stick_weights(numpyro.sample(f"{name}/sticks", sticks.to_event(1)))
            numpyro.deterministic(f"{name}/weights", jnp.exp(log_weights))
        else:
            self._coefficients = numpyro.sample(f"{name}/sticks", gate.prior(size))
            log_weights = np.zeros(size)

        # Either may be None: the components without covariates, and as a function of them.
        self._plain: Any = component
        self._conditional: Callable[[Array], Distribution] | None = None
        if isinstance(component, Family):
            atoms = sample_family(self, name, plate)
            self._plain = None if component.needs_covariates else component.component(atoms)
            if component.takes_covariates:
                self._conditional = partial(component.component, atoms)
        elif not isinstance(component, Distribution):
            with plate, handlers.scope(prefix=name):
                result = component()
            if callable(result) and not hasattr(result, "log_prob"):
                self._plain = None
                self._conditional = partial(PerRow, lambda row: _checked_result(result(row), size))
            else:
                self._plain = _checked_result(result, size)
        self.is_ready = gate is None and self._plain is not None
        component = self._plain if self.is_ready else NeedsCovariates((size,))
        super().__init__(log_weights, component, validate_args=False)

    def given(self, x: Any, *, gate_x: Any = None) -> RowMixture:
        """
        The distribution of rows with these covariates.

        :param x: a value or a vector for each row: a regression's covariates, a Poisson's exposure
            or a binomial's trials. A function that a ``component`` returns gets one row's at a
            time.
        :param gate_x: the gate's covariates, if they are not ``x``.
        """
        if self._conditional is None and (self.gate is None or gate_x is not None):
            raise ValueError("Neither these components nor their weights take these covariates.")
        covariates, inputs = None, None
        if self._conditional is not None and self.family and isinstance(x, Batches):
            covariates = x.map(self.family.check_covariates)
        elif self._conditional is not None:
            covariates = self.family.check_covariates(x) if self.family else _function_covariates(x)
        if self.gate is not None:
            inputs = self.gate.inputs.check(x if gate_x is None else gate_x)
        elif gate_x is not None:
            raise ValueError("`gate_x` was given, but the mixture has no `gate`.")
        return self.given_checked(covariates, inputs)

    def given_checked(self, covariates: Any, inputs: Array | None) -> RowMixture:
        """
        :meth:`given`, for the components' and the gate's covariates as it has checked them.

        :meta private:
        """
        component, log_weights = self._plain, self.log_weights
        if self._conditional is not None and covariates is not None:
            # StickVI reads batches itself, so one row's components give just the shapes.
            is_streamed = isinstance(covariates, Batches)
            component = self._conditional(covariates.head[:1] if is_streamed else covariates)
        if self.gate is not None:
            log_weights = self.gate.log_weights(self._coefficients, inputs)
        rows = RowMixture(log_weights, component, validate_args=False)
        rows.origin, rows.family = self.origin, self.family
        rows.covariates, rows.gate_inputs = covariates, inputs
        return rows


def sample_family(process: Any, name: str, plate: numpyro.plate) -> Array:
    """Issue the sites of a process's family, and set its ``base_measure``. Returns the atoms."""
    family = process.family
    hyper = {key: numpyro.sample(f"{name}/{key}", fn) for key, fn in family.hyperpriors().items()}
    process.base_measure = family.prior(hyper)
    with plate:
        atoms = numpyro.sample(f"{name}/atoms", family.atoms(process.base_measure))
        for key, value in family.describe(atoms).items():
            numpyro.deterministic(f"{name}/{key}", value)
    return atoms


def default_size(concentration: Any, discount: Any) -> int:
    # A JAX array is concrete in one call of the model and traced in the next. Ignoring it in both
    # keeps the shapes the same.
    if not all(isinstance(value, numbers.Real) for value in (concentration, discount)):
        return _FEWEST
    if tail_mass(_MOST, concentration, discount) > 1e-3:
        return _MOST
    return max(components_needed(concentration, discount, tolerance=1e-3), _FEWEST)


def _ready_size(component: Distribution, truncation: int | None) -> int:
    if not component.batch_shape or truncation not in (None, component.batch_shape[-1]):
        raise ValueError(
            "The last batch dimension of a ready `component` indexes the components and sets the "
            f"cap; its batch shape is {component.batch_shape} and `truncation` is {truncation}."
        )
    return component.batch_shape[-1]


def _is_symmetric(prior: str, discount: Any, truncation: int | None) -> bool:
    if prior not in ("sticks", "dirichlet"):
        raise ValueError(f'`prior` must be "sticks" or "dirichlet"; got {prior!r}.')
    if prior == "dirichlet" and (truncation is None or isinstance(discount, jax.Array) or discount):
        raise ValueError('prior="dirichlet" needs a `truncation`, and takes no `discount`.')
    return prior == "dirichlet"


def _is_default(concentration: Any, discount: Any, prior: str) -> bool:
    numeric = all(isinstance(value, numbers.Real) for value in (concentration, discount))
    return numeric and (concentration, discount, prior) == (1, 0, "sticks")


def _function_covariates(x: Any) -> Array:
    """Checked covariates, in which integers stay integers, since a function may index by them."""
    checked = as_covariates(x)
    return (
        checked.astype(int)
        if isinstance(checked, np.ndarray) and np.asarray(x).dtype.kind in "iu"
        else checked
    )


def _checked_result(component: Any, size: int) -> Distribution:
    if not hasattr(component, "log_prob"):
        raise TypeError(f"The `component` function must return a distribution; got {component!r}.")
    component = as_numpyro(component)
    if component.batch_shape[-1:] != (size,):
        raise ValueError(
            f"The `component` function returned batch shape {component.batch_shape}, whose last "
            f"dimension should be the {size} components. Sample its parameters inside the "
            "function, and move columns into the event with `.to_event(1)`."
        )
    return component
