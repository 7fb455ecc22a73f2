"""The memory that a transition takes in the replay buffer, as the kernel counts it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

import carla_rl
from carla_rl.agents.replay.buffer import Shard, transition_bytes
from carla_rl.env.config.files import load_task
from carla_rl.runs.env_spec import TaskEnvSpec
from rows import Row

TASKS = ("Straight", "Curve", "Lane", "Follow", "Junction", "Roundabout", "Navigate", "Town")
WORLDS = 32
ROWS = 100
LAPS = 4  # of the ring; a page that one frame has needed stays in use
TARGET_BYTES = 3000


def resident_bytes(task: str, obs: str = "bev") -> float:
    """While the expert drives."""
    space_spec = TaskEnvSpec(load_task(task, {"obs": obs})).space_spec()
    shard = Shard(space_spec, ROWS, WORLDS)
    envs = gym.make_vec(f"CarlaRL/{task}-v1", WORLDS, obs=obs)
    envs.reset(seed=0)
    expert = carla_rl.Expert(envs)
    for _ in range(LAPS * ROWS):
        shard.append(space_spec.pack(envs.step(expert())[0]), linked=True)
    return 512 * os.fstat(shard.block.file.descriptor).st_blocks / (ROWS * WORLDS)


def rows(folder: Path) -> Iterator[Row]:
    packed = transition_bytes(TaskEnvSpec(load_task("Straight")).space_spec())
    sizes = [resident_bytes(task) for task in TASKS]
    max_ratio = round(TARGET_BYTES / packed, 3)
    name = f"Bytes a `bev` transition in replay, over {len(TASKS)} tasks; bit-packed only"
    yield Row(name, sizes, [packed], max_ratio=max_ratio)
    yield Row("The same for the worst of them", [max(sizes)], [packed], max_ratio=max_ratio)
    packed = transition_bytes(TaskEnvSpec(load_task("Drive", {"obs": "bev"})).space_spec())
    yield Row("The same for Drive's larger view", [resident_bytes("Drive")], [packed])
