# SPDX-License-Identifier: Apache-2.0
"""Sharing chunks of work among the cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Our products are small. BLAS threads that spin after each would hold cores that we need."""
    with _controller().limit(limits=1, user_api="blas"):
        yield


def spread(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """``function`` of each item, in order."""
    with serial_blas():
        return list(_pool().map(function, items))
