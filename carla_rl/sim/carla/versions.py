"""Checks that the installed `carla` client matches a server's version, without importing the client."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from typing import TYPE_CHECKING

from carla_rl.errors import NO_CLIENT, CarlaRLError

if TYPE_CHECKING:
    from carla_rl.sim.carla.address import ServerAddress

PYTHONS = {"0.9.15": "3.10", "0.9.16": "3.10 to 3.12"}  # the supported releases, and the Pythons of each
RELEASE_COMMITS = {"294096e": "0.9.16"}


def release(version: str) -> str | None:
    """`0.9.15` from `0.9.15-dirty`. A build from source may give only its commit, and so no release."""
    match = re.match(r"\d+\.\d+\.\d+", version)
    return match[0] if match else RELEASE_COMMITS.get(version[:7])


def client_version() -> str | None:
    """The release of the installed client, or None if there is none or it cannot be told."""
    try:
        return release(importlib.metadata.version("carla"))
    except importlib.metadata.PackageNotFoundError:
        return None


def require_client() -> None:
    if importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"cannot use a server: {NO_CLIENT}. The built-in simulator (--sim builtin) needs none.")


def check_version(server: ServerAddress, version: str) -> None:
    """Raises if the releases differ: a client of another release aborts its process when it asks for the world."""
    server_release = release(version)
    client_release = client_version()
    if server_release is None or client_release is None or server_release == client_release:
        return
    problem = f"the server {server} is CARLA {server_release}, but the installed client is {client_release}."
    if server_release not in PYTHONS:
        raise CarlaRLError(
            f"{problem} `pip install carla=={server_release}` would match it, but carla_rl supports only "
            f"{' and '.join(PYTHONS)}: run a server of one of those."
        )
    python = PYTHONS[server_release]
    raise CarlaRLError(f"{problem} Run: pip install carla=={server_release}   (it needs Python {python})")
