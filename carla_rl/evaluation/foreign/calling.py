"""Calls a policy's code, whose errors are shown with their own traceback."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.user_code import UserCodeError


def call_user_code(label: str, function: Callable[[], Any], hint: str = "") -> Any:
    """`hint` follows the traceback."""
    try:
        return function()
    except CarlaRLError:
        raise
    except (Exception, SystemExit) as error:
        trace = error.__traceback__
        while trace and Path(trace.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
            trace = trace.tb_next
        lines = traceback.format_exception(type(error), error, trace)
        raise UserCodeError(f"the policy {label} failed.\n{''.join(lines)}{hint}".rstrip()) from None
