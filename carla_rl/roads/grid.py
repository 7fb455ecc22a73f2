"""A sparse spatial index. Only cells near a shape exist, so memory follows the length of road and not its extent."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import kernel

_ROW = 1 << 31  # the key of a cell is column * _ROW + row


class Grid:
    """Lists, for any position, every shape within `reach` of it, and some that are a little further off."""

    def __init__(self, corners: np.ndarray, reach: float, cell: float, ids: np.ndarray | None = None) -> None:
        """`corners` is (shapes, corners, 2). `ids` names the shapes in the results; by default, their indices."""
        low = np.floor((corners.min(1) - reach) / cell).astype(np.int64)
        span = np.floor((corners.max(1) + reach) / cell).astype(np.int64) - low + 1
        counts = span.prod(1)
        shape = np.repeat(np.arange(len(corners)), counts)
        within = np.arange(len(shape)) - np.repeat(counts.cumsum() - counts, counts)
        keys = (low[shape, 0] + within // span[shape, 1]) * _ROW + low[shape, 1] + within % span[shape, 1]
        order = np.argsort(keys, kind="stable")
        self._keys, starts = np.unique(keys[order], return_index=True)
        self._starts = np.append(starts, len(keys))
        self._cell = float(cell)
        self.items = (shape if ids is None else ids[shape])[order].astype(np.int32)

    def near(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each position, the start and end of its slice of `items`: (positions, 2)."""
        return _slices(self._keys, self._starts, self._cell, x, y)


@kernel
def _slices(keys: np.ndarray, starts: np.ndarray, cell: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    slices = np.zeros((len(x), 2), np.int64)
    for i in range(len(x)):
        key = np.int64(np.floor(x[i] / cell)) * _ROW + np.int64(np.floor(y[i] / cell))
        low = 0
        high = len(keys)
        while low < high:
            middle = (low + high) // 2
            if keys[middle] < key:
                low = middle + 1
            else:
                high = middle
        if low < len(keys) and keys[low] == key:
            slices[i, 0] = starts[low]
            slices[i, 1] = starts[low + 1]
    return slices
