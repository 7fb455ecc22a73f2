"""A task file's [defaults] tables: a recipe for each family of algorithms, which holds on the built-in simulator."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.agents.config import settings_for
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.fleet import record
from carla_rl.settings import read_toml
from carla_rl.training.config.resolve import MIN_STEPS_PER_WARMUP
from carla_rl.training.config.schema import Config

FAMILIES = {"off_policy": "dsac", "on_policy": "ppo"}  # and the algorithm whose settings each table may have
KEYS = ("steps", "agent", "collect", "eval")


def task_defaults(task_path: Path, config: Config) -> dict[str, Any]:
    """The layer to go under what the user gave, for a run that would have `config` without it."""
    tables = _read_tables(task_path)
    algorithm = config.algorithm
    if algorithm.OFFLINE or algorithm.NEEDS_TEACHER or not _is_on_builtin(config):
        return {}
    values = dict(tables.get("on_policy" if algorithm.ON_POLICY else "off_policy", {}))
    values["agent"] = settings_for(config.algo, values.get("agent", {}))
    if config.minutes is not None:  # which lifts the step budget
        values.pop("steps", None)
    if config.steps is not None and config.steps < MIN_STEPS_PER_WARMUP * values.get("collect", {}).get("warmup", 0):
        values["collect"] = {key: value for key, value in values["collect"].items() if key != "warmup"}
    rollout_steps = values["agent"].get("ppo", {}).get("rollout_steps", 0)
    is_too_short = config.steps is not None and config.steps < rollout_steps
    return {} if is_too_short else values


def _read_tables(path: Path) -> dict[str, Mapping[str, Any]]:
    """Checks both, so that a mistake does not wait for the day on which its table is used."""
    tables = read_toml(path, "task file").get("defaults", {})
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise CarlaRLError(
            f"{path}: `defaults` holds only tables. Write [defaults.off_policy] or [defaults.on_policy]."
        )
    checked: dict[str, Mapping[str, Any]] = {}
    for family, table in tables.items():
        if family not in FAMILIES:
            raise CarlaRLError(f"{path}: {unknown('table of [defaults]', family, FAMILIES)}")
        for key in table:
            if key not in KEYS:
                raise CarlaRLError(f"{path}: [defaults.{family}] cannot set `{key}`. It takes {', '.join(KEYS)}.")
        checked[family] = Config.with_current_names(table, str(path))
        Config.parse({**checked[family], "algo": FAMILIES[family]}, str(path), partial=True)
    return checked


def _is_on_builtin(config: Config) -> bool:
    if config.sim == "auto":
        return not (config.servers or config.ray or record.read())
    return config.sim == "builtin"
