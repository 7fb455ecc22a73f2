"""Reads --seeds and --vary."""

from __future__ import annotations

import argparse
import itertools
import json
import re
from collections.abc import Sequence

from carla_rl.errors import CarlaRLError
from carla_rl.experiments.differences import flatten
from carla_rl.former_names import with_current_names
from carla_rl.settings import parse_assignment

MAX_RUNS = 10_000
MAX_SEED = 2**63 - 1

Changes = dict[str, str]
"""One value of each --vary, by its key."""

_NOT_VARIED = {
    "seed": "Give --seeds",
    "seeds": "Give --seeds",
    "name": "Runs are named by what varies, and `compare --rename` changes that",
    "set": "Give the setting's own key, as in --vary agent.gamma=0.9,0.99",
    **dict.fromkeys(("servers", "gpus"), "The sweep shares them out among its runs"),
    **dict.fromkeys(("out", "resume", "ray", "print_config", "trust_code", "jobs"), "It holds for the whole sweep"),
}
_CLOSING = {"[": "]", "{": "}"}


def parse_seeds(text: str) -> list[int]:
    """An argparse type for 0,1,2 or 0-4."""
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        first = int(match[1]) if match else 1
        last = int(match[2] or first) if match else 0
        if not first <= last <= MAX_SEED:
            raise argparse.ArgumentTypeError(f"must be whole numbers or ranges, such as 0,1,2 or 0-4, not '{text}'")
        if len(seeds) + last - first >= MAX_RUNS:
            raise argparse.ArgumentTypeError(f"'{text}' is more than {MAX_RUNS:,} seeds")
        seeds += range(first, last + 1)
    if len(set(seeds)) < len(seeds):
        raise argparse.ArgumentTypeError(f"'{text}' repeats a seed")
    return seeds


def combinations(texts: Sequence[str], num_seeds: int) -> list[Changes]:
    """The product of the values of --vary. The first key changes slowest."""
    axes: dict[str, list[str]] = {}
    count = num_seeds
    for text in texts:
        key, values = _parse_axis(text)
        if key in axes:
            raise CarlaRLError(f"--vary {key} is given twice. Put all its values in one, as {key}=A,B.")
        axes[key] = values
        count *= len(values)
    if count > MAX_RUNS:
        raise CarlaRLError(f"that would be {count:,} runs, and a sweep takes {MAX_RUNS:,}. Give fewer values or seeds.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def current_key(key: str) -> str:
    """A flag's name as argparse keeps it, or a setting's key under its present name."""
    key = key.strip().removeprefix("--")
    if "." not in key:
        return key.replace("-", "_")
    return next(iter(flatten(with_current_names(parse_assignment(f"{key}=0")))))


def _parse_axis(text: str) -> tuple[str, list[str]]:
    key, equals, raw = text.partition("=")
    if not equals or not key.strip() or not raw.strip():
        raise CarlaRLError(f"--vary takes KEY=A,B, such as --vary agent.gamma=0.9,0.99; got '{text}'.")
    key = current_key(key)
    if key in _NOT_VARIED:
        raise CarlaRLError(f"--vary cannot change {key}. {_NOT_VARIED[key]}.")
    values = split_values(raw)
    if len(set(values)) < len(values):
        raise CarlaRLError(f"--vary {text} repeats a value. Give each once.")
    return key, values


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets, braces and quotes."""
    values = [""]
    awaited: list[str] = []
    for token in re.findall(r"""(?<!\w)"(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|.""", text, re.S):
        if token == "," and not awaited:
            values.append("")
            continue
        if token in _CLOSING:
            awaited.append(_CLOSING[token])
        elif awaited and token == awaited[-1]:
            awaited.pop()
        values[-1] += token
    if awaited:
        raise CarlaRLError(
            f"a '{awaited[-1]}' is missing in '{text}'. Write lists as in --vary 'town=[Ring,Grid],City'."
        )
    return [value.strip() for value in values]


def as_flag_value(value: str) -> str:
    """A flag takes a list as A,B, and text without quotes."""
    if value.startswith("[") and value.endswith("]"):
        return ",".join(map(as_flag_value, split_values(value[1:-1])))
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value


def as_assignment(key: str, value: str) -> str:
    """For --set, whose lists are TOML. Here their words need no quotes."""
    assignment = f"{key}={value}"
    is_unparsed = value in flatten(parse_assignment(assignment)).values()
    if is_unparsed and value.startswith("[") and value.endswith("]"):
        return f"{key}={json.dumps([as_flag_value(item) for item in split_values(value[1:-1])], ensure_ascii=False)}"
    return assignment


def describe(changes: Changes) -> str:
    return ", ".join(f"{key}={value or 'default'}" for key, value in changes.items())
