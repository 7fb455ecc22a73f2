"""Decorators that compile hot loops with numba."""

from __future__ import annotations

import functools
import inspect
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Fields = tuple[Any, ...]
"""A named tuple passed as a plain one, which the kernel names again with `Named(*fields)`.

numba takes 2.5 µs to find the type of a named tuple and 0.3 µs for a plain one. That counts at every step.
"""

Function = TypeVar("Function", bound=Callable[..., Any])

_NOTED = "CARLA_RL_NOTED_NO_CACHE"  # in the environment, so that child processes do not repeat the note


def kernel(function: Function) -> Function:
    """Compiles `function` on first use and caches the machine code on disk.

    The cache is invalidated only when the kernel's own file changes. A kernel therefore uses no kernel or constant
    from another file: pass such values as arguments, and define the named tuples that it takes in its own file.
    """
    return _compile(function)


def inner(function: Function) -> Function:
    """Like `kernel`, for a function that neither allocates nor returns an array.

    It is compiled without reference counting, which in a small function called from a loop costs more than the work.
    """
    return _compile(function, _nrt=False)


def _compile(function: Function, **options: bool) -> Function:
    source = Path(inspect.getfile(function)).absolute()
    # numba names its cache files after this. It unpickles one before it checks that it is fresh, and would fail on
    # a named tuple that an earlier version of the file had.
    function.__qualname__ += f"_{_source_digest(source)}"
    folder = _cache_folder(source.parent)
    decorate = numba.njit(cache=folder is not None, nogil=True, error_model="numpy", **options)
    configured = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder or ""  # numba reads it as it decorates; the user's own kernels keep theirs
    try:
        return cast(Function, decorate(function))
    finally:
        numba.config.CACHE_DIR = configured


@functools.cache
def _source_digest(source: Path) -> str:
    return f"{zlib.crc32(source.read_bytes()):08x}"


@functools.cache
def _cache_folder(source_folder: Path) -> str | None:
    """The value of numba's CACHE_DIR for the kernels of one package, or None if they cannot be cached.

    The first three places are numba's own, but it raises if none of them is writable.
    """
    configured = _writable(numba.config.CACHE_DIR)
    if configured:
        return configured
    if _writable(source_folder / "__pycache__"):
        return ""
    user_wide = _writable(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numba"))
    if user_wide:
        return user_wide
    temporary = _temporary_cache()
    if not os.environ.get(_NOTED):
        os.environ[_NOTED] = "1"
        outcome = f"is kept only in the temporary folder {temporary}" if temporary else "is not kept"
        print(
            f"note: neither carla_rl's folder nor your home can be written, so compiled code {outcome}. Compiling "
            "takes about 20 s. For a lasting cache, set NUMBA_CACHE_DIR to a folder that you can write to.",
            file=sys.stderr,
        )
    return temporary


def _temporary_cache() -> str | None:
    """The cache holds code, so its folder must be one that nobody else can write to."""
    try:
        folder = Path(tempfile.gettempdir(), f"carla_rl-{os.getuid()}")
        folder.mkdir(stat.S_IRWXU, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return _writable(folder / "numba") if stat.S_ISDIR(status.st_mode) and is_private else None


def _writable(name: str | Path) -> str | None:
    """Makes the folder and returns its full path, or None if it cannot be written or its disk is full."""
    if not name:
        return None
    try:
        folder = Path(name).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
    except (OSError, RuntimeError):  # the second is for a `~` that stands for nothing
        return None
    return str(folder.absolute())
