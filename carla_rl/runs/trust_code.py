"""A stored run imports the code that it names only with --trust-code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from carla_rl.errors import CarlaRLError


def check_trust(stored: Mapping[str, Any], source: object, trusted: bool) -> None:
    """Opening somebody's run must not run their code."""
    modules = modules_named_in(stored)
    if modules and not trusted:
        raise CarlaRLError(f"{source} would import the module '{modules[0]}'. To allow that, add --trust-code.")


def modules_named_in(values: Mapping[str, Any]) -> list[str]:
    module, colon, _ = values.get("env", {}).get("id", "").partition(":")
    return [module] if colon else list(values.get("task", {}).get("plugins", ()))
