"""Builds a config from its layers: the task file, then a config file or a resumed run, then flags, then --set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.agents.algorithms import algorithm_class
from carla_rl.agents.config import AgentConfig, settings_for
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.env.config.files import (
    path_beside,
    read_task,
    resolve_task_changes,
    task_file,
    with_paths_from,
    with_vehicle_read,
)
from carla_rl.env.config.task import policy_io_settings
from carla_rl.env.registration import shipped_tasks
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path
from carla_rl.runs.env_spec import env_spec_from, named_env
from carla_rl.runs.folder import RunFolder
from carla_rl.runs.policy_files import find_policy, policy_notes
from carla_rl.runs.trust_code import check_trust, modules_named_in
from carla_rl.settings import merge, parse_assignment, read_toml
from carla_rl.training.config.schema import OFF_POLICY_KEYS, Config

Values = dict[str, Any]
"""One layer of settings, as nested dictionaries."""

TOP_LEVEL_FLAGS = (
    "algo",
    "seed",
    "steps",
    "minutes",
    "sim",
    "servers",
    "actors",
    "learners",
    "ray",
    "device",
    "gpus",
    "serial",
    "init_from",
)
"""The flags that set the key of the same name."""

# Other environments have longer horizons than lane keeping, observations of any scale, and no batched step.
GYM_ENV_VALUES: Values = {
    "agent": {"gamma": 0.99, "tau": 0.02, "observation": {"normalise": True}},
    "collect": {"num_envs": 4},
}


def new_config(flags: Mapping[str, Any], assignments: Sequence[str]) -> Config:
    """The config of a new run. `assignments` are the values of --set."""
    stored: Values = {}
    task_source = None
    if flags.get("config"):
        stored, task_source = _read_config(expand_path(flags["config"]))
    named = named_env(flags)
    overrides = _overrides(flags, assignments)
    init_from = merge(stored, overrides).get("init_from")
    initial_policy = policy_notes(str(init_from)) if init_from else {}

    # The environment comes from the flags, else from the config file, else from the initial policy.
    if "task" in named:
        task_source = flags.get("task") or flags["env"]
        task_changes = _task_changes(stored.get("task", {}))
        check_trust({"task": task_changes}, flags.get("config"), flags["trust_code"])
        stored = _without(stored, ["env"])
        stored["task"] = merge(named["task"], task_changes)
    elif named:
        stored = merge(_without(stored, ["task"]), named)
    elif "name" in stored.get("task", {}) or "id" in stored.get("env", {}):
        check_trust(stored, flags["config"], flags["trust_code"])
    elif init_from:
        stored = merge(env_spec_from(initial_policy, str(init_from)).as_config(), stored)
        check_trust(stored, init_from, flags["trust_code"])
        task_name = stored.get("task", {}).get("name")
        task_source = task_name if task_name in shipped_tasks() else None
    else:
        reason = f"{flags['config']} names no task, so " if flags.get("config") else ""
        raise CarlaRLError(f"{reason}say what to learn, as in --task Straight. See `carla-rl train --help`.")
    if init_from:
        stored = merge(_inherited_values(initial_policy, "task" in stored), stored)

    algo = _parse(stored, overrides, partial=True).algo
    if stored.get("algo", algo) != algo:
        stored = _switch_algorithm(stored, algo)
    defaults = _default_values(algo, "env" in stored, task_source, bool(init_from))
    config = _parse(merge(defaults, stored), overrides)
    if not init_from:
        return config
    _check_initial_policy(config, initial_policy)
    return config.model_copy(update={"init_from": str(find_policy(config.init_from).resolve())})


def resumed_config(folder: RunFolder, flags: Mapping[str, Any], assignments: Sequence[str]) -> Config:
    """The run's own config, with changes. A budget that is given replaces both of the old ones."""
    stored, _ = _read_config(folder.config)
    named = named_env(flags)
    if named:
        requested_name = env_spec_from(named).name
        stored_name = env_spec_from(stored).name
        if requested_name != stored_name:
            raise CarlaRLError(f"{folder.path} learns {stored_name}, not {requested_name}. Leave out --task and --env.")
    trusted = flags["trust_code"] or modules_named_in(named) == modules_named_in(stored)
    check_trust(stored, folder.path, trusted)
    if flags.get("steps") or flags.get("minutes"):
        stored = _without(stored, ["steps", "minutes"])
    return _parse(stored, _overrides(flags, assignments))


def _default_values(algo: str, is_gym_env: bool, task_source: str | None, fine_tuning: bool) -> Values:
    """The bottom layer: the defaults that come with the environment, and with --init-from."""
    defaults: Values = {}
    if is_gym_env:
        defaults = GYM_ENV_VALUES
    elif task_source is not None:
        defaults = _agent_table(task_file(task_source))
    if fine_tuning:
        warmup = algorithm_class(algo).FINE_TUNING_WARMUP_UPDATES
        defaults = merge(defaults, {"agent": {"critic_warmup_updates": warmup}})
    return {**defaults, "agent": settings_for(algo, defaults.get("agent", {}))}


