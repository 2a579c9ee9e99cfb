# SPDX-License-Identifier: Apache-2.0
"""What each kind of process supplies to inference."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpyro_nonparam.infer.block import Block
from numpyro_nonparam.infer.gibbs.part import Options, Part
from numpyro_nonparam.infer.structure import Structure


class Kind(NamedTuple):
    """Each function takes the model's structure and the process's name."""

    block: Callable[[Structure, str], Block]
    """Its variational fit. The block may claim other sites that are tied to the process."""
    part: Callable[[Structure, str, Options], Part]
    """Its sampler."""
    from_draws: Callable[[Structure, str, dict[str, Any]], Any]
    """The summary of any rows, from the arrays that :meth:`Part.summarize` kept."""
