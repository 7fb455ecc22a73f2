"""Measures what a release offers and computes, through its public interface alone.

`tools/pin_release.py` stores these facts for a release, and `tests/release/` holds every later one to them.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import safetensors.numpy

import carla_rl
from carla_rl import evaluate, train
from carla_rl.runs.policy_files import shipped_policies

STORED = Path(__file__).resolve().parent / "stored" / "0.1.0"
"""The first release's runs. Those of the later ones are in folders beside it."""

COMMANDS = [
    "train",
    "evaluate",
    "collect",
    "dataset",
    "dataset show",
    "dataset export",
    "dataset import",
    "sweep",
    "compare",
    "review",
    "export",
    "maps",
    "maps list",
    "maps get",
    "maps show",
    "maps routes",
    "maps pull",
    "server",
    "calibrate",
    "fleet",
    "fleet start",
    "fleet stop",
    "doctor",
]

TASKS = [
    "Crossing",
    "Curve",
    "Follow",
    "Junction",
    "Lane",
    "Long",
    "Navigate",
    "Park",
    "Roundabout",
    "Straight",
    "Town",
]
ROLLOUTS = {
    **{task: (f"{task}-v0", {}) for task in TASKS},
    "Town from vector": ("Town-v0", {"obs": "vector"}),
    "Crossing from bev": ("Crossing-v0", {"obs": "bev"}),
    "Straight from camera": ("Straight-v0", {"obs": "camera"}),
    "Curve with a random car": ("Curve-v0", {"randomise": {"gains": 0.2, "drag": 0.2}, "raw_steer": True}),
    "Junction for completion": ("Junction-v0", {"reward": {"preset": "completion"}, "endings": {"collision": False}}),
    "Lane as manutdmoon": ("Lane-v0", {"reward": {"preset": "manutdmoon"}}),
    "Follow as cjy1992": ("Follow-v0", {"reward": {"preset": "cjy1992"}}),
    **{f"{task}-v1": (f"{task}-v1", {}) for task in [*TASKS, "Drive"]},
    "Drive-v1 from bev": ("Drive-v1", {"obs": "bev"}),
    "Drive-v1 from vector": ("Drive-v1", {"obs": "vector"}),
    "Town-v1 from objects": ("Town-v1", {"obs": "objects"}),
}
LEGACY_ROLLOUTS = {
    "manutdmoon": {"task_mode": "Curve", "obs_size": (160, 100), "dt": 0.025, "desired_speed": 15},
    "cjy1992": {"task_mode": "random", "town": "Grid", "number_of_vehicles": 10, "display_size": 64},
}

_STRAIGHT = "--task Straight-v0 --obs vector"
_OFF_POLICY = "collect.warmup=80 collect.steps_per_update=8"
_SMALL_VIEW = "task.view.size=32 agent.network.features=8 agent.network.blind_to=1"
UPDATES = {
    **{
        algo: (f"{_STRAIGHT} --algo {algo}", _OFF_POLICY)
        for algo in ("dsac", "dsac-v1", "sac", "double-q-sac", "single-q-sac", "td3", "td4", "ddpg")
    },
    "maddpg": ("--task Crossing-v0 --algo maddpg", _OFF_POLICY),
    "maddpg with separate actors": ("--task Crossing-v0 --algo maddpg", f"{_OFF_POLICY} agent.network.separate=true"),
    "ppo": (f"{_STRAIGHT} --algo ppo", "agent.ppo.rollout=64 agent.ppo.max_gradient=0.5 agent.ppo.value_weight=0.4"),
    "dsac from bev, with priorities": (
        "--task Straight-v0",
        f"{_OFF_POLICY} {_SMALL_VIEW} agent.priority.enabled=true agent.priority.exponent=0.5 "
        "agent.priority.correction=0.6 agent.n_step=3 agent.observation.history=2 agent.held_updates=3",
    ),
    "dsac with hindsight": ("--task Park-v0", f"{_OFF_POLICY} agent.hindsight.share=0.5 agent.hindsight.reach=10"),
    "td3 on Pendulum": (
        "--env Pendulum-v1 --algo td3",
        f"{_OFF_POLICY} env.max_steps=20 agent.exploration.kind=ou agent.smoothing=0.3 agent.delay=3",
    ),
}
CONFIGS = {
    "dsac": "--task Town-v0",
    "dsac-v1": "--task Curve-v0 --algo dsac-v1",
    "td3": "--env Pendulum-v1 --algo td3",
    "maddpg": "--task Crossing-v0 --algo maddpg",
    "ppo": "--task Park-v0 --algo ppo",
}
PLACEMENT = ["--sim", "builtin", "--device", "cpu", "--actors", "1"]


