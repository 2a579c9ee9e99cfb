# SPDX-License-Identifier: Apache-2.0
"""The summary of recurring regimes."""

import numbers
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.series import Series
from numpyro_nonparam.posterior.estimates import atom_columns, shares
from numpyro_nonparam.posterior.series import SeriesSummary
from numpyro_nonparam.posterior.summary import INTERVAL, Estimate, Summary, Table, central

_PATHS = 2000


class StepScores(Protocol):
    """What a summary needs from a fit, for the regimes in use and all the sequences end to end."""

    def atoms(self) -> dict[str, np.ndarray]: ...

    def atom_draws(self) -> dict[str, np.ndarray]: ...

    def smoothed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step's chance of each regime, ``(steps, K)``, and of a change."""

    def log_density(self) -> np.ndarray: ...

    def fitted(self) -> np.ndarray: ...

    def emit(self, seed: int, steps: slice, paths: np.ndarray, x: Any) -> np.ndarray:
        """For each path of regimes, values that might follow the sequence at ``steps``."""

    def sequences(self) -> list[Series]: ...


class Fit(NamedTuple):
    sizes: np.ndarray
    """The number of training steps in each regime."""
    transitions: np.ndarray
    family: Family | None
    scores: StepScores
    num_regimes_probs: np.ndarray | None = None


class Regimes(Summary):
    """
    The regimes in use, largest first.

    :ivar weights: each regime's share of the training steps.
    :ivar transitions: the posterior mean chance of moving from each row's regime to each column's.
    :ivar family: the regimes' family, if they have one.
    :ivar num_regimes_probs: after MCMC, the posterior of the number of states that hold any step.
        It counts tiny ones that differ from draw to draw, so its mode can be above ``num_regimes``.
    """

    noun = "regime"
    stored = ("weights", "transitions", "atoms", "family", "num_regimes_probs")

    def __init__(self, fit: Fit) -> None:
        self._fit, self.family, self.num_regimes_probs = fit, fit.family, fit.num_regimes_probs
        self.weights = fit.sizes / fit.sizes.sum()
        self.transitions = fit.transitions / fit.transitions.sum(axis=1, keepdims=True)

    @property
    def num_regimes(self) -> int:
        return len(self.weights)

    @cached_property
    def atoms(self) -> dict[str, np.ndarray]:
        """Posterior estimates of the regimes' parameters, in the user's units, regime first."""
        return self._fit.scores.atoms()

    def intervals(self, prob: float = INTERVAL) -> dict[str, Estimate]:
        """Each of :attr:`atoms`, with the ends of its central interval."""
        draws = self._fit.scores.atom_draws()
        return {
            name: Estimate(own, *central(draws[name], prob)) for name, own in self.atoms.items()
        }

    def table(self) -> Table:
        """Each regime's share, its chance of lasting another step, and its parameters."""
        sizes, stays = self._fit.sizes, self.transitions.diagonal()
        columns = atom_columns(self.atoms, self._fit.scores.atom_draws(), self.family)
        return {"share": self.weights, "stays": shares(stays * sizes, sizes)} | columns

    def __repr__(self) -> str:
        weights = self.weights.round(3)
        return f"{type(self).__name__}(num_regimes={self.num_regimes}, weights={weights})"


class RegimeSummary(Regimes, SeriesSummary):
    """The regimes, and where they lie in one series. Results for steps are computed when read."""

    def __init__(self, fit: Fit, place: int = 0) -> None:
        super().__init__(fit)
        self._place = place

    @cached_property
    def series(self) -> Series:  # type: ignore[override]
        return self._fit.scores.sequences()[self._place]

    @cached_property
    def _steps(self) -> slice:
        first = sum(len(own.values) for own in self._fit.scores.sequences()[: self._place])
        return slice(first, first + len(self.series.values))

    @cached_property
    def probs(self) -> np.ndarray:
        """Each step's chance of each regime, given the whole series: ``(steps, num_regimes)``."""
        return self._fit.scores.smoothed()[0][self._steps]

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        """Each step's most probable regime."""
        return self.probs.argmax(axis=1)

    @cached_property
    def change_probs(self) -> np.ndarray:  # type: ignore[override]
        """Each step's chance of being in another regime than the step before."""
        return self._fit.scores.smoothed()[1][self._steps]

    @property
    def num_segments(self) -> int:
        return len(self.change_steps) + 1

    @cached_property
    def log_density(self) -> np.ndarray:
        """
        Each step's log predictive density given those before it, which allows for regimes not yet
        seen. It is 0 where a step is not scored.
        """
        return self._fit.scores.log_density()[self._steps]

    @cached_property
    def fitted(self) -> np.ndarray:  # type: ignore[override]
        """Each step's mean given its covariates, averaged over ``probs``: ``(steps, columns)``."""
        return self._fit.scores.fitted()[self._steps]

    def simulate(
        self, steps: int, x: Any = None, *, paths: int = _PATHS, seed: int = 0
    ) -> np.ndarray:
        """
        Draws of the next steps, of shape ``(paths, steps, columns)``, among the regimes in use.

        :param x: their covariates, if the model was given any.
        """
        for name, value in ("steps", steps), ("paths", paths):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"`{name}` must be a whole number, at least 1; got {value!r}.")
        shape = paths, steps, self.num_regimes, self.series.values.shape[1]
        refuse_large("The draws under every regime", shape, 8, "Ask for fewer steps or paths.")
        rng, regimes = np.random.default_rng(seed), np.empty((paths, steps), np.int32)
        chances = self.probs[-1] @ self.transitions
        for step in range(steps):
            regimes[:, step] = (chances.cumsum(-1)[..., :-1] < rng.random((paths, 1))).sum(axis=1)
            chances = self.transitions[regimes[:, step]]
        return self._fit.scores.emit(seed, self._steps, regimes, x).reshape(paths, steps, -1)

    def forecast(self, steps: int, x: Any = None, *, prob: float = INTERVAL) -> Estimate:
        """
        The mean and the central interval of the next steps, in the form of the series, and on its
        next dates if it has dates. They come from :meth:`simulate`, so allow for switches.
        """
        draws = self.simulate(steps, x)
        return self._ahead(Estimate(draws.mean(axis=0), *central(draws, prob)))


def _of_each(name: str) -> Any:
    read: Callable[[Any], list[Any]] = lambda self: [getattr(own, name) for own in self.each]  # noqa: E731
    return property(read, doc=f"A list of each series' ``{name}``.")


class SharedRegimes(Regimes):
    """The regimes that several series share. Results for steps are lists, an entry to a series."""

    @cached_property
    def each(self) -> list[RegimeSummary]:
        """The summary of each series."""
        return [RegimeSummary(self._fit, i) for i in range(len(self._fit.scores.sequences()))]

    labels = _of_each("labels")
    probs = _of_each("probs")
    change_points = _of_each("change_points")
    change_steps = _of_each("change_steps")
    change_probs = _of_each("change_probs")
    num_segments = _of_each("num_segments")
    log_density = _of_each("log_density")
    fitted = _of_each("fitted")

    def forecast(self, steps: int, x: Any = None, *, prob: float = INTERVAL) -> list[Estimate]:
        """Each series' :meth:`RegimeSummary.forecast`. ``x`` is a list, with an entry for each."""
        given = [None] * len(self.each) if x is None else x
        if len(given) != len(self.each):
            raise ValueError(f"`x` must have an entry for each of the {len(self.each)} series.")
        return [own.forecast(steps, x, prob=prob) for own, x in zip(self.each, given, strict=True)]
