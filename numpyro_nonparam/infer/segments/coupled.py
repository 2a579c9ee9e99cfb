# SPDX-License-Identifier: Apache-2.0
"""
Fitting the latent sites that a series depends on, with its segments' parameters integrated out.

It alternates the exact programme at the sites' centre with a climb of their independent normals,
on the mean evidence of some drawn segmentations.
"""

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.engine.gradient.descent import climb
from numpyro_nonparam.engine.progress import Progress
from numpyro_nonparam.engine.segments.search import Solution
from numpyro_nonparam.infer.gradient.joint import Joint
from numpyro_nonparam.infer.segments.reading import Inputs, Reading, on_host
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import site_log_prob
from numpyro_nonparam.processes.change_points import ChangePoints

# The families compute in NumPy, so each coordinate's slope takes two evaluations.
_MOST_COORDINATES = 100
_DRAWS, _MOST_ROUNDS, _MOST_STEPS, _SMALL_GAIN = 16, 20, 100, 1e-3


class _Segments(NamedTuple):
    """Segments with the chance of each, and the expected number of changes."""

    starts: np.ndarray
    ends: np.ndarray
    chances: np.ndarray
    changes: float


class _Evaluation(NamedTuple):
    value: float
    gradient: np.ndarray


class Coupled:
    """
    A process, and every site that a chain of shared latent sites ties to it.

    :ivar readings: the change-point processes among them.
    :ivar free: the latent and ``param`` sites among them that belong to none.
    """

    def __init__(self, reading: Reading) -> None:
        self.structure = structure = reading.structure
        self.sites = _tied(structure, reading.sites)
        self.readings, self.foreign = [reading], []
        for name, process in structure.run.processes.items():
            if name == reading.name:
                continue
            if isinstance(process, ChangePoints) and f"{name}/changes" in self.sites:
                self.readings.append(Reading(structure, name))
            elif self.sites & {f"{name}/sticks", *structure.uses[name]}:
                self.foreign.append(name)
        own = {site for reading in self.readings for site in reading.sites}
        self.rest = self.sites - own
        self.free = [site for site in structure.run.free if site in self.rest]

    def obstacle(self) -> str | None:
        """Why these sites cannot be fitted in this way, if they cannot."""
        structure = self.structure
        if self.foreign:
            return f"it shares a latent site with the process {self.foreign[0]!r}"
        for site in sorted(site for reading in self.readings for site in reading.uses):
            if site in structure.shapes:
                return f"the series {site!r} is latent"
        for site in self.free:
            if site in structure.samples and structure.samples[site]["fn"].support.is_discrete:
                return f"it is tied to the discrete site {site!r}"
        if (size := self._joint().size) > _MOST_COORDINATES:
            return f"it is tied to {size} latent values, and the limit is {_MOST_COORDINATES}"
        return None

    def _joint(self) -> Joint:
        return Joint(self.structure, self.structure.run.sites.keys() - self.rest, [])

    def fit(self, rng: np.random.Generator, progress: Progress) -> tuple[Any, Any, list[Solution]]:
        """Each latent site's moments, each ``param`` site's value, and each process's solution."""
        joint = self._joint()

        @on_host
        def read(vector: Any) -> Any:
            run, _, total = joint.run(vector)
            total += sum(site_log_prob(run.sites[site]).sum() for site in joint.densities)
            return total, [reading.inputs(run) for reading in self.readings]

        def solve(point: np.ndarray, is_rough: bool) -> tuple[float, list[Solution]]:
            total, inputs = read(point[0])
            pairs = zip(self.readings, inputs, strict=True)
            solutions = [reading.solve(own, is_rough) for reading, own in pairs]
            total += (point[1] + np.log(2 * np.pi) / 2) @ joint.is_random
            return float(total + sum(own.log_evidence for own in solutions)), solutions

        def alternate(point: np.ndarray, segments: list[_Segments]) -> tuple[float, np.ndarray]:
            best = -np.inf, point
            for _ in range(_MOST_ROUNDS):
                point = _climb(partial(self._log_joint, read, gaps, segments), point)
                bound, solutions = solve(point, True)
                gain, best = bound - best[0], max(best, (bound, point), key=lambda pair: pair[0])
                if not gain > 10 * _SMALL_GAIN:
                    break
                segments = [_drawn(own) for own in solutions]
            return best

        # Sites may explain what changes would, or the reverse, so each gets the first word once.
        start = joint.initial_point(rng)
        gaps = _gaps(read(start[0])[1])
        solutions = solve(start, True)[1]
        whole = [_Segments(np.r_[0], np.r_[len(s.steps)], np.ones(1), 0) for s in solutions]
        tries = [alternate(start, own) for own in (whole, list(map(_drawn, solutions)))]
        point = max(tries, key=lambda pair: pair[0])[1]
        bound, solutions = solve(point, False)
        progress.record(bound, sum(len(own.segmentations.best) + 1 for own in solutions))
        return *joint.unpack(point), solutions

    @np.errstate(all="ignore")
    def _log_joint(self, read: Any, gaps: int, segments: list[_Segments], vector: Any) -> float:
        total, inputs = read(vector)
        if _gaps(inputs) != gaps:  # an overflow must not pass for missing data
            return -np.inf
        for reading, own, (starts, ends, chances, changes) in zip(
            self.readings, inputs, segments, strict=True
        ):
            steps = reading.steps(own)
            try:
                total = total + chances @ steps.score(steps.spans(starts, ends)) + steps.log_base
            except np.linalg.LinAlgError:
                return -np.inf
            if own.hazard is not None:
                stays = len(steps) - 1 - changes
                total += changes * np.log(own.hazard) + stays * np.log1p(-own.hazard)
        return float(total) if np.isfinite(total) else -np.inf


