"""A kind of task in one file: come to rest at a line on the route, without overshooting it."""

import numpy as np

from carla_rl.env import termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.features import DISTANCE_SCALE, Feature
from carla_rl.env.tasks.route.task import RouteTask
from carla_rl.settings import Settings, setting


class StopLineConfig(Settings):
    distance: float = setting(40.0, "From the start to the line, m", gt=0)
    tolerance: float = setting(2.0, "How far from the line the car may stop, m", gt=0)


class StoppingConfig(TaskConfig):
    stop_line: StopLineConfig


def to_line(state):
    return state.frenet["start"] + state.task.stop_line.distance - state.frenet["s"]


class StoppingTask(RouteTask):
    Config = StoppingConfig
    unsupported_settings = ("traffic",)
    has_driving_score = False
    ending_captions = {"goal": "stopped at the line"}  # noqa: RUF012
    state_features = (Feature(1, lambda state: to_line(state)[:, None] / DISTANCE_SCALE),)

    def update_safe_speed(self, state):
        state.safe_speed[:] = np.sqrt(2 * 4.0 * np.maximum(to_line(state), 0))

    def update_endings(self, state):
        super().update_endings(state)
        tolerance = self.task.stop_line.tolerance
        at_rest = np.abs(state.velocity[:, 0]) < 0.5
        state.ending[at_rest & (np.abs(to_line(state)) < tolerance)] = termination.GOAL
        state.ending[to_line(state) < -tolerance] = termination.OFF_ROUTE

    def reward_fn(self):
        return lambda state: {"stopped": 1.0 * self.succeeded(state)}

    def terminated(self, state):
        return termination.failed(state) | self.succeeded(state)

    def succeeded(self, state):
        return state.ending == termination.GOAL
