"""Who is evaluated, and on what: a scripted driver or a stored policy, with the environment that it fits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from carla_rl.env.config.files import read_task
from carla_rl.env.config.task import policy_io_settings
from carla_rl.env.expert import Expert, TrafficBlindExpert
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.suites import DriverFactory
from carla_rl.runs.env_spec import EnvSpec, env_spec_from
from carla_rl.runs.trust_code import check_trust
from carla_rl.settings import merge

SCRIPTED_CAPTIONS = {"expert": "Scripted expert", "heedless": "Heedless of traffic", "random": "Random actions"}


class DriverChoice(NamedTuple):
    env_spec: EnvSpec
    make_driver: DriverFactory
    caption: str  # for videos
    label: str  # begins the names of files


def choose_driver(
    name: str, named: Mapping[str, Any], changes: Mapping[str, Any], seed: int, trust_code: bool
) -> DriverChoice:
    """`named` holds the `task` or `env` that was asked for, if any. `changes` are laid over whichever is used."""
    if name.lower() in SCRIPTED_CAPTIONS:
        name = name.lower()
        env_spec = _with_changes(named or {"task": read_task("Straight")}, changes)
        return DriverChoice(env_spec, _scripted_driver(name, seed), SCRIPTED_CAPTIONS[name], name)

    import torch

    from carla_rl.runs.policy_loading import load_policy

    torch.set_num_threads(1)  # more would spin on the cores that the servers need
    policy = load_policy(name)
    trained_on = env_spec_from(policy._notes, name).as_config()
    env_spec = _with_changes(_env_for_policy(trained_on, named, name, trust_code), changes)

    needed = policy_io_settings(trained_on.get("task", {}))
    given = policy_io_settings(env_spec.as_config().get("task", {}))
    space_spec = policy._policy_spec.space_spec
    if env_spec.space_spec() != space_spec or given != needed:
        takes = f"{space_spec}, with {needed}" if needed else space_spec
        raise CarlaRLError(
            f"the policy does not fit the task's observation or actions. It takes {takes}; {env_spec.name} gives "
            f"{env_spec.space_spec()}. Use the settings that it was trained with."
        )
    return DriverChoice(env_spec, lambda env: policy, f"Policy, {policy.steps:,} steps", "test")


def _scripted_driver(name: str, seed: int) -> DriverFactory:
    def random_driver(env: Any) -> Any:
        env.action_space.seed(seed)
        return lambda observation: env.action_space.sample()

    factories: dict[str, DriverFactory] = {"expert": Expert, "heedless": TrafficBlindExpert, "random": random_driver}
    return factories[name]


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
