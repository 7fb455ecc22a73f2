"""A sparse spatial index. Only cells near a shape exist, so memory follows the length of road and not its extent."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import inner, kernel

CELL = np.dtype([("column", "i4"), ("row", "i4"), ("start", "i4"), ("end", "i4")])
"""A slot of a hash table: a cell, and its slice of `items`. `end` is 0 in an empty slot."""

_FIRST_TABLE_SIZE = 1 << 10  # a power of two, as all sizes are
_COLUMN_FACTOR = 0x9E3779B1  # of the hash
_ROW_FACTOR = 0x85EBCA77


class Grid:
    """Lists, for any position, every shape within `reach` of it, and some that are a little further off."""

    def __init__(self, corners: np.ndarray, reach: float, cell: float, ids: np.ndarray | None = None) -> None:
        """`corners` is (shapes, corners, 2), and `cell` the side of a cell, in metres.

        `ids` names the shapes in `items`; by default, their indices do. A cell lists its shapes in their order.
        """
        by_corner = list(corners.transpose(1, 0, 2))
        first_cells = np.floor((np.minimum.reduce(by_corner) - reach) / cell)
        last_cells = np.floor((np.maximum.reduce(by_corner) + reach) / cell)
        boxes = np.concatenate([first_cells, last_cells], 1).astype(np.int64, order="C")
        self.cell = float(cell)
        self._cells = np.zeros(_FIRST_TABLE_SIZE, CELL)
        while not _count_shapes(self._cells, boxes):
            self._cells = np.zeros(4 * len(self._cells), CELL)

        counts = self._cells["end"].copy()
        self._cells["end"] = np.where(counts > 0, counts.cumsum(), 0)
        self._cells["start"] = self._cells["end"]
        self.items = np.empty(counts.sum(), np.int32)
        names = np.arange(len(corners)) if ids is None else ids
        _list_shapes(self._cells, boxes, names.astype(np.int32), self.items)

    def arrays(self) -> list[np.ndarray]:
        """All that it holds, for `from_arrays`."""
        return [self._cells, self.items, np.array(self.cell)]

    @classmethod
    def from_arrays(cls, cells: np.ndarray, items: np.ndarray, cell: np.ndarray) -> Grid:
        grid = cls.__new__(cls)
        grid._cells = cells
        grid.items = items
        grid.cell = float(cell)
        return grid

    def near(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each position, the start and end of its slice of `items`: (positions, 2)."""
        return _find_slices(self._cells, self.cell, x, y)

    def near_any(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The items of all these positions, each once, in increasing order."""
        slices = np.unique(self.near(x, y), axis=0)
        return self._items_in(slices[:, 0], slices[:, 1])

    def around(self, x: float, y: float, radius: float) -> np.ndarray:
        """The items of every position within `radius` of this one, in increasing order."""
        cells = self._cells
        reach = radius / self.cell + 0.5
        in_columns = np.abs(cells["column"] + 0.5 - x / self.cell) <= reach
        in_rows = np.abs(cells["row"] + 0.5 - y / self.cell) <= reach
        cells = cells[in_columns & in_rows]
        return self._items_in(cells["start"], cells["end"])

    def _items_in(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        counts = ends - starts
        return np.unique(self.items[np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)])


@inner
def _slot_of(cells: np.ndarray, column: int, row: int) -> int:
    """The slot of this cell, or the empty one that it would take."""
    mask = len(cells) - 1
    slot = ((column * _COLUMN_FACTOR ^ row * _ROW_FACTOR) >> 10) & mask
    while cells[slot].end != 0 and (cells[slot].column != column or cells[slot].row != row):
        slot = (slot + 1) & mask
    return slot


@inner
def _count_shapes(cells: np.ndarray, boxes: np.ndarray) -> bool:
    """Counts each cell's shapes in its `end`. Gives up, and returns False, once the table is half full.

    A row of `boxes` has a shape's first column and row, and its last.
    """
    num_cells = 0
    for shape in range(len(boxes)):
        for column in range(boxes[shape, 0], boxes[shape, 2] + 1):
            for row in range(boxes[shape, 1], boxes[shape, 3] + 1):
                cell = cells[_slot_of(cells, column, row)]
                num_cells += cell.end == 0
                if 2 * num_cells > len(cells):
                    return False
                cell.column = column
                cell.row = row
                cell.end += 1
    return True


@inner
def _list_shapes(cells: np.ndarray, boxes: np.ndarray, names: np.ndarray, items: np.ndarray) -> None:
    """Fills each cell's slice from its end, moving its `start` down."""
    for shape in range(len(boxes) - 1, -1, -1):
        for column in range(boxes[shape, 0], boxes[shape, 2] + 1):
            for row in range(boxes[shape, 1], boxes[shape, 3] + 1):
                cell = cells[_slot_of(cells, column, row)]
                cell.start -= 1
                items[cell.start] = names[shape]


@kernel
def _find_slices(cells: np.ndarray, side: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    slices = np.empty((len(x), 2), np.int64)
    for i in range(len(x)):
        cell = cells[_slot_of(cells, int(np.floor(x[i] / side)), int(np.floor(y[i] / side)))]
        slices[i, 0] = cell.start
        slices[i, 1] = cell.end
    return slices
