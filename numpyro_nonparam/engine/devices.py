# SPDX-License-Identifier: Apache-2.0
"""Running one function on every local device, each with its own part of a block of rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("rows")
# Blocks that may wait for the devices, when each is read afresh.
_QUEUE = 2


@dataclass(frozen=True)
class Devices:
    """Some of this process's devices. Float64 is kept, and products run at full precision."""

    members: tuple[Any, ...]

    @classmethod
    def local(cls, devices: Sequence[Any] | None = None) -> "Devices":
        """By default, all of them."""
        return cls(tuple(jax.local_devices() if devices is None else devices))

    def __len__(self) -> int:
        return len(self.members)

    @property
    def is_cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def is_host(self) -> bool:
        """Whether this is one CPU device, whose cores threads use better than XLA does."""
        return self.is_cpu and len(self) == 1

    def can_hold(self, size: int) -> bool:
        """Whether so many bytes take under half of the accelerators' free memory."""
        reports = [device.memory_stats() or {} for device in self.members]
        free = min(r.get("bytes_limit", 0) - r.get("bytes_in_use", 0) for r in reports)
        return size < len(self) * free / 2

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.members), ("rows",))

    def split(self, block: Any) -> Any:
        """Put a pytree of arrays on the devices, each taking an equal part of the first axis."""
        with jax.enable_x64():
            return jax.device_put(block, NamedSharding(self._mesh, _SPLIT))

    def map(
        self, function: Callable[[Any, Any], Any], shared: Any, blocks: Iterable[Any]
    ) -> Iterator[Any]:
        """
        ``function(shared, part)`` for each device's part of each block, without waiting for it. The
        results stay on the devices, with a new first axis over those.

        :param function: compiled once for each shape, so define it at the top of a module.
        :param blocks: from :meth:`split`. Of an iterator, only a few are held at a time.
        """
        with jax.enable_x64():
            shared = jax.device_put(shared, NamedSharding(self._mesh, _WHOLE))
        waiting: deque[Any] = deque()
        for block in blocks:
            with jax.enable_x64(), jax.default_matmul_precision("highest"):
                result = _sharded(function, self._mesh)(shared, block)
            if not isinstance(blocks, Sequence):
                waiting.append(result)
                if len(waiting) > _QUEUE:
                    jax.block_until_ready(waiting.popleft())
            yield result

    def sum(self, function: Callable[[Any, Any], Any], shared: Any, blocks: Iterable[Any]) -> Any:
        """The sum of :meth:`map` over blocks and devices, in NumPy. The host fetches it once."""
        results = self.map(function, shared, blocks)
        totals = next(results)
        for result in results:
            with jax.enable_x64():
                totals = _add(totals, result)
        return jax.tree.map(lambda parts: parts.sum(axis=0), jax.device_get(totals))


@cache
def _sharded(function: Callable[[Any, Any], Any], mesh: Mesh) -> Callable[[Any, Any], Any]:
    def local(shared: Any, part: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], function(shared, part))

    return jax.jit(
        jax.shard_map(
            local, mesh=mesh, in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT, check_vma=False
        )
    )


@jax.jit
def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: a + b, first, second)
