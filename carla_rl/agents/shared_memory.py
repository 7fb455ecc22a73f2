"""Memory shared between processes, with one writer and no locks.

It is kept in files with no name, handed to children as descriptors. The kernel frees them when the last process that
has them ends, however it ends, and on Linux they do not count against /dev/shm, which containers keep tiny.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np


class MemFd:
    """An empty file in memory. Pickles as its descriptor, which the child must inherit."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("carla_rl")
        else:
            self.descriptor, path = tempfile.mkstemp()
            os.unlink(path)  # noqa: PTH108
        weakref.finalize(self, os.close, self.descriptor)


class SharedMemory:
    """Zeroed bytes that take up memory only once written."""

    def __init__(self, size: int, file: MemFd | None = None) -> None:
        self.file = file or MemFd()
        if file is None:
            os.ftruncate(self.file.descriptor, size)
        self.bytes = np.frombuffer(mmap.mmap(self.file.descriptor, size), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (len(self.bytes), self.file)


class VersionedBuffer:
    """The newest of a series of byte strings. A reader never sees part of one, even if the writer dies mid-way."""

    def __init__(self) -> None:
        self._block = SharedMemory(24)
        self._halves = (MemFd(), MemFd())  # version v lives in half v % 2

    @property
    def files(self) -> list[MemFd]:
        return [self._block.file, *self._halves]

    @property
    def _header(self) -> np.ndarray:
        """The version, then the length of each half."""
        return self._block.bytes.view(np.int64)

    @property
    def version(self) -> int:
        """0 until something is published."""
        return int(self._header[0])

    def publish(self, data: bytes) -> None:
        version = self.version + 1
        written = 0
        while written < len(data):
            written += os.pwrite(self._halves[version % 2].descriptor, memoryview(data)[written:], written)
        self._header[1 + version % 2] = len(data)
        self._header[0] = version

    def read(self) -> tuple[int, bytes]:
        while True:
            version = self.version
            data = os.pread(self._halves[version % 2].descriptor, int(self._header[1 + version % 2]), 0)
            if self.version == version:
                return version, data
