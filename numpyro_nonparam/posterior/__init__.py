# SPDX-License-Identifier: Apache-2.0
"""What a fit returns, and the summary of each kind of process."""

from numpyro_nonparam.posterior.features import FeatureSummary
from numpyro_nonparam.posterior.groups import GroupSummary
from numpyro_nonparam.posterior.mixture import MixtureSummary
from numpyro_nonparam.posterior.posterior import Posterior
from numpyro_nonparam.posterior.topics import TopicSummary

__all__ = ["FeatureSummary", "GroupSummary", "MixtureSummary", "Posterior", "TopicSummary"]
