"""Whether a data set fits the environment that a run learns."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from carla_rl.agents.spaces import SpaceSpec
from carla_rl.env.config.task import policy_io_settings, versioned_name
from carla_rl.errors import CarlaRLError
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import EnvSpec, env_spec_from

MAX_NAMED = 4  # differences that a message spells out
MAX_VALUE_LENGTH = 60  # characters

_PAY_SETTINGS = ("task.reward",)
_TIME_SETTINGS = ("task.ticks",)
_NO_RULES = ("task.name", "task.version", "task.chase", "task.budget_multiplier", "task.plugins")


def stored_env_spec(dataset: Dataset) -> EnvSpec | None:
    """The environment that it was recorded in, if it names one. Call `check_trust` before using it."""
    environment = dataset.index.environment
    return env_spec_from(environment, f"the data set {dataset.path}") if environment else None


def check_fits(dataset: Dataset, env_spec: EnvSpec, uses_rewards: bool = True) -> list[str]:
    """Raises, naming the difference, unless a run in that environment can learn from it. Returns any warnings.

    Observations and actions must mean the same. So must rewards, for a learner that `uses_rewards`. Other differences,
    such as the town or the traffic, are a warning.
    """
    if not dataset.steps:
        raise CarlaRLError(f"the data set {dataset.path} has no steps yet. Run its `collect` command again.")
    name = versioned_name(env_spec.name, env_spec.version)
    refusal = f"the data set {dataset.path} does not fit {name}"
    recorded_in = stored_env_spec(dataset)
    recorded = recorded_in.as_config() if recorded_in else {}
    wanted = env_spec.as_config()
    if recorded and recorded.keys() != wanted.keys():
        raise CarlaRLError(f"{refusal}: it was recorded in {dataset.env_name}. Train on that, or collect another.")

    if "task" in recorded:
        essential = differences(_io_settings(recorded), _io_settings(wanted))
        if "task.obs" in essential:  # each has tables of its own, so the rest would only confuse
            essential = {"task.obs": essential["task.obs"]}
        strict = (*_TIME_SETTINGS, *_PAY_SETTINGS) if uses_rewards else _TIME_SETTINGS
        essential |= {key: pair for key, pair in differences(recorded, wanted).items() if _is_under(key, strict)}
        if essential:
            raise CarlaRLError(
                f"{refusal}: {describe_differences(essential, 'the run')}. "
                "Train with its settings, or collect another with the run's."
            )
    mismatch = _space_mismatch(dataset.space_spec, env_spec.space_spec())
    if mismatch:
        raise CarlaRLError(f"{refusal}: {mismatch}. Train on the environment that it was recorded in.")

    warnings = []
    ignored = _NO_RULES if uses_rewards else (*_NO_RULES, *_PAY_SETTINGS)
    others = {key: pair for key, pair in differences(recorded, wanted).items() if not _is_under(key, ignored)}
    if recorded and others:
        described = describe_differences(others, "the run")
        warnings.append(f"the data set {dataset.path} was recorded in {dataset.env_name}: {described}.")
    if not dataset.index.complete:
        warnings.append(f"the data set {dataset.path} is unfinished, and has {dataset.steps:,} steps so far.")
    return warnings


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """By dotted key, the two values where they differ. One that is missing is None."""
    first = dict(_leaves(stored))
    second = dict(_leaves(wanted))
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}


def describe_differences(found: Mapping[str, tuple[Any, Any]], other: str) -> str:
    """Such as: it has task.obs=bev, and the run has task.obs=vector. `other` names the side of the second values."""
    keys = list(found)[:MAX_NAMED]
    stored, wanted = (", ".join(_assignment(key, found[key][side]) for key in keys) for side in (0, 1))
    more = f" ({len(found) - len(keys)} more differ)" if len(found) > len(keys) else ""
    return f"it has {stored}, and {other} has {wanted}{more}"


def _assignment(key: str, value: Any) -> str:
    if value is None:
        return f"no {key}"
    text = value if isinstance(value, str) and value else json.dumps(value)
    return f"{key}={text if len(text) <= MAX_VALUE_LENGTH else text[:MAX_VALUE_LENGTH] + '...'}"


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_under(key: str, tables: Collection[str]) -> bool:
    return any(key == table or key.startswith(f"{table}.") for table in tables)


def _io_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"task": policy_io_settings(config["task"])}


def _space_mismatch(stored: SpaceSpec, wanted: SpaceSpec) -> str:
    """How they differ, or nothing."""
    if stored.agents != wanted.agents:
        return f"its worlds have {stored.agents} learning cars, and the run's have {wanted.agents}"
    if _describe_actions(stored) != _describe_actions(wanted):
        return f"its actions are {_describe_actions(stored)}, and the run's are {_describe_actions(wanted)}"
    if {field.name: field.shape for field in stored.fields} != {field.name: field.shape for field in wanted.fields}:
        return f"it observes {stored}, and the run observes {wanted}"
    differing = sorted(field.name for field in set(stored.fields) - set(wanted.fields))
    return f"its '{differing[0]}' has another type than the run's" if differing else ""


def _describe_actions(space_spec: SpaceSpec) -> str:
    if space_spec.discrete:
        return f"{space_spec.choices} discrete ones from {space_spec.start}"
    return f"of shape {space_spec.action_shape} from {list(space_spec.low)} to {list(space_spec.high)}"
