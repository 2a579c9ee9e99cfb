# SPDX-License-Identifier: Apache-2.0
"""From an HDP's draws, whose components come in any order, to the components that they share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import entr

from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.topics.groups import GroupedRows
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.gibbs.model import Values
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.topics.reading import Found, Reading
from numpyro_nonparam.ops.arrays import normalize

_MOST_DRAWS, _MOST_ROWS = 100, 20_000


def condense(reading: Reading, samples: Values, counted: str) -> dict[str, Any]:
    """
    The components of one typical draw that recur in most others, each averaged over its matches.

    :param samples: by chain.
    """
    name, family, numbers = reading.name, reading.family, samples[f"{reading.name}/{counted}"]
    thinned = np.linspace(0, numbers.size - 1, min(numbers.size, _MOST_DRAWS)).astype(int)
    places = list(zip(*np.unravel_index(thinned, numbers.shape), strict=True))

    def own(key: str, place: Any) -> np.ndarray:
        return np.asarray(samples[f"{name}/{key}"][place], float)

    def mean(key: str) -> np.ndarray:
        return own(key, ...).mean(axis=(0, 1))

    hyper = {key: mean(key) for key in reading.hyper}
    if reading.process.has_tokens:

        def profile(place: Any) -> np.ndarray:
            return own("counts", place)[:, None] * own("probs", place)
    else:
        rows, index, size = reading.rows()
        some = np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]
        data = GroupedRows(rows.take(some), index[some], size)

        def profile(place: Any) -> np.ndarray:
            natural = expectations(family, hyper, own("statistics", place).sum(axis=0))[0]
            log_shares = np.log(own("group_counts", place) + 1e-30)
            return data.logits(natural, log_shares, lambda logits: normalize(logits)[0].T).T

    shares = [own("counts", place) / own("counts", place).sum() for place in places]
    typical = np.argsort([entr(share).sum() for share in shares])[len(places) // 2]
    matches = _match(profile, places[typical], places)

    def average(get: Callable[[Any], np.ndarray]) -> np.ndarray:
        total: Any = sum(match @ get(place) for match, place in zip(matches, places, strict=True))
        return total / len(places)

    tables = average(lambda place: own("tables", place)[:-1])
    if reading.process.has_tokens:
        atoms, counts = average(profile) + 1e-20, np.zeros((len(tables), 0))
    else:
        statistics = average(lambda place: own("statistics", place).sum(axis=0))
        pools = pool_copies(family, hyper, statistics)
        atoms = factors.pack(family.update(family.prior(hyper), pools @ statistics))
        tables, counts = pools @ tables, pools @ average(lambda place: own("group_counts", place).T)
    order = np.argsort(-tables, kind="stable")
    top, group = float(mean("tables")[-1]), float(mean("group_concentration"))
    found = Found(atoms[order], hyper, tables[order], top, group, counts[order].T, reading.keys())
    return found._asdict() | {f"{counted}_probs": np.bincount(numbers.ravel()) / numbers.size}


def pool_copies(family: Family, hyper: Hyper, statistics: np.ndarray) -> np.ndarray:
    """
    The matrix that sums components whose rows are likelier as one. Moving one row at a time, a
    chain can long keep a copy of a cluster for some of the groups.
    """
    pools = np.eye(len(statistics))
    while len(pools) > 1:
        sums, (first, second) = pools @ statistics, np.triu_indices(len(pools), 1)
        apart = family.log_evidence(hyper, sums)
        gains = (
            family.log_evidence(hyper, sums[first] + sums[second]) - apart[first] - apart[second]
        )
        if not gains[best := gains.argmax()] > 0:
            break
        pools[first[best]] += pools[second[best]]
        pools = np.delete(pools, second[best], axis=0)
    return pools


def _match(
    profile: Callable[[Any], np.ndarray], typical: Any, places: list[Any]
) -> list[np.ndarray]:
    """
    For each draw, a matrix that sends each of its components to the nearest that recurs. One recurs
    if it and a component of another draw mostly overlap, and are each other's best match.

    :param profile: a draw's expected count of each word, or row, in each component.
    """
    reference = profile(typical) + 1e-30
    roots, sizes, votes, overlaps = np.sqrt(reference), reference.sum(axis=1), 0, []
    for place in places:
        other = profile(place)
        overlaps.append(roots @ np.sqrt(other).T)
        alike = overlaps[-1] / np.maximum.outer(sizes, other.sum(axis=1))
        is_mutual = alike.argmax(axis=0)[alike.argmax(axis=1)] == np.arange(len(sizes))
        votes += is_mutual & (alike.max(axis=1) > 0.5)
    kept = (votes > len(places) / 2) & (sizes > 0.5)
    kept[sizes.argmax()] = True
    nearest = [(overlap / np.sqrt(sizes)[:, None])[kept].argmax(axis=0) for overlap in overlaps]
    return [1.0 * (own == np.arange(kept.sum())[:, None]) for own in nearest]


def from_draws(structure: Structure, name: str, arrays: dict[str, Any]) -> Any:
    reading = Reading(structure, name)
    found = Found(**{field: arrays[field] for field in Found._fields})
    atoms = factors.Fitted(found.posteriors, np.zeros_like(found.posteriors))
    posteriors = factors.posteriors(atoms, reading.family, reading.family.prior(found.hyper))
    summary = reading.summary(found._replace(posteriors=jax.tree.map(np.asarray, posteriors)))
    key = f"num_{summary.noun}s_probs"
    vars(summary).update({key: arrays[key], "stored": (*summary.stored, key)})
    return summary
