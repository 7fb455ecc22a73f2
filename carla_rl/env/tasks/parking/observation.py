"""`obs="goal"`: the dictionary that goal-conditioned algorithms take."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.obs.features import clip_and_join, number_space
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking import goals
from carla_rl.env.tasks.parking.config import ParkingConfig
from carla_rl.roads.town import Town


class GoalObservation(ObservationBuilder):
    task: ParkingConfig
    stands_alone = True

    def space(self) -> spaces.Dict:
        goal = number_space(goals.SIZE)
        return spaces.Dict(achieved_goal=goal, desired_goal=goal, observation=self.numbers_space())

    def observer(self, town: Town) -> Observer:
        return self._observe

    def _observe(self, state: EnvState) -> dict[str, np.ndarray]:
        return {
            "achieved_goal": clip_and_join([goals.achieved(self.task.lot, state)]),
            "desired_goal": goals.desired(self.task.lot, state),
            "observation": self.numbers(state),
        }
