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
from rows import Row, rate_between, training, wait_for_metrics

SEEDS = range(5)
TIMEOUT_SECONDS = 240.0  # a baseline that has not solved it by then counts as if it had


def our_seconds(out: Path, seed: int) -> float:
    started_at = time.monotonic()
    with training(out, "--seed", seed) as run:
        while not any(map(meets_straight, read_rows(out / "evals.jsonl"))):
            if run.poll() is not None:
                return float("inf")
            time.sleep(0.1)
        return time.monotonic() - started_at


def sb3_seconds(kind: str, seed: int) -> float:
    started_at = time.monotonic()
    command = [sys.executable, "-m", "rows.sb3", kind, str(seed)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=Path(__file__).parent.parent, timeout=TIMEOUT_SECONDS, stdout=sys.stderr)
    return time.monotonic() - started_at


def solving(folder: Path) -> Iterator[Row]:
    ours = []
    tuned = []
    for seed in SEEDS:
        ours.append(our_seconds(folder / f"solve-{seed}", seed))
        tuned.append(sb3_seconds("tuned", seed))
    yield Row("Seconds to solve Straight from `bev`, 5 seeds; SB3's SAC, tuned", ours, tuned, min_ratio=4, inverse=True)
    defaults = [sb3_seconds("defaults", 0)]
    yield Row(f"The same; SB3's defaults, one seed, stopped at {TIMEOUT_SECONDS:.0f} s", ours, defaults, inverse=True)


def update_rate_alone(seconds: float) -> float:
    """Updates a second on one batch, with the threads that a run's learner gets."""
    import numpy as np
    import torch

    from carla_rl.agents.replay.loader import to_batch
    from carla_rl.env.config.files import read_task
    from carla_rl.training.actor import Actor
    from carla_rl.training.config.resolve import resolve
    from carla_rl.training.config.schema import Config
    from carla_rl.training.learner import Learner
    from carla_rl.training.runtime import resources

    resources.keep_freed_memory()
    resolved = resolve(Config.parse({"task": read_task("Straight"), "device": "cpu"}), print)
    shared = resolved.make_shared_state()
    rate_limiter = resolved.make_rate_limiter(shared)
    learner_config = resolved.learner_config()
    torch.set_num_threads(learner_config.threads)
    algorithm = Learner(learner_config, shared).algorithm
    actor = Actor(resolved.actor_config(0), shared.replay.shards[0], shared.policy, rate_limiter)
    actor.open()
    while rate_limiter.warming_up:
        actor.step()
    transitions = shared.replay.sample(algorithm.settings.batch_size, np.random.default_rng(0))
    batch = to_batch(transitions, resolved.space_spec, algorithm.settings, algorithm.device)
    for _ in range(10):
        algorithm.learn(batch, 0.5)
    started_at = time.monotonic()
    first = algorithm.updates
    while time.monotonic() < started_at + seconds:
        algorithm.learn(batch, 0.5)
    return (algorithm.updates - first) / (time.monotonic() - started_at)


def updating(folder: Path) -> Iterator[Row]:
    in_a_run = []
    on_one_batch = []
    for repeat in range(3):
        on_one_batch.append(update_rate_alone(4))
        out = folder / f"update-{repeat}"
        with training(out, "--device", "cpu") as run:
            points = wait_for_metrics(run, out, count=10, after_updates=50)
        in_a_run.append(rate_between(points[0], points[-1], "updates"))
        on_one_batch.append(update_rate_alone(4))
    name = "Updates a second in a run, with evaluations and videos; alone on one batch"
    yield Row(name, in_a_run, on_one_batch, min_ratio=0.85)
