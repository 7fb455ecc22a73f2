"""What a run learns: a driving task or another Gymnasium environment, behind one interface."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from carla_rl.agents.replay.her import GoalRewardFn
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.env.config.files import read_task
from carla_rl.env.config.gym_env import GymEnvConfig
from carla_rl.env.config.task import TaskConfig, policy_io_settings
from carla_rl.env.gym_env import make_vector_env
from carla_rl.env.obs import action_space, image_bits, observation_space
from carla_rl.env.tasks.parking import goals
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import Server


@dataclasses.dataclass(frozen=True)
class TaskEnvSpec:
    task: TaskConfig

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def num_towns(self) -> int:
        """How many different environments it has; each needs an actor."""
        return len(self.task.towns)

    def as_config(self) -> dict[str, Any]:
        return {"task": self.task.as_dict()}

    def notes(self) -> dict[str, Any]:
        """As policies, checkpoints and episodes store it."""
        return {"task": self.task.as_stored()}

    def fixed_settings(self) -> dict[str, Any]:
        """By dotted key, those that cannot change when a run is resumed."""
        values = self.task.as_dict()
        fixed = policy_io_settings(values)
        fixed["lot"] = values.get("lot")  # the goals in replay, and their rewards, are in its terms
        return {f"task.{key}": value for key, value in fixed.items()}

    def space_spec(self) -> SpaceSpec:
        space_spec = SpaceSpec.of(observation_space(self.task), action_space(), image_bits(self.task))
        return dataclasses.replace(space_spec, agents=self.task.num_agents)

    def goal_reward_fn(self) -> GoalRewardFn:
        assert self.task.lot is not None
        return functools.partial(goals.judge, self.task.lot)

    def seed(self, kind: SeedSet, seed: int, stream: int = 0) -> int:
        return kind.first(seed, stream)

    def open(self, index: int, server: Server | None, worlds: int) -> Vector:
        return make_vector_env(self.task, index, server, worlds, "train")


@dataclasses.dataclass(frozen=True)
class GymEnvSpec:
    env: GymEnvConfig
    num_towns = 1

    @property
    def name(self) -> str:
        return self.env.id

    def as_config(self) -> dict[str, Any]:
        return {"env": self.env.as_dict()}

    def notes(self) -> dict[str, Any]:
        return {"env": self.env.as_stored()}

    def fixed_settings(self) -> dict[str, Any]:
        return {}

    def space_spec(self) -> SpaceSpec:
        return SpaceSpec.of(*self.env.spaces(), {})

    def goal_reward_fn(self) -> GoalRewardFn:
        return self.env.goal_reward_fn()

    def seed(self, kind: SeedSet, seed: int, stream: int = 0) -> int:
        """Below 2³¹, as many environments require. The three sets still share none."""
        return (kind.value << 29) + zlib.crc32(f"{seed} {stream}".encode()) % 2**28

    def open(self, index: int, server: Server | None, worlds: int) -> Vector:
        return self.env.make_vec(worlds)


EnvSpec = TaskEnvSpec | GymEnvSpec


def env_spec_from(notes: Mapping[str, Any], source: str = "") -> EnvSpec:
    """The problem of a config's or a policy's values."""
    if notes.get("env"):
        return GymEnvSpec(GymEnvConfig.parse(notes["env"], source))
    return TaskEnvSpec(TaskConfig.parse(notes.get("task", {}), source))


Vector = VectorEnv[Any, Any, Any]


def named_env(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The `task` or `env` values that the flags name, if any. Our own Gymnasium ids are tasks."""
    if flags.get("env") and not flags["env"].startswith("CarlaRL/"):
        return {"env": {"id": flags["env"]}}
    name = flags.get("task") or flags.get("env")
    return {"task": read_task(name)} if name else {}
