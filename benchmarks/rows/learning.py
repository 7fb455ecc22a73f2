"""Time to a policy, beside Stable-Baselines3; and how much of the learner's speed a real run keeps."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import meets_straight

from carla_rl.runs.metrics import read_rows
from rows import Row, training

SEEDS = range(5)
PATIENCE = 240.0  # seconds; a peer that has not solved it by then counts as if it had


def ours(out: Path, seed: int) -> float:
    began = time.monotonic()
    with training(out, "--seed", seed) as run:
        while not any(map(meets_straight, read_rows(out / "evals.jsonl"))):
            if run.poll() is not None:
                return float("inf")
            time.sleep(0.1)
        return time.monotonic() - began


def theirs(kind: str, seed: int) -> float:
    began = time.monotonic()
    command = [sys.executable, "-m", "rows.sb3", kind, str(seed)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=Path(__file__).parent.parent, timeout=PATIENCE, stdout=sys.stderr)
    return time.monotonic() - began


def solving(folder: Path) -> Iterator[Row]:
    times = [(ours(folder / f"solve-{seed}", seed), theirs("tuned", seed)) for seed in SEEDS]
    own, tuned = zip(*times, strict=True)
    yield Row("Seconds to solve Straight from `bev`, 5 seeds; SB3's SAC, tuned", own, tuned, 4, inverse=True)
    yield Row(
        f"The same; SB3's defaults, one seed, stopped at {PATIENCE:.0f} s", own, [theirs("defaults", 0)], None, True
    )


def alone(seconds: float) -> float:
    """Updates a second on one batch, with the threads that a run's learner gets."""
    import numpy as np
    import torch

    from carla_rl.agents.replay.loader import to_batch
    from carla_rl.env.config.files import read_task
    from carla_rl.training import actor, learner, shared_state
    from carla_rl.training.config import resolve as plan
    from carla_rl.training.config.schema import Config
    from carla_rl.training.runtime import resources

    resources.keep_freed_memory()
    run = shared_state.SharedState(
        made := plan.make_plan(Config.parse({"task": read_task("Straight"), "device": "cpu"}), print)
    )
    torch.set_num_threads(made.learner_threads)
    algorithm = learner.Learner(run).algorithm
    driver = actor.Actor(run, 0, run.replay.shards[0])
    driver.open()
    while run.warming_up:
        driver.step()
    drawn = run.replay.sample(made.config.agent.batch_size, np.random.default_rng(0))
    batch = to_batch(drawn, made.space_spec, made.config.agent, algorithm.device)
    for _ in range(10):
        algorithm.learn(batch, 0.5)
    began = time.monotonic()
    first = algorithm.updates
    while time.monotonic() < began + seconds:
        algorithm.learn(batch, 0.5)
    return (algorithm.updates - first) / (time.monotonic() - began)


def updating(folder: Path) -> Iterator[Row]:
    inside = []
    outside = []
    for turn in range(3):
        outside.append(alone(4))
        with training(out := folder / f"update-{turn}", "--device", "cpu") as run:
            while len(points := [row for row in read_rows(out / "metrics.jsonl") if row["updates"] > 50]) < 10:
                assert run.poll() is None
                time.sleep(1)
        inside.append((points[-1]["updates"] - points[0]["updates"]) / (points[-1]["seconds"] - points[0]["seconds"]))
        outside.append(alone(4))
    yield Row("Updates a second in a run, with evaluations and videos; alone on one batch", inside, outside, 0.85)
