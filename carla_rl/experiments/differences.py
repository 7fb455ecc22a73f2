"""Finds the settings in which runs differ."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

FlatSettings = Mapping[str, Any]
"""Values by dotted key."""

PLACEMENT_KEYS = ("servers", "actors", "learners", "ray", "device", "gpus", "serial", "timeouts", "faults")
"""Settings and groups that say where a run is carried out."""

OUTPUT_KEYS = ("checkpoint", "logger", "eval.videos", "eval.final_videos", "eval.bias_episodes")
"""Those that say what it writes."""


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def is_among(key: str, keys_and_groups: Collection[str]) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in keys_and_groups)


def experimental(settings: FlatSettings, varied: Collection[str] = ()) -> dict[str, Any]:
    """Without the seed, and without the settings of placement and output that are not being `varied`."""
    left_out = ("seed", *PLACEMENT_KEYS, *OUTPUT_KEYS)
    return {key: value for key, value in settings.items() if is_among(key, varied) or not is_among(key, left_out)}


def value_of(settings: FlatSettings, key: str) -> Any:
    """A key that is absent has its default: it is not set, or it is newer than the run."""
    return settings[key] if key in settings else _defaults().get(key)


def differing_keys(all_settings: Sequence[FlatSettings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if any(value_of(each, key) != value_of(all_settings[0], key) for each in all_settings)]


def format_value(value: Any) -> str:
    """As it would be typed after --vary."""
    if value is None:
        return "not set"
    if isinstance(value, list):
        items = ",".join(map(format_value, value))
        return items if len(value) == 1 else f"[{items}]"
    if isinstance(value, str):
        return value or '""'
    return json.dumps(value)


@functools.cache
def _defaults() -> dict[str, Any]:
    from carla_rl.training.config.schema import Config  # describing it loads every algorithm, and so torch

    fields = {key: field for key, field in Config.describe() if not field.is_required()}
    return {key: to_jsonable_python(field.default) for key, field in fields.items() if field.default_factory is None}
