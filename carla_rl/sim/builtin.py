"""The built-in simulator: a batch of independent worlds, stepped in compiled code."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.town import Town
from carla_rl.sim import contact, vehicle
from carla_rl.sim.config import LINCOLN
from carla_rl.sim.scene import (
    HIT_AS,
    STEP,
    TICKS,
    ActorCounts,
    BodyKind,
    EpisodeWeather,
    Scene,
    ScriptedBodies,
    bodies_at,
)


class BuiltinSimulator:
    """A `Simulator` that needs no server.

    A collision stops the ego and the body that it hits, unless that is scripted. Other bodies are trusted to keep
    apart, and would pass through one another. `extra_slots` adds slots after those of `actor_counts`: a body that a
    caller writes there stands still, and can be hit.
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
        self.town = town
        size = self._actor_counts.size
        num_scripted = self._actor_counts.scripted
        self.scene = Scene.empty(town, worlds, size + num_scripted + extra_slots)
        self._scripted = ScriptedBodies.empty(worlds, num_scripted)
        self._all_worlds = np.arange(worlds)
        self.motions = np.zeros((worlds, size if num_scripted else size + extra_slots), vehicle.MOTION)
        has_elevation = np.ptp(town.points["z"]) > 0
        self._ground = contact.GroundFollower(town, self.motions.size) if has_elevation else None

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        self._spawn(worlds, slice(self._actor_counts.size), starts)
        if self._actor_counts.scripted:
            _copy_scripted(self.scene.bodies, self._scripted.bodies, self._all_worlds[worlds], self._actor_counts.size)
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
        num_moved = self.motions.shape[1]
        moved = np.ascontiguousarray(scene.bodies[:, :num_moved])  # with scripted bodies, it may be a copy
        flat_bodies = moved.reshape(-1)
        in_contact = scene.collided.nonzero()[0].tolist()
        previous_bodies = {world: moved[world].copy() for world in in_contact}

        _apply_car_controls(self.motions, controls, num_cars)
        vehicle.drive(flat_bodies, self.motions.reshape(-1), STEP / self._ticks, self._ticks)
        if self._actor_counts.walkers:
            _move_walkers(moved, controls, num_cars, STEP)
        if self._ground:
            self._ground.follow(flat_bodies)
        if self._actor_counts.scripted:
            scene.bodies[:, :num_moved] = moved
            _copy_scripted(scene.bodies, self._scripted.bodies, self._all_worlds, num_moved)
        if lights is not None:
            scene.lights[:] = lights
        if scene.bodies.shape[1] > 1:
            self._resolve_collisions(previous_bodies)

    def _resolve_collisions(self, previous_bodies: dict[int, np.ndarray]) -> None:
        """Reports each ego's collision, and stops whichever of the two bodies moves towards the other.

        `previous_bodies` holds the bodies before this step, for the worlds whose ego was in contact already.
        """
        bodies = self.scene.bodies
        hit_slots = contact.first_overlap(bodies, 0)
        self.scene.collided[:] = BodyKind.NONE
        for world in np.flatnonzero(hit_slots >= 0).tolist():
            hit_slot = hit_slots[world]
            self.scene.collided[world] = HIT_AS[bodies["kind"][world, hit_slot]]
            for slot, other_slot in ((0, hit_slot), (hit_slot, 0)):
                if slot >= self.motions.shape[1]:  # it has no dynamics
                    continue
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

    def set_scripted(self, scripted: ScriptedBodies) -> None:
        scripted.check_shape(len(self.scene.bodies), self._actor_counts.scripted)
        self._scripted = scripted

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        vehicle.set_parameters(self.motions, (worlds, 0), parameters)

    def set_weather(self, weather: EpisodeWeather) -> None:
        """Does nothing: the built-in simulator has no weather."""

    def set_weather_parameters(self, values: Mapping[str, float]) -> None:
        """Does nothing: the built-in simulator has no weather."""

    def state(self) -> list[np.ndarray] | None:
        return [self.motions]

    def close(self) -> None:
        """Does nothing: there is nothing to release."""


@inner
def _copy_scripted(bodies: np.ndarray, scripted: np.ndarray, worlds: np.ndarray, first_slot: int) -> None:
    """Most slots are empty, and those that stay so are not written."""
    for world in worlds:
        for slot in range(scripted.shape[1]):
            if scripted[world, slot].kind != 0 or bodies[world, first_slot + slot].kind != 0:
                bodies[world, first_slot + slot] = scripted[world, slot]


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
