# SPDX-License-Identifier: Apache-2.0
"""The Dirichlet-process mixture."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.allocations.mixture import stick_prior
from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.distributions.tfp import as_numpyro
from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.families import Family
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.inputs import as_numbers, refuse
from numpyro_nonparam.ops.sticks import log_stick_weights
from numpyro_nonparam.processes.messages import announce, component_plate
from numpyro_nonparam.truncation import components_needed, tail_mass

# The size of an uncapped mixture, until inference asks for another. Data often hold more clusters
# than a small concentration expects, and a heavy tail would ask for more than memory holds.
_FEWEST, _MOST = 20, 200


class DPMixture(StickMixture):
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
        component's parameters and returns its distribution, and which runs inside the component
        plate; or a ready distribution whose last batch dimension is the component.
    :param concentration: :math:`\alpha > 0`: a number, a sampled value, or a prior.
    :param discount: :math:`0 \le d < 1`. Above 0 this is the Pitman-Yor process.
    :param truncation: a cap on the number of components. With ``None``, ``StickVI`` finds room
        for as many as there are. Other inference needs fixed shapes, and gets enough components to
        hold 99.9% of the prior's mass, but no fewer than 20 and no more than 200.
    :param prior: ``"dirichlet"`` replaces the weights by the finite approximation
        :math:`w \sim \mathrm{Dirichlet}(\alpha / K, \ldots)`, with ``K = truncation``.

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
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"DPMixture takes a name first, then the component; got {name!r}.")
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
        self.family = component if isinstance(component, Family) else None
        self.truncation, self.symmetric = truncation, _is_symmetric(prior, discount, truncation)
        _check_number("discount", discount, "at least 0 and under 1", lambda d: 0 <= d < 1)
        if not hasattr(concentration, "log_prob"):
            _check_number("concentration", concentration, "positive", lambda a: 0 < a < np.inf)

        size = announce(self, name, "sticks", truncation or _default_size(concentration, discount))
        plate = component_plate(f"{name}/components", size, f"DPMixture({name!r})")
        if hasattr(concentration, "log_prob"):
            concentration = numpyro.sample(f"{name}/concentration", _positive(concentration))
        self.concentration, self.discount = concentration, discount
        sticks = stick_prior(concentration, discount, size, self.symmetric)
        log_weights = log_stick_weights(numpyro.sample(f"{name}/sticks", sticks.to_event(1)))
        numpyro.deterministic(f"{name}/weights", jnp.exp(log_weights))

        if isinstance(component, Family):
            component = self._sample_family(name, component, plate)
        elif not isinstance(component, Distribution):
            with plate, handlers.scope(prefix=name):
                component = _checked_result(component(), size)
        super().__init__(log_weights, component, validate_args=False)

    def _sample_family(self, name: str, family: Family, plate: numpyro.plate) -> Distribution:
        hyper = {
            key: numpyro.sample(f"{name}/{key}", fn) for key, fn in family.hyperpriors().items()
        }
        self.base_measure = family.prior(hyper)
        with plate:
            atoms = numpyro.sample(f"{name}/atoms", family.atoms(self.base_measure))
            for key, value in family.describe(atoms).items():
                numpyro.deterministic(f"{name}/{key}", value)
        return family.component(atoms)

    def check(self, data: Any, name: str) -> np.ndarray:
        """Observations as an array that the components can score, or an error that says why not."""
        if self.family is not None:
            return self.family.check(data, name)
        return check_support(self.component, data, name)


def check_support(fn: Distribution, data: Any, name: str) -> np.ndarray:
    """Observations for ``fn`` as an array. Only bounds that all components share are checked."""
    values = as_numbers(data, name)
    refuse(np.isnan(values), values, name, "and missing values are not supported")
    if values.shape[max(values.ndim - fn.event_dim, 0) :] != fn.event_shape:
        raise ValueError(
            f"`{name}` has shape {values.shape}, but each row must have shape {fn.event_shape}."
        )
    support = getattr(fn.support, "base_constraint", fn.support)
    if support is None or constraints.is_dependent(support):
        return values
    problem = f"which is outside the components' support, {type(support).__name__.strip('_')}"
    if support.is_discrete:
        refuse(values % 1 != 0, values, name, "but the components are discrete")
        values = values.astype(int)
    is_shared = all(isinstance(bound, numbers.Real) for bound in jax.tree.leaves(support))
    if is_shared and support is not constraints.real:
        with jax.core.eval_context():
            refuse(~np.asarray(support(values)), values, name, problem)
    return values


def _default_size(concentration: Any, discount: Any) -> int:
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


def _check_number(name: str, value: Any, requirement: str, holds: Callable[[float], bool]) -> None:
    if np.ndim(value) or not (isinstance(value, jax.core.Tracer) or holds(float(value))):
        raise ValueError(f"`{name}` must be one number, {requirement}; got {value}.")


def _positive(prior: Any) -> Distribution:
    prior = as_numpyro(prior)
    if prior.shape() or prior.support is constraints.real or prior.support.is_discrete:
        raise ValueError(
            "The prior of `concentration` must be over one positive real number, such as "
            f"`dist.Gamma(1.0, 1.0)`; got {type(prior).__name__} with shape {prior.shape()}."
        )
    return prior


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
