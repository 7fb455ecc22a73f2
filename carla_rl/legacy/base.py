"""What the legacy environments share."""

from __future__ import annotations

import abc
from typing import Any

from carla_rl.env.gym_env import DrivingEnv
from carla_rl.env.render import draw_scene
from carla_rl.env.simulation.lazy_core import LazyCore
from carla_rl.env.tasks.base import TaskKind
from carla_rl.legacy.params import Params


class LegacyEnv(DrivingEnv):
    """Has Gymnasium's five-value step."""

    def _make_core(self, params: Params, kind: TaskKind) -> LazyCore:  # type: ignore[override]
        return LazyCore(kind, 1, params.town, params.server, mode="train")

    @property
    def state_space(self) -> Any:
        return self.observation_space


class OldGymApi(abc.ABC):
    """Wraps a LegacyEnv in the interface of Gym before 0.26, whose step returns four values."""

    action_space: Any
    observation_space: Any

    def __init__(self, env: LegacyEnv) -> None:
        self._env = env
        self._next_seed: int | None = None

    @property
    def state_space(self) -> Any:
        return self.observation_space

    @abc.abstractmethod
    def reset(self) -> Any: ...

    @abc.abstractmethod
    def step(self, action: Any) -> tuple[Any, float, bool, Any]: ...

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seeds the next reset."""
        self._next_seed = seed
        return [seed]

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        seed = self._next_seed
        self._next_seed = None
        return self._env.reset(seed=seed)

    def render(self, mode: str = "human") -> Any:
        """An image from above for "rgb_array"; otherwise nothing, as in the originals."""
        core = self._env.core
        return draw_scene(core.town, core.state, 0) if mode == "rgb_array" else None

    def close(self) -> None:
        self._env.close()
