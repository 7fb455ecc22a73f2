"""Builds a config from its layers: the task file, then a config file or a resumed run, then flags, then --set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.agents.config import USED_ONLY_BY, AgentConfig
from carla_rl.agents.names import ON_POLICY
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.env.config.files import beside, read_task, task_file, with_own_towns, with_paths_from
from carla_rl.env.config.task import policy_io_settings
from carla_rl.env.registration import shipped_tasks
from carla_rl.errors import CarlaRLError
from carla_rl.runs.env_spec import env_spec_from, named_env
from carla_rl.runs.folder import RunFolder
from carla_rl.runs.policy_files import find_policy, policy_notes
from carla_rl.runs.trust import _code_in, check_trust
from carla_rl.settings import merge, parse_assignment, read_toml
from carla_rl.training.config.schema import PACING, Config

PLAIN_FLAGS = (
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
HELD_UPDATES = 500  # new critics would ruin a policy before they knew its worth
HELD_ON_POLICY = 48  # one round, by default: a value needs no look at other actions

# Other environments look further ahead than a car in its lane, have numbers of any size, and step one by one.
FOREIGN_DEFAULTS: dict[str, Any] = {
    "agent": {"gamma": 0.99, "tau": 0.02, "observation": {"normalise": True}},
    "collect": {"num_envs": 4},
}


def fresh_config(flags: Mapping[str, Any], assignments: Sequence[str]) -> Config:
    stored, source = _read_config(Path(flags["config"]).expanduser()) if flags.get("config") else ({}, None)
    named = named_env(flags)
    start = merge(stored, _given(flags, assignments)).get("init_from")
    learnt = policy_notes(str(start)) if start else {}
    if "task" in named:
        source = flags.get("task") or flags["env"]
        stored.pop("env", None)
        changes = _as_changes(stored.get("task", {}))
        check_trust({"task": changes}, flags.get("config"), flags["trust_code"])
        stored["task"] = merge(named["task"], changes)
    elif named:
        stored.pop("task", None)
        stored = merge(stored, named)
    elif "name" in stored.get("task", {}) or "id" in stored.get("env", {}):
        check_trust(stored, flags["config"], flags["trust_code"])
    elif start:
        stored = merge(env_spec_from(learnt, str(start)).as_config(), stored)
        check_trust(stored, start, flags["trust_code"])
        source = name if (name := stored.get("task", {}).get("name")) in shipped_tasks() else None
    else:
        lacking = f"{flags['config']} names no task, so " if flags.get("config") else ""
        raise CarlaRLError(f"{lacking}say what to learn, as in --task Straight. See `carla-rl train --help`.")
    if start:
        stored = merge(_inherited(learnt, "task" in stored), stored)
    method = _apply(stored, flags, assignments, partial=True).algo
    if (method in ON_POLICY) != (stored.get("algo", method) in ON_POLICY):  # the two kinds are paced differently
        stored["collect"] = {key: value for key, value in stored.get("collect", {}).items() if key not in PACING}
    defaults = FOREIGN_DEFAULTS if "env" in stored else {} if source is None else _training_table(task_file(source))
    if start:
        defaults = merge(
            defaults, {"agent": {"critic_warmup_updates": HELD_ON_POLICY if method in ON_POLICY else HELD_UPDATES}}
        )
    if stored.get("algo", method) != method:
        stored = _fit_for(method, stored)
    config = _apply(merge(_fit_for(method, defaults), stored), flags, assignments)
    return _fitted_to(config, learnt) if start else config


def _inherited(learnt: Mapping[str, Any], drives: bool) -> dict[str, Any]:
    """The settings that a run takes from the policy that it starts from."""
    agent = AgentConfig.with_current_names({"network": learnt["network"], "observation": learnt["observation"]})
    return {
        "algo": learnt["algo"],
        "agent": agent,
        **({"task": policy_io_settings(learnt.get("task", {}))} if drives else {}),
    }


def _fitted_to(config: Config, learnt: Mapping[str, Any]) -> Config:
    own = PolicySpec.of(config.algo, env_spec_from(config.as_dict()).space_spec(), config.agent)
    theirs = PolicySpec.from_notes(learnt)
    for part, name in (
        ("space_spec", "observation and actions"),
        ("network", "agent.network"),
        ("observation", "agent.observation"),
        ("deterministic", "kind of actor"),
    ):
        if (wanted := getattr(own, part)) != (found := getattr(theirs, part)):
            found, wanted = (theirs.algo, own.algo) if part == "deterministic" else (found, wanted)
            raise CarlaRLError(
                f"the policy {config.init_from} does not fit this run in its {name}: it has {found}, and the run "
                f"{wanted}. Leave out the setting that differs, or --init-from."
            )
    return config.model_copy(update={"init_from": str(find_policy(config.init_from).resolve())})


def _training_table(task: Path) -> dict[str, Any]:
    values = Config.with_current_names({"agent": read_toml(task, "task file").get("agent", {})}, str(task))
    Config.parse(values, str(task), partial=True)
    return values


def _fit_for(method: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Without those settings of the agent that this method lacks."""
    agent = {key: each for key, each in values.get("agent", {}).items() if method in USED_ONLY_BY.get(key, [method])}
    return {**values, "agent": agent}


