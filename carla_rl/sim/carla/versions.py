"""The client's version, and whether a server's suits it. Loads no client."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from typing import TYPE_CHECKING

from carla_rl.errors import NO_CLIENT, CarlaRLError

if TYPE_CHECKING:
    from carla_rl.sim.carla.address import Server

PYTHONS = {"0.9.15": "3.10", "0.9.16": "3.10 to 3.12"}  # the releases that we support, and where each installs
COMMITS = {"294096e": "0.9.16"}


def release(version: str) -> str | None:
    """`0.9.15` from `0.9.15-dirty`. A build from source may give only its commit, and so no release."""
    found = re.match(r"\d+\.\d+\.\d+", version)
    return found[0] if found else COMMITS.get(version[:7])


def client_version() -> str | None:
    try:
        return release(importlib.metadata.version("carla"))
    except importlib.metadata.PackageNotFoundError:
        return None


def require_client() -> None:
    if importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"cannot use a server: {NO_CLIENT}. The built-in simulator (--sim builtin) needs none.")


def check_version(server: Server, version: str) -> None:
    """A client of another release aborts its process as soon as it asks for the world."""
    theirs = release(version)
    ours = client_version()
    if theirs is None or ours is None or theirs == ours:
        return
    problem = f"the server {server} is CARLA {theirs}, but the installed client is {ours}."
    if theirs not in PYTHONS:
        raise CarlaRLError(
            f"{problem} `pip install carla=={theirs}` would match it, but carla_rl supports only "
            f"{' and '.join(PYTHONS)}: run a server of one of those."
        )
    raise CarlaRLError(f"{problem} Run: pip install carla=={theirs}   (it needs Python {PYTHONS[theirs]})")
