"""A delta encoding of tables of slowly changing numbers, which compresses well.

A line of JSON gives each table's rows and column names. Then come the tables, column by column: 64-bit counts of
RESOLUTION, as differences from the row before, zigzag-coded, and with bytes of equal significance together.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

import numpy as np

RESOLUTION = 1e-4
LARGEST = 1e9  # stands for infinity

Table = dict[str, np.ndarray]
"""Columns of equal length, by name."""


def columns(arrays: Mapping[str, np.ndarray]) -> Table:
    """A view of each column of some arrays with the same rows, under names such as `places.s` and `action.1`."""
    table: Table = {}
    for name, array in arrays.items():
        table.update(_named_columns(name, array))
    return table


def _named_columns(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if array.dtype.names:
        for key in array.dtype.names:
            yield from _named_columns(f"{name}.{key}", array[key])
    elif array.ndim == 1:
        yield name, array
    else:
        for index, part in enumerate(array.T):
            yield from _named_columns(f"{name}.{index}", part)


def fill(arrays: Mapping[str, np.ndarray], table: Table) -> None:
    """Copies the table into the arrays. Columns are matched by name, so one that the table lacks keeps its value."""
    for name, column in columns(arrays).items():
        if name in table:
            column[:] = table[name] if column.dtype.kind == "f" else table[name].round()


def pack(tables: Mapping[str, Table]) -> bytes:
    """Encodes the tables, rounded to RESOLUTION."""
    header = {}
    body = []
    for name, table in tables.items():
        values = np.array(list(table.values()), float).clip(-LARGEST, LARGEST)  # (columns, rows)
        counts = (values / RESOLUTION).round().astype("<i8")
        deltas = np.diff(counts, axis=1, prepend=0)
        zigzag = (deltas << 1) ^ (deltas >> 63)
        byte_planes = zigzag.reshape(-1, 1).view(np.uint8).T
        header[name] = {"rows": counts.shape[1], "columns": list(table)}
        body.append(byte_planes.tobytes())
    return json.dumps(header).encode() + b"\n" + b"".join(body)


def unpack(data: bytes) -> dict[str, Table]:
    """The inverse of `pack`. Every column is float64."""
    header, _, body = data.partition(b"\n")
    tables = {}
    offset = 0
    for name, entry in json.loads(header).items():
        num_columns = len(entry["columns"])
        num_rows = entry["rows"]
        byte_planes = np.frombuffer(body, np.uint8, 8 * num_columns * num_rows, offset).reshape(8, -1)
        offset += byte_planes.size
        zigzag = byte_planes.T.copy().view("<i8").reshape(num_columns, num_rows)
        deltas = (zigzag >> 1) ^ -(zigzag & 1)
        values = deltas.cumsum(axis=1) * RESOLUTION
        values = np.where(np.abs(values) < LARGEST, values, np.inf)
        tables[name] = dict(zip(entry["columns"], values, strict=True))
    return tables
