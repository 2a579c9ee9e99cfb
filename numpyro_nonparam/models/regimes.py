# SPDX-License-Identifier: Apache-2.0
"""The ready-made model of recurring regimes."""

import logging
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro

from numpyro_nonparam.engine.regimes.design import choose_design
from numpyro_nonparam.models.clock import Clock
from numpyro_nonparam.models.visits import line_setting, visit_ages
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import column_names
from numpyro_nonparam.ops.sequences import Design, least_jump, named_covariates, positions_in, tame
from numpyro_nonparam.ops.series import read_series, split_times
from numpyro_nonparam.processes import HDPHMM, remember

# Many equally long arrays that are shorter than this are rows.
_SHORTEST_ARRAY = 10
# Too few for lines to recur.
_FEWEST_STEPS = 20


class _Constants(NamedTuple):
    """What a file keeps of the training data. Older ones lack the fields that have defaults."""

    family: Any
    design: Design
    least_jump: np.ndarray
    names: tuple[Any, ...] | None
    has_x: bool
    stickiness: float
    steps: int
    lines: Any
    clock: Clock | None = None
    tames_jointly: bool = False


def regimes(
    y: Any,
    x: Any = None,
    *,
    lags: int | None = None,
    trend: bool | None = None,
    restart: bool = True,
    **options: Any,
) -> Callable[..., Any]:
    """
    A sticky HDP-HMM named ``"regimes"``, observed at the site ``"y"``. Each regime is a regression
    with Student-t noise on the series' own past, on time, and on ``x``. Gross outliers are first
    pulled in to about five standard deviations.

    The model takes ``y`` and ``x`` as they are given here. Called without ``y`` it simulates
    ``num_steps`` steps, by default as many as ``x`` or the training series has. Its attributes
    ``lags``, ``trend``, ``restarts`` and ``family`` show what was chosen.

    :param y: the training data: one series, with one column or several, or a list of series. NaN
        is a gap. It scales the prior, and decides the options that are left at ``None``.
    :param x: covariates, a value or a vector for each step; a list of those for a list of series.
    :param lags: how many earlier steps each regresses on. By default as many, up to 24, as quick
        fits support.
    :param trend: whether each regresses on its position. By default it does if a quick fit finds
        that this explains changes away.
    :param restart: whether a trend may count from the start of each visit. It then does if a quick
        fit finds that lines recur in that form.
    :param options: passed to :class:`~numpyro_nonparam.HDPHMM`.

    >>> from numpyro_nonparam import StickVI
    >>> y = np.random.default_rng(0).normal(np.repeat([0, 8, 0, 16], 50))
    >>> post = StickVI(regimes(y), progress_bar=False).run(jax.random.key(0), y)
    >>> post["regimes"].num_regimes, post["regimes"].change_points.tolist()
    (3, [50, 100, 150])
    """
    if lags is not None and (not isinstance(lags, numbers.Integral) or lags < 0):
        raise ValueError(f"`lags` must be a whole number, at least 0, or None; got {lags!r}.")
    is_list = _is_list(y)
    first = read_series(y[0], "y[0]") if is_list else read_series(y)
    shape = first.values.shape[1:] * (not first.flat)
    tables = _tables(y, first.columns, shape)[0]
    lengths, least = list(map(len, tables)), least_jump(np.vstack(tables))
    first_x = x[0] if is_list and isinstance(x, list | tuple) else x
    names = column_names(split_times(first_x, "x")[0])
    given = _covariates(x, is_list, lengths, names)
    table, trend = _tamed(tables, least, given, True), trend if trend is None else bool(trend)
    may_restart = restart and (~np.isnan(table)).sum(axis=0).min() >= _FEWEST_STEPS
    setting: Any = cache(lambda: line_setting(table, given) if may_restart else None)
    trial = choose_design(
        table.reshape(-1, *shape),
        positions_in(lengths),
        given,
        lags,
        trend,
        lambda: setting() and visit_ages(setting(), table, given, lengths),
    )
    family: Any = trial.steps.family
    design, restarts = trial.design, trial.ages is not None
    stickiness = trial.manner.stickiness(np.sum(~np.isnan(table).all(axis=1)))
    lines = setting() if restarts else None
    logging.getLogger("numpyro_nonparam").info("models.regimes chose %s", design)

    cells = np.nan_to_num(np.vstack(tables))
    family.counted = tuple(np.flatnonzero((cells == np.abs(cells.round())).all(axis=0)).tolist())
    family.columns, columns = first.columns, first.columns or range(len(least))
    labels = [f"{c} lag {lag + 1}" for lag in range(design.lags) for c in columns]
    labels = [label.partition(" ")[2] for label in labels] if first.flat else labels
    labels += ["step"] * design.trend
    labels += names or [f"x{i}" for i in range(family.inputs.size - len(labels))]
    family.inputs = replace(family.inputs, columns=tuple(labels))
    has_clock = design.trend and len(tables) == 1
    clock = Clock.of(trial, first.times, len(table)) if has_clock else None
    constants = _Constants(
        family, design, least, names, x is not None, stickiness, len(table), lines, clock, True
    )

    def model(y: Any = None, x: Any = None, *, num_steps: int | None = None) -> None:
        saved: Any = remember("regimes", tuple(constants))
        family, design, least, names, has_x, stickiness, steps, lines, clock, jointly = _Constants(
            *saved
        )
        if (x is not None) != has_x:
            raise ValueError(f"The model was made with{'' if has_x else 'out'} covariates `x`.")
        is_list = _is_list(y, family.event_shape)
        lengths = [num_steps or (steps if x is None else len(x))]
        if y is not None:
            tables, times = _tables(y, family.columns, family.event_shape)
            lengths = list(map(len, tables))
        x = _covariates(x, is_list, lengths, names)
        ages, first_step = lines and positions_in(lengths), 0
        if y is not None:
            table = _tamed(tables, least, x, jointly)
            y = table.reshape(-1, *family.event_shape)
            ages = lines and visit_ages(lines, table, x, lengths)
            if clock:
                first_step = clock.first_steps(family, design, times, table, x, lengths, ages)

        settings: dict[str, Any] = {"stickiness": stickiness, **options}
        hmm = HDPHMM("regimes", family, **settings)
        hmm = hmm.given(x, lags=design.lags, trend=design.trend, ages=ages, first_step=first_step)
        hmm.names = names  # the family labels unnamed covariates too, but only for display
        with numpyro.plate("steps", sum(lengths)):
            numpyro.sample("y", hmm.sequences(lengths) if is_list else hmm, obs=y)

    vars(model).update(family=family, lags=design.lags, trend=design.trend, restarts=restarts)
    return model


