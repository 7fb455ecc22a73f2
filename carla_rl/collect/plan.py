"""Divides a data set into batches. Each has seeds of its own and becomes a chunk, whichever worker drives it."""

from __future__ import annotations

from typing import NamedTuple

from carla_rl.agents.replay.buffer import transition_bytes
from carla_rl.collect.noise import Noise
from carla_rl.env.config.task import TaskConfig
from carla_rl.evaluation.suites import DriverFactory
from carla_rl.runs.datasets.chunks import CHUNK_BYTES
from carla_rl.runs.datasets.index import Header
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec

BATCH_STEPS = 8192
SERVER_BATCH_STEPS = 1024  # about a minute on Unreal, which is what an interruption then loses
MIN_BATCHES = 4  # in each town, so that all get about the same share
MAX_WORLDS = 64
LONG_EPISODE = 400  # steps; where the time limit is longer, episodes mostly end before it
SEEDS_PER_BATCH = 2 * BATCH_STEPS  # more than it can have episodes


class Job(NamedTuple):
    """All that decides a batch's episodes, but its number."""

    recorded: EnvSpec
    seen: EnvSpec  # by the driver
    simulated: TaskConfig | None  # None for another Gymnasium environment
    make_driver: DriverFactory
    noise: Noise
    header: Header
    first_seed: int
    batch_steps: int  # a batch starts episodes until it has this many steps, and then finishes them
    worlds: int

    def seed_of(self, batch: int) -> int:
        """That of its first episode. The others follow it."""
        return self.first_seed + batch * SEEDS_PER_BATCH


def batch_steps(recorded: EnvSpec, header: Header, steps: int, on_servers: bool) -> int:
    """With several towns a server loads one for each batch, so those batches stay long."""
    most = SERVER_BATCH_STEPS if on_servers and recorded.num_towns == 1 else BATCH_STEPS
    affordable = CHUNK_BYTES // transition_bytes(header.space_spec)
    return max(min(most, affordable, steps // (MIN_BATCHES * recorded.num_towns)), 1)


def worlds_for(recorded: EnvSpec, steps: int) -> int:
    """How many drive a batch of that many steps at once."""
    if not isinstance(recorded, TaskEnvSpec):
        return 1
    episode_steps = min(recorded.task.max_steps, LONG_EPISODE) * recorded.task.kind.num_agents
    return min(max(steps // episode_steps, 1), MAX_WORLDS)
