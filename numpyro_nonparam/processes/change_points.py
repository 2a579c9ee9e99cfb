# SPDX-License-Identifier: Apache-2.0
"""The change-point process."""

import copy
import numbers
from typing import Any

import numpy as np
import numpyro
from numpyro.distributions import Distribution

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.engine.segments.design import Design, parts_of
from numpyro_nonparam.engine.segments.search import TOLERANCE
from numpyro_nonparam.families import Family
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.processes.arguments import check_number, positive_prior
from numpyro_nonparam.processes.messages import announce, component_plate, remember
from numpyro_nonparam.processes.segment_sites import Changes, Held
from numpyro_nonparam.processes.segmented import Segmented


class ChangePoints(Segmented):
    r"""
    A series in as many segments as the data need, each with parameters of its own:

    .. math:: c_t \sim \mathrm{Bernoulli}(h), \quad
        \theta_t = \begin{cases} \text{a new draw from the prior} & c_t = 1 \\
        \theta_{t-1} & c_t = 0 \end{cases}, \quad y_t \sim p(y \mid \theta_t).

    Call it inside a model and outside the plate over steps. It samples the changes and the
    parameters, and is itself the distribution of the whole series, with the steps as its batch.

    Its sites are ``<name>/changes`` (:math:`c`), ``<name>/atoms`` (:math:`\theta_t` in the family's
    packed form), ``<name>/hazard`` if that is given a prior, and the family's learned
    hyperparameters. ``<name>/num_segments`` is deterministic, as are the parameters at each step
    under their own names, such as ``<name>/loc``.

    :param name: the prefix of the sites' names, and the key of the posterior's summary.
    :param family: a conjugate family from :mod:`~numpyro_nonparam.families`.
    :param num_steps: the length of the series, :math:`T`.
    :param trend: whether a regression's first covariate is the number of steps since its segment
        began. The intercept is then the segment's starting level.
    :param lags: how many earlier steps follow as a regression's last covariates, latest first.
    :param hazard: :math:`0 < h < 1`: a number, a sampled value, or a prior. By default
        :math:`h \sim \mathrm{Beta}(1, T)` is integrated out. That expects one change, and charges
        less for each as more are found.
    :param tolerance: in a long series, neighbouring steps are treated as one where together they
        have less than this chance of a change. With 0 none are, and a stretch without changes takes
        a time that is quadratic in its length.

    >>> import jax
    >>> from numpyro_nonparam import StickVI, families
    >>> def model(y):
    ...     segments = ChangePoints("segments", families.Poisson(1.0, 0.1), len(y))
    ...     with numpyro.plate("steps", len(y)):
    ...         numpyro.sample("y", segments, obs=y)
    >>> y = np.array([2, 1, 3, 2, 0, 2, 11, 14, 9, 12, 10])
    >>> StickVI(model, progress_bar=False).run(jax.random.key(0), y)["segments"].change_points
    array([6])
    """

    truncation = None

    def __init__(
        self,
        name: str,
        family: Family,
        num_steps: int,
        *,
        trend: bool = False,
        lags: int = 0,
        hazard: Array | Distribution | None = None,
        tolerance: float = TOLERANCE,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"ChangePoints takes a name first, then the family; got {name!r}.")
        if not isinstance(family, Family) or any(
            getattr(part, "tails", None) for part, _ in parts_of(family)
        ):
            raise TypeError(
                "`family` must be conjugate, such as `families.Gaussian.from_data(y)`, so that a "
                f"segment's evidence has a closed form; got {family!r}. For outliers, mask them, "
                "as `models.change_points` does."
            )
        num_steps = check_size("num_steps", num_steps)
        lags = check_lags(lags)
        check_number("tolerance", tolerance, "at least 0 and under 1", lambda t: 0 <= t < 1)
        if hazard is not None and not hasattr(hazard, "log_prob"):
            check_number("hazard", hazard, "between 0 and 1", lambda h: 0 < h < 1)

        announce(self, name, "changes", num_steps)
        self.family = family = remember(f"{name}/family", family)
        plate = component_plate(f"{name}/steps", num_steps, f"ChangePoints({name!r})")
        if hasattr(hazard, "log_prob"):
            hazard = numpyro.sample(f"{name}/hazard", _chance_prior(hazard))
        self.hyper = {
            key: numpyro.sample(f"{name}/{key}", fn) for key, fn in family.hyperpriors().items()
        }
        self.base_measure = family.prior(self.hyper)
        self.changes = changes = numpyro.sample(f"{name}/changes", Changes(hazard, num_steps))
        self.atoms = numpyro.sample(f"{name}/atoms", Held(family.atoms(self.base_measure), changes))
        numpyro.deterministic(f"{name}/num_segments", 1 + (changes[1:] > 0).sum())
        with plate:
            for key, value in family.describe(self.atoms).items():
                numpyro.deterministic(f"{name}/{key}", value)

        self.origin, self.design = self, Design(bool(trend), lags)
        self.hazard, self.tolerance, self.kept = hazard, tolerance, np.ones(num_steps, bool)
        super().__init__((num_steps,), family.event_shape, validate_args=False)

    def given(self, x: Any) -> Segmented:
        """
        The distribution of the series with these covariates.

        :param x: a value or a vector for each step: a regression's covariates, other than the
            trend and the lags; a Poisson's exposure; or a binomial's trials.
        """
        series = copy.copy(self)
        series.covariates = self.design.check(self.family, x, self.batch_shape[0])
        return series


def check_lags(lags: Any) -> int:
    if not isinstance(lags, numbers.Integral) or lags < 0:
        raise ValueError(f"`lags` must be a whole number, at least 0; got {lags!r}.")
    return int(lags)


def _chance_prior(prior: Any) -> Distribution:
    prior = positive_prior(prior, "hazard")
    if not hasattr(prior.support, "upper_bound"):
        raise ValueError(
            "The prior of `hazard` must be over one number between 0 and 1, such as "
            f"`dist.Beta(1.0, 100.0)`; got {type(prior).__name__}."
        )
    return prior
