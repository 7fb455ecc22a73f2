"""Makes our numba kernels operators of torch, so that a captured update repeats them as it does any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("carla_rl", "DEF")  # `torch.library.custom_op` would import the compiler


def cpu_operator(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a function of CPU tensors. `signature` is its schema without the name. It has no gradient."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + signature)
        _LIBRARY.impl(name, function, "CPU")
        return getattr(torch.ops.carla_rl, name).default

    return register
