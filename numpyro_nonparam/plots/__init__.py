# SPDX-License-Identifier: Apache-2.0
"""
Pictures of a fit. They need the extra ``plots``.

Each function takes a summary, such as ``post["mix"]``, or a posterior with one process. It draws on
the matplotlib axes ``ax``, or on a new figure, and returns the axes.
"""

from numpyro_nonparam.plots.buffet import features, loadings
from numpyro_nonparam.plots.components import bound, count, weights
from numpyro_nonparam.plots.mixtures import clusters, coclustering, density
from numpyro_nonparam.plots.series import segments
from numpyro_nonparam.plots.topics import top_words

__all__ = [
    "bound",
    "clusters",
    "coclustering",
    "count",
    "density",
    "features",
    "loadings",
    "segments",
    "top_words",
    "weights",
]
