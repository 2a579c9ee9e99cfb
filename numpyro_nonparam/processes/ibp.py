# SPDX-License-Identifier: Apache-2.0
"""The Indian buffet process."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.distributions import LogitBeta
from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.sticks import log_running_product
from numpyro_nonparam.processes.arguments import check_number, positive_prior
from numpyro_nonparam.processes.messages import announce, component_plate
from numpyro_nonparam.truncation import features_needed

# The size of an uncapped process, until inference asks for another.
_FEWEST, _MOST = 20, 200


@dataclass(eq=False)
class Buffet:
    """What an :class:`IBP` tells inference. Mixtures announce the distribution of their data."""

    truncation: int | None
    size: int = 0
    concentration: Array = None
    rows: Distribution | None = None


class _FeatureVector(type(constraints.dependent)):  # type: ignore[misc]
    """
    Zeros and ones, or a guide's relaxation of them. Were it discrete, ``Trace_ELBO`` would warn.
    Were it the unit interval, NUTS would sample fractions without complaint.
    """

    def __call__(self, value: Array) -> Array:
        return jnp.all((value >= 0) & (value <= 1), axis=-1)


@biject_to.register(_FeatureVector)
def _refuse_unconstrained(constraint: _FeatureVector) -> None:
    raise ValueError(
        "An IBP's rows are binary, which this kind of inference cannot handle. Use StickVI or "
        "AutoStickGuide, or sample them as `RelaxedBernoulli(temperature, logits=ibp.logits)`."
    )


class IBP(Distribution):
    r"""
    As many binary features as the data need:

    .. math:: v_k \sim \mathrm{Beta}(\alpha, 1), \quad \pi_k = \prod_{j \le k} v_j, \quad
        z_{nk} \sim \mathrm{Bernoulli}(\pi_k).

    Call it inside a model and outside the data plate. It samples the features' chances, and is
    itself the distribution of one row's vector of zeros and ones.

    Its sites are ``<name>/sticks`` (the logits of :math:`v`), the deterministic ``<name>/chances``,
    and ``<name>/concentration`` if that is given a prior.

    :param name: the prefix of the sites' names, and the key of the posterior's summary.
    :param concentration: :math:`\alpha > 0`, the mean number of features in a row: a number, a
        sampled value, or a prior.
    :param truncation: a cap on the number of features. With ``None``, ``StickVI`` finds room for as
        many as there are. Other inference needs fixed shapes, and gets enough features to hold all
        of a row's with chance 99.9%, but no fewer than 20 and no more than 200.
    :ivar plate: the plate ``<name>/features``, in which to sample each feature's parameters.
    :ivar size: the length of that plate, and of a row's vector.

    >>> import numpyro.distributions as dist
    >>> def model():
    ...     ibp = IBP("features", concentration=2.0, truncation=8)
    ...     with ibp.plate:
    ...         loadings = numpyro.sample("loadings", dist.Normal().expand([3]).to_event(1))
    ...     with numpyro.plate("rows", 5):
    ...         z = numpyro.sample("z", ibp)
    ...         return numpyro.sample("y", dist.Normal(z @ loadings, 0.1).to_event(1))
    >>> numpyro.handlers.seed(model, 0)().shape
    (5, 3)
    """

    support = _FeatureVector(is_discrete=False, event_dim=1)
    pytree_data_fields = ("log_chances",)

    def __init__(
        self,
        name: str,
        *,
        concentration: Array | Distribution = 1.0,
        truncation: int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"IBP takes a name first; got {name!r}.")
        if truncation is not None:
            truncation = check_size("truncation", truncation)
        is_prior = hasattr(concentration, "log_prob")
        if not is_prior:
            check_number("concentration", concentration, "positive", lambda a: 0 < a < jnp.inf)

        buffet = Buffet(truncation, rows=self)
        buffet.size = announce(buffet, name, "sticks", truncation or _default_size(concentration))
        self.plate = component_plate(f"{name}/features", buffet.size, f"IBP({name!r})")
        if is_prior:
            concentration = numpyro.sample(f"{name}/concentration", positive_prior(concentration))
        buffet.concentration = concentration
        sticks = LogitBeta(concentration, 1.0, validate_args=False).expand([buffet.size])
        self.log_chances = log_running_product(numpyro.sample(f"{name}/sticks", sticks.to_event(1)))
        numpyro.deterministic(f"{name}/chances", self.mean)
        super().__init__((), (buffet.size,), validate_args=False)

    @property
    def size(self) -> int:
        return self.event_shape[0]

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_chances)

    @property
    def logits(self) -> Array:
        """The log odds of each feature, for those who sample the rows in another form."""
        log_on = jnp.minimum(self.log_chances, -1e-30)
        return log_on - jnp.log(-jnp.expm1(log_on))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        uniform = jax.random.uniform(key, self.shape(sample_shape))
        return (uniform < self.mean).astype(self.log_chances.dtype)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        """The log mass. It is linear in ``value``, so it also scores a guide's relaxed draws."""
        return jnp.sum(self.log_chances - (1 - value) * self.logits, axis=-1)


def _default_size(concentration: Any) -> int:
    if not isinstance(concentration, numbers.Real):
        return _FEWEST
    return min(max(features_needed(float(concentration)), _FEWEST), _MOST)
