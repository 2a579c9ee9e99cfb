# SPDX-License-Identifier: Apache-2.0
"""The ready-made change-point model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_nonparam import families
from numpyro_nonparam.engine.segments.phases import aligned
from numpyro_nonparam.engine.segments.seasons import Season, Waves
from numpyro_nonparam.models.change_defaults import Setting, Trials
from numpyro_nonparam.models.change_seasons import Adjusted, adjust
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.inputs import as_covariates, column_names
from numpyro_nonparam.ops.outliers import is_ordinary
from numpyro_nonparam.ops.series import read_series, split_times
from numpyro_nonparam.processes import remember
from numpyro_nonparam.processes.change_points import ChangePoints, check_lags


def change_points(
    y: Any,
    x: Any = None,
    *,
    trend: bool | None = None,
    lags: int | None = None,
    seasons: bool = True,
    family: Any = None,
    **options: Any,
) -> Callable[..., Any]:
    """
    A change-point process named ``"segments"``, observed at the site ``"y"``.

    In each segment, each column is a level or a line with normal noise of its own variance. That
    suits overdispersed counts too. Outliers are masked, and the likelihood is tempered as far as
    the residuals are autocorrelated. Quick trial fits to ``y`` choose the prior and the tempering,
    which the model's ``setting`` attribute shows.

    The model takes a series, and ``x`` if that was given. Called without the series it simulates
    ``num_steps`` steps, by default as many as ``y`` has.

    :param y: one series: a list, an array, a pandas series or a data frame. NaN marks a gap.
    :param x: covariates for each step, whose coefficients may change too.
    :param trend: whether segments are lines rather than levels. By default the trials decide.
    :param lags: how many earlier steps to regress on, with coefficients that may change. By
        default none, unless trials on a single column show that its autocorrelation changes.
    :param seasons: whether to look for seasons, which all the segments then share.
    :param family: a family, or its class, to use as it is, with no trials, masking or tempering.
    :param options: passed to :class:`~numpyro_nonparam.ChangePoints`.

    >>> from numpyro_nonparam import StickVI
    >>> y = np.random.default_rng(0).normal(np.repeat([0.0, 4.0, 1.0], 30))
    >>> post = StickVI(change_points(y), progress_bar=False).run(jax.random.key(0), y)
    >>> post["segments"].change_points
    array([30, 60])
    """
    if trend not in (None, True, False):
        raise ValueError(f"`trend` must be True, False or None; got {trend!r}.")
    if seasons not in (True, False):
        raise ValueError(f"`seasons` must be True or False, as periods are found; got {seasons!r}.")
    lags, is_robust = None if lags is None else check_lags(lags), family is None
    if is_robust:
        chosen = _by_trials(y, x, trend, lags, seasons)
    else:
        chosen = Setting(_as_family(family, y, x), bool(trend), lags or 0, 1.0)
    training_steps = np.shape(y)[0]

    def model(y: Any = None, x: Any = None, *, num_steps: int | None = None) -> None:
        setting = remember("setting", chosen)
        family, (_, trend, lags, weight, seasons) = setting.family, setting
        if num_steps is None or y is not None:
            num_steps = next((np.shape(a)[0] for a in (y, x) if a is not None), training_steps)
        segments = ChangePoints("segments", family, num_steps, trend=trend, lags=lags, **options)
        series, kept, season = segments.given(x), True, aligned(seasons) if seasons else None
        if y is not None and is_robust:
            y, kept, season = _screened(y, series.covariates, family, seasons)
        if y is not None and not isinstance(y, jax.core.Tracer):
            y = series.check(y, "y")
        with numpyro.plate("steps", num_steps), handlers.scale(scale=weight):
            numpyro.sample("y", series.plus(season).mask(kept), obs=y)

    model.setting, model.family = chosen, chosen.family  # type: ignore[attr-defined]
    return model


def _screened(
    y: Any, x: Array, family: families.Family, seasons: tuple[Season, ...]
) -> tuple[Array, Array, Waves | None]:
    """The series in the family's shape, which of its steps are not outliers, and its season."""
    is_traced = isinstance(y, jax.core.Tracer)
    table = y.reshape(len(y), -1) if is_traced else read_series(y, "y", family.columns).values
    if table.shape[1] != family.size:
        raise ValueError(f"`y` has {table.shape[1]} columns, but the model expects {family.size}.")
    season = aligned(seasons) if seasons else None

    def screen(table: Array, x: Array) -> tuple[np.ndarray, Any]:
        table = np.asarray(table, float)
        if not seasons:
            return is_ordinary(table, x), None
        own = aligned(seasons, table)
        return is_ordinary(table - own.at(np.arange(len(table))), x), own.amplitudes

    if is_traced or isinstance(x, jax.core.Tracer):
        shapes = (
            jax.ShapeDtypeStruct((len(y),), bool),
            season and jax.ShapeDtypeStruct(season.amplitudes.shape, np.float32),
        )
        kept, amplitudes = jax.pure_callback(
            lambda *data: jax.tree.map(lambda a, s: a.astype(s.dtype), screen(*data), shapes),
            shapes,
            *jax.lax.stop_gradient((table, x)),
            vmap_method="sequential",
        )
    else:
        kept, amplitudes = screen(table, x)
    season = season and season._replace(amplitudes=amplitudes)
    return table.reshape(len(table), *family.event_shape), kept, season


