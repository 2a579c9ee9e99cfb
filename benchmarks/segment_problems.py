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
