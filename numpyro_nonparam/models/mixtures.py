# SPDX-License-Identifier: Apache-2.0
"""The ready-made mixture."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro

from numpyro_nonparam import families
from numpyro_nonparam.families.choice import kind_of
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.samples import sampled
from numpyro_nonparam.processes import DPMixture


def mixture(y: Any, family: Any = families.Gaussian, **options: Any) -> Callable[..., Any]:
    """
    A Dirichlet-process mixture named ``"mix"``, observed at the site ``"y"``.

    The model takes the rows. Called without them it simulates ``num_rows`` rows, by default as many
    as ``y`` has.

    :param y: the training data: an array, a data frame or ``Batches``. It only scales the prior.
    :param family: a family's class, whose ``from_data`` is called, or a family itself. In a data
        frame, a real-valued family takes the measurements, and each other column gets the family
        that suits its dtype. The model's ``family`` attribute, and the summary, show the choice.
    :param options: passed to :class:`~numpyro_nonparam.DPMixture`.
    """
    if isinstance(family, type):
        family = _from_data(y, family)
    if not isinstance(family, families.Family):
        raise TypeError(f"`family` must be one of `families`, or its class; got {family!r}.")
    training_rows = np.shape(y)[0]

    def model(y: Any = None, *, num_rows: int = training_rows) -> None:
        mix = DPMixture("mix", family, **options)
        if y is not None:
            y = y if isinstance(y, jax.core.Tracer | Batches) else mix.family.check(y, "y")
            num_rows = y.shape[0]
        with numpyro.plate("rows", num_rows):
            numpyro.sample("y", mix, obs=y)

    model.family = family  # type: ignore[attr-defined]
    return model


def _from_data(y: Any, family: Any) -> families.Family:
    if hasattr(y.head if isinstance(y, Batches) else y, "iloc"):
        with sampled(y, levels=True) as (frame,):
            return _from_frame(frame, family)
    return family.from_data(y)


def _from_frame(y: Any, family: Any) -> families.Family:
    is_mixed = hasattr(y, "columns") and any(kind_of(*item) != "real" for item in y.items())
    if is_mixed and family.is_real:
        product = families.Product.from_data(y, real=family)
        logging.getLogger("numpyro_nonparam").info("models.mixture chose %s", product)
        return product
    if y.ndim == 1 and family.is_real and kind_of(y.name, y) == "category":
        family = families.Categorical
    return family.from_data(y)