def _by_trials(y: Any, x: Any, trend: bool | None, lags: int | None, seasons: bool) -> Setting:
    series, names = read_series(y), ()
    values, columns = series.values, series.columns or tuple(range(series.values.shape[1]))
    if (empty := np.isnan(values).all(axis=0)).any():
        raise ValueError(f"Column {columns[empty.argmax()]!r} of `y` is all missing.")
    if len(set(columns)) < len(columns):
        raise ValueError(f"The columns of `y` must have different names; got {list(columns)}.")
    if x is not None:
        frame = split_times(x, "x")[0]
        x = as_covariates(frame)
        if len(x) != len(values):
            raise ValueError(f"`x` has {len(x)} rows, but there are {len(values)} steps.")
        x = x.reshape(len(x), -1)
        names = column_names(frame) or tuple(f"x{i}" for i in range(x.shape[1]))

    def trials_of(lags: int, values: np.ndarray, blur: Any = 0.0) -> Trials:
        values = np.where(is_ordinary(values, x)[:, None], values, np.nan)
        return Trials(values, None if series.flat else columns, x, names, lags, blur)

    trends = (True, False) if trend is None else (bool(trend),)
    trials = trials_of(lags or 0, values)
    found = Adjusted(values, (), trials, trials.choose(trends))
    found = adjust(found, partial(trials_of, lags or 0), trends) if seasons else found
    best = found.best
    if lags is None and x is None and not trend and len(columns) == 1 and len(values) >= 80:
        own = found.trials
        best = Trials(own.values, own.columns, None, (), 1, own.blur).rival(best)
    # The seasons' coefficients use up some of the steps.
    used = sum(len(season.amplitudes) for season in found.seasons) / found.trials.count
    weight = best.setting.weight * max(1 - used, 0.5)
    return best.setting._replace(weight=weight, seasons=found.seasons)


def _as_family(family: Any, y: Any, x: Any) -> families.Family:
    if isinstance(family, type) and issubclass(family, families.Family):
        y = split_times(y)[0]
        if family is families.Poisson:
            return family.from_data(y, exposure=x)
        if family is families.LinearRegression:
            raise ValueError("Leave out `family`: with `x`, `trend` or `lags` it is a regression.")
        return family.from_data(y, *[x] * (x is not None))  # type: ignore[attr-defined]
    if not isinstance(family, families.Family):
        raise TypeError(f"`family` must be one of `families`, or its class; got {family!r}.")
    return family
