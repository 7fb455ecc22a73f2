"""The built-in simulator: a batch of independent worlds, stepped in compiled code."""

from __future__ import annotations

import fnmatch
import math

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.town import Town
from carla_rl.sim import contact, vehicle
from carla_rl.sim.scene import STEP, TICKS, ActorCounts, EpisodeWeather, Kind, Scene, bodies_at
from carla_rl.sim.settings import LINCOLN


class BuiltinSimulator:
    """A collision stops the ego and whoever it meets. Others are trusted to keep apart, and would pass through one
    another. Bodies that a caller writes into the `spare` slots stand still, and can be hit."""

    name = "builtin"

    def __init__(
        self,
        town: Town,
        worlds: int,
        blueprint: str = LINCOLN,
        actor_counts: ActorCounts | None = None,
        spare: int = 0,
        ticks: int = TICKS,
    ) -> None:
        if not fnmatch.filter([*vehicle.BLUEPRINTS, "vehicle", "lincoln"], blueprint):
            raise CarlaRLError(
                f"the blueprint filter '{blueprint}' matches no car of the built-in simulator, which has only the "
                f"Lincoln MKZ. Use '{LINCOLN}', or a CARLA server."
            )
        self._actor_counts = actor_counts or ActorCounts()
        self._ticks = ticks
        if self._actor_counts.managed:
            raise CarlaRLError("CARLA's Traffic Manager needs a server. Use one, or set traffic.driver to 'ours'.")
        self.town = town
        self._hilly = np.ptp(town.points["z"]) > 0
        self.scene = Scene.empty(town, worlds, self._actor_counts.size + spare)
        self.motions = np.zeros(self.scene.bodies.shape, vehicle.MOTION)

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        self._put((worlds, slice(self._actor_counts.size)), starts)
        self.scene.collided[worlds] = Kind.NONE
        if lights is not None:
            self.scene.lights[worlds] = lights[worlds]
        return contact.first_overlap(self.scene.bodies[worlds], 0) < 0

    def replace(self, world: int, slot: int, start: np.void) -> None:
        self._put((world, [slot]), np.array([start]))

    def _put(self, where: tuple[object, object], starts: np.ndarray) -> None:
        motions = np.zeros(starts.shape, vehicle.MOTION)
        motions["speed"] = starts["speed"]
        motions["gear_sign"] = starts["kind"] == Kind.VEHICLE
        self.scene.bodies[where], self.motions[where] = bodies_at(starts), motions  # type: ignore[index]

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        scene = self.scene
        cars = self._actor_counts.cars
        bodies = scene.bodies.reshape(-1)
        before = {world: scene.bodies[world].copy() for world in scene.collided.nonzero()[0].tolist()}
        _press(self.motions, controls, cars)
        vehicle.drive(bodies, self.motions.reshape(-1), STEP / self._ticks, self._ticks)
        if self._actor_counts.walkers:
            _walk(scene.bodies, controls, cars, STEP)
        if self._hilly:
            height, slope = contact.ground_under(self.town, bodies).T
            np.copyto(bodies["z"], height, where=height == height)  # off the road (NaN), the ground goes on as it was
            np.copyto(bodies["slope"], slope, where=slope == slope)
        if lights is not None:
            scene.lights[:] = lights
        if scene.bodies.shape[1] > 1:
            self._collide(before)

    def _collide(self, before: dict[int, np.ndarray]) -> None:
        """`before` has the earlier bodies of the worlds that were in contact already."""
        bodies = self.scene.bodies
        hit = contact.first_overlap(self.scene.bodies, 0)
        self.scene.collided[:] = Kind.NONE
        for world in np.flatnonzero(hit >= 0).tolist():
            pair = [0, hit[world]]
            self.scene.collided[world] = bodies["kind"][world, pair[1]]
            for own, other in (pair, pair[::-1]):
                body = bodies[world, own]
                motion = self.motions[world, own]
                dx = bodies["x"][world, other] - body["x"]
                dy = bodies["y"][world, other] - body["y"]
                if dx * body["vx"] + dy * body["vy"] > 0:  # it is free to move away
                    if world in before:
                        bodies[world, own] = before[world][own]
                    body["vx"] = body["vy"] = body["yaw_rate"] = motion["speed"] = 0

    def set_cars(self, worlds: np.ndarray, traits: np.ndarray) -> None:
        vehicle.give_traits(self.motions, (worlds, 0), traits)

    def set_weather(self, sky: EpisodeWeather) -> None:
        """It has none."""

    def state(self) -> list[np.ndarray] | None:
        return [self.motions]

    def close(self) -> None:
        """Holds nothing to release."""


@inner
def _press(motions: np.ndarray, controls: np.ndarray, cars: int) -> None:
    for world in range(len(motions)):
        for slot in range(cars):
            motion = motions[world, slot]
            control = controls[world, slot]
            motion.throttle = abs(control[0])
            motion.steer = control[1]
            motion.brake = control[2]
            motion.gear_sign = abs(motion.gear_sign) * (-1 if control[0] < 0 else 1)  # an empty slot's stays 0


@inner
def _walk(bodies: np.ndarray, controls: np.ndarray, first: int, seconds: float) -> None:
    for world in range(len(bodies)):
        for slot in range(first, controls.shape[1]):
            body = bodies[world, slot]
            speed = controls[world, slot, 0]
            yaw = controls[world, slot, 1]
            body.yaw = yaw
            body.vx = speed * math.cos(yaw)
            body.vy = speed * math.sin(yaw)
            body.x += body.vx * seconds
            body.y += body.vy * seconds
