"""Tables of large towns: built by one process, kept on disk, and mapped by all. Small towns' are built in memory."""

from __future__ import annotations

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import numpy as np

from carla_rl.files import home
from carla_rl.roads.cache import array_file, locks
from carla_rl.roads.grid import Grid

Builder = TypeVar("Builder", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[2]
SHARED_SOURCES = ("roads/**/*.py", "sim/*.py")
"""What a builder may depend on besides its own file and its arguments."""

# Read on import, and not at the first use: by then the files may have been edited.
_SHARED_PATHS = sorted(path for pattern in SHARED_SOURCES for path in _PACKAGE.glob(pattern))
_SHARED_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SHARED_PATHS)).digest()

fingerprints: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""For each large Town, a hash of the compiled file that it was read from. A changed copy of a Town has none."""


def shared(*helpers: Callable[..., Any]) -> Callable[[Builder], Builder]:
    """Caches `build(town, *arguments)`, whose return type is an array, a Grid or a named tuple of those.

    `helpers` are what it calls in files that SHARED_SOURCES does not match. The `repr` of the arguments must tell them
    apart. Nobody may change the result.
    """
    return lambda build: _cached(build, helpers)


def _cached(build: Builder, helpers: Sequence[Callable[..., Any]]) -> Builder:
    functions: list[Callable[..., Any]] = [build, *helpers]
    sources = [Path(inspect.getfile(inspect.unwrap(function))) for function in functions]
    code = b"".join(path.read_bytes() for path in sources)

    @functools.lru_cache(maxsize=8)
    @functools.wraps(build)
    def cached(town: Any, *arguments: Any) -> Any:
        if town not in fingerprints:
            return build(town, *arguments)
        variant = hashlib.sha256(repr((build.__module__, arguments)).encode()).hexdigest()[:16]
        name = f"{build.__name__.strip('_')}-{variant}"
        arrays = mapped(fingerprints[town], name, lambda: _flatten(build(town, *arguments)), code)
        return _unflatten(get_type_hints(build)["return"], iter(arrays))

    return cast(Builder, cached)


def mapped(
    fingerprint: str, name: str, build: Callable[[], Sequence[np.ndarray]], code: bytes = b""
) -> Sequence[np.ndarray]:
    """The arrays of one table. A file that other code wrote is replaced, so earlier versions leave nothing behind."""
    key = hashlib.sha256(_SHARED_DIGEST + code + np.__version__.encode()).digest()
    folder = home() / "towns"
    path = folder / "tables" / fingerprint / name
    arrays = array_file.read(path, key)
    if arrays is not None:
        return arrays
    built = None
    try:
        with locks.sole_writer(path, "preparing the town"):
            arrays = array_file.read(path, key)
            if arrays is None:
                built = build()
                array_file.write(path, key, built)
                arrays = array_file.read(path, key)
    except OSError as error:
        locks.note_no_cache(folder, error.strerror)
    return arrays or built or build()


def _flatten(value: Any) -> list[np.ndarray]:
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, Grid):
        return value.arrays()
    return [array for field in value for array in _flatten(field)]


def _unflatten(value_type: Any, arrays: Iterator[np.ndarray]) -> Any:
    if value_type is np.ndarray:
        return next(arrays)
    if value_type is Grid:
        return Grid.from_arrays(next(arrays), next(arrays), next(arrays))
    return value_type(*(_unflatten(field_type, arrays) for field_type in get_type_hints(value_type).values()))
