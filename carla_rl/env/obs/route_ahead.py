"""The car's errors on its route, and the shape of the route ahead."""

from __future__ import annotations

import numpy as np

from carla_rl.env.obs.features import Feature
from carla_rl.env.state import EnvState

LOOKAHEAD = np.array([2.0, 4.0, 7.0, 10.0, 14.0, 18.0, 24.0, 30.0])  # m
HEADING_GAIN = 10  # heading errors and curvatures are small numbers
CURVATURE_GAIN = 10


def _route_errors(state: EnvState) -> np.ndarray:
    errors = np.empty((len(state.frenet), 2))
    errors[:, 0] = state.frenet["lateral"]
    errors[:, 1] = HEADING_GAIN * state.frenet["heading"]
    return errors


def _route_ahead(state: EnvState) -> np.ndarray:
    """For the points at LOOKAHEAD: how far right of the car's axis each is, the turn to each, and each curvature."""
    route_set = state.route_set
    points = route_set.points[route_set.ahead(state.frenet, LOOKAHEAD)]
    ego = state.scene.bodies[:, :1]
    right = (points["y"] - ego["y"]) * np.cos(ego["yaw"]) - (points["x"] - ego["x"]) * np.sin(ego["yaw"])
    turn = points["yaw"] - route_set.points["yaw"][state.frenet["index"]][:, None]
    return np.concatenate([right / LOOKAHEAD, turn, CURVATURE_GAIN * points["curvature"]], 1)


ROUTE_ERRORS = Feature(2, _route_errors)
ROUTE_AHEAD = Feature(3 * len(LOOKAHEAD), _route_ahead)
