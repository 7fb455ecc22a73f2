"""The next signal on the route: whether it is red, yellow or green, and how far off. All 0 if none in range is on."""

from __future__ import annotations

import numpy as np

from carla_rl.env.obs.features import DISTANCE_SCALE, Feature
from carla_rl.env.state import SENSING_RANGE, EnvState
from carla_rl.sim.scene import Light

SIZE = 4


def _traffic_light(state: EnvState) -> np.ndarray:
    point = state.route_set.points[state.frenet["index"]]
    worlds = np.flatnonzero(point["to_light"] < SENSING_RANGE)
    colours = state.scene.lights[worlds, point["light"][worlds]]
    is_on = colours != Light.OFF
    worlds = worlds[is_on]

    numbers = np.zeros((len(state.frenet), SIZE))
    numbers[worlds, colours[is_on]] = 1
    numbers[worlds, 3] = point["to_light"][worlds] / DISTANCE_SCALE
    return numbers


TRAFFIC_LIGHT = Feature(SIZE, _traffic_light)
