"""Builds a config from its layers: the task file, then a config file or a resumed run, then flags, then --set."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.agents.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, algorithm_class
from carla_rl.agents.config import AgentConfig, settings_for
from carla_rl.agents.cost_limit import check_limit_is_kept
from carla_rl.agents.policy.policy import read_policy_spec
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.cli import check_route_flags
from carla_rl.env.config.files import (
    path_beside,
    read_task,
    resolve_task_changes,
    task_file,
    with_paths_from,
    with_route_keywords,
    with_vehicle_read,
)
from carla_rl.env.config.task import policy_io_settings, versioned_name
from carla_rl.env.registration import shipped_versions
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path
from carla_rl.runs.datasets.fit import stored_env_spec
from carla_rl.runs.datasets.reader import Dataset
from carla_rl.runs.env_spec import GENERATED_ONLY, ROUTES_TASK, EnvSpec, env_spec_from, named_env
from carla_rl.runs.folder import RunFolder
from carla_rl.runs.policy_files import find_policy, policy_notes
from carla_rl.runs.trust_code import check_trust, modules_named_in
from carla_rl.settings import merge, parse_assignment, read_toml
from carla_rl.training.config import named_code
from carla_rl.training.config.data_paths import check_teacher_trust, with_data_paths
from carla_rl.training.config.schema import OFF_POLICY_KEYS, Config, unused_keys
from carla_rl.training.config.task_defaults import default_algorithm, task_defaults, training_towns
from carla_rl.user_code import Reference

Values = dict[str, Any]
"""One layer of settings, as nested dictionaries."""

Assignment = str | Values
"""The text of a --set, or the values that Python gives in its place."""

TOP_LEVEL_FLAGS = (
    "name",
    "logger",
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
    "dataset",
    "teacher",
)
"""The flags that set the key of the same name."""

# Other environments have longer horizons than lane keeping, observations of any scale, and no batched step.
GYM_ENV_VALUES: Values = {
    "agent": {"gamma": 0.99, "tau": 0.02, "observation": {"normalise": True}},
    "collect": {"num_envs": 4},
}


def new_config(
    flags: Mapping[str, Any], assignments: Sequence[Assignment], warn: Callable[[str], None] = lambda message: None
) -> Config:
    """The config of a new run. `assignments` are the values of --set."""
    stored: Values = {}
    task_source = None
    routes = _routes(flags)
    if routes:
        routes.setdefault("route_ids", "")  # stored ones are of another file
    overrides = _overrides(flags, assignments, routes)
    trusted = bool(flags["trust_code"])
    if flags.get("config"):
        path = expand_path(flags["config"])
        stored, task_source = _read_config(path, routes, overrides, trusted, path)
    init_from = merge(stored, overrides).get("init_from")
    initial_policy = policy_notes(str(init_from)) if init_from else {}
    datasets = _parse({}, _only(merge(stored, overrides), ["dataset"]), partial=True).dataset
    has_task = flags.get("task") or flags.get("env") or _names_env(stored) or "drive" in initial_policy.get("task", {})
    if routes and not has_task:
        flags = {**flags, "task": ROUTES_TASK}
    named = named_env(flags)
    task_changes = _task_changes(stored.get("task", {}))

    # The environment comes from the flags, else from the config file, else from the initial policy or a data set.
    if "task" in named:
        task_source = flags.get("task") or flags["env"]
        check_trust({"task": task_changes}, flags.get("config"), flags["trust_code"])
        stored = _without(stored, ["env"])
        stored["task"] = merge(named["task"], task_changes)
    elif named:
        stored = merge(_without(stored, ["task"]), named)
    elif _names_env(stored):
        check_trust(stored, flags["config"], flags["trust_code"])
    elif init_from or datasets:
        if init_from:
            stored = merge(env_spec_from(initial_policy, str(init_from)).as_config(), stored)
        else:
            stored = merge(_env_of_dataset(datasets[0], trusted), stored)
        check_trust(stored, init_from or datasets[0], flags["trust_code"])
        task = stored.get("task", {})
        task_name = versioned_name(task.get("name", ""), task.get("version", 0))
        task_source = task_name if task_name in shipped_versions() else None
    else:
        reason = f"{flags['config']} names no task, so " if flags.get("config") else ""
        raise CarlaRLError(f"{reason}say what to learn, as in --task Straight. See `carla-rl train --help`.")
    if init_from:
        inherited = _inherited_values(initial_policy, "task" in stored, str(init_from))
        inherited = named_code.from_policy(inherited, merge(stored, overrides), trusted, str(init_from))
        stored = merge(_without_idle_algorithm(inherited, merge(stored, overrides)), stored)
    if routes:
        _check_takes_routes(stored, routes)
        stored = merge(stored, {"task": {"drive": GENERATED_ONLY}})

    task_path = task_file(task_source) if task_source is not None and "env" not in stored else None
    algo = _choose_algorithm(task_path, merge(stored, overrides))
    stored = {"algo": algo, **stored}
    if stored.get("algo", algo) != algo:
        stored = _switch_algorithm(stored, algo)
    _parse(stored, overrides, partial=True)
    task_values: Values = {}
    if task_path is not None:
        task_is_trusted = trusted or "task" in named
        task_values = _agent_table(task_path, algo, merge(stored, overrides), task_is_trusted)
    defaults = _default_values(algo, GYM_ENV_VALUES if "env" in stored else task_values, initial_policy)
    config = _parse(merge(defaults, stored), overrides, partial=True)
    if not config.serial:
        defaults = merge(defaults, config.algorithm.PARALLEL_DEFAULTS)
    if task_path is not None:
        defaults = merge(defaults, task_defaults(task_path, config))
        own_task = merge(task_changes, overrides.get("task", {}))
        if not _chooses_roads(own_task, config) and (towns := training_towns(task_path, config, warn)):
            stored = merge(stored, {"task": {"towns": towns}})
    config = _parse(merge(defaults, stored), overrides)
    if not init_from:
        return config
    _check_initial_policy(config, initial_policy)
    return config.model_copy(update={"init_from": str(find_policy(config.init_from).resolve())})


def resumed_config(folder: RunFolder, flags: Mapping[str, Any], assignments: Sequence[Assignment]) -> Config:
    """The run's own config, with changes. A budget that is given replaces both of the old ones."""
    routes = _routes(flags)
    code = _overrides(flags, assignments, {})
    stored, _ = _read_config(folder.config, routes, code, bool(flags["trust_code"]), folder.path)
    if routes:
        _check_takes_routes(stored, routes)
        routes = {key: stored["task"]["drive"][key] for key in ("routes_file", "route_ids")}
    named = named_env(flags)
    if named:
        _check_same_env(folder, env_spec_from(stored), env_spec_from(named), flags.get("task") or flags["env"])
    trusted = flags["trust_code"] or modules_named_in(named) == modules_named_in(stored)
    check_trust(stored, folder.path, trusted)
    if flags.get("steps") or flags.get("minutes"):
        stored = _without(stored, ["steps", "minutes"])
    config = _parse(stored, _overrides(flags, assignments, routes))
    check_limit_is_kept("cost_limit" in stored.get("agent", {}), config.agent)
    return config


