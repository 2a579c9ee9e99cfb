# SPDX-License-Identifier: Apache-2.0
"""TensorFlow Probability distributions as NumPyro ones. TFP is imported only on use."""

import importlib
import warnings
from types import ModuleType
from typing import Any

from numpyro.distributions import Distribution


def import_tfp() -> ModuleType:
    """
    Import TFP's JAX substrate.

    :raises ImportError: with the command to run, if TFP is missing or does not fit this JAX.
    """
    try:
        with warnings.catch_warnings():
            # TFP uses names that JAX deprecates, which a strict filter would make a failure.
            warnings.simplefilter("ignore", DeprecationWarning)
            substrate = importlib.import_module("tensorflow_probability.substrates.jax")
            importlib.import_module("numpyro.contrib.tfp.distributions")
    except Exception as error:  # a TFP that is too old for JAX fails with any kind of error
        raise ImportError(
            f"TensorFlow Probability cannot be imported beside this JAX ({error!r}). Its stable "
            "releases are too old; run `pip uninstall tensorflow-probability` and then "
            "`pip install --upgrade tfp-nightly`."
        ) from error
    return substrate


def as_numpyro(distribution: Any) -> Distribution:
    """
    Return a NumPyro distribution as it is, and wrap one from TFP's JAX substrate.

    :raises TypeError: for anything else.
    :raises ImportError: for a TFP distribution, if that TFP does not fit this JAX.
    """
    if isinstance(distribution, Distribution):
        return distribution
    from_tfp = any(
        base.__module__.startswith("tensorflow_probability.") for base in type(distribution).__mro__
    )
    if not (from_tfp and isinstance(distribution, import_tfp().distributions.Distribution)):
        raise TypeError(
            "Expected a distribution from `numpyro.distributions` or from "
            f"`tensorflow_probability.substrates.jax`; got {type(distribution)}."
        )
    from numpyro.contrib.tfp.distributions import TFPDistribution

    with warnings.catch_warnings():
        # The wrapper warns users off calling it themselves; `numpyro.sample` calls it this way.
        warnings.simplefilter("ignore", FutureWarning)
        return TFPDistribution[type(distribution)](**distribution.parameters)
