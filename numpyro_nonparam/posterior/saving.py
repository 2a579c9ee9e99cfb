# SPDX-License-Identifier: Apache-2.0
"""The file that holds a posterior."""

from collections.abc import Mapping
from typing import Any

from numpyro_nonparam.posterior.encoding import class_name, decode, encode, named_class
from numpyro_nonparam.posterior.summary import Summary

_KIND, FORMAT = "numpyro_nonparam.Posterior", 1


def pack(method: str, state: Any, fit: Any, summaries: Mapping[str, Any]) -> tuple[Any, Any]:
    """
    The tree and the header of a file.

    :param state: a plain tree, from the posterior's source.
    :param fit: whether and how the fit converged.
    """
    stored = {name: _store(summary) for name, summary in summaries.items()}
    tree = {"state": state, "fit": encode(fit), "summaries": encode(stored)}
    return tree, {"kind": _KIND, "format": FORMAT, "method": method}


def unpack(tree: Any, meta: Any) -> tuple[str, Any, Any, dict[str, Summary]]:
    """What :func:`pack` was given. The summaries describe no rows."""
    if meta.get("kind") != _KIND:
        raise ValueError("The file was not written by `Posterior.save`.")
    if meta["format"] > FORMAT:
        raise ValueError(
            f"The file has format {meta['format']}, and this version of "
            f"numpyro_nonparam reads formats up to {FORMAT}. Upgrade it to a newer one."
        )
    summaries = {
        name: named_class(own["class"]).restored(own["attributes"], own["table"])
        for name, own in decode(tree["summaries"]).items()
    }
    return meta["method"], tree["state"], decode(tree["fit"]), summaries


def _store(summary: Summary) -> dict[str, Any]:
    attributes = {name: getattr(summary, name) for name in summary.stored}
    return {"class": class_name(type(summary)), "attributes": attributes, "table": summary.table()}
