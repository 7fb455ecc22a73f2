"""A sparse spatial index. Only cells near a shape exist, so memory follows the length of road and not its extent."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import kernel

_COLUMN_STRIDE = 1 << 31  # the key of a cell is column * _COLUMN_STRIDE + row


class Grid:
    """Lists, for any position, every shape within `reach` of it, and some that are a little further off."""

    def __init__(self, corners: np.ndarray, reach: float, cell: float, ids: np.ndarray | None = None) -> None:
        """`corners` is (shapes, corners, 2), and `cell` the side of a cell, in metres.

        `ids` names the shapes in `items`; by default, their indices do.
        """
        first_cell = np.floor((corners.min(1) - reach) / cell).astype(np.int64)
        last_cell = np.floor((corners.max(1) + reach) / cell).astype(np.int64)
        extent = last_cell - first_cell + 1
        cell_counts = extent.prod(1)

        # One entry for each pair of a shape and a cell of its bounding box.
        shape = np.repeat(np.arange(len(corners)), cell_counts)
        index_in_box = np.arange(len(shape)) - np.repeat(cell_counts.cumsum() - cell_counts, cell_counts)
        column = first_cell[shape, 0] + index_in_box // extent[shape, 1]
        row = first_cell[shape, 1] + index_in_box % extent[shape, 1]
        keys = column * _COLUMN_STRIDE + row

        order = np.argsort(keys, kind="stable")
        self._keys, starts = np.unique(keys[order], return_index=True)
        self._starts = np.append(starts, len(keys))
        self._cell = float(cell)
        items = shape if ids is None else ids[shape]
        self.items = items[order].astype(np.int32)

    def near(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each position, the start and end of its slice of `items`: (positions, 2)."""
        return _find_slices(self._keys, self._starts, self._cell, x, y)


@kernel
def _find_slices(keys: np.ndarray, starts: np.ndarray, cell: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A binary search of the sorted `keys` for each position's cell."""
    slices = np.zeros((len(x), 2), np.int64)
    for i in range(len(x)):
        key = np.int64(np.floor(x[i] / cell)) * _COLUMN_STRIDE + np.int64(np.floor(y[i] / cell))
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
