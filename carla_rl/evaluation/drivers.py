"""Who is evaluated, and on what: a scripted driver or a stored policy, with the environment that it fits."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from carla_rl.env.config.files import read_task, resolve_task_changes, with_route_keywords
from carla_rl.env.config.task import policy_io_settings
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.scripted import SCRIPTED_DRIVERS
from carla_rl.evaluation.suites import DriverFactory
from carla_rl.files import expand_path
from carla_rl.runs.env_spec import GENERATED_ONLY, ROUTES_TASK, EnvSpec, TaskEnvSpec, env_spec_from
from carla_rl.runs.policy_files import read_policy
from carla_rl.runs.trust_code import check_trust
from carla_rl.settings import merge

if TYPE_CHECKING:
    from carla_rl.agents.policy.policy import Policy

RESERVED_NAMES = ("expert", "heedless", "random")
"""A run or file named like any other scripted driver comes before that driver, as it did in 0.1.0."""

NO_SOURCE = {"drive": {"routes_file": "", "route_ids": "", **GENERATED_ONLY}}
DOES_NOT_FIT = "the policy does not fit the task's observation or actions."
FIX = "Use the settings that it was trained with: it needs no --obs or --actions."


class EnvRequest(NamedTuple):
    """What the user said of the environment."""

    named: Mapping[str, Any]  # the `task` or `env` that was asked for, if any
    changes: Mapping[str, Any]  # laid over whichever is used
    routes: Mapping[str, Any] | None = None  # a `routes_file` and perhaps `route_ids`, which replace the task's own
    trust_code: bool = False

    def env_spec(self) -> EnvSpec:
        """For a driver that has no environment of its own."""
        values = self.named or {"task": read_task(ROUTES_TASK if self.routes else "Straight")}
        return _with_changes(_with_routes(values, self.routes), self.changes)


class DriverChoice(NamedTuple):
    env_spec: EnvSpec
    make_driver: DriverFactory
    caption: str  # for videos
    label: str  # begins the names of files
    digest: str | None  # tells it from other drivers, if anything can
    about: Mapping[str, Any]  # for evaluation.json: its `kind` and `label`, and perhaps its `algo` and `steps`
    other_split_towns: frozenset[str] = frozenset()  # where a policy was trained on routes that were split otherwise
    warnings: tuple[str, ...] = ()
    is_batched: bool = True  # whether it can drive several worlds at once
    can_be_pickled: bool = True  # of `make_driver`, for workers
    may_read_files: bool = False  # so it can change while `digest` does not


def choose_driver(source: str | Policy, request: EnvRequest, seed: int) -> DriverChoice:
    """`source` is a scripted driver's name, what `load_policy` takes, or what it returns."""
    if not isinstance(source, str):
        return _choose_policy(source, request)
    label = source.lower()
    if label not in RESERVED_NAMES and (label not in SCRIPTED_DRIVERS or expand_path(source).exists()):
        return _choose_policy(source, request)
    about = {"kind": "scripted", "label": label}
    if label == "random":
        make_random = functools.partial(_RandomDriver, seed)
        return DriverChoice(request.env_spec(), make_random, "Random actions", label, label, about)
    make_driver = functools.partial(_scripted_driver, label)
    return DriverChoice(request.env_spec(), make_driver, SCRIPTED_DRIVERS[label].caption, label, label, about)


def _choose_policy(source: str | Policy, request: EnvRequest) -> DriverChoice:
    from carla_rl.agents.policy.policy import decode_policy

    trust_code = request.trust_code
    if isinstance(source, str):
        name = source
        path, data = read_policy(name)
        policy = decode_policy(data, str(path), trust_code)
        digest = hashlib.sha256(data).hexdigest()
        label = expand_path(name).resolve().name.removesuffix(".safetensors")
    else:
        name = "the policy"
        policy = copy.copy(source)
        policy._history = None  # the caller's own stays as it is
        digest = None
        label = policy._notes["algo"]

    env_spec, warnings = stored_env(policy._notes, name, request)
    space_spec = policy._policy_spec.space_spec
    if env_spec.space_spec() != space_spec:
        raise CarlaRLError(
            f"{DOES_NOT_FIT} It takes {space_spec}; {env_spec.name} gives {env_spec.space_spec()}. {FIX}"
        )
    return DriverChoice(
        env_spec,
        functools.partial(_same_everywhere, policy),
        caption=f"Policy, {policy.steps:,} steps",
        label="test",
        digest=digest,
        about={"kind": "carla_rl", "label": label, "algo": policy._notes["algo"], "steps": policy.steps},
        other_split_towns=other_split_towns(policy._notes, env_spec),
        warnings=tuple(warnings),
    )


