"""Series with known changes, and the two scores of van den Burg and Williams (2020)."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

# One has gaps and one has two columns, so the published means leave them out.
IRREGULAR = ("uk_coal_employ", "run_log")


def annotated(data):
    """By name, each series and every annotator's change points."""
    folder = Path(data) / "tcpd"
    problems = {}
    for name, marks in json.loads((folder / "annotations.json").read_text()).items():
        columns = json.loads((folder / "series" / f"{name}.json").read_text())["series"]
        y = np.array([column["raw"] for column in columns], float).T.squeeze()
        problems[name] = y, list(marks.values())
    return problems


def matches(truth, found, margin=5):
    """How many true points have a found point within the margin. Each found point counts once."""
    left = set(found)
    for point in sorted(truth):
        if near := [other for other in left if abs(other - point) <= margin]:
            left.remove(min(near, key=lambda other: abs(other - point)))
    return len(set(found)) - len(left)


def f1(marks, found):
    marks, found = [{0, *own} for own in marks], {0, *found}
    precision = matches(set().union(*marks), found) / len(found)
    recall = np.mean([matches(own, found) / len(own) for own in marks])
    return 2 * precision * recall / (precision + recall)


def covering(marks, found, steps):
    def cover(own):
        return sum(
            (b - a)
            * max(
                (min(b, d) - max(a, c)) / (max(b, d) - min(a, c))
                for c, d in pairwise([0, *found, steps])
            )
            for a, b in pairwise(sorted({0, *own, steps}))
        )

    return np.mean([cover(own) for own in marks]) / steps


def broken_lines(steps, length, seed=0):
    """Lines of about ``length`` steps in unit noise, with jumps of 4 to 8, and their starts."""
    rng, count = np.random.default_rng(seed), steps // length
    starts = length * np.arange(1, count) + rng.integers(-length // 4, length // 4, count - 1)
    lines, level = [], 0.0
    for size in np.diff([0, *starts, steps]):
        lines.append(level + np.linspace(0, rng.normal(0, 4), size))
        level = lines[-1][-1] - np.sign(lines[-1][-1]) * rng.uniform(4, 8)
    return np.concatenate(lines) + rng.normal(size=steps), starts


def _autoregressive(rng, steps, coefficient):
    from scipy.signal import lfilter

    noise = lfilter([1], [1, -coefficient], rng.normal(size=steps + 200))[200:]
    return noise * np.sqrt(1 - coefficient**2)


def _counts(rng, means, size):
    return rng.negative_binomial(size, size / (size + np.repeat(means, 50)))


def _square(steps, length):
    return np.arange(steps) // length % 2


def _wave(steps, period):
    return 3 * np.sin(2 * np.pi * np.arange(steps) / period)


SIMULATED = {
    "white noise": (lambda rng: rng.normal(size=300), 0),
    "a line": (lambda rng: rng.normal(0.1 * np.arange(200)), 0),
    "a gross outlier": (lambda rng: rng.normal(1e4 * (np.arange(200) == rng.integers(200))), 0),
    "Student-t, 3 degrees": (lambda rng: rng.standard_t(3, 500), 0),
    "log-normal": (lambda rng: rng.lognormal(size=300), 0),
    "geometric counts": (lambda rng: _counts(rng, [20] * 6, 1), 0),
    "AR(1), 0.9": (lambda rng: _autoregressive(rng, 400, 0.9), 0),
    "a random walk": (lambda rng: rng.normal(size=200).cumsum(), 0),
    "a season": (lambda rng: rng.normal(_wave(240, 12)), 0),
    "a shift of 2 under a season": (
        lambda rng: rng.normal(_wave(240, 12) + 2 * _square(240, 130)),
        1,
    ),
    "a staircase of 2": (lambda rng: rng.normal(2 * (np.arange(400) // 50)), 7),
    "a shift of 1.5": (lambda rng: rng.normal(1.5 * _square(100, 50)), 1),
    "a shift of 3 in AR(1), 0.8": (
        lambda rng: _autoregressive(rng, 300, 0.8) + 3 * _square(300, 150),
        1,
    ),
    "a tripled spread": (lambda rng: rng.normal(0, 1 + 2 * _square(300, 150)), 1),
    "four runs of overdispersed counts": (lambda rng: _counts(rng, [120, 250, 120, 400], 10), 3),
    "four lines": (lambda rng: broken_lines(400, 100, rng.integers(2**31))[0], 3),
    "four autoregressions": (
        lambda rng: np.hstack([_autoregressive(rng, 200, c) for c in (0.9, -0.7, 0.9, 0)]),
        3,
    ),
    "shifts among 5% outliers": (
        lambda rng: rng.normal(3 * _square(400, 100) + 10 * (rng.random(400) < 0.05)),
        3,
    ),
}
"""By name, a function from a generator to a series, and its number of changes."""
