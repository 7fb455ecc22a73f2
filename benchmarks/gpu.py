"""Updates and steps a second on a GPU, with and without CUDA graphs, beside Stable-Baselines3 on the same GPU.

It needs the `benchmark` extra, and is sized for under 8 minutes. Each figure is one measurement.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from common import isolate, table_header
from peers.sb3_sac import make_sac
from rows import Row, ppo
from rows.learning import update_rate_alone

from carla_rl import Trainer
from carla_rl.training.runtime import resources

BATCH_SIZES = (32, 256, 1024)
SECONDS = 3.0
WORLDS_PER_ACTOR = 128
MAX_ACTORS = 8


def sb3_update_rate(batch_size: int, device: str) -> float:
    """With drawing each batch, as ours is timed."""
    settings = Trainer(task="Straight", settings={"agent.batch_size": batch_size}).settings
    model = make_sac(settings, device).learn(settings["collect"]["warmup"] + 2 * settings["collect"]["num_envs"])
    updates = 0
    started_at = time.monotonic()
    while time.monotonic() < started_at + SECONDS:
        model.train(10, batch_size)  # it reads each loss back, and so waits for the GPU
        updates += 10
    return updates / (time.monotonic() - started_at)


def rows(folder: Path, device: str) -> Iterator[Row]:
    for batch_size in BATCH_SIZES:
        theirs = sb3_update_rate(batch_size, device)
        for capture in ("off", "on"):
            settings = {"agent.batch_size": batch_size, "agent.capture": capture}
            ours = update_rate_alone(SECONDS, device, draws=True, **settings)
            yield Row(f"DSAC's updates a second from `bev`, batch {batch_size}, capture {capture}", [ours], [theirs])

    actors = min(max(resources.cores() // 2, 1), MAX_ACTORS)
    worlds = actors * WORLDS_PER_ACTOR
    sizes = {"collect.num_envs": worlds, "agent.ppo.rollout_steps": 64 * worlds, "agent.batch_size": 4 * worlds}
    theirs = ppo.sb3_rate(min(resources.cores(), 4), device, rollouts=2, **sizes)
    for capture, inference in (("off", "cpu"), ("on", "cpu"), ("on", "auto")):
        settings = {**sizes, "actors": actors, "agent.capture": capture, "collect.device": inference}
        ours = ppo.our_rate(folder / f"ppo-{capture}-{inference}", device, **settings)
        name = f"PPO's steps a second on Drive, {actors} actors, capture {capture}, collect.device {inference}"
        yield Row(name, [ours], [theirs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try the benchmark itself")
    flags = parser.parse_args()
    if flags.device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Run `carla-rl doctor`, or give --device cpu.")
    print(table_header("Measure", "Ours", "SB3", "Ratio", "Target", "Met"))
    with tempfile.TemporaryDirectory() as scratch:
        isolate(Path(scratch, "gpu"))
        for row in rows(Path(scratch, "gpu"), flags.device):
            print(row, flush=True)
