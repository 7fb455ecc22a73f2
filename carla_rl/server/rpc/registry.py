"""The table of RPC handlers, and the parsing of their arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from carla_rl.errors import CarlaRLError
from carla_rl.server import wire

Handler = TypeVar("Handler", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}
REQUEST_ERRORS = (
    wire.RpcError,
    CarlaRLError,
    # What malformed arguments cause:
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
)
"""The errors that are sent to the client, and leave the server running."""


def rpc(handler: Handler) -> Handler:
    """Registers a function as the handler of the RPC of its own name. It takes the engine, then the RPC's arguments."""
    HANDLERS[handler.__name__] = handler
    return handler


def parse_floats(values: Any, count: int, limit: float = 1e8) -> list[float]:
    """Checked here, so that no request can put a value into the world that would break a later tick."""
    floats = list(map(float, values))
    if len(floats) != count or not math.hypot(*floats) < limit:  # also true of a NaN
        raise ValueError(f"expected {count} finite numbers")
    return floats


def parse_float(value: Any) -> float:
    return parse_floats([value], 1)[0]


def parse_transform(value: Any) -> wire.Transform:
    location, rotation = value
    return [parse_floats(location, 3), parse_floats(rotation, 3)]
