"""A task with a [lot]: stop in a given bay, forwards or backwards."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env import termination
from carla_rl.env.config.task import LotConfig, TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.route_set import FRENET_STATE, RouteSet
from carla_rl.env.tasks.parking import goals
from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import ROUTE_POINT, SPACING
from carla_rl.roads.routes import Route
from carla_rl.roads.town import Town
from carla_rl.sim import contact
from carla_rl.sim.scene import BODY, CAR_EXTENTS, START, Kind

APPROACH = 2.5  # a bay's route is its axis, from this far before its centre
ROLLING = 0.1  # m/s; below this the pedal picks the gear


def _heights(town: Town, frenet: np.ndarray) -> np.ndarray:
    """Of the ground at each x + iy; NaN where there is no road."""
    bodies = np.zeros(len(frenet), BODY)
    bodies["x"] = frenet.real
    bodies["y"] = frenet.imag
    bodies["z"] = town.points["z"].max()
    return contact.ground_under(town, bodies, deepest=np.inf)[:, 0]


class Bays(RouteSet):
    """A route for each bay and each way round. `s` falls short of `goal` by the distance that is left."""

    def __init__(self, task: TaskConfig, lot: LotConfig, town: Town) -> None:
        self._lot = lot
        (origin, axis) = goals.frame(lot)
        along = (np.arange(lot.bays) - (lot.bays - 1) / 2) * lot.bay_width
        centres = origin + axis * (along + np.array([[-1j], [1j]]) * (lot.aisle + lot.bay_depth) / 2).ravel()
        inwards = axis * np.repeat([-1j, 1j], lot.bays)
        length, width = (np.linspace(-half, half, 9) for half in goals.reach(lot))
        ground = origin + axis * (length + 1j * width[:, None]).ravel()
        if np.isnan(heights := _heights(town, np.append(ground, origin))).any():
            raise CarlaRLError(
                f"{town.name} has no paved ground under all of the task {task.name}'s lot, which is "
                f"{2 * length[-1]:g} by {2 * width[-1]:g} m around {lot.centre}. The town Lot has 48 by 22 m. "
                "Use that, or set lot.centre and the lot's sizes to a car park of this town."
            )
        self._height = heights[-1]
        found = []
        for turned in (1, -1):
            for centre, inward in zip(centres, inwards, strict=True):
                line = centre + inward * np.arange(-APPROACH, 1.5 * SPACING, SPACING)
                points = np.zeros(len(line), ROUTE_POINT)
                points["x"] = line.real
                points["y"] = line.imag
                points["yaw"] = np.angle(turned * inward)
                points["z"] = self._height
                points["width"] = lot.bay_width
                points["light"] = -1
                points["to_light"] = np.inf
                found.append(Route(points, APPROACH))
        super().__init__(task, found)

    def draw_starts(self, draws: np.ndarray, evaluating: bool) -> tuple[np.ndarray, np.ndarray]:
        """At rest anywhere in the aisle, facing any way."""
        lot = self._lot
        (origin, axis) = goals.frame(self._lot)
        route = (draws[:, 0] * 2 * lot.bays).astype(int) + 2 * lot.bays * (draws[:, 4] < lot.backwards)
        frenet = np.zeros(len(draws), FRENET_STATE)
        starts = np.zeros(len(draws), START)
        frenet["first"] = self.bounds[route]
        frenet["end"] = self.bounds[route + 1]
        frenet["goal"] = APPROACH
        frenet["index"] = frenet["first"]
        room = np.array([lot.bays * lot.bay_width, lot.aisle - 2 * CAR_EXTENTS[0]])
        at = origin + axis * ((draws[:, 1:3] - 0.5) * room @ (1, 1j))
        starts["x"] = at.real
        starts["y"] = at.imag
        starts["z"] = self._height
        starts["yaw"] = (2 * draws[:, 3] - 1) * math.pi
        starts["kind"] = Kind.VEHICLE
        return frenet, starts

    def locate(self, frenet: np.ndarray, bodies: np.ndarray) -> None:
        ego = bodies[:, 0]
        bay = self.points[frenet["first"] + round(APPROACH / SPACING)]
        off = (ego["x"] - bay["x"] + 1j * (ego["y"] - bay["y"])) * np.exp(-1j * bay["yaw"])
        frenet["s"] = APPROACH - np.abs(off)
        frenet["lateral"] = off.imag
        frenet["heading"] = (ego["yaw"] - bay["yaw"] + math.pi) % math.tau - math.pi
        frenet["speed"] = ego["vx"] * np.cos(ego["yaw"]) + ego["vy"] * np.sin(ego["yaw"])


class Parking(EnvCore):
    @staticmethod
    def route_set_in(task: TaskConfig, town: Town) -> RouteSet:
        assert task.lot is not None
        return Bays(task, task.lot, town)

    def _shift(self, controls: np.ndarray) -> None:
        """The pedal's sign is the way to go. Against the car's motion it brakes, and from rest it picks the gear."""
        own = controls[:, 0]
        speed = self.state.velocity[:, 0]
        pedal = own[:, 0] - own[:, 2]
        braking = (pedal * speed < 0) & (np.abs(speed) > ROLLING)
        own[:, 0] = np.where(braking, 0.0, pedal)
        own[:, 2] = np.where(braking, np.abs(pedal), 0.0)

    def _decide(self) -> None:
        state = self.state
        lot = self.task.lot
        assert lot is not None
        reached = goals.achieved(state)
        state.ending[:] = np.where(state.steps >= self.task.max_steps, termination.TIME_LIMIT, 0)
        state.ending[goals.is_met(lot, reached, goals.desired(state))] = termination.GOAL
        state.ending[goals.is_outside(lot, reached)] = termination.OFF_ROUTE
        state.ending[(state.scene.collided > 0) & self.task.endings.collision] = termination.COLLISION
