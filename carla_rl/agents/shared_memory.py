"""Memory shared between processes, with one writer and no locks.

It is kept in anonymous files, passed to children as descriptors. The kernel frees them when the last process that
has them exits, however it exits, and on Linux they do not count against /dev/shm, which containers keep tiny.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np


class MemFd:
    """An anonymous file in memory, empty at first. Pickles as its descriptor, which the child must inherit."""

    def __init__(self, folder: Path | None = None) -> None:
        """With a `folder`, the file is on that folder's disk instead, for what is too large for the memory."""
        if folder is None and hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("carla_rl")
        else:
            self.descriptor, path = tempfile.mkstemp(dir=folder)
            os.unlink(path)  # noqa: PTH108
        weakref.finalize(self, os.close, self.descriptor)


class SharedMemory:
    """Zeroed bytes that take up memory only once written."""

    def __init__(self, size: int, file: MemFd | None = None) -> None:
        if file is None:
            file = MemFd()
            os.ftruncate(file.descriptor, size)
        self.file = file
        self.bytes = np.frombuffer(mmap.mmap(self.file.descriptor, size), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (len(self.bytes), self.file)


class VersionedBuffer:
    """The newest of a series of byte strings. A reader never sees part of one, even if the writer dies mid-way.

    It is a double buffer: version v is written to slot v % 2, and the version number is raised last.
    """

    def __init__(self) -> None:
        self._header_memory = SharedMemory(3 * np.dtype(np.int64).itemsize)
        self._slots = (MemFd(), MemFd())

    @property
    def files(self) -> list[MemFd]:
        """The files that a child process must inherit."""
        return [self._header_memory.file, *self._slots]

    @property
    def _header(self) -> np.ndarray:
        """The version, then the length of each slot's data."""
        return self._header_memory.bytes.view(np.int64)

    @property
    def version(self) -> int:
        """0 until something is published."""
        return int(self._header[0])

    def publish(self, data: bytes) -> None:
        version = self.version + 1
        slot = version % 2
        written = 0
        while written < len(data):
            written += os.pwrite(self._slots[slot].descriptor, memoryview(data)[written:], written)
        self._header[1 + slot] = len(data)
        self._header[0] = version

    def read(self) -> tuple[int, bytes]:
        """The newest version and its data."""
        while True:
            version = self.version
            slot = version % 2
            length = int(self._header[1 + slot])
            data = os.pread(self._slots[slot].descriptor, length, 0)
            if self.version == version:  # otherwise the writer may have begun to reuse the slot
                return version, data
