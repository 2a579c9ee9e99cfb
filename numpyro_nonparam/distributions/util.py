# SPDX-License-Identifier: Apache-2.0
"""Helpers that the distributions share."""

import inspect
import operator
from typing import Any, TypeVar

from numpyro.distributions import Distribution
from numpyro.distributions.batch_util import vmap_over

DistributionClass = TypeVar("DistributionClass", bound=type[Distribution])


def register_vmap_over(cls: DistributionClass) -> DistributionClass:
    """
    Give a distribution a ``vmap_over`` whose signature names its array arguments.

    NumPyro's default does the same work, but takes ``**kwargs``, so tools that read the signature
    to learn what can be mapped find nothing.
    """
    default = vmap_over.dispatch(Distribution)
    fields = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in sorted(cls.gather_pytree_data_fields())
    ]

    def over(dist: Distribution, **axes: Any) -> Distribution:
        return default(dist, **axes)

    first = inspect.Parameter("dist", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    over.__signature__ = inspect.Signature([first, *fields])  # type: ignore[attr-defined]
    vmap_over.register(cls, over)
    return cls


def check_size(name: str, value: int) -> int:
    """Return ``value`` as a positive Python integer, or raise an error that names it."""
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` sets a shape, so it must be an integer that is not traced; got {value!r}."
        ) from None
    if size < 1:
        raise ValueError(f"`{name}` must be at least 1; got {size}.")
    return size


def check_same_event(p: Distribution, q: Distribution) -> None:
    """Raise an error unless a KL divergence between the two makes sense."""
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"A KL divergence needs equal event shapes; got {p.event_shape} and {q.event_shape}."
        )