def _tamed(tables: list[Array], least: np.ndarray, x: Array, jointly: bool) -> Array:
    """The series end to end, each with its outliers pulled in."""
    ends = np.cumsum(list(map(len, tables)))
    parts = [
        tame(table, least, x if x is None else x[end - len(table) : end], jointly)
        for table, end in zip(tables, ends, strict=True)
    ]
    return namespace(*parts).concatenate(parts)


def _is_list(y: Any, shape: tuple[int, ...] | None = None) -> bool:
    """
    Whether this is several series, and not the rows of one.

    :param shape: that of a step, once it is known.
    """
    if not (isinstance(y, list | tuple) and y and all(np.ndim(own) for own in y)):
        return False
    width = len(y[0])
    if np.ndim(y[0]) > 1 or hasattr(y[0], "iloc") or any(len(own) != width for own in y):
        return True
    if shape is not None:
        return shape != (width,)
    return len(y) <= width or (hasattr(y[0], "shape") and width >= _SHORTEST_ARRAY)


def _tables(y: Any, columns: Any, shape: tuple[int, ...]) -> tuple[list[Array], list[Any]]:
    """Each series as steps by columns, and the index of each that has one."""
    tables, times, is_list = [], [], _is_list(y, shape)
    for i, own in enumerate(y if is_list else [y]):
        name = f"y[{i}]" if is_list else "y"
        series = None if isinstance(own, jax.core.Tracer) else read_series(own, name, columns)
        own = series.values if series else own
        times.append(series and series.times)
        tables.append(table := own.reshape(len(own), -1))
        if table.shape[1] != np.prod(shape):
            raise ValueError(f"`{name}` has {table.shape[1]} columns, for {int(np.prod(shape))}.")
    return tables, times


def _covariates(x: Any, is_list: bool, lengths: list[int], names: Any) -> Array:
    """Those of all the series, end to end."""
    if x is None:
        return None
    if is_list and not (isinstance(x, list | tuple) and len(x) == len(lengths)):
        raise ValueError(
            f"`x` must be a list, with an entry for each of the {len(lengths)} series."
        )
    parts = [named_covariates(own, names)[0] for own in (x if is_list else [x])]
    if list(map(len, parts)) != lengths:
        raise ValueError(f"`x` has {list(map(len, parts))} steps, and `y` has {lengths}.")
    return namespace(*parts).concatenate([part.reshape(len(part), -1) for part in parts])
