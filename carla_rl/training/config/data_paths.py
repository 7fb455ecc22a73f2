"""The settings `dataset` and `teacher`, in each layer of a config. Paths become absolute, so a run resumes anywhere."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.drivers import RESERVED_NAMES
from carla_rl.files import expand_path
from carla_rl.user_code import is_reference

Values = dict[str, Any]


def with_data_paths(values: Values, folder: Path) -> Values:
    """Relative ones count from `folder`. A value of a wrong type stays, to be refused."""
    values = dict(values)
    given = values.get("dataset")
    names = [given] if isinstance(given, str) else given
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        values["dataset"] = [str(path) for name in names for path in _dataset_paths(name, folder)]
    if isinstance(values.get("teacher"), str) and values["teacher"]:
        values["teacher"] = _located_teacher(values["teacher"], folder)
    return values


def check_teacher_trust(stored: Values, overrides: Values, trusted: bool, source: Path) -> None:
    """A file's teacher may be code, which runs only with trust, unless a flag replaces it."""
    teacher = stored.get("teacher")
    if not trusted and "teacher" not in overrides and names_code(teacher):
        raise CarlaRLError(f"{source} would run the code {teacher}. To allow that, add --trust-code.")


def names_code(teacher: object) -> bool:
    """Whether it is FILE.py:NAME or module:NAME."""
    if not isinstance(teacher, str):
        return False
    path = expand_path(teacher)
    return ":" in path.name and not (path.is_file() or path.is_dir())


def _dataset_paths(name: str, folder: Path) -> list[Path]:
    """A,B is two, unless a folder has that name."""
    if not name.strip():
        raise CarlaRLError("--dataset is empty. Give a folder that `carla-rl collect` made.")
    parts = [name] if (folder / expand_path(name)).exists() else name.split(",")
    return [(folder / expand_path(part.strip())).resolve() for part in parts if part.strip()]


def _located_teacher(name: str, folder: Path) -> str:
    if name.lower() in RESERVED_NAMES:
        return name.lower()
    path = folder / expand_path(name)
    file = path.with_name(path.name.rpartition(":")[0] or path.name) if is_reference(name) else Path(f"{path}.zip")
    return str(path.resolve()) if path.exists() or file.is_file() else name
