# SPDX-License-Identifier: Apache-2.0
r"""
One partition to stand for many draws.

Both losses are built from the cluster sizes :math:`n_c` and :math:`m_k` of two partitions, and the
counts :math:`n_{ck}` of rows in both:

.. math:: L = \sum_c f(n_c) + \sum_k f(m_k) - 2 \sum_{ck} f(n_{ck}).

The variation of information has :math:`f(x) = (x / n) \log_2 x`, and Binder's loss has
:math:`f(x) = (x / n)^2`.
"""

from typing import Literal

import numpy as np
import scipy.sparse

Loss = Literal["vi", "binder"]

_STARTS, _CANDIDATES = 4, 24
# Moves of single rows are scored this many cells at a time.
_CHUNK = 2**22
# When more rows than this would gain by moving, they first try to move all at once.
_MANY = 200


def by_size(labels: np.ndarray) -> np.ndarray:
    """The same partition, with its clusters numbered from the largest."""
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def memberships(draws: np.ndarray) -> scipy.sparse.csr_array:
    """Rows by every cluster of every draw: 1 where the row is in that cluster."""
    (count, rows), width = draws.shape, int(draws.max()) + 1
    columns = (draws + width * np.arange(count)[:, None]).T.ravel()
    columns = (np.cumsum(np.bincount(columns) > 0) - 1)[columns]
    return scipy.sparse.csr_array((np.ones(draws.size), columns, count * np.arange(rows + 1)))


class PartitionDraws:
    """
    :param draws: labels of shape ``(draws, rows)``.
    :param loss: ``"vi"`` or ``"binder"``.
    """

    def __init__(self, draws: np.ndarray, loss: Loss = "vi") -> None:
        if loss not in ("vi", "binder"):
            raise ValueError(f'`loss` must be "vi" or "binder"; got {loss!r}.')
        self.draws, rows = draws, draws.shape[1]
        counts = np.arange(rows + 2.0)
        self.f = counts / rows * (np.log2(counts.clip(1)) if loss == "vi" else counts / rows)
        self.members, self.scale = memberships(draws), 2 / len(draws)
        self.cells = self.members.indices.reshape(rows, -1)
        self.constant = self.f[np.bincount(self.members.indices)].sum() / len(draws)

    def _tables(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """
        The sizes, and the counts in each cluster of each draw, with one empty cluster to spare.
        """
        size, width = labels.max() + 2, self.members.shape[1]
        table = np.bincount((labels[:, None] * width + self.cells).ravel(), minlength=size * width)
        return np.bincount(labels, minlength=size), table.reshape(size, width)

    def _costs(self, sizes: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Each cluster's term in the loss."""
        return self.f[sizes] - self.scale * self.f[table].sum(axis=-1)

    def expected_loss(self, labels: np.ndarray) -> float:
        """The mean loss between a partition and the draws."""
        return float(
            self._costs(*self._tables(by_size(np.asarray(labels, int)))).sum() + self.constant
        )

    def best(self) -> np.ndarray:
        """
        The lowest of several local minima. Searches start from the best draws and from one cluster,
        and move single rows, merge clusters, and bring in whole clusters from other draws.
        """
        places = np.unique(np.linspace(0, len(self.draws) - 1, _CANDIDATES).astype(int))
        candidates = sorted(self.draws[places], key=self.expected_loss)
        is_small = self.draws.size <= _CHUNK // 4
        starts = [*candidates[:_STARTS], 0 * candidates[0]] if is_small else candidates[:1]
        labels = min(map(self._descend, starts), key=self.expected_loss)
        loss = self.expected_loss(labels)
        for other in candidates if is_small else []:
            # Their common refinement holds every boundary of both, and merging chooses among them.
            trial = self._descend(labels * (other.max() + 1) + other)
            if (found := self.expected_loss(trial)) < loss:
                labels, loss = trial, found
        return labels

    def _descend(self, labels: np.ndarray) -> np.ndarray:
        labels = self._merge(by_size(labels))
        while self._move_rows(labels):
            labels = self._merge(by_size(labels))
        return labels

    def _merge(self, labels: np.ndarray) -> np.ndarray:
        """Merge the best pair of clusters for as long as that pays."""
        sizes, table = (array[:-1] for array in self._tables(labels))
        size = len(sizes)

        def changes(a: int) -> np.ndarray:
            # Only the cells that this cluster has rows in can change.
            cells = np.flatnonzero(table[a])
            others = table[:, cells]
            joined = self.f[np.minimum(others + others[a], len(labels))]
            overlap = (joined - self.f[others] - self.f[others[a]]).sum(axis=1)
            united = self.f[np.minimum(sizes + sizes[a], len(labels))]
            change = united - self.f[sizes] - self.f[sizes[a]] - self.scale * overlap
            return np.where((sizes > 0) & (np.arange(size) != a), change, np.inf)

        matrix, owners = np.array([changes(a) for a in range(size)]), np.arange(size)
        while matrix.min() < -1e-12:
            a, b = np.unravel_index(matrix.argmin(), matrix.shape)
            sizes[a], table[a], sizes[b], table[b] = sizes[a] + sizes[b], table[a] + table[b], 0, 0
            owners[owners == b] = a
            matrix[a] = matrix[:, a] = changes(int(a))
            matrix[b] = matrix[:, b] = np.inf
        return by_size(owners[labels])

    def _move_rows(self, labels: np.ndarray) -> bool:
        """Move, in place, each row that gains by it. Returns whether any did."""
        (sizes, table), steps = self._tables(labels), np.diff(self.f)

        def changes(rows: np.ndarray, joining: np.ndarray) -> np.ndarray:
            own = labels[rows]
            inside = steps[table[own[:, None], self.cells[rows]] - 1].sum(axis=1)
            change = joining - (steps[sizes[own] - 1] - self.scale * inside)[:, None]
            change[np.arange(len(rows)), own] = 0
            return change

        # One product finds the rows that might gain. Each is then judged in turn, on fresh counts.
        gains, targets = steps[table].T, labels.copy()
        everyone = np.arange(len(labels))
        for rows in np.array_split(everyone, 1 + self.draws.size // _CHUNK):
            joining = steps[sizes] - self.scale * (self.members[rows[0] : rows[-1] + 1] @ gains)
            change = changes(rows, joining)
            targets[rows] = np.where(
                change.min(axis=1) < -1e-12, change.argmin(axis=1), labels[rows]
            )
        restless, moved = np.flatnonzero(targets != labels), False
        if len(restless) > _MANY and self.expected_loss(targets) < self.expected_loss(labels):
            labels[:] = targets
            return True
        for row in restless:
            cells = self.cells[row]
            joining = steps[sizes] - self.scale * steps[table[:, cells]].sum(axis=1)
            change = changes(np.array([row]), joining[None])[0]
            if change.min() < -1e-12:
                for label, step in (labels[row], -1), (change.argmin(), 1):
                    sizes[label] += step
                    table[label, cells] += step
                labels[row], moved = change.argmin(), True
        return moved
