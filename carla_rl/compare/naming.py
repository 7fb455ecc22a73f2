"""Names groups by the settings that tell them apart."""

from __future__ import annotations

import re
from collections.abc import Sequence

from carla_rl.experiments.differences import FlatSettings, differing_keys, format_value, value_of

LEADING_KEYS = ("task", "sim", "algo")
"""Each brings its own defaults for other settings."""

MAX_KEYS = 4  # in a name, unless it takes more to tell the groups apart

FOLLOWS = {"collect.warmup": "steps", "task.carla_town": "task.towns", "eval.every": "task.budget_multiplier"}
"""Settings whose default follows another."""

_FOLDERS = re.compile(r"(?<![^\[,])/(?:[^/,]+/)+")  # of an absolute path, by itself or in a list


def names_for(groups: Sequence[FlatSettings]) -> list[str]:
    keys = _naming_keys(groups) or ["algo"]
    short = [_name(settings, keys, with_folders=False) for settings in groups]
    full = [_name(settings, keys, with_folders=True) for settings in groups]
    return short if len(set(short)) == len(set(full)) else full


def _naming_keys(groups: Sequence[FlatSettings]) -> list[str]:
    """The leading keys that differ, and the others that differ among groups with the same leading ones."""
    leading = [key for key in LEADING_KEYS if key in differing_keys(groups)]
    others: dict[str, None] = {}
    for alike in _split(groups, leading):
        others |= dict.fromkeys(differing_keys(alike))
    candidates = sorted(others, key=lambda key: FOLLOWS.get(key, "") in others)
    has_room = len(leading) + sum(FOLLOWS.get(key, "") not in others for key in others) <= MAX_KEYS
    keys = leading
    for key in candidates:
        tells_apart = len(_split(groups, [*keys, key])) > len(_split(groups, keys))
        if tells_apart or (has_room and FOLLOWS.get(key, "") not in others):
            keys.append(key)
    return keys


def _split(groups: Sequence[FlatSettings], keys: Sequence[str]) -> list[list[FlatSettings]]:
    """Into those that agree in all the keys."""
    parts: dict[str, list[FlatSettings]] = {}
    for settings in groups:
        parts.setdefault(repr([value_of(settings, key) for key in keys]), []).append(settings)
    return list(parts.values())


def _name(settings: FlatSettings, keys: Sequence[str], with_folders: bool) -> str:
    parts = []
    for key in keys:
        if settings.get(key) not in (None, ""):
            value = format_value(settings[key])
            parts.append(f"{key}={value if with_folders else _FOLDERS.sub('', value)}")
    return ", ".join(parts) or f"{keys[0]}=default"
