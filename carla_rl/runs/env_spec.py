"""What a run learns: a driving task or another Gymnasium environment, behind one interface."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

from carla_rl.agents.replay.samplers import Judge
from carla_rl.agents.spaces import Layout
from carla_rl.env.config.gym_env import Foreign
from carla_rl.env.config.task import Task
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.obs import action_space, image_bits, observation_space
from carla_rl.env.tasks import goals
from carla_rl.evaluation.envs import Pulse, Track, open_env
from carla_rl.evaluation.suites import ForeignExaminer, TaskExaminer, Vector
from carla_rl.runs.episode import Seeds
from carla_rl.sim.carla.address import Server
from carla_rl.training.runtime.messages import Ready


def describe(env: Vector) -> Ready:
    if not isinstance(env, DrivingVectorEnv):
        return Ready("gymnasium")
    simulator = env.driving.simulator
    return Ready(simulator.name, simulator.town.name, simulator.town.digest)


@dataclasses.dataclass(frozen=True)
class TaskProblem:
    task: Task

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def places(self) -> int:
        """How many different environments it has; each needs an actor."""
        return len(self.task.towns)

    def notes(self) -> dict[str, Any]:
        return {"task": self.task.as_dict()}

    def layout(self) -> Layout:
        layout = Layout.of(observation_space(self.task), action_space(), image_bits(self.task))
        return dataclasses.replace(layout, agents=self.task.seats)

    def judge(self) -> Judge:
        assert self.task.lot is not None
        return functools.partial(goals.judge, self.task.lot)

    def seed(self, kind: Seeds, seed: int, stream: int = 0) -> int:
        return kind.first(seed, stream)

    def open(self, index: int, server: Server | None, worlds: int) -> Vector:
        return open_env(self.task, index, server, worlds, "train")

    def examiner(self, server: Server | None, episodes: int, beat: Pulse) -> TaskExaminer:
        return TaskExaminer(self.task, Track(self.task, server, episodes, beat), beat)


@dataclasses.dataclass(frozen=True)
class ForeignProblem:
    env: Foreign
    places = 1

    @property
    def name(self) -> str:
        return self.env.id

    def notes(self) -> dict[str, Any]:
        return {"env": self.env.as_dict()}

    def layout(self) -> Layout:
        return Layout.of(*self.env.spaces(), {})

    def judge(self) -> Judge:
        return self.env.judge()

    def seed(self, kind: Seeds, seed: int, stream: int = 0) -> int:
        """Below 2³¹, as many environments require. The three sets still share none."""
        return (kind.value << 29) + zlib.crc32(f"{seed} {stream}".encode()) % 2**28

    def open(self, index: int, server: Server | None, worlds: int) -> Vector:
        return self.env.make_vec(worlds)

    def examiner(self, server: Server | None, episodes: int, beat: Pulse) -> ForeignExaminer:
        return ForeignExaminer(self.env, episodes, beat)


Problem = TaskProblem | ForeignProblem


def problem_in(notes: Mapping[str, Any], source: str = "") -> Problem:
    """The problem of a config's or a policy's values."""
    if notes.get("env"):
        return ForeignProblem(Foreign.parse(notes["env"], source))
    return TaskProblem(Task.parse(notes.get("task", {}), source))
