"""A task file's [defaults] table: its training recipe, which holds on the built-in simulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from carla_rl import carla_towns
from carla_rl.agents.config import settings_for
from carla_rl.env.config.files import path_beside
from carla_rl.env.config.task import TRAINING_SETTINGS, without_training_settings
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.fleet import record
from carla_rl.roads import catalog
from carla_rl.settings import read_toml
from carla_rl.training.config.resolve import MIN_STEPS_PER_WARMUP
from carla_rl.training.config.schema import Config

FAMILIES = {"off_policy": "dsac", "on_policy": "ppo"}  # and the algorithm whose settings each table may have
FAMILY_KEYS = ("steps", "teacher", "agent", "collect", "eval", "checkpoint")
KEYS = ("algo", "towns", "task", *FAMILIES)


def default_algorithm(task_path: Path, config: Config) -> str | None:
    """For a run that names none, and would have `config`."""
    return _read(task_path).get("algo") if _is_on_builtin(config) and not config.dataset else None


def task_defaults(task_path: Path, config: Config) -> dict[str, Any]:
    """The layer to go under what the user gave, for a run that would have `config` without it."""
    recipe = _read(task_path)
    algorithm = config.algorithm
    if algorithm.OFFLINE or not _is_on_builtin(config):
        return {}
    for_all = {"task": recipe["task"]} if "task" in recipe else {}
    if algorithm.NEEDS_TEACHER:
        return for_all
    values = dict(recipe.get("on_policy" if algorithm.ON_POLICY else "off_policy", {}))
    values["agent"] = settings_for(config.algo, values.get("agent", {}))
    if config.init_from or not algorithm.TAKES_TEACHER:
        values.pop("teacher", None)
    if config.minutes is not None:  # which lifts the step budget
        values.pop("steps", None)
    if config.steps is not None and config.steps < MIN_STEPS_PER_WARMUP * values.get("collect", {}).get("warmup", 0):
        values["collect"] = {key: value for key, value in values["collect"].items() if key != "warmup"}
    rollout_steps = values["agent"].get("ppo", {}).get("rollout_steps", 0)
    is_too_short = config.steps is not None and config.steps < rollout_steps
    return for_all if is_too_short else for_all | values


def training_towns(task_path: Path, config: Config, warn: Callable[[str], None]) -> list[str]:
    """Those of the recipe, for a run that names none. Empty if it is to keep the task's own."""
    towns = [path_beside(task_path, town) for town in _read(task_path).get("towns", ())]
    if config.algorithm.OFFLINE or not _is_on_builtin(config) or (config.actors or len(towns)) < len(towns):
        return []
    known = {name.lower() for name in catalog.known_towns()}
    missing = [town for town in dict.fromkeys(towns) if carla_towns.official_name(town) and town.lower() not in known]
    if missing:
        warn(
            f"WARNING: the task's recipe also trains in {', '.join(missing)}. This run goes without, so its policy "
            f"will do worse in other towns. Get them with `{carla_towns.command(*missing)}`."
        )
    return [town for town in towns if town not in missing]


def _read(path: Path) -> dict[str, Any]:
    """Checks all of it, so that a mistake does not wait for the day on which its table is used."""
    recipe = read_toml(path, "task file").get("defaults", {})
    if not isinstance(recipe, Mapping):
        raise CarlaRLError(f"{path}: `defaults` is a table. Write [defaults.off_policy] or [defaults.on_policy].")
    for key in recipe:
        if key in FAMILY_KEYS:
            raise CarlaRLError(f"{path}: `{key}` belongs in [defaults.off_policy] or [defaults.on_policy].")
        if key not in KEYS:
            raise CarlaRLError(f"{path}: {unknown('key of [defaults]', key, KEYS)}")
    checked = Config.with_current_names({key: recipe[key] for key in recipe.keys() & {"algo", "task"}}, str(path))
    Config.parse(checked, str(path), partial=True)
    _check_only_for_training(path, checked.get("task", {}))
    if "towns" in recipe:
        task = Config.parse({"task": {"towns": recipe["towns"]}}, str(path), partial=True).task
        assert task is not None
        checked["towns"] = task.towns
    return checked | {family: _checked_family(path, family, recipe[family]) for family in recipe.keys() & FAMILIES}


def _check_only_for_training(path: Path, task: Mapping[str, Any]) -> None:
    if without_training_settings(task):
        raise CarlaRLError(
            f"{path}: [defaults.task] takes only what evaluation ignores: {', '.join(TRAINING_SETTINGS)}. Move the "
            "rest into the task itself."
        )


def _checked_family(path: Path, family: str, table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise CarlaRLError(f"{path}: `{family}` is a table. Write [defaults.{family}].")
    for key in table:
        if key not in FAMILY_KEYS:
            raise CarlaRLError(f"{path}: [defaults.{family}] cannot set `{key}`. It takes {', '.join(FAMILY_KEYS)}.")
    if table.get("teacher", "expert") != "expert":
        raise CarlaRLError(f'{path}: the only teacher that a recipe may name is "expert". Give another with --teacher.')
    values = Config.with_current_names(table, str(path))
    Config.parse({**values, "algo": FAMILIES[family]}, str(path), partial=True)
    return values


def _is_on_builtin(config: Config) -> bool:
    if config.sim == "auto":
        return not (config.servers or config.ray or record.read())
    return config.sim == "builtin"
