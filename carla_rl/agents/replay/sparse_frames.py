"""A column of the replay buffer for bird's-eye views, which are mostly zeros. It loses nothing.

A frame is stored as a bitmap of its nonzero 32-bit words, and then those words. That record is cut into stripes, and
stripe i of all cells lies in plane i. So every cell has room for a full frame, at a fixed place. But shared memory
takes up a page only once it is written, and the last planes hardly ever are.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from carla_rl.agents.spaces import Field
from carla_rl.jit import inner, kernel

WORD_BYTES = 4
WORD_BITS = 32
STRIPE_WORDS = 128  # a page then holds one stripe of eight cells
EXPECTED_FRACTION = 0.45  # of a packed frame's bytes, for planning: the shipped tasks' frames take less


def is_sparse(field: Field) -> bool:
    """Whether it is an image with masks among its channels."""
    return 1 in field.bits and field.packed_size % WORD_BYTES == 0 and field.packed_size > WORD_BYTES * STRIPE_WORDS


def reserved_bytes(frame_bytes: int) -> int:
    """For one cell: enough for a frame without a zero."""
    words = frame_bytes // WORD_BYTES
    stripes = math.ceil((math.ceil(words / WORD_BITS) + words) / STRIPE_WORDS)
    return stripes * STRIPE_WORDS * WORD_BYTES


class SparseFrames:
    """Is indexed as a uint8 array (rows, worlds, frame_bytes) is, on its first two axes. Reading makes a copy."""

    def __init__(self, region: np.ndarray, rows: int, worlds: int, frame_bytes: int) -> None:
        """`region` has `reserved_bytes` for each cell. Where it is zero, so are the frames."""
        self._planes = region.view(np.uint32).reshape(-1, rows * worlds, STRIPE_WORDS)
        self._frame_bytes = frame_bytes
        self._first_of_row = np.broadcast_to(np.arange(rows)[:, None] * worlds, (rows, worlds))
        self._world = np.broadcast_to(np.arange(worlds), (rows, worlds))

    def __getitem__(self, index: Any) -> np.ndarray:
        cells = self._cells(index)
        frames = np.empty((cells.size, self._frame_bytes), np.uint8)
        _read(self._planes, cells.ravel(), frames.view(np.uint32))
        return frames.reshape(*cells.shape, self._frame_bytes)

    def __setitem__(self, index: Any, values: Any) -> None:
        cells = self._cells(index)
        frames = np.require(values, np.uint8, ["C", "W"])
        if frames.shape != (*cells.shape, self._frame_bytes):
            frames = np.broadcast_to(frames, (*cells.shape, self._frame_bytes)).copy()
        _write(self._planes, cells.ravel(), frames.reshape(-1, self._frame_bytes).view(np.uint32))

    def _cells(self, index: Any) -> np.ndarray:
        return np.asarray(self._first_of_row[index] + self._world[index])


@kernel
def _write(planes: np.ndarray, cells: np.ndarray, frames: np.ndarray) -> None:
    num_words = frames.shape[1]
    bitmap_words = (num_words + WORD_BITS - 1) // WORD_BITS
    record = np.zeros(len(planes) * STRIPE_WORDS + 1, np.uint32)
    for i, cell in enumerate(cells):
        frame = frames[i]
        length = bitmap_words
        for group in range(bitmap_words):
            words = frame[group * WORD_BITS : (group + 1) * WORD_BITS]
            bitmap = 0
            for bit in range(len(words)):
                bitmap |= (words[bit] != 0) << bit
            record[group] = bitmap
            while bitmap:
                record[length] = words[trailing_zeros(bitmap)]
                bitmap &= bitmap - 1
                length += 1
        for stripe in range((length + STRIPE_WORDS - 1) // STRIPE_WORDS):
            _copy_words(planes[stripe, cell], record[stripe * STRIPE_WORDS :])


@kernel
def _read(planes: np.ndarray, cells: np.ndarray, frames: np.ndarray) -> None:
    """A cell that is being overwritten gives a wrong frame, but no read outside the planes."""
    num_words = frames.shape[1]
    bitmap_words = (num_words + WORD_BITS - 1) // WORD_BITS
    for i, cell in enumerate(cells):
        frame = frames[i]
        for word in range(num_words):
            frame[word] = 0
        position = bitmap_words
        for group in range(bitmap_words):
            bitmap = np.int64(_word_at(planes, cell, group))
            while bitmap:
                frame[np.uint64(group * WORD_BITS + trailing_zeros(bitmap))] = _word_at(planes, cell, position)
                bitmap &= bitmap - 1
                position += 1


@inner
def _word_at(planes: np.ndarray, cell: int, position: int) -> int:
    """Unsigned indices skip the check for negative ones."""
    stripe, offset = divmod(np.uint64(position), np.uint64(STRIPE_WORDS))
    return planes[stripe, np.uint64(cell), offset]


@inner
def _copy_words(target: np.ndarray, source: np.ndarray) -> None:
    for word in range(len(target)):
        target[word] = source[word]
