# SPDX-License-Identifier: Apache-2.0
"""
Where lines in time start afresh, for regimes whose trend restarts at every visit.

A step's age within its visit depends on the whole path of regimes, which a Markov chain cannot see.
So the exact change-point programme places the visits first, and the chain is given their ages.
"""

from functools import partial
from typing import Any

import numpy as np

from numpyro_nonparam.engine.regimes.visits import visit_edges
from numpyro_nonparam.engine.segments.design import Design
from numpyro_nonparam.engine.segments.steps import Steps, Track
from numpyro_nonparam.models.change_defaults import Setting, Trials
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.sequences import on_host, positions_in

# The trials read this many cells from the start, but at least this many steps.
_TRIAL_CELLS, _TRIAL_STEPS = 4000, 400


def line_setting(table: np.ndarray, x: Array) -> Setting | None:
    """A change-point model of lines for this series; or ``None`` if levels suit it better."""
    rows = np.flatnonzero(~np.isnan(table).all(axis=1))
    own = slice(rows[0], rows[0] + max(_TRIAL_CELLS // table.shape[1], _TRIAL_STEPS))
    own = slice(None) if np.isnan(table[own]).all(axis=0).any() else own
    names = () if x is None else tuple(f"x{i}" for i in range(x.shape[1]))
    trials = Trials(table[own], tuple(range(table.shape[1])), x if x is None else x[own], names, 0)
    setting = trials.choose((True, False)).setting
    return setting if setting.trend else None


def visit_ages(setting: Setting, table: Array, x: Array, lengths: list[int]) -> Array:
    """Each step's place in its segment, for sequences that lie end to end."""
    return on_host(partial(_ages, setting, lengths), (len(table),), table, x)


def _ages(setting: Setting, lengths: list[int], values: np.ndarray, given: Any) -> np.ndarray:
    track = Track(values, given, np.ones(len(values), bool), np.full(len(values), setting.weight))
    edges = visit_edges(Steps.of(setting.family, {}, Design(True, 0), [track]), lengths)
    return positions_in(np.diff(edges))
