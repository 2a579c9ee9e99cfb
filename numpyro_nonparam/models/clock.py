# SPDX-License-Identifier: Apache-2.0
"""Where another series lies in the time of the one that a trend was fitted to."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from numpyro_nonparam.engine.regimes.ascent import Steps
from numpyro_nonparam.engine.regimes.trials import Trial
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.sequences import Design, on_host, positions_in

# The likeliest start gives way to one that fits this many first steps better, by this much each.
_STEPS, _MARGIN = 1000, 0.05


class Clock(NamedTuple):
    """
    A series may lie where its index says, start afresh, or follow the training series. It is taken
    to do the first of those that it can, unless a trial fit's lines clearly suit another.
    """

    natural: np.ndarray
    """The trial's regimes."""
    following: int
    """What the trend counts just after the training series."""
    axis: tuple[bool, float, float] | None
    """Whether its index holds dates, the first entry, and the mean step."""

    @classmethod
    def of(cls, trial: Trial, times: Any, steps: int) -> Self:
        if trial.ages is not None:
            return cls(trial.state.natural, int(trial.ages[-1]) + 1, None)
        is_dated, first, last = _ends(times) or (False, 0.0, steps - 1.0)
        axis = (is_dated, first, (last - first) / (steps - 1)) if last > first else None
        return cls(trial.state.natural, steps, axis)

    def first_steps(
        self,
        family: Any,
        design: Design,
        times: list[Any],
        table: Array,
        x: Array,
        lengths: list[int],
        ages: Array,
    ) -> Array:
        """What the trend counts at the first step of each sequence. They lie end to end."""
        ages, found = positions_in(lengths) if ages is None else ages, []
        for at, end, length in zip(times, np.cumsum(lengths), lengths, strict=True):
            own = slice(end - length, end - length + min(length, _STEPS))
            arrays = table[own], x if x is None else x[own], ages[own]
            found.append(on_host(partial(self._choose, family, design, at), (), *arrays))
        return namespace(*found).stack(found)

    def _choose(self, family: Any, design: Design, times: Any, *arrays: Any) -> np.ndarray:
        starts, ends = [0, self.following], _ends(times)
        if self.axis and ends and ends[0] == self.axis[0]:
            place = round((ends[1] - self.axis[1]) / self.axis[2])
            starts = [place] * (abs(place) < 2**31) + starts
        (table, x, ages), positions = arrays, np.arange(len(arrays[0]))
        cells = design.scored(table, positions)
        # Later visits count from their own starts.
        scored = ~np.isnan(cells).all(axis=1) & (ages == positions)

        def fit(start: int) -> float:
            given = design.covariates(table, positions, x, family.units.centre, positions + start)
            steps = Steps(family, family.encode(cells, given), scored, positions == 0)
            return steps.score(self.natural)[0].max(axis=0)[scored].mean()

        fits = np.array(list(map(fit, starts))) if scored.any() else np.zeros(1)
        fits[0] += _MARGIN
        return np.array(starts[fits.argmax()])


def _ends(times: Any) -> tuple[bool, float, float] | None:
    """Whether an index holds dates, and its first and last entries as numbers, if they are any."""
    if times is None:
        return None
    ends = times[[0, -1]]
    ends = ends.to_timestamp() if hasattr(ends, "to_timestamp") else ends
    if is_dated := ends.dtype.kind in "Mm":
        ends = ends.as_unit("us").asi8
    is_number = ends.dtype.kind in "iuf" and np.isfinite(np.asarray(ends, float)).all()
    return (is_dated, float(ends[0]), float(ends[1])) if is_number else None
