"""A list of observations, such as `obs=["camera", "bev"]`: the arrays of each, and one `state`."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.obs.features import Feature
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town


class UnionObservation(ObservationBuilder):
    """A member that is numbers alone, as `vector` is, lengthens `state`."""

    def __init__(self, task: TaskConfig) -> None:
        without_users_own = task.model_copy(update={"extra_observations": ()})  # they are called once, for `state`
        self._members = [builder(without_users_own) for builder in task.observation_builders]
        super().__init__(task)

    def body_range(self) -> float:
        return max(member.body_range() for member in self._members)

    def features(self) -> list[Feature]:
        return list(dict.fromkeys(feature for member in self._members for feature in member.features()))

    def image_bits(self) -> dict[str, tuple[int, ...]]:
        return {name: bits for member in self._members for name, bits in member.image_bits().items()}

    def set_roles(self) -> dict[str, str]:
        return {name: role for member in self._members for name, role in member.set_roles().items()}

    def space(self) -> spaces.Dict:
        parts: dict[str, spaces.Space[Any]] = {}
        for member in self._members:
            space = member.space()
            if isinstance(space, spaces.Dict):
                parts.update(space.spaces)
        return spaces.Dict(parts | {"state": self.numbers_space()})

    def observer(self, town: Town) -> Observer:
        observers = [member.observer(town) for member in self._members if isinstance(member.space(), spaces.Dict)]

        def observe(state: EnvState) -> dict[str, np.ndarray]:
            parts: dict[str, np.ndarray] = {}
            for observer in observers:
                parts.update(observer(state))
            parts["state"] = self.numbers(state)
            return parts

        return observe
