# SPDX-License-Identifier: Apache-2.0
"""The state of a chain."""

from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_nonparam.infer.gibbs.model import Values
from numpyro_nonparam.ops.arrays import Array, namespace


class CRPState(NamedTuple):
    """
    Any field can be named in ``extra_fields``.

    - **z** - the model's latent and deterministic sites, and each process's number of components.
    - **labels** - by process, each unmasked row's cluster, numbered in no particular order.
    - **log_density** - the joint log density of the data and of what the sampler keeps.
    - **overflowed** - whether the capacity has bound and could not grow, since the last quarter of
      the warm-up began.
    - **diverging** - whether NUTS diverged on the other sites.
    """

    z: Values
    labels: Values
    counts: Values
    parameters: dict[str, Any]
    free: Values
    hmc_state: Any
    log_density: Array
    overflowed: Array
    diverging: Array
    i: Array
    rng_key: Array
    ahead: Any = None

    @property
    def parts(self) -> tuple[Values, Values, dict[str, Any]]:
        """The fields whose shapes depend on the rows or the capacity."""
        return self.labels, self.counts, self.parameters


def resized(state: CRPState, like: Any, filler: Any) -> CRPState:
    """The state with its ``parts`` cut or padded to the shapes of others, on their leading axes."""

    def resize(array: Array, like: Array) -> Array:
        array = array[(*map(slice, np.shape(like)), ...)]
        widths = [(0, new - old) for new, old in zip(np.shape(like), array.shape, strict=False)]
        if not np.any(widths):
            return array
        widths += [(0, 0)] * (array.ndim - len(widths))
        return namespace(array).pad(array, widths, constant_values=filler)

    labels, counts, parameters = jax.tree.map(resize, state.parts, like)
    return state._replace(labels=labels, counts=counts, parameters=parameters)
