# SPDX-License-Identifier: Apache-2.0
"""Independent distributions, side by side in one vector."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.ops.arrays import Array


class Concatenated(Distribution):
    """
    :param parts: distributions over numbers or vectors, whose batch shapes broadcast.
    :param places: each part's positions in the vector.
    :param is_real: whether every part is unconstrained.
    """

    pytree_data_fields = ("parts",)
    pytree_aux_fields = ("places", "is_real")

    def __init__(
        self, parts: Sequence[Distribution], places: Sequence[np.ndarray], is_real: bool = False
    ) -> None:
        self.parts, self.is_real = list(parts), is_real
        self.places = tuple(tuple(own.tolist()) for own in places)
        batch_shape = np.broadcast_shapes(*(part.batch_shape for part in parts))
        super().__init__(batch_shape, (sum(map(len, self.places)),))

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        if self.is_real:
            return constraints.real_vector
        return constraints.dependent(is_discrete=True, event_dim=1)

    def _join(self, values: list[Array], shape: tuple[int, ...]) -> Array:
        columns = [
            jnp.broadcast_to(value if part.event_shape else value[..., None], (*shape, len(own)))
            for part, value, own in zip(self.parts, values, self.places, strict=True)
        ]
        order = np.argsort(sum(self.places, ())).astype(np.int32)
        return jnp.concatenate(columns, axis=-1, dtype=float)[..., order]

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, len(self.parts))
        draws = [
            p.expand(self.batch_shape).sample(k, sample_shape)
            for p, k in zip(self.parts, keys, strict=True)
        ]
        return self._join(draws, sample_shape + self.batch_shape)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return sum(
            part.log_prob(value[..., np.array(own, np.int32) if part.event_shape else own[0]])
            for part, own in zip(self.parts, self.places, strict=True)
        )

    @property
    def mean(self) -> Array:
        return self._join([part.mean for part in self.parts], self.batch_shape)
