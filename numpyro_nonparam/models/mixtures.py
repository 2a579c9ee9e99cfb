# SPDX-License-Identifier: Apache-2.0
"""The ready-made mixture."""

from collections.abc import Callable
from typing import Any

import jax
import numpyro

from numpyro_nonparam import families
from numpyro_nonparam.processes import DPMixture


def mixture(y: Any, family: Any = families.Gaussian, **options: Any) -> Callable[..., Any]:
    """
    A Dirichlet-process mixture named ``"mix"``, observed at the site ``"y"``.

    The model takes the rows. Called without them it simulates ``num_rows`` rows, by default as many
    as ``y`` has.

    :param y: the training data, an array or a data frame. It only scales the prior.
    :param family: a family's class, whose ``from_data`` is called, or a family itself.
    :param options: passed to :class:`~numpyro_nonparam.DPMixture`.
    """
    if isinstance(family, type):
        family = family.from_data(y)  # type: ignore[attr-defined]
    training_rows = len(family.check(y, "y"))

    def model(y: Any = None, *, num_rows: int = training_rows) -> None:
        if y is not None:
            y = y if isinstance(y, jax.core.Tracer) else family.check(y, "y")
            num_rows = len(y)
        mix = DPMixture("mix", family, **options)
        with numpyro.plate("rows", num_rows):
            numpyro.sample("y", mix, obs=y)

    return model
