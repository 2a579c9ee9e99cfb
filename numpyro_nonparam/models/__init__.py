# SPDX-License-Identifier: Apache-2.0
"""Ready-made models. Each is an ordinary NumPyro model, built from public pieces alone."""

from numpyro_nonparam.models.change_points import change_points
from numpyro_nonparam.models.features import latent_features
from numpyro_nonparam.models.mixtures import mixture
from numpyro_nonparam.models.regimes import regimes
from numpyro_nonparam.models.topics import topics

__all__ = ["change_points", "latent_features", "mixture", "regimes", "topics"]
