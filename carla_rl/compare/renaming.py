"""Applies --rename."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from carla_rl.compare.groups import Group
from carla_rl.errors import CarlaRLError

FORMULA = re.compile(r"(\$[^$]+\$)")
_SEPARATOR = re.compile(r"(, | \(.*\)$)")  # between the parts of a name, or the path that may end it


def rename(groups: Sequence[Group], renamings: Sequence[str]) -> None:
    """A new name for a whole group goes before those for its parts."""
    targets = _targets([group.name for group in groups])
    new_names = {}
    for text in renamings:
        # Both names may hold equals signs, so the old one is the longest that the text begins with.
        old = max((name for name in targets if text.startswith(f"{name}=")), key=len, default=None)
        if old is None or not text[len(old) + 1 :].strip():
            choices = "; ".join(dict.fromkeys(targets.values()))
            raise CarlaRLError(f"--rename takes OLD=NEW, where OLD is one of: {choices}. Got '{text}'.")
        new_names[targets[old]] = text[len(old) + 1 :]
    count = len({group.name for group in groups})
    for group in groups:
        pieces = [group.name] if group.name in new_names else _SEPARATOR.split(group.name)
        group.former_name = group.name
        group.name = "".join(new_names.get(piece, piece) for piece in pieces)
        group.formulas = {formula for piece in pieces for formula in FORMULA.findall(new_names.get(piece, ""))}
    if len({group.name for group in groups}) < count:
        raise CarlaRLError("--rename would give two groups the same name. Give each its own.")


def _targets(names: Sequence[str]) -> dict[str, str]:
    """What each OLD stands for. It is a name, a part of one, or a value that only one part has."""
    parts = dict.fromkeys(part for name in names for part in _SEPARATOR.split(name)[::2] if part)
    targets = {each: each for each in (*parts, *names)}
    by_value = collections.defaultdict(list)
    for part in parts:
        by_value[part.partition("=")[2]].append(part)
    for value, own in by_value.items():
        if value and len(own) == 1:
            targets.setdefault(value, own[0])
    return targets
