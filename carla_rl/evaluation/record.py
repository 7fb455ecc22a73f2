"""evaluation.json: who was scored in a folder of `evaluate --out`, and on which episodes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.env.obs import LATER_TABLES
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format

FORMAT = 1
RECORD = "evaluation.json"
SCORES = "scores.json"
SCORES_FORMAT = 1  # also of episodes.csv

_NO_RULES = {
    *("name", "version", "towns", "carla_town", "drive.routes_file", "drive.route_ids", "drive.leaderboard", "id"),
    *("obs", "view", "camera", "extra_observations", "raw_steer", "actions"),
    *LATER_TABLES,
    *("plugins", "budget_multiplier", "chase"),
}
"""Settings that have their own key in the record, that belong to the policy, or that change no episode."""


def rules_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, the settings of a config's `task` or `env` that decide how an episode goes and is scored."""

    def flat(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in values.items():
            key = prefix + name
            if key not in _NO_RULES:
                found |= flat(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        return found

    group = "env" if config.get("env") else "task"
    return {f"{group}.{key}": value for key, value in flat(config[group], "").items()}


def read_evaluation(folder: Path) -> dict[str, Any] | None:
    """The folder's record with its `scores`, or None if it has no scores.

    Release 0.1.0 wrote no record, so its folders have only the keys that the scores have too.
    """
    scores = _read(folder / SCORES, SCORES_FORMAT)
    if scores is None:
        return None
    known = {key: scores.get(key) for key in ("task", "task_version", "simulator", "leaderboard")}
    return known | (read_record(folder / RECORD) or {}) | {"scores": scores}


def read_record(path: Path) -> dict[str, Any] | None:
    return _read(path, FORMAT)


def _read(path: Path, supported: int) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        values = dict(json.loads(path.read_bytes()))
        version = values.pop("format")
    except (ValueError, KeyError, TypeError):
        raise CarlaRLError(f"{path} is damaged. Run `evaluate` again.") from None
    check_format(version, supported, str(path))
    return values