def resumed_config(folder: RunFolder, flags: Mapping[str, Any], assignments: Sequence[str]) -> Config:
    """The run's own config, with changes. A budget that is given replaces both of the old ones."""
    stored = _read_config(folder.config)[0]
    named = named_env(flags)
    if named and (asked := env_spec_from(named).name) != (learnt := env_spec_from(stored).name):
        raise CarlaRLError(f"{folder.path} learns {learnt}, not {asked}. Leave out --task and --env.")
    check_trust(stored, folder.path, flags["trust_code"] or _code_in(named) == _code_in(stored))
    if flags.get("steps") or flags.get("minutes"):
        stored = {key: value for key, value in stored.items() if key not in ("steps", "minutes")}
    return _apply(stored, flags, assignments)


def _as_changes(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """A [task] table with a name is a whole task, which --task replaces. One without holds changes to any task."""
    return {} if "name" in task else with_own_towns(task)


def _read_config(path: Path) -> tuple[dict[str, Any], str | None]:
    """Its values, and the task that it names, if it does not spell one out."""
    values = Config.with_current_names(read_toml(path, "config file"), str(path))
    source = None
    if isinstance(name := values.get("task"), str):
        values["task"] = read_task(source := beside(path, name))
    if isinstance(name := values.get("env"), str):
        values["env"] = {"id": name}
    # Rules between settings wait until the flags have had their say.
    Config.parse(values, str(path), partial=True)
    if "task" in values:
        values["task"] = with_paths_from(path, values["task"])
    return values, source


def _given(flags: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    given = {name: flags[name] for name in PLAIN_FLAGS if flags.get(name) is not None}
    if flags.get("obs"):
        given["task"] = {"obs": flags["obs"]}
    if flags.get("town") is not None:
        given = merge(given, {"task": {"towns": flags["town"]}})
    given = merge(given, *(Config.with_current_names(parse_assignment(text)) for text in assignments))
    if isinstance(given.get("task"), dict):
        given["task"] = with_own_towns(given["task"])
    return given


def _apply(
    stored: dict[str, Any], flags: Mapping[str, Any], assignments: Sequence[str], partial: bool = False
) -> Config:
    given = _given(flags, assignments)
    stored = dict(stored)
    if "servers" in given or ("sim" in given and given["sim"] != stored.get("sim")):
        # Where a stored run was placed does not bind one that is told to run elsewhere.
        for name in ("sim", "servers", *(["actors"] if "sim" in stored else [])):
            stored.pop(name, None)
    if given.keys() & {"device", "gpus"}:
        stored = {key: value for key, value in stored.items() if key not in ("device", "gpus")}
    return Config.parse(merge(stored, given), partial=partial)