def printed_by(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([str(argument) for argument in arguments]) == 0
    return output.getvalue()


def _run(*arguments):
    command = [sys.executable, "-m", "carla_rl", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


def key_paths(value, prefix=""):
    """Every key of nested dictionaries, dotted."""
    if not isinstance(value, dict):
        return []
    return [path for key, item in value.items() for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))]


def names():
    return {
        "all": sorted(carla_rl.__all__),
        "algorithms": sorted(carla_rl.algorithms.__all__),
        "legacy": sorted(carla_rl.legacy.__all__),
        "models": sorted(shipped_policies()),
        "Policy": [name for name in dir(carla_rl.Policy) if not name.startswith("_")],
        "Scenario": [name for name in dir(carla_rl.Scenario) if not name.startswith("_") and name != "adapt"],
        "Moment": [field.name for field in dataclasses.fields(carla_rl.Moment)],
        "environments": sorted(name for name in gym.registry if name.lower().startswith("carla")),
    }


def signatures():
    functions = {
        "Dataset": carla_rl.Dataset,
        "Expert": carla_rl.Expert,
        "Expert.__call__": carla_rl.Expert.__call__,
        "Policy.__call__": carla_rl.Policy.__call__,
        "Policy.reset": carla_rl.Policy.reset,
        "PolicyAgent": carla_rl.PolicyAgent,
        "PolicyAgent.destroy": carla_rl.PolicyAgent.destroy,
        "PolicyAgent.done": carla_rl.PolicyAgent.done,
        "PolicyAgent.run_step": carla_rl.PolicyAgent.run_step,
        "PolicyAgent.set_destination": carla_rl.PolicyAgent.set_destination,
        "PolicyAgent.set_global_plan": carla_rl.PolicyAgent.set_global_plan,
        "Trainer": carla_rl.Trainer,
        "Trainer.train": carla_rl.Trainer.train,
        "evaluate_policy": carla_rl.evaluate_policy,
        "legacy.make": carla_rl.legacy.make,
        "load_policy": carla_rl.load_policy,
        "parallel_env": carla_rl.parallel_env,
        "register_observation": carla_rl.register_observation,
        "register_reward": carla_rl.register_reward,
        "register_scenario": carla_rl.register_scenario,
    }
    return {name: _parameters(function) for name, function in functions.items()}


def flags(command):
    usage = _run(*command.split(), "--help").partition("\n\n")[0]
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage.removeprefix("usage:"))))


def config_text(name):
    """Every setting of a run. The replay's size is given, since its default follows the machine's memory."""
    size = [] if name == "ppo" else ["--set", "collect.replay_size=50000"]
    return printed_by(train.main, *CONFIGS[name].split(), *PLACEMENT, *size, "--print-config")


def json_keys():
    def scores(*arguments):
        return json.loads(printed_by(evaluate.main, *arguments, "--episodes", 2, "--json"))

    return {
        "evaluate a task": key_paths(scores("expert", "--task", "Follow", "--sim", "builtin", "--leaderboard", "2.1")),
        "evaluate scenarios": key_paths(scores("expert", "--task", "Drive", "--sim", "builtin")),
        "evaluate an environment": key_paths(scores("random", "--env", "Pendulum-v1")),
        "maps show": key_paths(json.loads(_run("maps", "show", "Ring", "--json"))),
        "policy.task": key_paths(carla_rl.load_policy("Crossing").task),
    }


def _fingerprint(array):
    """Its sum of magnitudes, and a weighted sum that changes when values trade places."""
    values = np.asarray(array, float).ravel()
    return [np.abs(values).sum(), values @ (1 + np.arange(len(values)) % 97) / 97]


