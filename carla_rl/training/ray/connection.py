"""Connects to a Ray cluster, and checks that this Ray has authentication."""

from __future__ import annotations

import importlib.metadata
import logging
import os
import re
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError

MIN_VERSION = (2, 52)  # the first with token authentication
TOKEN_BY_DEFAULT_VERSION = (2, 61)
INSTALL = f'pip install "ray>={MIN_VERSION[0]}.{MIN_VERSION[1]}"'
TOKEN_REMEDY = "Export RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN on every node, for both `ray start` and `train`."


def check_ray() -> str | None:
    """Raises if Ray is missing or too old. Returns a warning if it would leave the cluster open unasked."""
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise CarlaRLError(f"--ray needs Ray. Run: {INSTALL}") from None
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    if release < MIN_VERSION:
        raise CarlaRLError(
            f"Ray {version} has no authentication, so anyone who reaches a node could run code as you. "
            f"On every node, run: {INSTALL}"
        )
    if release < TOKEN_BY_DEFAULT_VERSION and not os.environ.get("RAY_AUTH_MODE"):
        return (
            f"RAY_AUTH_MODE is not set, and without it Ray {version} may let anyone who reaches a node run code as "
            f"you. {TOKEN_REMEDY}"
        )
    return None


def token_problem() -> str:
    """Why authentication failed, judged by what this process was given."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return "it needs a token, and RAY_AUTH_MODE is disabled here"
    source = "RAY_AUTH_TOKEN"
    if not os.environ.get(source):
        source = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(Path("~/.ray/auth_token").expanduser())
        if not os.access(source, os.R_OK):
            return f"there is no token in RAY_AUTH_TOKEN or {source}"
    return f"the token in {source} is not the cluster's, or the two differ in RAY_AUTH_MODE"


def connect(address: str) -> Any:
    """Returns the `ray` module, connected."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    return ray
