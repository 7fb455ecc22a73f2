"""A lot's geometry, and its bays as routes. Positions and directions are complex numbers, x + iy."""

from __future__ import annotations

import cmath
import math

import numpy as np

from carla_rl.env.route_set import RouteSet
from carla_rl.env.route_split import RouteSplit, split_groups
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking.config import LotConfig, ParkingConfig
from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import ROUTE_POINT, SPACING
from carla_rl.roads.routes import Route
from carla_rl.roads.town import Town
from carla_rl.sim import contact
from carla_rl.sim.scene import BODY

END_MARGIN = 4.0  # how far the lot goes on past the last bay of a row, m
APPROACH = 2.5  # a bay's route is its axis, from this far before its centre, m


def frame(lot: LotConfig) -> tuple[complex, complex]:
    """The lot's origin and the direction of its aisle."""
    x, y, yaw = lot.centre
    return complex(x, y), cmath.rect(1, math.radians(yaw))


def half_extents(lot: LotConfig) -> tuple[float, float]:
    """Half the lot's length and width."""
    half_length = lot.bays * lot.bay_width / 2 + END_MARGIN
    half_width = lot.aisle / 2 + lot.bay_depth
    return half_length, half_width


def target_bay(state: EnvState) -> np.ndarray:
    """The ROUTE_POINT of each world's goal."""
    offset = np.rint(state.frenet["goal"] / SPACING).astype(int)
    return state.route_set.points[state.frenet["first"] + offset]


class BayRoutes(RouteSet):
    """A route into each bay nose first, then one tail first. `s` falls short of `goal` by the distance left."""

    def __init__(self, task: ParkingConfig, town: Town) -> None:
        lot = task.lot
        origin, axis = frame(lot)
        along = (np.arange(lot.bays) - (lot.bays - 1) / 2) * lot.bay_width
        across = np.array([[-1j], [1j]]) * (lot.aisle + lot.bay_depth) / 2
        centres = origin + axis * (along + across).ravel()
        inwards = axis * np.repeat([-1j, 1j], lot.bays)
        height = _ground_height(task, town)
        routes = [
            _bay_route(centre, inward, facing * inward, height, lot.bay_width)
            for facing in (1, -1)
            for centre, inward in zip(centres, inwards, strict=True)
        ]
        super().__init__(task, routes)

    def _make_split(self, town: Town) -> RouteSplit:
        """Both ways into a bay belong to the same split."""
        bays = len(self.lengths) // 2
        return split_groups([[bay, bay + bays] for bay in range(bays)])

    def locate(self, frenet: np.ndarray, bodies: np.ndarray) -> None:
        ego = bodies[:, 0]
        bay = self.points[frenet["first"] + round(APPROACH / SPACING)]
        offset = (ego["x"] - bay["x"] + 1j * (ego["y"] - bay["y"])) * np.exp(-1j * bay["yaw"])
        frenet["s"] = APPROACH - np.abs(offset)
        frenet["lateral"] = offset.imag
        frenet["heading"] = (ego["yaw"] - bay["yaw"] + math.pi) % math.tau - math.pi
        frenet["speed"] = ego["vx"] * np.cos(ego["yaw"]) + ego["vy"] * np.sin(ego["yaw"])


def _bay_route(centre: complex, inward: complex, heading: complex, height: float, width: float) -> Route:
    line = centre + inward * np.arange(-APPROACH, 1.5 * SPACING, SPACING)
    points = np.zeros(len(line), ROUTE_POINT)
    points["x"] = line.real
    points["y"] = line.imag
    points["z"] = height
    points["yaw"] = np.angle(heading)
    points["width"] = width
    points["light"] = -1
    points["to_light"] = np.inf
    return Route(points, APPROACH)


def _ground_height(task: ParkingConfig, town: Town) -> float:
    """At the lot's origin. Raises unless all of the lot is paved."""
    origin, axis = frame(task.lot)
    half_length, half_width = half_extents(task.lot)
    along = np.linspace(-half_length, half_length, 9)
    across = np.linspace(-half_width, half_width, 9)
    samples = np.append(origin + axis * (along + 1j * across[:, None]).ravel(), origin)

    probes = np.zeros(len(samples), BODY)
    probes["x"] = samples.real
    probes["y"] = samples.imag
    probes["z"] = town.points["z"].max()
    heights = contact.ground_under(town, probes, max_depth=np.inf)[:, 0]
    if np.isnan(heights).any():
        raise CarlaRLError(
            f"{town.name} has no paved ground under all of the task {task.name}'s lot, which is "
            f"{2 * half_length:g} by {2 * half_width:g} m around {task.lot.centre}. The town Lot has 48 by 22 m. "
            "Use that, or set lot.centre and the lot's sizes to a parking lot of this town."
        )
    return heights[-1]
