"""Compares the observations: whether a policy learns from each, and what each costs.

`follow` trains DSAC on Follow from each sense for at most 20 minutes, and scores the best policy on 100 test episodes:
as it is, and with that sense blanked. To pass, it needs 90% success, and at most 50% when blanked.

`speed` replays the same actions of the expert under each sense, so all do the same work but for observing. To pass,
`objects` must be at least half as fast as `vector` in every column.
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import set_flags, table_header, table_row, train

import carla_rl
from carla_rl.agents.replay.buffer import expected_bytes
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.metrics import read_rows
from carla_rl.runs.seeds import SeedSet

SENSES = ("vector", "objects", "bev", "lidar", "semantic", "depth", "camera")
MINUTES = 20
MIN_SUCCESS = 0.9
MAX_BLANKED_SUCCESS = 0.5
NO_EXTRAS = {"eval.videos": 0, "eval.final_videos": 0, "eval.bias_episodes": 0}
VECTOR_NEIGHBOURS = slice(34, 66)

SPEED_COLUMNS = (("Follow", 64, 150), ("Drive", 64, 150), ("Drive", 1, 1000))  # the task, its worlds and their steps
ROUNDS = 5
ENOUGH_SECONDS = 5.0  # after which a slow sense takes no more rounds
MIN_OBJECTS_RATIO = 0.5


class Blanked:
    """A policy that is shown zeros in place of one sense. Of `objects` and `vector`, only the road users are hidden."""

    def __init__(self, policy: carla_rl.Policy, sense: str) -> None:
        self._policy = policy
        self._sense = sense
        self.reset = policy.reset

    def __call__(self, observation: Any) -> np.ndarray:
        if self._sense == "vector":
            observation = observation.copy()
            observation[:, VECTOR_NEIGHBOURS] = 0
            return self._policy(observation)
        keys = ("objects", "mask") if self._sense == "objects" else (self._sense,)
        return self._policy(observation | {key: np.zeros_like(observation[key]) for key in keys})


def test_scores(policy: carla_rl.Policy, driver: Any) -> dict[str, Any]:
    with contextlib.closing(EvalEnvs(load_task("Follow", policy.task), None, 100)) as envs:
        return summarise(envs.drive(lambda env: driver, SeedSet.TEST.first(0)))


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def follow(flags: argparse.Namespace, train_flags: list[str]) -> bool:
    print(table_header("Sense", "Seed", "Steps", "Seconds", "CPU seconds", "Success", "Blanked", "Its endings", ""))
    passed = True
    for sense in flags.senses:
        for seed in flags.seeds:
            run = flags.out / f"{sense}-seed-{seed}"
            times = ["-", "-"]
            if not run.exists():
                task = ["--task", "Follow", "--obs", sense, "--sim", "builtin", "--seed", seed]
                budget = ["--steps", flags.steps, "--minutes", MINUTES]
                cpu_before = children_cpu_seconds()
                seconds = train(run, *task, *budget, *set_flags(NO_EXTRAS), *train_flags)
                times = [f"{seconds:.0f}", f"{children_cpu_seconds() - cpu_before:.0f}"]
            steps = max(row["step"] for row in read_rows(run / "metrics.jsonl"))
            policy = carla_rl.load_policy(run)
            success = test_scores(policy, policy)["success_rate"]
            blanked = test_scores(policy, Blanked(policy, sense))
            is_good = success >= MIN_SUCCESS and blanked["success_rate"] <= MAX_BLANKED_SUCCESS
            endings = ", ".join(f"{count} {name}" for name, count in blanked["endings"].items())
            scores = [f"{success:.0%}", f"{blanked['success_rate']:.0%}", endings, "pass" if is_good else "FAIL"]
            print(table_row([f"`{sense}`", seed, f"{steps:,}", *times, *scores]), flush=True)
            passed &= is_good
    return passed


def expert_actions(task: str, worlds: int, steps: int) -> list[np.ndarray]:
    with contextlib.closing(gym.make_vec(f"CarlaRL/{task}-v1", worlds, obs="vector")) as env:
        expert = carla_rl.Expert(env)
        observation, _ = env.reset(seed=0)
        actions = []
        for _ in range(steps):
            actions.append(expert(observation))
            observation, *_ = env.step(actions[-1])
    return actions


def cpu_seconds(env: Any, actions: list[np.ndarray]) -> float:
    """Of those steps, with the resets among them."""
    env.reset(seed=0)
    started_at = time.process_time()
    for action in actions:
        env.step(action)
    return time.process_time() - started_at


def rates(senses: list[str], task: str, worlds: int, steps: int) -> dict[str, float]:
    """Steps a CPU second: the median of rounds in which the senses take turns."""
    actions = expert_actions(task, worlds, steps)
    envs = {sense: gym.make_vec(f"CarlaRL/{task}-v1", worlds, obs=sense) for sense in senses}
    seconds: dict[str, list[float]] = {sense: [] for sense in senses}
    for env in envs.values():
        cpu_seconds(env, actions[:3])  # loads its kernels
    for _ in range(ROUNDS):
        for sense, env in envs.items():
            if sum(seconds[sense]) < ENOUGH_SECONDS:
                seconds[sense].append(cpu_seconds(env, actions))
    return {sense: worlds * steps / statistics.median(own) for sense, own in seconds.items()}


def speed(flags: argparse.Namespace) -> bool:
    columns = [rates(flags.senses, *column) for column in SPEED_COLUMNS]
    tasks = list(dict.fromkeys(task for task, _, _ in SPEED_COLUMNS))
    titles = [f"Steps a CPU second, {task} x {worlds}" for task, worlds, _ in SPEED_COLUMNS]
    print(table_header("Sense", *titles, *(f"Bytes a transition, {task}" for task in tasks)))
    for sense in flags.senses:
        sizes = [expected_bytes(TaskEnvSpec(load_task(task, {"obs": sense})).space_spec()) for task in tasks]
        speeds = [float(f"{column[sense]:.3g}") for column in columns]
        print(table_row([f"`{sense}`", *(f"{value:,.0f}" for value in [*speeds, *sizes])]))
    if not {"objects", "vector"} <= set(flags.senses):
        return True
    ratios = [column["objects"] / column["vector"] for column in columns]
    passed = min(ratios) >= MIN_OBJECTS_RATIO
    print(f"objects / vector: {', '.join(f'{ratio:.2f}' for ratio in ratios)}: {'pass' if passed else 'FAIL'}")
    return passed


def sense_names(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(SENSES):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SENSES)}")
    return names


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        allow_abbrev=False,
        epilog="With `follow`, any other flag goes to `train`, such as --serial or --set.",
    )
    parser.add_argument("part", choices=["follow", "speed"])
    parser.add_argument("--senses", type=sense_names, default=list(SENSES), metavar="NAME,...")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=100_000)
    default_out = Path("runs", time.strftime("senses-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=default_out, help="runs that it has already are only scored")
    flags, train_flags = parser.parse_known_args()
    if train_flags and flags.part == "speed":
        parser.error(f"unrecognized arguments: {' '.join(train_flags)}")
    torch.set_num_threads(1)  # more only spin, on batches this small
    sys.exit(not (follow(flags, train_flags) if flags.part == "follow" else speed(flags)))
