"""What a run learns: a driving task or another Gymnasium environment, behind one interface."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from carla_rl.agents.replay.her import GoalRewardFn
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.env.config.files import read_task
from carla_rl.env.config.task import TaskConfig, policy_io_settings
from carla_rl.env.gym_env import make_vector_env
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import ServerAddress

Vector = VectorEnv[Any, Any, Any]

ROUTES_TASK = "Drive"  # the default with --routes
GENERATED_ONLY = {"types": (), "count": 1}  # its settings for generated routes, as a route file needs them


@dataclasses.dataclass(frozen=True)
class TaskEnvSpec:
    task: TaskConfig

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def version(self) -> int:
        return self.task.version

    @property
    def num_towns(self) -> int:
        """Each needs an actor."""
        return len(self.task.towns)

    def as_config(self) -> dict[str, Any]:
        """Its part of a run's config."""
        return {"task": self.task.as_dict()}

    def notes(self) -> dict[str, Any]:
        """The same, as policies, checkpoints and episodes store it."""
        return {"task": self.task.as_stored()}

    def fixed_settings(self) -> dict[str, Any]:
        """By dotted key, those that cannot change when a run is resumed."""
        fixed = policy_io_settings(self.task.as_dict()) | self.task.kind.fixed_settings()
        return {f"task.{key}": value for key, value in fixed.items()}

    def space_spec(self) -> SpaceSpec:
        observation = self.task.observation_builder(self.task)
        action_space = self.task.kind.action_set.space()
        space_spec = SpaceSpec.of(observation.space(), action_space, observation.image_bits(), observation.set_roles())
        return dataclasses.replace(space_spec, agents=self.task.kind.num_agents)

    def goal_reward_fn(self) -> GoalRewardFn:
        return self.task.kind.judge_goals

    def check_reports_cost(self) -> None:
        """Every task does."""

    def seed(self, kind: SeedSet, seed: int, stream: int = 0) -> int:
        """The first seed of a stream of episodes."""
        return kind.first(seed, stream)

    def open(self, index: int, server: ServerAddress | None, worlds: int) -> Vector:
        """The training environment of the actor with that index."""
        return make_vector_env(self.task, index, server, worlds, "train")


@dataclasses.dataclass(frozen=True)
class ExternalEnvSpec:
    env: ExternalEnvConfig
    version = None  # it is part of the id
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

    def check_reports_cost(self) -> None:
        self.env.check_reports_cost()

    def seed(self, kind: SeedSet, seed: int, stream: int = 0) -> int:
        """Below 2³¹, as many environments require. The three sets still share none."""
        return (kind.value << 29) + zlib.crc32(f"{seed} {stream}".encode()) % 2**28

    def open(self, index: int, server: ServerAddress | None, worlds: int) -> Vector:
        return self.env.make_vec(worlds)


EnvSpec = TaskEnvSpec | ExternalEnvSpec


def env_spec_from(values: Mapping[str, Any], source: str = "") -> EnvSpec:
    """From the values of a config, or the notes of a policy."""
    if values.get("env"):
        return ExternalEnvSpec(ExternalEnvConfig.parse(values["env"], source))
    return TaskEnvSpec(TaskConfig.parse(values.get("task", {}), source))


def named_env(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The `task` or `env` values that the flags name, if any. Our own Gymnasium ids are tasks."""
    if flags.get("env") and not flags["env"].startswith("CarlaRL/"):
        return {"env": {"id": flags["env"]}}
    name = flags.get("task") or flags.get("env")
    return {"task": read_task(name)} if name else {}
