# SPDX-License-Identifier: Apache-2.0
"""The state of an unfinished fit, from which it resumes."""

import copy
import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.files import PathLike, read_arrays, write_arrays

_FORMAT = "numpyro_nonparam checkpoint 1"
# After a write, the fit runs this many times as long before the next.
_PATIENCE = 20


@dataclass
class Store:
    """The latest states, by name. They are kept in memory, and in a file if there is a path."""

    path: PathLike | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    is_precious: bool = False
    """Whether the entries are the file's record of a fit that never finished."""
    _due: float = 0.0
    _has_news: bool = False

    def read(self) -> None:
        """The first process reads the file for all, so they need share no file system."""
        if self.path is None:
            return
        path = Path(self.path)
        is_here = distributed.rank() == 0 and path.exists()
        if distributed.rank() == 0 and not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"The folder of the checkpoint {str(path)!r} does not exist.")
        if not distributed.gather(is_here)[0]:
            return
        own = path.read_bytes() if is_here else b""
        content = distributed.gather(np.frombuffer(own, np.uint8))[0]
        with tempfile.TemporaryDirectory() as folder:
            if not is_here:
                content.tofile(path := Path(folder) / path.name)
            entries, meta = read_arrays(path)
        if meta.get("format") != _FORMAT:
            raise ValueError(f"{str(self.path)!r} is not a checkpoint of this version of StickVI.")
        self.entries, self.is_precious = entries, not meta["finished"]

    def write(self, finished: bool = False) -> None:
        if self.path is not None and self._has_news and distributed.rank() == 0:
            start = time.monotonic()
            write_arrays(self.path, self.entries, {"format": _FORMAT, "finished": finished})
            self._due = start + (1 + _PATIENCE) * (time.monotonic() - start)

    def put(self, name: str, entry: Any) -> None:
        self.entries[name], self._has_news = entry, True
        if time.monotonic() >= self._due:
            self.write()


class Checkpoint:
    """
    One search's place in a :class:`Store`. The default one keeps nothing.

    :param rng: the fit's generator, whose state is saved and restored with the search's.
    """

    def __init__(self, store: Store | None = None, rng: np.random.Generator | None = None) -> None:
        self._store, self._rng = store, rng
        self._name, self._identity = "", np.zeros(0)

    def within(self, name: str, *identity: Any) -> "Checkpoint":
        """
        The place of a part of this search.

        :param identity: pytrees of numbers that tell its problem from any other, such as the prior
            and sums over the rows. They must be the same on every process.
        """
        part = copy.copy(self)
        part._name = f"{self._name}/{name}"
        leaves = [np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(identity)]
        part._identity = np.concatenate([self._identity, *leaves])
        return part

    @property
    def is_shared(self) -> bool:
        """Whether what is saved may be loaded by other processes than this one."""
        return self._store is not None and self._store.path is not None and distributed.count() > 1

    def save(self, state: Any) -> None:
        """
        Record a finished step. It is cheap enough to call after each.

        :param state: as for :func:`~numpyro_nonparam.ops.files.write_arrays`, the same on every
            process. Its arrays are not copied, so do not change them afterwards.
        """
        if self._store is not None and self._rng is not None:
            generator = json.dumps(self._rng.bit_generator.state)
            self._store.put(self._name, (self._identity, generator, state))

    def load(self) -> Any:
        """The state last saved, or ``None``. Named tuples may come back as plain ones."""
        store = self._store
        if store is None or self._rng is None or self._name not in store.entries:
            return None
        identity, generator, state = store.entries[self._name]
        # Sums over the rows are rounded differently when the rows are shared out differently.
        if identity.shape == self._identity.shape and np.allclose(
            identity, self._identity, rtol=1e-9, atol=1e-7, equal_nan=True
        ):
            self._rng.bit_generator.state = json.loads(generator)
            return state
        if store.is_precious:
            raise ValueError(
                f"The checkpoint {str(store.path)!r} is of an unfinished fit with other data, or "
                "another prior, key or tolerance. Delete it, or choose another path."
            )
        del store.entries[self._name]
        return None
