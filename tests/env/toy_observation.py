"""An observation in one file: where the route is at three distances ahead, in the car's own axes."""

import numpy as np
from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder

DISTANCES = np.array([5.0, 10.0, 20.0])


class WaypointObservation(ObservationBuilder):
    def space(self):
        waypoints = spaces.Box(-50, 50, (len(DISTANCES), 2), np.float32)
        return spaces.Dict(waypoints=waypoints, state=self.numbers_space())

    def observer(self, town):
        return lambda state: {"waypoints": _waypoints(state), "state": self.numbers(state)}


def _waypoints(state):
    points = state.route_set.points[state.route_set.ahead(state.frenet, DISTANCES)]
    ego = state.scene.bodies[:, :1]
    offsets = (points["x"] - ego["x"] + 1j * (points["y"] - ego["y"])) * np.exp(-1j * ego["yaw"])
    return np.stack([offsets.real, offsets.imag], 2, dtype=np.float32)
