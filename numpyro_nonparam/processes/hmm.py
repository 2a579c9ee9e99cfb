# SPDX-License-Identifier: Apache-2.0
"""The sticky hierarchical-Dirichlet-process hidden Markov model."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution

from numpyro_nonparam.allocations.chain import Concentrations
from numpyro_nonparam.distributions.transition_rows import TransitionRows, unpack_rows
from numpyro_nonparam.families import Family
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_parameter, column_names
from numpyro_nonparam.ops.sequences import Design, named_covariates
from numpyro_nonparam.ops.series import split_times
from numpyro_nonparam.processes.arguments import check_number, positive_prior
from numpyro_nonparam.processes.chain import MarkovMixture
from numpyro_nonparam.processes.conditional import NeedsCovariates
from numpyro_nonparam.processes.mixture import DPMixture


class HDPHMM(MarkovMixture, DPMixture):
    r"""
    A hidden Markov model with as many regimes as the data need, each of which tends to persist:

    .. math:: \beta \sim \mathrm{GEM}(\gamma), \quad
        \pi_j \sim \mathrm{Dirichlet}(\alpha \beta + \kappa \delta_j), \quad
        z_1 \sim \beta, \quad z_t \sim \pi_{z_{t-1}}, \quad y_t \sim p(y \mid \theta_{z_t}).

    Call it as you would :class:`DPMixture`. It is the distribution of a whole series, with the
    labels summed out. Time runs along the last batch dimension, and any plates further out hold
    separate sequences. A step that is NaN, or masked, is a gap. ``log_prob`` gives each step's
    density given the steps before it.

    It has the sites of a :class:`DPMixture`, whose weights are :math:`\beta`; ``<name>/rows``,
    which holds :math:`\pi` in unconstrained form; and the deterministic ``<name>/transitions``.

    :param name: the prefix of the sites' names, and the key of the posterior's summary.
    :param component: a family, a callable or a ready distribution, as for :class:`DPMixture`.
    :param concentration: :math:`\gamma > 0`. A larger one expects more regimes. Like the next two,
        it is a number, a sampled value, or a prior.
    :param row_concentration: :math:`\alpha > 0`. With a larger one, the next regime depends less on
        the last.
    :param stickiness: :math:`\kappa \ge 0`: every regime is credited with this many steps on which
        it stayed. With 0 this is the plain HDP-HMM.
    :param truncation: a cap on the number of regimes, as for :class:`DPMixture`.

    >>> import numpyro.distributions as dist
    >>> def model(y):
    ...     hmm = HDPHMM("hmm", lambda: dist.Normal(numpyro.sample("loc", dist.Normal()), 0.1))
    ...     with numpyro.plate("time", len(y)):
    ...         numpyro.sample("y", hmm, obs=y)
    >>> trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(np.zeros(5))
    >>> trace["hmm/transitions"]["value"].shape
    (20, 20)
    """

    def __init__(
        self,
        name: str,
        component: Family | Callable[[], Distribution] | Distribution,
        *,
        concentration: Array | Distribution = 1.0,
        row_concentration: Array | Distribution = 1.0,
        stickiness: Array | Distribution = 50.0,
        truncation: int | None = None,
    ) -> None:
        super().__init__(name, component, concentration=concentration, truncation=truncation)

        def resolve(key: str, value: Any, requirement: str, holds: Callable[[float], bool]) -> Any:
            if hasattr(value, "log_prob"):
                return numpyro.sample(f"{name}/{key}", positive_prior(value, key))
            check_number(key, value, requirement, holds)
            return value

        self.concentrations = Concentrations(
            self.concentration,
            resolve("row_concentration", row_concentration, "positive", lambda a: 0 < a < np.inf),
            resolve("stickiness", stickiness, "at least 0", lambda k: 0 <= k < np.inf),
        )
        prior = TransitionRows(self.concentrations.rows(self.weights), validate_args=False)
        rows = unpack_rows(jnp.asarray(numpyro.sample(f"{name}/rows", prior)))
        self.transitions = numpyro.deterministic(f"{name}/transitions", rows)

    def components(self, covariates: Array) -> Distribution:  # type: ignore[override]
        """The distribution in each state, of steps with these covariates or with none."""
        if covariates is None and self._plain is None:
            raise ValueError(NeedsCovariates.MESSAGE)
        return self._plain if covariates is None else self._conditional(covariates)  # type: ignore[misc]

    def given(  # type: ignore[override]
        self,
        x: Any = None,
        *,
        lags: int = 0,
        trend: bool = False,
        ages: Any = None,
        first_step: Any = 0,
        start: Any = None,
    ) -> Self:
        """
        The distribution of steps with covariates. With ``lags`` or ``trend``, a step's covariates
        are one vector: every column one step back, then two, and so on; the step's position in its
        sequence; and then ``x``. Simulations and forecasts supply the first two themselves.

        :param x: a value or a vector for each step, as for :meth:`DPMixture.given`. A data frame's
            columns are matched by name to the family's last covariates, if those have names.
        :param lags: how many earlier steps are covariates. A value that lacks any of its own, at
            the start of a sequence or after a gap, is conditioned on and not scored. Where other
            columns lack theirs, their last values stand in.
        :param trend: whether the position is a covariate.
        :param ages: for a trend that restarts at every visit to a regime, each step's place in its
            visit. They stand in for the positions, and are taken as known. Simulations and
            forecasts count them from each switch.
        :param first_step: what the trend counts at the first step, for a series that continues
            another: a number, or one for each sequence.
        :param start: a typical step, from which simulations start. It is by default the family's
            centre, or 0. A function whose steps are vectors needs it, for their shape.
        """
        if self._conditional is None:
            raise ValueError("These components take no covariates.")
        if isinstance(x, Batches):
            raise ValueError("A chain needs all its steps in memory, so it cannot read `Batches`.")
        if not isinstance(lags, numbers.Integral) or lags < 0:
            raise ValueError(f"`lags` must be a whole number, at least 0; got {lags!r}.")
        if ages is not None:
            ages = as_parameter(ages, "ages")
            if not trend or ages.ndim != 1 or (x is not None and len(x) != len(ages)):
                raise ValueError("`ages` needs `trend=True`, and one number for each step.")
        if x is not None and not (lags or trend):
            rows = DPMixture.given(self.origin, x := split_times(x, "x")[0])
            names = self._names(0) or column_names(x)
            own = self._with(component=rows.component, covariates=rows.covariates, names=names)
            return own._with(_event_shape=rows.event_shape).expand((len(rows.covariates),))

        design, start = Design(int(lags), bool(trend)), self._start(start)
        names = self._names(design.lags * start.size + design.trend)
        x, own_names = (None, None) if x is None else named_covariates(x, names)
        first_step = as_parameter(namespace(first_step).ravel(first_step), "first_step")
        first = design.covariates(
            start.reshape(1, -1), np.zeros(1, int), None if x is None else x[:1], start.reshape(-1)
        )
        if self.family is not None:
            _check_width(self.family, first.shape[1])
        component = self._conditional(first)
        if lags and component.event_shape != start.shape:
            raise ValueError(
                f"`start` has shape {start.shape}, but a step has shape {component.event_shape}."
            )
        own = self._with(component=component, covariates=x, design=design, start=start)
        own = own._with(_event_shape=component.event_shape, ages=ages)
        own = own._with(first_step=first_step, names=names or own_names)
        own = own if ages is None else own.expand((len(ages),))
        return own if x is None else own.expand((len(x),))

    def _names(self, own: int) -> tuple[Any, ...] | None:
        """The family's names for the covariates after the series' ``own``, if it has any."""
        columns = getattr(getattr(self.family, "inputs", None), "columns", None)
        return columns[own:] or None if columns else None

    def _start(self, start: Any) -> Array:
        if start is not None:
            return as_parameter(start, "start")
        if not hasattr(self.family, "units"):
            return np.zeros(() if self.family is None else self.family.event_shape)
        return self.family.units.centre.reshape(self.family.event_shape)


def _check_width(family: Any, width: int) -> None:
    inputs = getattr(family, "inputs", None)
    if inputs is None or inputs.size != width:
        raise ValueError(
            f"The lags, the trend and `x` make {width} covariates, so the family must be a "
            f"regression on that many; got {family!r}"
            + ("." if inputs is None else f" on {inputs.size}.")
        )
