"""The flags that `evaluate` and `collect` share."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from carla_rl import cli
from carla_rl.errors import CarlaRLError


def path_or_none(text: str) -> str:
    return text if text.lower() == "none" else str(cli.path(text).absolute())


def setting_changes(flags: argparse.Namespace, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Those of --town, --obs, --actions and --set, and then `settings`, by group."""
    from carla_rl.env.config.files import resolve_task_changes
    from carla_rl.former_names import with_current_names
    from carla_rl.settings import merge, nested, parse_assignment

    of_flags = {"towns": flags.town, "obs": flags.obs, "actions": flags.actions}
    layers = [{"task": {key: value}} for key, value in of_flags.items() if value is not None]
    layers += [parse_assignment(text) for text in flags.set]
    layers.append(nested({} if settings is None else settings))
    changes = merge(*map(with_current_names, layers))
    for group, values in changes.items():
        if group not in ("task", "env", "timeouts") or not isinstance(values, Mapping):
            raise CarlaRLError(f"--set takes only task.*, env.* and timeouts.* settings here; got '{group}'.")
    if "task" in changes:
        changes["task"] = resolve_task_changes(changes["task"])
    return changes
