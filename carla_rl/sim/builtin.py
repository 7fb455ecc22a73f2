"""The built-in simulator: a batch of independent worlds, stepped in compiled code."""

from __future__ import annotations

import fnmatch
import math

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.town import Town
from carla_rl.sim import contact, vehicle
from carla_rl.sim.config import LINCOLN
from carla_rl.sim.scene import STEP, TICKS, ActorCounts, BodyKind, EpisodeWeather, Scene, bodies_at


class BuiltinSimulator:
    """A `Simulator` that needs no server.

    A collision stops the ego and the body that it hits. Other bodies are trusted to keep apart, and would pass through
    one another. `extra_slots` adds slots after those of `actor_counts`: a body that a caller writes there stands
    still, and can be hit.
    """

    name = "builtin"

    def __init__(
        self,
        town: Town,
        worlds: int,
        blueprint: str = LINCOLN,
        actor_counts: ActorCounts | None = None,
        extra_slots: int = 0,
        ticks: int = TICKS,
    ) -> None:
        if not fnmatch.filter([*vehicle.BLUEPRINTS, "vehicle", "lincoln"], blueprint):
            raise CarlaRLError(
                f"the blueprint filter '{blueprint}' matches no car of the built-in simulator, which has only the "
                f"Lincoln MKZ. Use '{LINCOLN}', or a CARLA server."
            )
        self._actor_counts = actor_counts or ActorCounts()
        if self._actor_counts.managed:
            raise CarlaRLError("CARLA's Traffic Manager needs a server. Use one, or set traffic.driver to 'ours'.")
        self._ticks = ticks
        self._has_elevation = np.ptp(town.points["z"]) > 0
        self.town = town
        self.scene = Scene.empty(town, worlds, self._actor_counts.size + extra_slots)
        self.motions = np.zeros(self.scene.bodies.shape, vehicle.MOTION)

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        self._spawn(worlds, slice(self._actor_counts.size), starts)
        self.scene.collided[worlds] = BodyKind.NONE
        if lights is not None:
            self.scene.lights[worlds] = lights[worlds]
        return contact.first_overlap(self.scene.bodies[worlds], 0) < 0

    def replace(self, world: int, slot: int, start: np.void) -> None:
        self._spawn(world, [slot], np.array([start]))

    def _spawn(self, worlds: np.ndarray | int, slots: slice | list[int], starts: np.ndarray) -> None:
        motions = np.zeros(starts.shape, vehicle.MOTION)
        motions["speed"] = starts["speed"]
        motions["gear_sign"] = starts["kind"] == BodyKind.VEHICLE
        self.scene.bodies[worlds, slots] = bodies_at(starts)
        self.motions[worlds, slots] = motions

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        scene = self.scene
        num_cars = self._actor_counts.cars
        flat_bodies = scene.bodies.reshape(-1)
        in_contact = scene.collided.nonzero()[0].tolist()
        previous_bodies = {world: scene.bodies[world].copy() for world in in_contact}

        _apply_car_controls(self.motions, controls, num_cars)
        vehicle.drive(flat_bodies, self.motions.reshape(-1), STEP / self._ticks, self._ticks)
        if self._actor_counts.walkers:
            _move_walkers(scene.bodies, controls, num_cars, STEP)
        if self._has_elevation:
            self._follow_ground(flat_bodies)
        if lights is not None:
            scene.lights[:] = lights
        if scene.bodies.shape[1] > 1:
            self._resolve_collisions(previous_bodies)

    def _follow_ground(self, bodies: np.ndarray) -> None:
        """Sets each body on the road's surface. One that is off the road keeps its height and slope."""
        height, slope = contact.ground_under(self.town, bodies).T
        np.copyto(bodies["z"], height, where=np.isfinite(height))
        np.copyto(bodies["slope"], slope, where=np.isfinite(slope))

    def _resolve_collisions(self, previous_bodies: dict[int, np.ndarray]) -> None:
        """Reports each ego's collision, and stops whichever of the two bodies moves towards the other.

        `previous_bodies` holds the bodies before this step, for the worlds whose ego was in contact already.
        """
        bodies = self.scene.bodies
        hit_slots = contact.first_overlap(bodies, 0)
        self.scene.collided[:] = BodyKind.NONE
        for world in np.flatnonzero(hit_slots >= 0).tolist():
            hit_slot = hit_slots[world]
            self.scene.collided[world] = bodies["kind"][world, hit_slot]
            for slot, other_slot in ((0, hit_slot), (hit_slot, 0)):
                body = bodies[world, slot]
                dx = bodies["x"][world, other_slot] - body["x"]
                dy = bodies["y"][world, other_slot] - body["y"]
                approaching = dx * body["vx"] + dy * body["vy"] > 0
                if not approaching:  # it is free to move away
                    continue
                if world in previous_bodies:
                    bodies[world, slot] = previous_bodies[world][slot]
                body["vx"] = 0
                body["vy"] = 0
                body["yaw_rate"] = 0
                self.motions["speed"][world, slot] = 0

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        vehicle.set_parameters(self.motions, (worlds, 0), parameters)

    def set_weather(self, weather: EpisodeWeather) -> None:
        """Does nothing: the built-in simulator has no weather."""

    def state(self) -> list[np.ndarray] | None:
        return [self.motions]

    def close(self) -> None:
        """Does nothing: there is nothing to release."""


@inner
def _apply_car_controls(motions: np.ndarray, controls: np.ndarray, num_cars: int) -> None:
    for world in range(len(motions)):
        for slot in range(num_cars):
            motion = motions[world, slot]
            control = controls[world, slot]
            motion.throttle = abs(control[0])
            motion.steer = control[1]
            motion.brake = control[2]
            direction = -1 if control[0] < 0 else 1
            motion.gear_sign = abs(motion.gear_sign) * direction  # an empty slot's stays 0


@inner
def _move_walkers(bodies: np.ndarray, controls: np.ndarray, first_slot: int, seconds: float) -> None:
    for world in range(len(bodies)):
        for slot in range(first_slot, controls.shape[1]):
            body = bodies[world, slot]
            speed = controls[world, slot, 0]
            yaw = controls[world, slot, 1]
            body.yaw = yaw
            body.vx = speed * math.cos(yaw)
            body.vy = speed * math.sin(yaw)
            body.x += body.vx * seconds
            body.y += body.vy * seconds
