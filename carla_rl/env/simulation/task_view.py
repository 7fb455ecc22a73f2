"""Running worlds as another task's observations and actions show them, for a driver that was trained with those."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore


class TaskView(VectorEnv[Any, Any, Any]):
    """A driver takes it for its environment. It cannot be stepped."""

    def __init__(self, core: SimulatedEnvCore, task: TaskConfig) -> None:
        builder = task.observation_builder(task)
        self._core = core
        self._observer = builder.observer(core.town)
        self.kind = task.kind
        self.num_envs = len(core.state.ending)
        self.single_observation_space = builder.space()
        self.single_action_space = self.kind.action_set.space()
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @property
    def core(self) -> SimulatedEnvCore:
        return self._core

    def observe(self) -> Any:
        return self._observer(self._core.state)