def _agent_table(task_path: Path) -> Values:
    """A task file's [agent] table, checked."""
    table = read_toml(task_path, "task file").get("agent", {})
    values = Config.with_current_names({"agent": table}, str(task_path))
    Config.parse(values, str(task_path), partial=True)
    return values


def _switch_algorithm(stored: Values, algo: str) -> Values:
    """Drops the stored settings that do not carry over to `algo`."""
    switched = {**stored, "agent": settings_for(algo, stored.get("agent", {}))}
    was_on_policy = algorithm_class(stored["algo"].lower()).ON_POLICY
    if was_on_policy != algorithm_class(algo).ON_POLICY:
        switched["collect"] = _without(stored.get("collect", {}), OFF_POLICY_KEYS)
    return switched


def _inherited_values(policy: Mapping[str, Any], has_task: bool) -> Values:
    """The settings that a run takes from the policy that it starts from."""
    agent = AgentConfig.with_current_names({"network": policy["network"], "observation": policy["observation"]})
    values = {"algo": policy["algo"], "agent": agent}
    if has_task:
        values["task"] = policy_io_settings(policy.get("task", {}))
    return values


def _check_initial_policy(config: Config, policy: Mapping[str, Any]) -> None:
    run_spec = PolicySpec.of(config.algo, env_spec_from(config.as_dict()).space_spec(), config.agent)
    policy_spec = PolicySpec.from_notes(policy)

    def mismatch(what: str, of_policy: object, of_run: object) -> CarlaRLError:
        return CarlaRLError(
            f"the policy {config.init_from} does not fit this run in its {what}: it has {of_policy}, and the run "
            f"{of_run}. Leave out the setting that differs, or --init-from."
        )

    if policy_spec.space_spec != run_spec.space_spec:
        raise mismatch("observation and actions", policy_spec.space_spec, run_spec.space_spec)
    if policy_spec.network != run_spec.network:
        raise mismatch("agent.network", policy_spec.network, run_spec.network)
    if policy_spec.observation != run_spec.observation:
        raise mismatch("agent.observation", policy_spec.observation, run_spec.observation)
    if policy_spec.deterministic != run_spec.deterministic:
        raise mismatch("kind of actor", policy_spec.algo, run_spec.algo)


def _task_changes(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """A [task] table with a name is a whole task, which --task replaces. One without holds changes to any task."""
    return {} if "name" in task else resolve_task_changes(task)


def _read_config(path: Path) -> tuple[Values, str | None]:
    """A config file's values, and the task that it names, if it does not spell one out."""
    values = Config.with_current_names(read_toml(path, "config file"), str(path))
    task_source = None
    if isinstance(values.get("task"), str):
        task_source = path_beside(path, values["task"])
        values["task"] = read_task(task_source)
    if isinstance(values.get("env"), str):
        values["env"] = {"id": values["env"]}
    if isinstance(values.get("task"), dict):
        values["task"] = with_vehicle_read(path.parent, values["task"])
    Config.parse(values, str(path), partial=True)  # rules between settings are checked once the flags are applied
    if "task" in values:
        values["task"] = with_paths_from(path, values["task"])
    return values, task_source


def _overrides(flags: Mapping[str, Any], assignments: Sequence[str]) -> Values:
    """The top layer: flags, then --set."""
    values = {name: flags[name] for name in TOP_LEVEL_FLAGS if flags.get(name) is not None}
    if flags.get("obs"):
        values["task"] = {"obs": flags["obs"]}
    if flags.get("town") is not None:
        values = merge(values, {"task": {"towns": flags["town"]}})
    for assignment in assignments:
        values = merge(values, Config.with_current_names(parse_assignment(assignment)))
    if isinstance(values.get("task"), dict):
        values["task"] = resolve_task_changes(values["task"])
    return values


def _parse(stored: Values, overrides: Values, partial: bool = False) -> Config:
    """Applies the overrides. Where a stored run was placed does not bind one that is told to run elsewhere."""
    changes_simulator = "sim" in overrides and overrides["sim"] != stored.get("sim")
    if "servers" in overrides or changes_simulator:
        if "sim" in stored:
            stored = _without(stored, ["actors"])
        stored = _without(stored, ["sim", "servers"])
    if "device" in overrides or "gpus" in overrides:
        stored = _without(stored, ["device", "gpus"])
    return Config.parse(merge(stored, overrides), partial=partial)


def _without(values: Mapping[str, Any], keys: Iterable[str]) -> Values:
    return {key: value for key, value in values.items() if key not in keys}
