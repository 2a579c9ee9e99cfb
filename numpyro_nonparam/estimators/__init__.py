# SPDX-License-Identifier: Apache-2.0
"""scikit-learn estimators over :mod:`~numpyro_nonparam.models`. They need the extra ``sklearn``."""

from numpyro_nonparam.ops.extras import require

require("sklearn", "sklearn")

from numpyro_nonparam.estimators.features import IBPFactorAnalysis  # noqa: E402
from numpyro_nonparam.estimators.mixture import DPGaussianMixture  # noqa: E402
from numpyro_nonparam.estimators.topics import HDPTopicModel  # noqa: E402

__all__ = ["DPGaussianMixture", "HDPTopicModel", "IBPFactorAnalysis"]
