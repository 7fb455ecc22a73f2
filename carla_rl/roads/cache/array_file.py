"""A file of arrays that is mapped into memory rather than read, so that all processes share one copy.

It holds a key, the arrays in numpy's own format at multiples of ALIGNMENT, and a checksum of all that.
"""

from __future__ import annotations

import math
import mmap
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from carla_rl.files import atomic

ALIGNMENT = 64
CHECKSUM_BYTES = 4


def write(path: Path, key: bytes, arrays: Sequence[np.ndarray]) -> None:
    with atomic(path) as partial, partial.open("w+b") as file:
        file.write(key)
        for array in arrays:
            file.write(bytes([array.dtype.isalignedstruct]))  # numpy's format loses this, and numba's types tell it
            file.write(bytes(-file.tell() % ALIGNMENT))
            np.lib.format.write_array(file, np.asarray(array, order="C"), version=(2, 0), allow_pickle=False)
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            file.write(_checksum(memoryview(contents)))


def read(path: Path, key: bytes) -> list[np.ndarray] | None:
    """The arrays, or None if the file is missing, is damaged or was written with another key.

    They are copied on write. Read-only arrays would make numba compile every kernel a second time.
    """
    try:
        with path.open("rb") as file:
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # the second is for an empty file
        return None
    end = len(contents) - CHECKSUM_BYTES
    if contents.read(len(key)) != key or contents[end:] != _checksum(memoryview(contents)[:end]):
        return None
    arrays = []
    while contents.tell() < end:
        is_aligned_struct = contents.read_byte()
        contents.read(-contents.tell() % ALIGNMENT)
        np.lib.format.read_magic(contents)
        shape, _, dtype = np.lib.format.read_array_header_2_0(contents)
        if is_aligned_struct:
            dtype = np.dtype([(name, dtype[name]) for name in dtype.names or ()], align=True)
        arrays.append(np.frombuffer(contents, dtype, math.prod(shape), contents.tell()).reshape(shape))
        contents.seek(contents.tell() + arrays[-1].nbytes)
    return arrays


def _checksum(contents: memoryview) -> bytes:
    return zlib.crc32(contents).to_bytes(CHECKSUM_BYTES, "little")
