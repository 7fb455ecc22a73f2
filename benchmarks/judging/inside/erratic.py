"""Drivers that commit the infractions which neither the expert nor `heedless` does. They heed nothing but the route."""

from __future__ import annotations

import math

import carla
import numpy as np

ERRATIC = ("weaving", "straying", "turning-back", "dawdling", "standing")
CRUISING_SPEED = 8.0  # m/s
DAWDLING_SPEED = 3.0
WEAVE_WIDTH = 4.5  # to either side, m
WEAVE_LENGTH = 70.0
FAULT_FROM = 0.45  # of the route, from where the ego strays, turns back or stands
STRAY_OFFSET = 45.0  # to the right, m
LOOK_AHEAD = 6  # points of the route, which are about a metre apart
WINDOW = 10  # points to either side, among which the nearest is looked for


class ErraticDriver:
    """Steers at a point ahead on the dense route, which is rows of x, y, z and yaw."""

    def __init__(self, fault: str, route: np.ndarray) -> None:
        self._fault = fault
        self._route = route
        self._index = 0
        self._furthest = 0

    def run_step(self, ego: carla.Vehicle) -> carla.VehicleControl:
        transform = ego.get_transform()
        place = transform.location
        first = max(self._index - WINDOW, 0)
        nearby = self._route[first : self._index + WINDOW]
        self._index = first + int(np.hypot(nearby[:, 0] - place.x, nearby[:, 1] - place.y).argmin())
        self._furthest = max(self._furthest, self._index)

        speed, offset, ahead = self._intention()
        if speed == 0:
            return carla.VehicleControl(brake=1.0)
        index = min(max(self._index + ahead, 0), len(self._route) - 1)
        x, y, _, yaw = self._route[index]
        beyond = self._index + ahead - index
        x += beyond * math.cos(yaw) - offset * math.sin(yaw)
        y += beyond * math.sin(yaw) + offset * math.cos(yaw)
        angle = math.remainder(math.atan2(y - place.y, x - place.x) - math.radians(transform.rotation.yaw), math.tau)
        throttle = 0.3 + 0.5 * (speed - ego.get_velocity().length())
        return carla.VehicleControl(throttle=min(max(throttle, 0.0), 0.8), steer=min(max(angle, -0.7), 0.7))

    def _intention(self) -> tuple[float, float, int]:
        """The speed, the offset to the right of the route, and how many points ahead to aim."""
        if self._fault == "weaving":
            return CRUISING_SPEED, WEAVE_WIDTH * math.sin(math.tau * self._index / WEAVE_LENGTH), LOOK_AHEAD
        if self._fault == "dawdling":
            return DAWDLING_SPEED, 0.0, LOOK_AHEAD
        if self._furthest < FAULT_FROM * len(self._route):
            return CRUISING_SPEED, 0.0, LOOK_AHEAD
        if self._fault == "straying":
            return CRUISING_SPEED, STRAY_OFFSET, 5 * LOOK_AHEAD
        if self._fault == "turning-back":
            return CRUISING_SPEED / 2, 4.0, -2 * LOOK_AHEAD
        return 0.0, 0.0, 0
