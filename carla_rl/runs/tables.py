"""Tables of smooth numbers, in a form that deflates well.

A line of JSON gives each table's rows and column names. Then come the tables, column by column: 64-bit counts of
RESOLUTION, as differences from the row before, zigzag-coded, and with the bytes of equal weight together.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

import numpy as np

RESOLUTION = 1e-4
LARGEST = 1e9  # stands for infinity

Table = dict[str, np.ndarray]


def columns(arrays: Mapping[str, np.ndarray]) -> Table:
    """A view of each column of some arrays with the same rows, under names such as `places.s` and `action.1`."""

    def leaves(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if array.ndim == 1 and not array.dtype.names:
            yield name, array
            return
        parts = {key: array[key] for key in array.dtype.names} if array.dtype.names else dict(enumerate(array.T))
        for key, part in parts.items():
            yield from leaves(f"{name}.{key}", part)

    return dict(leaf for name, array in arrays.items() for leaf in leaves(name, array))


def fill(arrays: Mapping[str, np.ndarray], table: Table) -> None:
    """Columns are matched by name, so one that the table lacks keeps its value."""
    for name, column in columns(arrays).items():
        if name in table:
            column[:] = table[name] if column.dtype.kind == "f" else table[name].round()


def pack(tables: Mapping[str, Table]) -> bytes:
    header = {}
    parts = []
    for name, table in tables.items():
        counts = (np.array(list(table.values()), float).clip(-LARGEST, LARGEST) / RESOLUTION).round().astype("<i8")
        steps = np.diff(counts, axis=1, prepend=0)
        header[name] = {"rows": counts.shape[1], "columns": list(table)}
        parts.append(((steps << 1) ^ (steps >> 63)).reshape(-1, 1).view(np.uint8).T.tobytes())
    return b"".join([json.dumps(header).encode(), b"\n", *parts])


def unpack(data: bytes) -> dict[str, Table]:
    line, _, body = data.partition(b"\n")
    tables = {}
    offset = 0
    for name, entry in json.loads(line).items():
        shape = len(entry["columns"]), entry["rows"]
        planes = np.frombuffer(body, np.uint8, 8 * shape[0] * shape[1], offset).reshape(8, -1)
        coded = planes.T.copy().view("<i8").reshape(shape)
        offset = offset + planes.size
        values = ((coded >> 1) ^ -(coded & 1)).cumsum(1) * RESOLUTION
        tables[name] = dict(zip(entry["columns"], np.where(np.abs(values) < LARGEST, values, np.inf), strict=True))
    return tables
