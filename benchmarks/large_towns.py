"""What a large town costs, beside a small one: to compile, to load, in memory, to step and to record.

python benchmarks/large_towns.py [--town Town12] [--beside Town01] [--only first-use,load,memory,step,record]
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil
from common import table_header, table_row

import carla_rl
from carla_rl.files import home
from carla_rl.roads import catalog

NUM_PROCESSES = 4  # that share a town
BATCH = 64
ROUNDS = 6  # in which the two towns take turns
ROUND_STEPS = {1: 1000, BATCH: 200}  # by the number of environments
NUM_EPISODES = 16

SPAWN = multiprocessing.get_context("spawn")


def cpu_seconds() -> float:
    """Of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def seconds_to_observe(task: str, town: str) -> float:
    start = cpu_seconds()
    with contextlib.closing(gym.make(f"CarlaRL/{task}-v1", town=town)) as env:
        env.reset(seed=0)
        return cpu_seconds() - start


def seconds_to_compile(town: str) -> float:
    start = cpu_seconds()
    catalog.load(town)
    return cpu_seconds() - start


def print_row(name: str, large: float, small: float, comparison: str) -> None:
    print(table_row([name, f"{large:.3g}", f"{small:.3g}", comparison]), flush=True)


def first_use(towns: list[str]) -> None:
    """In an empty cache."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.environ.update, CARLA_RL_HOME=str(home()))
        os.environ["CARLA_RL_HOME"] = folder
        for town in towns:
            compiling = in_new_process(seconds_to_compile, town)
            seconds.append((compiling, compiling + in_new_process(seconds_to_observe, "Navigate", town)))
    for name, pair in zip(
        ("Compiling", "First use: that and Navigate's tables"), zip(*seconds, strict=True), strict=True
    ):
        print_row(f"{name}, CPU s", *pair, "")


def load(towns: list[str]) -> None:
    for task in ("Town", "Navigate"):
        large, small = (min(in_new_process(seconds_to_observe, task, town) for _ in range(2)) for town in towns)
        print_row(f"From `gym.make` to {task}'s first observation, CPU s", large, small, f"{large - small:+.2f} s")


def _hold_town(town: str, barrier: Barrier) -> None:
    env = gym.make("CarlaRL/Navigate-v1", town=town)
    env.reset(seed=0)
    barrier.wait()  # it is loaded
    barrier.wait()  # it has been measured


def megabytes_each(town: str) -> tuple[float, float]:
    """The mean proportional and private memory of processes that hold the town."""
    barrier = SPAWN.Barrier(NUM_PROCESSES + 1, timeout=600)
    processes = [SPAWN.Process(target=_hold_town, args=(town, barrier)) for _ in range(NUM_PROCESSES)]
    for process in processes:
        process.start()
    barrier.wait()
    usages = [psutil.Process(process.pid).memory_full_info() for process in processes]
    barrier.wait()
    for process in processes:
        process.join()
    return statistics.mean(each.pss for each in usages) / 1e6, statistics.mean(each.uss for each in usages) / 1e6


def memory(towns: list[str]) -> None:
    pairs = zip(*map(megabytes_each, towns), strict=True)
    for name, (large, small) in zip(("PSS", "Private memory"), pairs, strict=True):
        print_row(f"{name} of each of {NUM_PROCESSES} processes, MB", large, small, f"{large - small:+.0f} MB")


class Stepper:
    """The expert drives, and only the environment's steps and resets are timed."""

    def __init__(self, task: str, town: str, obs: str, num_envs: int) -> None:
        self._num_envs = num_envs
        if num_envs == 1:
            self._env: Any = gym.make(f"CarlaRL/{task}-v1", town=town, obs=obs)
        else:
            self._env = gym.make_vec(f"CarlaRL/{task}-v1", num_envs, town=town, obs=obs)
        self._expert = carla_rl.Expert(self._env)
        self._observation, _ = self._env.reset(seed=0)

    def microseconds_per_step(self) -> float:
        steps = ROUND_STEPS[self._num_envs]
        seconds = 0.0
        for _ in range(steps):
            action = self._expert(self._observation)
            start = time.process_time()
            self._observation, _, terminated, truncated, _ = self._env.step(action)
            if self._num_envs == 1 and (terminated or truncated):
                self._observation, _ = self._env.reset()
            seconds += time.process_time() - start
        return 1e6 * seconds / steps / self._num_envs


def step(towns: list[str]) -> None:
    for task in ("Town", "Navigate"):
        for obs in ("bev", "vector"):
            for num_envs in ROUND_STEPS:
                steppers = [Stepper(task, town, obs, num_envs) for town in towns]
                rounds = [[stepper.microseconds_per_step() for stepper in steppers] for _ in range(1 + ROUNDS)]
                large, small = map(statistics.mean, zip(*rounds[1:], strict=True))  # the first loads the kernels
                batch = "single" if num_envs == 1 else f"batch of {num_envs}"
                print_row(f"A step of {task} from `{obs}`, {batch}, CPU µs", large, small, f"{large / small:.2f} x")


def episode_costs(town: str) -> tuple[float, float, float]:
    """The seconds to store Navigate's episodes with their town, their KB for 100 steps, and the seconds to open one."""
    from carla_rl.env.config.files import load_task
    from carla_rl.evaluation import metrics
    from carla_rl.evaluation.envs import EvalEnvs
    from carla_rl.runs.episode_archive import EpisodeArchive, store

    task = load_task("Navigate", {"towns": [town]})
    episodes = EvalEnvs(task, None, NUM_EPISODES).drive(carla_rl.Expert, 0)
    rows = list(map(metrics.row, episodes))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "episodes.zip")
        start = cpu_seconds()
        store(path, {"task": task.as_dict()}, rows, episodes)
        stored = cpu_seconds()
        EpisodeArchive(path).episodes([0])
        steps = sum(len(episode.rewards) for episode in episodes)
        return stored - start, path.stat().st_size / 10 / steps, cpu_seconds() - stored


def record(towns: list[str]) -> None:
    names = (f"Storing {NUM_EPISODES} episodes and their town, CPU s", "KB for 100 stored steps", "Opening one, CPU s")
    for name, (large, small) in zip(names, zip(*map(episode_costs, towns), strict=True), strict=True):
        print_row(name, large, small, f"{large / small:.1f} x")


MEASUREMENTS = {"first-use": first_use, "load": load, "memory": memory, "step": step, "record": record}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--town", default="Town12")
    parser.add_argument("--beside", default="Town01")
    parser.add_argument("--only", default=",".join(MEASUREMENTS))
    args = parser.parse_args()
    names = args.only.split(",")
    if not set(names) <= set(MEASUREMENTS):
        parser.error(f"--only takes some of {', '.join(MEASUREMENTS)}")
    towns = [str(catalog.find(town)) for town in (args.town, args.beside)]
    for town in towns if names != ["first-use"] else towns[1:]:
        in_new_process(seconds_to_observe, "Navigate", town)  # fills the caches, that of the kernels too
    print(table_header("Measurement", *(Path(town).stem for town in towns), "Comparison"))
    for name in names:
        MEASUREMENTS[name](towns)


if __name__ == "__main__":
    main()
