# SPDX-License-Identifier: Apache-2.0
"""Names and labels for the axes of a model's sites."""

from typing import Any

import numpy as np

from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Site, unwrap
from numpyro_nonparam.ops.inputs import column_names
from numpyro_nonparam.processes.conditional import Grouped


def plates_of(site: Site) -> dict[str, Any]:
    return {frame.name: frame for frame in sorted(site["cond_indep_stack"], key=lambda f: f.dim)}


class AxisNames:
    """Names an axis after the first of a site's plates, or the data's columns, that fits it."""

    def __init__(self, structure: Structure) -> None:
        call, self.sites = structure.call, structure.run.sites
        self.frames = [a for a in [*call.args, *call.kwargs.values()] if hasattr(a, "iloc")]
        families = [
            getattr(process, "family", None) for process in structure.run.processes.values()
        ]
        named = [getattr(f, "columns", None) for f in families] + [*map(column_names, self.frames)]
        self.columns = list(map(str, next(filter(None, named), ())))
        self.coords: dict[str, Any] = {}

    def of(self, name: str, shape: tuple[int, ...]) -> list[str]:
        site = self.sites.get(name, {"cond_indep_stack": []})
        options = {plate: frame.size for plate, frame in plates_of(site).items()}
        process, _, own = name.rpartition("/")
        if own in ("weights", "counts") and (plate := f"{process}/components") in self.sites:
            options[plate] = self.sites[plate]["args"][0]
        if self.columns and own not in ("sticks", "atoms"):
            options |= dict.fromkeys(("columns", "columns_bis"), len(self.columns))
        if isinstance(fn := unwrap(site.get("fn")), Grouped):
            options["groups"] = fn.num_groups
        dims = []
        for axis, size in enumerate(shape):
            dim = next((dim for dim in options if options[dim] == size), f"{name}_dim_{axis}")
            options.pop(dim, None)
            indexes = [f.index for f in self.frames if len(f) == size and f.index.is_unique]
            if dim in ("columns", "columns_bis") and len(self.columns) == size:
                self.coords[dim] = self.columns
            elif site.get("is_observed") and axis == 0 and indexes and indexes[0].nlevels == 1:
                self.coords[dim] = _labels(indexes[0])
            dims.append(dim)
        return dims


def _labels(index: Any) -> np.ndarray:
    """A pandas index as numbers, plain dates or text, which are all that netCDF holds."""
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    labels = np.asarray(index.tz_localize(None) if hasattr(index, "tz") else index)
    return labels.astype(str) if labels.dtype.hasobject else labels
