"""Turns the keywords of `Trainer` into the flags and assignments of `train`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from carla_rl import cli
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import expand_path
from carla_rl.settings import nested
from carla_rl.training.config.flags import add_train_flags
from carla_rl.training.config.overrides import Assignment, Values
from carla_rl.training.config.schema import Config

TEXT_FLAGS = {
    "task": "a task's name or file",
    "env": 'a Gymnasium id, such as "Pendulum-v1" or "my_module:MyEnv-v0"',
    "routes": "a file or folder",
    "route_ids": 'a list of ids, or text such as "0,3-5"',
    "config": "a TOML file; give a dict as settings=",
    "out": "a folder",
    "resume": "a run, or its folder",
}
"""What they take. The others are settings, and are checked as such."""

SYNONYMS = {"quiet": "verbose", "total_timesteps": "steps", "tensorboard_log": "out", "algorithm": "algo"}


def as_flags(keywords: Mapping[str, Any], settings: Mapping[str, Any] | None) -> tuple[Values, list[Assignment]]:
    """Every flag by name, and what --set would give. A keyword that is None counts as not given."""
    parser = cli.Parser("Trainer")
    add_train_flags(parser)
    defaults = vars(parser.parse_args([]))
    for name in keywords:
        if name not in defaults:
            raise CarlaRLError(_explain_unknown(name, [*defaults, "settings", "verbose"]))
    flags = defaults | {name: _plain(value) for name, value in keywords.items() if value is not None}
    flags["route_ids"] = _joined(flags["route_ids"])
    _check_types(flags, defaults)
    for name in ("out", "resume"):
        if flags[name]:
            flags[name] = str(expand_path(flags[name]).absolute())  # the caller may change folder before `train`

    given = flags["set"] if isinstance(flags["set"], list) else [flags["set"]]
    assignments: list[Assignment] = [each if isinstance(each, str) else nested(each) for each in given]
    if settings is not None:
        assignments.append(nested(_plain(settings)))
    return flags, assignments


def _explain_unknown(name: str, valid: list[str]) -> str:
    if name == "callbacks":
        return "callbacks are given to `train`, as in Trainer(...).train(callbacks=[...])."
    if name in SYNONYMS:
        return f"unknown keyword '{name}'. Did you mean '{SYNONYMS[name]}'?"
    for key, _ in Config.describe():
        if name in (key, key.rpartition(".")[2]) and f"{name}s" not in valid and name[:-1] not in valid:
            return f"unknown keyword '{name}'. It is a setting: write settings={{\"{key}\": ...}}."
    return unknown("keyword", name, valid)


def _check_types(flags: Values, defaults: Values) -> None:
    for name, value in flags.items():
        if name in TEXT_FLAGS and not (value is None or (isinstance(value, str) and value)):
            raise CarlaRLError(f"{name} takes {TEXT_FLAGS[name]}; got {value!r}.")
        if defaults[name] is False and not isinstance(value, bool):
            raise CarlaRLError(f"{name} takes True or False; got {value!r}.")
    if flags["task"] and flags["env"]:
        raise CarlaRLError("task and env both say what to learn. Leave out one of them.")


def _joined(route_ids: Any) -> Any:
    if isinstance(route_ids, list):
        return ",".join(map(str, route_ids))
    return str(route_ids) if type(route_ids) is int else route_ids


def _plain(value: Any) -> Any:
    """As TOML would give it. Classes stay as they are."""
    if isinstance(value, type):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].device):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, (list, tuple, range)):
        return [_plain(item) for item in value]
    return value
