# SPDX-License-Identifier: Apache-2.0
"""What the summaries of processes over time have in common."""

from functools import cached_property
from typing import Any

import numpy as np

from numpyro_nonparam.ops.series import Series
from numpyro_nonparam.posterior.summary import Estimate, Summary


class SeriesSummary(Summary):
    """
    A series that is divided into stretches. Subclasses supply the four attributes below.

    :ivar series: the series as it was read.
    :ivar labels: for each step, the component that it most likely belongs to.
    :ivar change_probs: for each step, the chance that a new stretch starts there; 0 at the first.
    :ivar fitted: each step's expected value, of shape ``(steps, columns)``.
    """

    series: Series
    labels: np.ndarray
    change_probs: np.ndarray
    fitted: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """The series, of shape ``(steps, columns)``, with NaN in its gaps."""
        return self.series.values

    @property
    def index(self) -> Any:
        """The series' pandas index, or the positions if it has none."""
        return self.series.at(np.arange(len(self.values)))

    @cached_property
    def change_steps(self) -> np.ndarray:
        """The position of the first step of each stretch after the first."""
        return np.flatnonzero(np.diff(self.labels)) + 1

    @cached_property
    def change_points(self) -> Any:
        """Those steps as entries of :attr:`index`: dates if it holds dates."""
        return self.series.at(self.change_steps)

    def _ahead(self, forecast: Estimate) -> Estimate:
        """Arrays of shape ``(steps, columns)`` in the form of the series, on its next dates."""
        series = self.series
        arrays = [array[:, 0] if series.flat else array for array in forecast]
        if series.times is None:
            return Estimate(*arrays)
        import pandas as pd

        times = series.after(len(arrays[0]))
        if series.flat:
            return Estimate(*(pd.Series(array, times, name=series.name) for array in arrays))
        return Estimate(*(pd.DataFrame(array, times, series.columns) for array in arrays))