def _tied(structure: Structure, sites: set[str]) -> set[str]:
    while True:
        latents = set().union(*(structure.parents.get(site, {site}) for site in sites))
        grown = sites | latents | {site for latent in latents for site in structure.readers(latent)}
        if grown == sites:
            return sites
        sites = grown


def _gaps(inputs: list[Inputs]) -> int:
    arrays = [a for own in inputs for track in own.tracks for a in track[:2] if a is not None]
    return sum(int(np.sum(~np.isfinite(array))) for array in arrays)


def _drawn(solution: Solution) -> _Segments:
    # The same noise in every round lets the rounds come to rest.
    _, *ends = solution.segmentations.draw(np.random.default_rng(0), _DRAWS)
    (starts, stops), counts = np.unique(ends, axis=1, return_counts=True)
    return _Segments(starts, stops, counts / _DRAWS, solution.change_probs.sum())


def _climb(log_joint: Any, point: np.ndarray) -> np.ndarray:
    """Maximise the bound, by three-point Gauss-Hermite quadrature along each coordinate."""

    @np.errstate(invalid="ignore")
    def evaluate(point: np.ndarray, _: Any = None) -> _Evaluation:
        reach, middle = 3**0.5 * np.exp(point[1]), log_joint(point[0])
        above, below = (
            np.array([log_joint(point[0] + sign * step) for step in np.diag(reach)])
            for sign in (1, -1)
        )
        bends = above + below - 2 * middle
        value = middle + bends.sum() / 6 + point[1].sum()
        gradient = np.stack([(above - below) / (2 * reach), 1 + bends / 3])
        return _Evaluation(value if np.isfinite(value) else -np.inf, gradient)

    current, small = evaluate(point), 0
    if current.value == -np.inf:
        raise ValueError(
            "The model's density is not finite where the fit of its other latent sites starts, "
            "which is near 0 in unconstrained space. Rescale them, or use CRPGibbs."
        )
    for following, reached in islice(climb(evaluate, point, current), _MOST_STEPS):
        small = small + 1 if reached.value - current.value < _SMALL_GAIN else 0
        point, current = following, reached
        if small == 2:
            break
    return point
