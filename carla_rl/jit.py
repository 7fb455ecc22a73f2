"""Decorators that compile hot loops with numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles `function` on first use and caches the machine code on disk.

    The cache is invalidated only when the kernel's own file changes. A kernel therefore uses no kernel or constant
    from another file: pass such values as arguments, and define the named tuples that it takes in its own file.
    """
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inner(function: Function) -> Function:
    """Like `kernel`, for a function that neither allocates nor returns an array.

    It is compiled without reference counting, which in a small function called from a loop costs more than the work.
    """
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function))