def _choose_algorithm(task_path: Path | None, given: Values) -> str:
    config = _parse({}, _only(given, ["algo", "sim", "servers", "ray", "dataset"]), partial=True)
    if "algo" in given or task_path is None:
        return config.algo
    return default_algorithm(task_path, config) or DEFAULT_ALGORITHM


def _chooses_roads(own_task: Values, config: Config) -> bool:
    """Whether the user has named towns, routes or scenario types, which a recipe's towns may not have."""
    drive = config.task.as_dict().get("drive", {}) if config.task else {}
    return "towns" in own_task or bool(drive.get("routes_file") or drive.get("types"))


def _env_of_dataset(path: str, trusted: bool) -> Values:
    dataset = Dataset(path)
    check_trust(dataset.index.environment, dataset.path, trusted)
    env_spec = stored_env_spec(dataset)
    if env_spec is None:
        raise CarlaRLError(f"the data set {dataset.path} names no environment to evaluate in. Give --env or --task.")
    return env_spec.as_config()


def _without_idle_algorithm(inherited: Values, later: Values) -> Values:
    """From a policy that learned from data or a teacher, a run without either goes on with the default algorithm."""
    algorithm = algorithm_class(inherited["algo"])
    lacks_data = algorithm.OFFLINE and not later.get("dataset")
    lacks_teacher = algorithm.NEEDS_TEACHER and not later.get("teacher")
    return _without(inherited, ["algo"]) if lacks_data or lacks_teacher else inherited


