"""What every type of observation has."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from carla_rl.env import plugins
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.ego_state import EGO_STATE
from carla_rl.env.obs.features import Feature, clip_and_join, number_space
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town

Observer = Callable[[EnvState], Any]
"""Returns a fresh batch of observations."""


class ObservationBuilder(abc.ABC):
    """One value of the setting `obs`."""

    settings_table: ClassVar[str | None] = None
    """The task's table that shapes it, which a policy must be given again wherever it drives."""

    uses_camera: ClassVar[bool] = False
    """Whether a server must carry the front camera."""

    stands_alone: ClassVar[bool] = False
    """Whether no list may hold it. A list takes only numbers, and dictionaries that have those as `state`."""

    def __init__(self, task: TaskConfig) -> None:
        self.task = task
        users_own = [Feature(plugin.size, plugin) for plugin in plugins.observations(task)]
        self._features = [*self.features(), *users_own, *task.kind.state_features]

    def body_range(self) -> float:
        """How far off it can show a road user, if the task's view does not reach as far, m. Episodes keep those."""
        return 0.0

    def features(self) -> list[Feature]:
        """The numbers that it has between the ego's state and any that the user or the kind of task adds."""
        return []

    def numbers_space(self) -> spaces.Box:
        return number_space(EGO_STATE.size + sum(feature.size for feature in self._features))

    def numbers(self, state: EnvState) -> np.ndarray:
        """float32 (worlds, size): the ego's state and all other features."""
        ego_state = EGO_STATE.compute(state)
        if not self._features:
            return ego_state  # it is clipped already
        return clip_and_join([ego_state, *(feature.compute(state) for feature in self._features)])

    def image_bits(self) -> dict[str, tuple[int, ...]]:
        """For each of its images, how many bits each channel really uses. Replay stores no more."""
        return {}

    def set_roles(self) -> dict[str, str]:
        """If it has a padded set: the role "set" for the key of its rows, and "mask" for that of their mask."""
        return {}

    @abc.abstractmethod
    def space(self) -> spaces.Space[Any]:
        """Of one world's observation."""

    @abc.abstractmethod
    def observer(self, town: Town) -> Observer: ...
