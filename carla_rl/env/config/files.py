"""Finding and reading task files, and the paths that they name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.registration import shipped_tasks
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.settings import merge, read_toml
from carla_rl.sim.settings import VehicleConfig


def task_file(task: str | os.PathLike[str]) -> Path:
    """That of a shipped task, by name in any case, or else the path given."""
    name = os.fspath(task)
    tasks = shipped_tasks()
    short = name.lower().removeprefix("carlarl/").removesuffix("-v0")
    path = next((path for known, path in tasks.items() if known.lower() == short), None)
    if path is None:
        path = Path(name).expanduser()
        if not (path.suffix or os.sep in name or path.is_file()):
            raise CarlaRLError(f"{unknown('task', name, tasks)} Or give the path of a task file.")
    return path


def read_task(task: str | os.PathLike[str]) -> dict[str, Any]:
    """The checked values of a task. Its file's [agent] table is left out: that is for training."""
    path = task_file(task)
    values = {"name": path.stem, **TaskConfig.with_current_names(read_toml(path, "task file"), str(path))}
    if not values.keys() - {"name"}:
        raise CarlaRLError(f"the task file {path} sets nothing. Start from a copy of {shipped_tasks()['Straight']}.")
    values.pop("agent", None)
    return with_paths_from(path, values, str(path))


def with_paths_from(file: Path, values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """The checked values of a task in a file, with the paths among them counted from that file's folder."""
    if isinstance(car := values.get("vehicle"), (str, os.PathLike)):  # a run must not depend on the file
        values = {**values, "vehicle": VehicleConfig.read(file.parent / Path(car).expanduser()).as_dict()}
    task = TaskConfig.parse(values, source, partial="name" not in values)  # or it is only changes to a task
    paths = {key: [beside(file, name) for name in getattr(task, key)] for key in ("towns", "plugins") if key in values}
    return {**values, **paths}


def beside(file: Path, name: str) -> str:
    """A town or plugin named in a file: a relative path counts from that file's folder."""
    candidate = file.parent / Path(name).expanduser()
    return str(candidate.resolve()) if Path(name).suffix and candidate.is_file() else name


def load_task(task: TaskConfig | str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> TaskConfig:
    """A task by name or path, with some of its settings changed."""
    values = task.as_dict() if isinstance(task, TaskConfig) else read_task(task)
    return TaskConfig.parse(merge(values, with_own_towns(TaskConfig.with_current_names(changes or {}))))


def with_own_towns(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Changes that name towns also drop the task's `carla_town`. Paths become absolute, so a run resumes anywhere."""
    if "vehicle" in changes:
        changes = {**changes, **with_paths_from(Path("here"), {"vehicle": changes["vehicle"]})}
    if "plugins" in changes:
        given = changes["plugins"]
        changes = {
            **changes,
            **with_paths_from(
                Path("here"), {"plugins": [os.fspath(given)] if isinstance(given, os.PathLike) else given}
            ),
        }
    if "towns" not in changes:
        return changes
    given = changes["towns"]
    towns = [given] if isinstance(given, str) and Path(given).is_file() else TaskConfig.parse({"towns": given}).towns
    return {"carla_town": "", **changes, "towns": [beside(Path("here"), town) for town in towns]}