def _routes(flags: Mapping[str, Any]) -> Values:
    """The settings of a [drive] table that --routes and --route-ids give."""
    path = flags.get("routes")
    ids = flags.get("route_ids")
    if path is None and ids is None:
        return {}
    check_route_flags(path, ids)
    assert path is not None
    routes = {"routes_file": str(expand_path(path).resolve())}
    return routes if ids is None else routes | {"route_ids": ids}


def _check_takes_routes(stored: Values, routes: Values) -> None:
    if "task" not in stored or "env" in stored:
        raise CarlaRLError("--routes needs a driving task. Leave out --env.")
    with_route_keywords(routes, stored["task"])


def _names_env(stored: Values) -> bool:
    return "name" in stored.get("task", {}) or "id" in stored.get("env", {})


def _check_same_env(folder: RunFolder, stored: EnvSpec, requested: EnvSpec, given: str) -> None:
    """A bare name fits a run of any version, so the command that began a run goes on resuming it."""
    stored_name = stored.name
    requested_name = requested.name
    if stored_name == requested_name and re.search(r"-v\d+$", given, re.IGNORECASE):
        stored_name = versioned_name(stored.name, stored.version)
        requested_name = versioned_name(requested.name, requested.version)
    if requested_name != stored_name:
        raise CarlaRLError(f"{folder.path} learns {stored_name}, not {requested_name}. Leave out --task and --env.")


def _default_values(algo: str, defaults: Values, initial_policy: Values) -> Values:
    """The bottom layer: the defaults that come with the environment, and with --init-from."""
    if initial_policy:
        warmup = algorithm_class(algo).FINE_TUNING_WARMUP_UPDATES
        source = initial_policy["algo"]
        ramp = algorithm_class(source).SUCCESSOR_RAMP_UPDATES if source in ALGORITHMS else 0  # other code is not run
        defaults = merge(defaults, {"agent": {"critic_warmup_updates": warmup, "actor_ramp_updates": ramp}})
    if algorithm_class(algo).OFFLINE:
        defaults = _without(defaults, ["collect"])
    return {**defaults, "agent": _carried_over(algo, defaults.get("agent", {}))}


def _carried_over(algo: str, agent: Values) -> Values:
    """The settings that `algo` has. A cost limit is never dropped: it stays, to be refused."""
    return settings_for(algo, agent) | {key: agent[key] for key in agent.keys() & {"cost_limit"}}


def _agent_table(task_path: Path, algo: str, later: Values, trusted: bool) -> Values:
    """A task file's [agent] table, checked."""
    table = read_toml(task_path, "task file").get("agent", {})
    values = Config.with_current_names({"agent": table}, str(task_path))
    values = named_code.from_file(values, task_path, later, trusted)
    _check_layer(values, algo, task_path)
    return values


def _check_layer(values: Values, algo: object, source: Path) -> None:
    """A file may hold the settings of a user's algorithm that only a flag names. Rules between settings come later."""
    if isinstance(algo, Reference) and not isinstance(values.get("algo"), Reference):
        values = {**values, "algo": algo}
    Config.parse(values, str(source), partial=True)


