# SPDX-License-Identifier: Apache-2.0
"""Refusing an array that is too large, before any of it is made."""

import math

MOST_BYTES = 2**32


def refuse_large(what: str, shape: tuple[int, ...], itemsize: int, advice: str) -> None:
    """:param itemsize: the bytes that each cell takes, temporaries included."""
    if (size := math.prod(shape) * itemsize) > MOST_BYTES:
        raise MemoryError(
            f"{what} would have shape {shape} and take {size / 2**30:.1f} GiB. {advice}"
        )
