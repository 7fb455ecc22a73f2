"""What Drive adds to the vector observation: the road beside the route, now and further on."""

from __future__ import annotations

from typing import cast

import numpy as np

from carla_rl.env.obs.features import Feature
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.drive.routes import DriveRoutes

LOOKAHEAD = np.array([0.0, 30.0])  # m
EDGES = ("road_left", "left", "right", "road_right")
WIDTH_SCALE = 5.0  # m


def _corridor(state: EnvState) -> np.ndarray:
    """At each LOOKAHEAD: the edges of the road and of its legal lanes, to the right of the route."""
    routes = cast(DriveRoutes, state.route_set)
    index = routes.ahead(state.frenet, LOOKAHEAD)
    return np.concatenate([routes.corridor[edge][index] for edge in EDGES], 1) / WIDTH_SCALE


CORRIDOR = Feature(len(EDGES) * len(LOOKAHEAD), _corridor)
