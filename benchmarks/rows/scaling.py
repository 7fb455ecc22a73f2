"""Time and memory at ten times the usual size. Each measurement has a process of its own."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import set_flags

from rows import Row, stepping

ROAD = (
    '<road id="{0}" length="500" junction="-1"><planView><geometry s="0" x="{1}" y="{2}" hdg="0" length="500">'
    '<arc curvature="0.002"/></geometry></planView><lanes><laneSection s="0"><left>{3}</left><center><lane id="0"/>'
    "</center><right>{4}</right></laneSection></lanes></road>"
)
LANE = '<lane id="{}" type="driving"><width sOffset="0" a="3.5" b="0" c="0" d="0"/></lane>'


def _step_microseconds(env: gym.vector.VectorEnv) -> float:
    env.reset(seed=0)
    stepping.rate(env, 0.1)
    return 1e6 * env.num_envs / stepping.rate(env, 0.5)


def replay(factor: int, folder: Path) -> float:
    """From `vector`: ten times the usual replay of views would take 20 GB."""
    from carla_rl.agents.replay.buffer import ReplayBuffer
    from carla_rl.env.config.files import load_task
    from carla_rl.runs.env_spec import TaskEnvSpec

    buffer = ReplayBuffer(TaskEnvSpec(load_task("Straight", {"obs": "vector"})).space_spec(), 300_000 * factor, 1, 1000)
    for _ in range(300 * factor):
        buffer.shards[0].append({"observation": 1.0}, linked=True)
    rng = np.random.default_rng(0)
    started_at = time.perf_counter()
    batches = 2000
    for _ in range(batches):
        buffer.sample(128, rng)
    return 1e6 * (time.perf_counter() - started_at) / batches


def worlds(factor: int, folder: Path) -> float:
    return _step_microseconds(gym.make_vec("CarlaRL/Straight-v0", 32 * factor))


def traffic(factor: int, folder: Path) -> float:
    return _step_microseconds(
        gym.make_vec("CarlaRL/Town-v0", 32, traffic={"vehicles": 20 * factor, "walkers": 50 * factor})
    )


def town(factor: int, folder: Path) -> float:
    roads = (
        ROAD.format(i + 1, i // 10 * 600, i % 10 * 300, LANE.format(1), LANE.format(-1)) for i in range(5 * factor)
    )
    path = folder / "town.xodr"
    path.write_text(f'<OpenDRIVE><header name="{folder.name}"/>{"".join(roads)}</OpenDRIVE>')
    started_at = time.perf_counter()
    env = gym.make_vec("CarlaRL/Follow-v0", 32, town=path)
    env.reset(seed=0)
    for _ in range(100):
        env.step(np.zeros((32, 2)))
    return 1000 * (time.perf_counter() - started_at)


def run_length(factor: int, folder: Path) -> float:
    """In one process, from `vector`, with a replay that is full in both."""
    import contextlib
    import io

    from carla_rl import train
    from carla_rl.runs.metrics import read_rows

    arguments = ["--task", "Straight", "--obs", "vector", "--serial", "--steps", str(30_000 * factor)]
    changes = set_flags({"collect.replay_size": 10_000, "eval.every": 10_000, "eval.videos": 0, "eval.final_videos": 0})
    with contextlib.redirect_stdout(io.StringIO()):
        train.main([*arguments, *changes, "--out", str(folder / "run")])
    evaluations = read_rows(folder / "run" / "evals.jsonl")
    before = evaluations[-3]
    last = evaluations[-1]
    return 1e6 * (last["seconds"] - before["seconds"]) / (last["step"] - before["step"])


def _measure(case: Callable[[int, Path], float], factor: int) -> tuple[float, float]:
    """The case's time, and the peak memory of this process in MB. `getrusage` would give the parent's, if greater."""
    with tempfile.TemporaryDirectory() as folder:
        duration = case(factor, Path(folder))
    (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return duration, int(peak_kb) / 1024


def rows(folder: Path) -> Iterator[Row]:
    for case, name, unit, max_ratio, repeats in (
        (replay, "replay", "µs to draw a batch", 10, 3),
        (worlds, "worlds", "µs a batched step", 10, 3),
        (traffic, "traffic", "µs a batched step", 10, 3),
        (town, "town", "ms to compile, make and step 100 times", 10, 3),
        (run_length, "run length", "µs a step at the end", 1.2, 1),
    ):
        results: dict[int, list[tuple[float, float]]] = {10: [], 1: []}
        for factor in [1, 10] * repeats:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[factor].append(pool.submit(_measure, case, factor).result())
        for column, label in enumerate((unit, "peak MB of the process")):
            large = [result[column] for result in results[10]]
            usual = [result[column] for result in results[1]]
            yield Row(f"Ten times the {name}: {label}", large, usual, max_ratio=max_ratio)
