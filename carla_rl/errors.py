"""The errors that reach users as a message rather than a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

NO_CLIENT = (
    "the `carla` package is not installed. Run `pip install carla`; it exists for Python 3.10 to 3.12 on x86-64 Linux"
)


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


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """The error message for an unknown `name`, which suggests the nearest of the `valid` names."""
    by_lowercase = {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lowercase[matches[0]]}'?" if matches else ""
    choices = ", ".join(sorted(by_lowercase.values()))
    return f"unknown {kind} '{name}'.{hint} Choose from: {choices}."
