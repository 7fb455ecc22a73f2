"""Who drives, what it sees, and what is recorded."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Collection
from typing import Any, NamedTuple

from carla_rl.env.config.task import TaskConfig, policy_io_settings
from carla_rl.env.obs import OBSERVATIONS
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.drivers import DriverChoice, EnvRequest, choose_driver
from carla_rl.evaluation.foreign import choice, loading
from carla_rl.evaluation.foreign.base import ForeignPolicy
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec, env_spec_from
from carla_rl.settings import merge


class Choice(NamedTuple):
    driver: DriverChoice  # its `env_spec` has the observations and actions that it needs
    recorded: EnvSpec  # the same environment, with those that are stored
    foreign: ForeignPolicy | None


def choose(source: str, request: EnvRequest, policy_obs: str | None, vec_normalize: str | None) -> Choice:
    """The request says what is recorded. A policy that knows or shows what it takes is given that instead."""
    load = functools.partial(loading.load, source, request.trust_code, vec_normalize)
    policy = load()
    foreign = policy if isinstance(policy, ForeignPolicy) else None
    if foreign is None:
        driver = choose_driver(policy, _without(request, _io_keys()), seed=0)
    elif foreign.notes:
        driver = choice.choose(foreign, _without(request, _io_keys()), load)
    elif policy_obs is not None:
        driver = choice.choose(foreign, _with_obs(request, policy_obs), load)
    else:
        driver = choice.choose(foreign, request if foreign.shapes is None else _without(request, ["obs"]), load)

    values = driver.env_spec.as_config()
    if "task" not in values:
        if "task" in request.changes or policy_obs is not None:
            raise CarlaRLError("--obs, --policy-obs, --actions and task.* settings are for tasks. Leave them out.")
        return Choice(driver, driver.env_spec, foreign)
    if policy_obs is not None and (foreign is None or foreign.notes):
        raise CarlaRLError(f"{source} knows what it observes. Leave out --policy-obs; --obs says what is recorded.")
    asked = {key: value for key, value in request.changes.get("task", {}).items() if key in _io_keys()}
    recorded = env_spec_from(merge(values, {"task": asked}))
    if driver.about["kind"] == "scripted":
        driver = driver._replace(env_spec=recorded)
    return Choice(driver, recorded, foreign)


def task_for_server(driver: TaskEnvSpec, recorded: TaskEnvSpec) -> TaskConfig:
    """The task whose sensors serve both the driver and the recording."""
    seen = policy_io_settings(driver.task.as_dict())
    stored = policy_io_settings(recorded.task.as_dict())
    tables = {}
    for builder in driver.task.observation_builders:
        table = builder.settings_table
        if table is None or getattr(driver.task, table) not in driver.task.sensors().values():
            continue
        if stored.get(table, seen[table]) != seen[table]:
            raise CarlaRLError(
                f"on a server, the policy and the recording share a sensor, so task.{table} must be the policy's own. "
                "Leave out those settings, or use --sim builtin."
            )
        tables[table] = seen[table]
    names = [*driver.task.obs_names, *recorded.task.obs_names]
    return TaskConfig.parse({**recorded.task.as_dict(), **tables, "obs": names})


def _io_keys() -> set[str]:
    """The settings of a task in which the recording may differ from the driver."""
    tables = {pkgutil.resolve_name(builder).settings_table for builder in OBSERVATIONS.values()}
    return {"obs", "extra_observations", "actions", *(tables - {None})}


def _without(request: EnvRequest, keys: Collection[str]) -> EnvRequest:
    changes: dict[str, Any] = dict(request.changes)
    task = {key: value for key, value in changes.pop("task", {}).items() if key not in keys}
    return request._replace(changes={**changes, "task": task} if task else changes)


def _with_obs(request: EnvRequest, obs: str) -> EnvRequest:
    return request._replace(changes=merge(request.changes, {"task": {"obs": obs}}))