def _switch_algorithm(stored: Values, algo: str) -> Values:
    """Drops the stored settings that do not carry over to `algo`."""
    switched = {**stored, "agent": _carried_over(algo, stored.get("agent", {}))}
    before = Config.parse({"algo": stored["algo"]}, partial=True).algorithm
    after = algorithm_class(algo)
    if isinstance(stored["algo"], Reference):
        its_own = before.CONFIG.model_fields.keys() - after.CONFIG.model_fields.keys() - AgentConfig.all_fields().keys()
        switched["agent"] = _without(switched["agent"], its_own)
    if before.ON_POLICY != after.ON_POLICY:
        switched["collect"] = _without(stored.get("collect", {}), OFF_POLICY_KEYS)
    if before.OFFLINE != after.OFFLINE:  # they count other steps
        switched = _without(switched, ["steps", "collect"])
        switched["eval"] = _without(stored.get("eval", {}), ["every"])
    return _without(switched, set(unused_keys(after)) - {"dataset"})  # a data set stays, to be refused


def _inherited_values(policy: Mapping[str, Any], has_task: bool, source: str) -> Values:
    """The settings that a run takes from the policy that it starts from."""
    spec = read_policy_spec(policy, source)
    network = {**spec.network.as_dict(), "encoder": spec.network.encoder}
    values: Values = {"algo": spec.algo, "agent": {"network": network, "observation": spec.observation.as_dict()}}
    if has_task:
        values["task"] = policy_io_settings(policy.get("task", {}))
    return values


def _check_initial_policy(config: Config, policy: Mapping[str, Any]) -> None:
    run_spec = PolicySpec.of(config.algo, env_spec_from(config.as_dict()).space_spec(), config.agent)
    run_spec = run_spec.by_class_names()
    policy_spec = PolicySpec.from_notes(policy).by_class_names()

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


def _task_changes(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """A [task] table with a name is a whole task, which --task replaces. One without holds changes to any task."""
    return {} if "name" in task else resolve_task_changes(task)


def _read_config(
    path: Path, routes: Values, overrides: Values, trusted: bool, source: Path
) -> tuple[Values, str | None]:
    """A config file's values, and the task that it names, if it does not spell one out.

    `routes` replace its own before those are read, since their file may have moved.
    """
    values = Config.with_current_names(read_toml(path, "config file"), str(path))
    values = named_code.from_file(values, path, overrides, trusted, source)
    values = with_data_paths(values, path.parent)
    check_teacher_trust(values, overrides, trusted, source)
    task_source = None
    if isinstance(values.get("task"), str):
        task_source = path_beside(path, values["task"])
        values["task"] = read_task(task_source)
    if isinstance(values.get("env"), str):
        values["env"] = {"id": values["env"]}
    if isinstance(values.get("task"), dict):
        values["task"] = with_vehicle_read(path.parent, values["task"])
        if routes and isinstance(values["task"].get("drive"), dict):
            values["task"]["drive"] |= routes | GENERATED_ONLY
    _check_layer(values, overrides.get("algo"), path)
    if "task" in values:
        values["task"] = with_paths_from(path, values["task"])
    return values, task_source


def _overrides(flags: Mapping[str, Any], assignments: Sequence[Assignment], routes: Values) -> Values:
    """The top layer: flags, then --set."""
    values = {name: flags[name] for name in TOP_LEVEL_FLAGS if flags.get(name) is not None}
    for name in ("obs", "actions"):
        if flags.get(name):
            values = merge(values, {"task": {name: flags[name]}})
    if routes:
        values = merge(values, {"task": {"drive": routes}})
    if flags.get("town") is not None:
        values = merge(values, {"task": {"towns": flags["town"]}})
    for assignment in assignments:
        assigned = parse_assignment(assignment) if isinstance(assignment, str) else assignment
        values = merge(values, Config.with_current_names(assigned))
    if isinstance(values.get("task"), dict):
        values["task"] = resolve_task_changes(values["task"])
    return named_code.from_flags(with_data_paths(values, Path()))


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


def _only(values: Mapping[str, Any], keys: Iterable[str]) -> Values:
    return {key: value for key, value in values.items() if key in keys}


def _without(values: Mapping[str, Any], keys: Iterable[str]) -> Values:
    return {key: value for key, value in values.items() if key not in keys}
