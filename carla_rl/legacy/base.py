"""What the ancestors' environments share."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from carla_rl.env.batch import make_simulator
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.gym_env import DrivingEnv
from carla_rl.legacy.params import Params
from carla_rl.sim.scene import Simulator


class AncestorEnv(DrivingEnv):
    """Has Gymnasium's five-value step."""

    def _open(self, params: Params, task: TaskConfig, pose: Callable[[TaskConfig, Simulator], EnvCore]) -> EnvCore:  # type: ignore[override]
        simulator = make_simulator(1, task, params.town, params.server, evaluating=False)
        try:
            return pose(task, simulator)
        except BaseException:
            simulator.close()
            raise

    @property
    def state_space(self) -> Any:
        return self.observation_space


class FourValues(abc.ABC):
    """The interface of Gym before 0.26."""

    action_space: Any
    observation_space: Any

    def __init__(self, env: AncestorEnv) -> None:
        self._env = env
        self._seed = list[int | None]()

    @property
    def state_space(self) -> Any:
        return self.observation_space

    @abc.abstractmethod
    def reset(self) -> Any: ...

    @abc.abstractmethod
    def step(self, action: Any) -> tuple[Any, float, bool, Any]: ...

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seeds the next reset."""
        self._seed = [seed]
        return [seed]

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        return self._env.reset(seed=self._seed.pop() if self._seed else None)

    def render(self, mode: str = "human") -> Any:
        """A picture from above for "rgb_array"; otherwise nothing, as in the ancestors."""
        from carla_rl.rendering.scene import draw_scene

        core = self._env.core
        return draw_scene(core.simulator.town, core.state, 0) if mode == "rgb_array" else None

    def close(self) -> None:
        self._env.close()
