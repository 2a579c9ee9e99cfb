# SPDX-License-Identifier: Apache-2.0
"""This package's own plugin: which of its public names go into which NumPyro module."""

from typing import Any

from numpyro.distributions.transforms import Transform
from numpyro.infer.reparam import Reparam

import numpyro_nonparam
from numpyro_nonparam import distributions
from numpyro_nonparam.plugin import CONTRIB, Exports, hookimpl

_HOMES = {
    "distributions": "numpyro.distributions",
    "processes": "numpyro.distributions",
    "infer": "numpyro.infer",
    "posterior": "numpyro.infer",
}


@hookimpl
def nonparam_exports() -> Exports:
    """Every name in the ``__all__`` of the package and of its ``distributions``."""
    exports: dict[str, dict[str, Any]] = {}
    for module in (distributions, numpyro_nonparam):
        # Reading `vars` leaves alone any name that the package imports only on first use.
        for name in vars(module).keys() & getattr(module, "__all__", ()):
            value = vars(module)[name]
            exports.setdefault(_home(name, value), {})[name] = value
    return exports


def _home(name: str, value: Any) -> str:
    if isinstance(value, type) and issubclass(value, Transform):
        return "numpyro.distributions.transforms"
    if isinstance(value, type) and issubclass(value, Reparam):
        return "numpyro.infer.reparam"
    if name.startswith("Auto"):
        return "numpyro.infer.autoguide"
    if name == "remember":
        return CONTRIB
    subpackage = getattr(value, "__module__", "").removeprefix("numpyro_nonparam.").split(".")[0]
    return _HOMES.get(subpackage, CONTRIB)
