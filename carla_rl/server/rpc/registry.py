"""A function marked `@call` answers the call of its own name. It takes the engine, then the call's arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from carla_rl.errors import CarlaRLError
from carla_rl.server import wire

Function = TypeVar("Function", bound=Callable[..., Any])
CALLS: dict[str, Callable[..., Any]] = {}
FAILURES = (
    *(wire.Refusal, CarlaRLError),
    *(TypeError, ValueError, IndexError, KeyError, AttributeError, OverflowError, RecursionError, struct.error),
)


def call(function: Function) -> Function:
    CALLS[function.__name__] = function
    return function


def numbers(values: Any, count: int, most: float = 1e8) -> list[float]:
    """Checked here, so that no request can put a value into the world that a later tick would choke on."""
    found = [float(value) for value in values]
    if len(found) != count or not all(math.isfinite(number) and abs(number) < most for number in found):
        raise ValueError(f"expected {count} finite numbers")
    return found


def transform(value: Any) -> wire.Transform:
    location, rotation = value
    return [numbers(location, 3), numbers(rotation, 3)]
