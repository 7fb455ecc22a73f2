"""The two settings that can name the user's code, `algo` and `agent.network.encoder`, in each layer of a config.

A config accepts such a name only as a `Reference`, and these functions make them. Code that the user names in a flag is
trusted. Code that a file names is not, unless a flag replaces it.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carla_rl.agents.algorithms import registered_name_of
from carla_rl.errors import CarlaRLError
from carla_rl.runs.code_copy import read_copy
from carla_rl.settings import merge
from carla_rl.training.config.schema import Config
from carla_rl.user_code import Reference, is_reference, reference_to

Values = dict[str, Any]

KEYS = {"algo": ("algo",), "encoder": ("agent", "network", "encoder")}


def from_flags(values: Values) -> Values:
    """With references in place of the classes and names that the user gave."""
    for role in KEYS:
        value = _get(values, role)
        if isinstance(value, type) or is_reference(value):
            values = _set(values, role, _reference(role, value, Path()))
        elif callable(value):
            raise CarlaRLError(f"{'.'.join(KEYS[role])} takes a class or FILE.py:NAME; got a {type(value).__name__}.")
    return values


def from_file(values: Values, file: Path, overrides: Values, trusted: bool, source: object = None) -> Values:
    """The same for a task or config file. A run's config.toml means the run's copy, and a path begins at the file."""
    for role in KEYS:
        value = _get(values, role)
        if not is_reference(value):
            continue
        replacement = _get(overrides, role)
        is_same_class = isinstance(replacement, Reference) and replacement.name == Reference(value).name
        # Another algorithm does not make this one needless: its settings have to be told from misspelt ones.
        if is_same_class or (role == "encoder" and replacement is not None):
            values = _set(values, role, replacement)
            continue
        _check_trust(value, source or file, trusted)
        copy = read_copy(file.parent, role)
        values = _set(values, role, copy if copy == value else _reference(role, value, file.parent))
    return values


def from_policy(values: Values, later: Values, trusted: bool, source: str) -> Values:
    """The settings of an initial policy, without the code that `later` layers replace."""
    for role in KEYS:
        value = _get(values, role)
        replacement = _get(later, role)
        if is_reference(value) and replacement is None:
            _check_trust(value, source, trusted)
        elif is_reference(value):
            values = _set(values, role, replacement)
    return values


def with_folders(config: Config) -> Config:
    """For a config that is printed, and has no copy of the code beside it."""
    network = config.agent.network
    if isinstance(network.encoder, Reference):
        network = network.model_copy(update={"encoder": network.encoder.with_folder})
    algo = config.algo.with_folder if isinstance(config.algo, Reference) else config.algo
    return config.model_copy(update={"algo": algo, "agent": config.agent.model_copy(update={"network": network})})


def _reference(role: str, value: str | type, folder: Path) -> str:
    """One of our own algorithms, given as a class, is no code of the user's."""
    registered = registered_name_of(value) if role == "algo" and isinstance(value, type) else None
    return registered or reference_to(value, folder)


def _check_trust(reference: str, source: object, trusted: bool) -> None:
    if not trusted:
        raise CarlaRLError(f"{source} would run the code {reference}. To allow that, add --trust-code.")


def _get(values: Any, role: str) -> Any:
    for key in KEYS[role]:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _set(values: Values, role: str, value: Any) -> Values:
    for key in reversed(KEYS[role]):
        value = {key: value}
    return merge(values, value)
