# SPDX-License-Identifier: Apache-2.0
"""The hierarchical Dirichlet process."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from numpyro_nonparam.allocations.mixture import stick_prior
from numpyro_nonparam.allocations.topics import group_sticks
from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.families import Family
from numpyro_nonparam.families.words import Words
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.inputs import factorize
from numpyro_nonparam.ops.sticks import log_stick_weights
from numpyro_nonparam.processes.arguments import check_number, positive_prior
from numpyro_nonparam.processes.group_rows import GroupRows
from numpyro_nonparam.processes.messages import announce, component_plate, remember
from numpyro_nonparam.processes.mixture import default_size, sample_family


class HDP(GroupRows):
    r"""
    Groups that share one set of components, each group in its own proportions:

    .. math:: \pi \sim \mathrm{GEM}(\gamma), \quad \theta_g \sim \mathrm{DP}(\alpha, \pi), \quad
        y \sim \sum_k \theta_{gk} \, p(y \mid \phi_k).

    Call it inside a model and outside the data plate. Like ``DPMixture`` it is itself the
    distribution of the rows, with their labels summed out, and ``hdp[rows]`` is that of some of
    them. With the family :class:`~numpyro_nonparam.families.Words` it is a topic model: a row holds
    a document's counts, and each of its tokens has a label.

    Its sites are ``<name>/sticks`` and ``<name>/group_sticks`` (the logits of the sticks of
    :math:`\pi` and :math:`\theta`), the deterministic ``<name>/weights`` and
    ``<name>/proportions``, ``<name>/concentration`` and ``<name>/group_concentration`` if they have
    priors, and the family's sites.

    :param name: the prefix of the sites' names, and the key of the posterior's summary.
    :param component: a family from :mod:`~numpyro_nonparam.families`.
    :param groups: each row's group, as any numbers or names; groups are then listed in sorted
        order. Or the number of groups, which then have a row each, so that ``hdp[index]`` takes
        each row's group number.
    :param concentration: :math:`\gamma > 0`: a number, a sampled value, or a prior. By default it
        is learned, under ``Gamma(1, 0.1)``.
    :param group_concentration: :math:`\alpha > 0`, likewise. The higher it is, the more alike the
        groups' proportions are.
    :param truncation: a cap on the number of components, as for ``DPMixture``.

    >>> from numpyro_nonparam import families
    >>> y, site = np.array([-6.0, 0.1, -0.1, 6.0]), ["north", "north", "south", "south"]
    >>> family = families.Gaussian.from_data(y)
    >>> def model(y, site):
    ...     mix = HDP("mix", family, site)
    ...     with numpyro.plate("rows", len(y)):
    ...         numpyro.sample("y", mix, obs=y)
    >>> trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(y, site)
    >>> trace["mix/proportions"]["value"].shape
    (2, 20)
    """

    gate = None

    def __init__(
        self,
        name: str,
        component: Family,
        groups: Any,
        *,
        concentration: Array | Distribution | None = None,
        group_concentration: Array | Distribution | None = None,
        truncation: int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"HDP takes a name first, then the component; got {name!r}.")
        if not isinstance(component, Family):
            raise TypeError(
                "`component` must be a family, such as `families.Words.from_data(counts)` or "
                f"`families.Gaussian.from_data(y)`; got {component!r}."
            )
        family = remember(f"{name}/family", component)
        self.family, self.has_tokens = family, isinstance(family, Words)
        self.truncation = None if truncation is None else check_size("truncation", truncation)
        self.groups, index = _read_groups(groups)
        priors = {"concentration": concentration, "group_concentration": group_concentration}
        for key, value in priors.items():
            if value is None:
                priors[key] = dist.Gamma(1.0, 0.1)
            elif not hasattr(value, "log_prob"):
                check_number(key, value, "positive", lambda a: 0 < a < np.inf)

        size = announce(self, name, "sticks", self.truncation or default_size(concentration, 0.0))
        plate = component_plate(f"{name}/components", size, f"HDP({name!r})")
        self.concentration, self.group_concentration = (
            numpyro.sample(f"{name}/{key}", positive_prior(value, key))
            if hasattr(value, "log_prob")
            else value
            for key, value in priors.items()
        )
        sticks = stick_prior(self.concentration, 0.0, size, False).to_event(1)
        logits = numpyro.sample(f"{name}/sticks", sticks)
        weights, sticks = _shared(logits, self.group_concentration, len(self.groups))
        numpyro.deterministic(f"{name}/weights", weights)
        with numpyro.plate(f"{name}/groups", len(self.groups)):
            logits = numpyro.sample(f"{name}/group_sticks", sticks)
            self.log_proportions = log_stick_weights(logits)
            numpyro.deterministic(f"{name}/proportions", jnp.exp(self.log_proportions))
        self.atoms = sample_family(self, name, plate)
        super().__init__(self, index, None)


@jax.jit(static_argnames="groups")
def _shared(logits: Array, concentration: Array, groups: int) -> tuple[Array, Distribution]:
    """The shared weights, and the prior that they put on each group's sticks."""
    weights = jnp.exp(log_stick_weights(logits))
    pulls = jnp.broadcast_to(concentration * weights, (groups, len(weights)))
    return weights, group_sticks(pulls).to_event(1)


def _read_groups(groups: Any) -> tuple[Any, np.ndarray]:
    """The groups' names in order, and each row's place among them."""
    if isinstance(groups, numbers.Integral):
        size = check_size("groups", int(groups))
        return range(size), np.arange(size, dtype=np.int32)
    if isinstance(groups, jax.core.Tracer):
        raise ValueError(
            "`groups` fixes shapes, so it cannot be traced. Pass the number of groups, and use "
            "`hdp[index]` with each row's group number."
        )
    if np.ndim(groups) != 1 or not len(groups):
        raise ValueError(
            "`groups` must be the number of groups, or name a group for each row; its shape is "
            f"{np.shape(groups)}."
        )
    names, index = factorize(groups)
    if index.min() < 0:
        raise ValueError(f"`groups` is missing at row {index.argmin()}.")
    return names, index.astype(np.int32)