def stored_env(notes: Mapping[str, Any], name: str, request: EnvRequest) -> tuple[EnvSpec, list[str]]:
    """The environment for a policy whose notes say what it was trained on, and any warnings."""
    named, changes, routes, trust_code = request
    trained_on = env_spec_from(notes, name).as_config()
    if routes and not named and "drive" not in trained_on.get("task", {}):
        named = {"task": read_task(ROUTES_TASK)}
    values = _with_routes(_env_for_policy(trained_on, named, name, trust_code), routes)
    warnings = []
    own_file = _routes_file(trained_on)
    if own_file and own_file == _routes_file(merge(values, changes)):
        if routes:
            warnings.append(f"the policy was trained on {own_file}, so it may have driven these routes in training.")
        elif not Path(own_file).exists():
            values = merge(values, {"task": {**NO_SOURCE, "towns": read_task(ROUTES_TASK)["towns"]}})
            warnings.append(
                f"the policy was trained on {own_file}, which is not on this machine, so it drives generated routes. "
                "For those of a file, give --routes."
            )
    env_spec = _with_changes(values, changes)

    needed = policy_io_settings(trained_on.get("task", {}))
    given = policy_io_settings(env_spec.as_config().get("task", {}))
    if given != needed:
        differing = [key for key in needed | given if needed.get(key) != given.get(key)]
        has = ", ".join(f"task.{key}={needed[key]}" for key in differing if key in needed)
        raise CarlaRLError(f"{DOES_NOT_FIT} It was trained with {has or '--env ' + trained_on['env']['id']}. {FIX}")
    return env_spec, warnings


def _scripted_driver(name: str, env: Any) -> Any:
    return SCRIPTED_DRIVERS[name].make(env)


def _same_everywhere(driver: Any, env: Any) -> Any:
    return driver


def _routes_file(values: Mapping[str, Any]) -> str:
    return values.get("task", {}).get("drive", {}).get("routes_file", "")


def _with_routes(values: Mapping[str, Any], routes: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not routes:
        return values
    if "task" not in values:
        raise CarlaRLError("--routes needs a driving task. Leave out --env.")
    routes = {**routes, "route_ids": routes.get("route_ids") or ""}  # the task's own ids are of another file
    changes = resolve_task_changes(with_route_keywords(routes, values["task"]))
    return merge(values, {"task": NO_SOURCE}, {"task": changes})


def other_split_towns(notes: Mapping[str, Any], tested_on: EnvSpec) -> frozenset[str]:
    """The towns of a policy's training, in lower case, unless both tasks hold out the same routes."""
    trained_on = env_spec_from(notes)
    if not (isinstance(trained_on, TaskEnvSpec) and isinstance(tested_on, TaskEnvSpec)):
        return frozenset()
    if trained_on.task.route_settings == tested_on.task.route_settings:
        return frozenset()
    towns = [Path(town).stem for town in trained_on.task.towns]
    towns += notes.get("validation", {}).get("town", "").split(",")  # a server may have loaded the `carla_town`
    return frozenset(town.lower() for town in towns)


class _RandomDriver:
    def __init__(self, seed: int, env: Any) -> None:
        self._space = env.action_space
        self._space.seed(seed)
        self._generators: dict[int, np.random.Generator] = {}  # by world

    def seed_world(self, world: int, seed: int) -> None:
        """From now on, that world's actions do not depend on the others."""
        self._generators[world] = np.random.default_rng([seed, 1])  # the episode has the seed's own stream

    def __call__(self, observation: Any) -> Any:
        actions = self._space.sample()
        for world, generator in self._generators.items():
            if isinstance(self._space, spaces.MultiDiscrete):
                actions[world] = generator.integers(self._space.nvec[world])
            else:
                actions[world] = generator.uniform(self._space.low[world], self._space.high[world])
        return actions


def _env_for_policy(
    trained_on: Mapping[str, Any], named: Mapping[str, Any], source: str, trust_code: bool
) -> Mapping[str, Any]:
    """The policy's own environment, or the named one. A named task takes on the policy's observation."""
    if not named:
        check_trust(trained_on, source, trust_code)
        return trained_on
    if "env" in named:
        is_same = named["env"]["id"] == trained_on.get("env", {}).get("id")
        return trained_on if is_same else named

    task = dict(named["task"])
    needed = policy_io_settings(trained_on.get("task", {}))
    if needed.get("extra_observations") and "extra_observations" not in task:
        check_trust(trained_on, source, trust_code)
        task["plugins"] = [*trained_on["task"]["plugins"], *task.get("plugins", ())]
    return {"task": merge(task, needed)}


def _with_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> EnvSpec:
    misplaced = changes.keys() - values.keys()
    if misplaced:
        raise CarlaRLError(f"{min(misplaced)}.* settings, and flags that stand for them, do not apply here.")
    return env_spec_from(merge(values, changes))
