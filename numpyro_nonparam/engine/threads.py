# SPDX-License-Identifier: Apache-2.0
"""Sharing chunks of work among the cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_WORKER = "numpyro_nonparam"


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CORES, _WORKER)


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Our products are small. BLAS threads that spin after each would hold cores that we need."""
    with _controller().limit(limits=1, user_api="blas"):
        yield


def in_order(
    function: Callable[[Any], T], items: Iterable[Any], is_worthwhile: bool = True
) -> Iterator[T]:
    """``function`` of each item, on every core. Only a few items are drawn ahead of the results."""
    # A worker that waited for other workers could wait for ever.
    if not is_worthwhile or threading.current_thread().name.startswith(_WORKER):
        yield from map(function, items)
        return
    waiting: deque[Any] = deque()
    with serial_blas():
        try:
            for item in items:
                waiting.append(_pool().submit(function, item))
                if len(waiting) > 4 * _CORES:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in waiting:
                future.cancel()


def spread(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """``function`` of each item, in order."""
    return list(in_order(function, items))
