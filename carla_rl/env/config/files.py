"""Finding and reading task files, and the paths that they name."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.env.config.task import TaskConfig, kind_type
from carla_rl.env.registration import shipped_tasks, shipped_versions
from carla_rl.env.tasks import TASK_KINDS
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import expand_path
from carla_rl.settings import merge, read_toml
from carla_rl.sim.config import VehicleConfig

_WORKING_FOLDER = Path()
_WHOLE_TASK_KEYS = {
    "name",
    "towns",
    "obs",
    "target_speed",
    "max_steps",
    "routes",
    "spawn",
    "reward",
    "endings",
    "ticks",
}
"""Changes that have all of these are a stored task, such as `policy.task`."""


def task_file(task: str | os.PathLike[str]) -> Path:
    """That of a shipped task, by name in any case, or else the path given. A name without -vN is the newest."""
    name = os.fspath(task)
    shipped = shipped_tasks()
    versions = shipped_versions()
    wanted = name.lower().removeprefix("carlarl/")
    for known, path in (shipped | versions).items():
        if known.lower() == wanted:
            return path
    path = expand_path(name)
    versioned = re.fullmatch(r"(\w+-v)[\w]*", wanted)
    others = [known for known in versions if versioned and known.lower().startswith(versioned[1])]
    if others and not path.is_file():
        raise CarlaRLError(f"there is no task {name}. Its versions are {' and '.join(others)}.")
    if not (path.suffix or os.sep in name or path.is_file()):
        raise CarlaRLError(f"{unknown('task', name, shipped)} Or give the path of a task file.")
    return path


def read_task(task: str | os.PathLike[str]) -> dict[str, Any]:
    """The checked values of a task. Its file's [agent] and [defaults] tables are left out: they are for training."""
    path = task_file(task)
    values = TaskConfig.with_current_names(read_toml(path, "task file"), str(path))
    if not values.keys() - {"name"}:
        raise CarlaRLError(f"the task file {path} sets nothing. Start from a copy of {shipped_tasks()['Straight']}.")
    values.pop("agent", None)
    values.pop("defaults", None)
    return with_paths_from(path, {"name": path.stem, **values}, str(path))


def load_task(task: TaskConfig | str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> TaskConfig:
    """A task by name or path, with some of its settings changed.

    A stored task leaves out the settings that it has no use for. Given as the changes, it takes none from `task`, whose
    version may be another: only the plugins.
    """
    values = task.as_dict() if isinstance(task, TaskConfig) else read_task(task)
    changes = TaskConfig.with_current_names(changes or {})
    changes = with_route_keywords(changes, values)
    if changes.keys() >= _WHOLE_TASK_KEYS:
        values = {"plugins": values.get("plugins", ())}
    return TaskConfig.parse(merge(values, resolve_task_changes(changes)))


def with_route_keywords(changes: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the changes `routes_file` and `route_ids` into their table, which the task's values must have."""
    changes = dict(changes)
    given = {key: changes.pop(key, None) for key in ("routes_file", "route_ids")}
    given = {key: value for key, value in given.items() if value is not None}
    if not given:
        return changes
    if "drive" not in task:
        raise CarlaRLError(f"the task {task.get('name')} has no lane changes, so it takes no route file. Use Drive.")
    if task["drive"].get("routes_file"):  # its towns follow from both
        given = {key: task["drive"][key] for key in ("routes_file", "route_ids") if key in task["drive"]} | given
    return merge(changes, {"drive": given})


def with_paths_from(file: Path, values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """The checked values of a task in a file, with the paths among them counted from that file's folder."""
    return _with_paths_in(file.parent, values, source)


def path_beside(file: Path, name: str) -> str:
    """A town or plugin named in a file: a relative path counts from that file's folder."""
    return _resolve(file.parent, name)


def resolve_task_changes(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Changes that name towns also drop the task's `carla_town`. Paths become absolute, so a run resumes anywhere."""
    changes = dict(changes)
    with_paths: dict[str, Any] = {key: changes[key] for key in ("vehicle", "plugins") if key in changes}
    if with_paths:
        changes |= _with_paths_in(_WORKING_FOLDER, with_paths)
    changes = _with_kinds_files(_WORKING_FOLDER, changes)
    if "towns" in changes:
        given = changes["towns"]
        is_one_file = isinstance(given, (str, os.PathLike)) and expand_path(given).is_file()  # it may hold a comma
        towns = [os.fspath(given)] if is_one_file else TaskConfig.parse({"towns": given}).towns
        changes["towns"] = [_resolve(_WORKING_FOLDER, town) for town in towns]
        changes.setdefault("carla_town", "")
    return changes


def with_vehicle_read(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """A task's values with the contents of its vehicle file in place of the path: a run must not depend on the file."""
    values = dict(values)
    if isinstance(values.get("vehicle"), (str, os.PathLike)):
        values["vehicle"] = VehicleConfig.read(path_in(folder, values["vehicle"])).as_dict()
    return values


def _with_paths_in(folder: Path, values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    values = _with_kinds_files(folder, with_vehicle_read(folder, values))
    only_changes = "name" not in values
    task = TaskConfig.parse(values, source, partial=only_changes)
    for key in ("towns", "plugins"):
        if key in values:
            values[key] = [_resolve(folder, name) for name in getattr(task, key)]
    return values


def _with_kinds_files(folder: Path, values: dict[str, Any]) -> dict[str, Any]:
    for table in TASK_KINDS:
        if isinstance(values.get(table), Mapping):
            values = kind_type(table).with_files(folder, values)
    return values


def path_in(folder: Path, name: str | os.PathLike[str]) -> Path:
    return expand_path(name) if os.fspath(name).startswith("~") else folder / name


def _resolve(folder: Path, name: str) -> str:
    """The absolute path of a file in that folder. Any other name is left as it is."""
    candidate = path_in(folder, name)
    return str(candidate.resolve()) if Path(name).suffix and candidate.is_file() else name
