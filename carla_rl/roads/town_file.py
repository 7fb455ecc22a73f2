"""The file of a compiled town."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import weakref
from pathlib import Path

import numpy as np

from carla_rl.files import check_format
from carla_rl.roads.cache import tables
from carla_rl.roads.town import Town

FORMAT = 4
"""The version of compiled towns. Raise it whenever compiling gives another result: caches are keyed by it. Stored
episodes keep towns of earlier versions, so a new array needs a default in `Town`."""

LARGE_BYTES = 1_000_000  # a town with a larger file is mapped from the cache, as are the tables derived from it

_ARRAYS = [field.name for field in dataclasses.fields(Town) if field.name not in ("name", "digest")]
_files: weakref.WeakKeyDictionary[Town, np.ndarray] = weakref.WeakKeyDictionary()  # the bytes of each large town's


def as_bytes(town: Town) -> bytes:
    """The npz file that `load` reads. A large town is not compressed a second time."""
    if town in _files:
        return _files[town].tobytes()
    buffer = io.BytesIO()
    np.savez_compressed(buffer, format=FORMAT, digest=town.digest, **{name: getattr(town, name) for name in _ARRAYS})
    return buffer.getvalue()


def load(path: Path, name: str) -> Town | None:
    """Reads a compiled town, or returns None if it is missing, damaged or of another format."""
    try:
        town, version = _read(path.read_bytes(), name, str(path))
    except Exception:  # numpy, zipfile and zlib each have errors of their own for a damaged file
        return None
    return town if version == FORMAT else None


def from_bytes(data: bytes, name: str, source: str) -> Town:
    """Reads a town of this format or an earlier one, in which the arrays that it lacks are empty."""
    return _read(data, name, source)[0]


def _read(data: bytes, name: str, source: str) -> tuple[Town, int]:
    """The town and its format."""
    with np.load(io.BytesIO(data), allow_pickle=False) as stored:
        version = int(stored["format"])
        check_format(version, FORMAT, source)
        digest = str(stored["digest"])
        names = [name for name in _ARRAYS if name in stored]
        if len(data) <= LARGE_BYTES:
            return Town(name, digest, **{array: stored[array] for array in names}), version

        def unpack() -> list[np.ndarray]:
            return [np.frombuffer(data, np.uint8), *(stored[array] for array in names)]

        fingerprint = hashlib.sha256(data).hexdigest()[:32]
        file, *arrays = tables.mapped(fingerprint, "town", unpack)
    town = Town(name, digest, **dict(zip(names, arrays, strict=True)))
    tables.fingerprints[town] = fingerprint
    if version == FORMAT:
        _files[town] = file
    return town, version