def _observed(observations):
    if not isinstance(observations[0], dict):
        observations = [{"observation": each} for each in observations]
    stacks = {key: np.stack([each[key] for each in observations]) for key in observations[0]}
    return {key: {"shape": list(stack.shape), "sums": _fingerprint(stack)} for key, stack in stacks.items()}


def rollout(name):
    """Four worlds driven by the expert, then with a growing pull to one side so that episodes fail."""
    task, options = ROLLOUTS[name]
    env = gym.make_vec(f"CarlaRL/{task}", 4, **options)
    expert = carla_rl.Expert(env)
    observations = [env.reset(seed=7)[0]]
    rewards = []
    endings = []
    for step in range(150):
        pull = max(step - 110, 0) * np.array([0.05, 0.04])
        observation, reward, terminated, truncated, info = env.step(expert() + pull)
        observations.append(observation)
        rewards.append(reward)
        for row in np.flatnonzero(info.get("_ending", [])).tolist():
            outcome = [bool(each[row]) for each in (terminated, truncated, info["is_success"])]
            endings.append([step, row, info["ending"][row], *outcome])
    env.close()
    return {
        "observations": _observed(observations),
        "rewards": np.sum(rewards, 0).tolist(),
        "reward_sums": _fingerprint(rewards),
        "endings": endings,
        "info": sorted(key for key in key_paths(info) if key.lstrip("_") not in ("ending", "is_success")),
    }


def legacy_rollout(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        env = gym.make("carla-v0", params=LEGACY_ROLLOUTS[name])
    observations = [env.reset(seed=7)[0]]
    rewards = []
    for _ in range(30):
        observation, reward, terminated, truncated, info = env.step(np.array([0.6, 0.03], np.float32))
        observations.append(observation)
        rewards.append(reward)
        if terminated or truncated:
            break
    env.close()
    return {"observations": _observed(observations), "rewards": rewards, "ending": info.get("ending")}


def _checkpoint_norms(run):
    """The norm of each array of the learner's newest state: weights, targets and Adam's moments."""
    with zipfile.ZipFile(max(run.glob("checkpoints/*.zip"))) as checkpoint:
        arrays = safetensors.numpy.load(checkpoint.read("learner.safetensors"))
    kept = sorted(name for name in arrays if not name.startswith("generator"))
    return {name: float(np.linalg.norm(arrays[name].astype(float))) for name in kept}


def updates(name, run):
    """A serial run of about ten updates."""
    arguments, assignments = UPDATES[name]
    small = "agent.network.width=16 agent.batch_size=16 collect.worlds=2 eval.episodes=1 eval.videos=0"
    short = "" if "--env" in arguments else "task.max_steps=20"
    changes = f"{small} eval.final_videos=0 {short} {assignments}".split()
    sets = [part for change in changes for part in ("--set", change)]
    printed_by(train.main, *arguments.split(), *PLACEMENT, *sets, "--serial", "--steps", 160, "--out", run)
    record = json.loads((run / "run.json").read_text())
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())  # a slow run writes several
    return {
        "steps": record["steps"],
        "updates": record["updates"],
        "learner": _checkpoint_norms(run),
        "keys": {
            "run.json": [key for key in key_paths(record) if not key.startswith("versions.")],
            "metrics.jsonl": sorted({key for row in rows for key in row}),
            "policy.task": key_paths(carla_rl.load_policy(run).task),
        },
    }


def stored_run(release, name, folder):
    """The scores of a run that a release stored, and where it gets to when resumed."""
    run = shutil.copytree(STORED.with_name(release) / name, folder / name)
    scores = json.loads(printed_by(evaluate.main, run, "--episodes", 3, "--sim", "builtin", "--json"))
    said = printed_by(train.main, "--resume", run, "--steps", 300)
    record = json.loads((run / "run.json").read_text())
    return {
        "scores": {key: scores[key] for key in ("task", "success_rate", "return_mean", "route_completion", "endings")},
        "best_was_set_aside": "scored on other episodes" in said,
        "steps": record["steps"],
        "updates": record["updates"],
        "learner": _checkpoint_norms(run),
    }
