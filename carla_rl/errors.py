"""The errors that reach users as a message rather than a traceback."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

NO_CLIENT = (
    "the `carla` package is not installed. Run `pip install carla`; it exists for Python 3.10 to 3.12 on x86-64 Linux"
)
# Only a checkout has the scripts.
START_SERVERS = "launch/start_servers.sh (or `carla-rl fleet start`)"
STOP_SERVERS = "launch/stop_servers.sh (or `carla-rl fleet stop`)"


class CarlaRLError(Exception):
    """Something the user can fix. The message names the cause and the fix."""


class SimulatorError(CarlaRLError):
    """A server failed or did not answer. The step under way did not happen, and trying again later may work."""


class NodeError(CarlaRLError):
    """An actor on a cluster was lost, with its process or its node. It can be replaced."""


class RunError(CarlaRLError):
    """A run that has started cannot continue."""


class DivergedError(RunError):
    """Training produced NaN. The updates before it are suspect, so the last checkpoint on disk is the one to keep."""


@contextlib.contextmanager
def trust_as_keyword() -> Iterator[None]:
    """For callers in Python: a refusal of stored code names the keyword, and not the flag."""
    try:
        yield
    except CarlaRLError as error:
        error.args = (str(error).replace("add --trust-code", "pass trust_code=True"), *error.args[1:])
        raise


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """The error message for an unknown `name`, which suggests the nearest of the `valid` names."""
    by_lowercase = {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lowercase[matches[0]]}'?" if matches else ""
    choices = ", ".join(sorted(by_lowercase.values()))
    return f"unknown {kind} '{name}'.{hint} Choose from: {choices}."


def describe_user_error(error: Exception) -> str:
    """The error, and the line of the user's code that it came through."""
    ours = (str(Path(__file__).parent), "<frozen", str(Path(importlib.__file__).parent))
    description = f"{type(error).__name__}: {error}"
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(ours):
            return f"{description} ({frame.filename}, line {frame.lineno})"
    return description
