# SPDX-License-Identifier: Apache-2.0
"""What a fit returns, and the summary of each kind of process."""

from numpyro_nonparam.posterior.features import FeatureSummary
from numpyro_nonparam.posterior.mixture import MixtureSummary
from numpyro_nonparam.posterior.posterior import Posterior

__all__ = ["FeatureSummary", "MixtureSummary", "Posterior"]
