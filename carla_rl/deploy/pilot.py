"""Runs the two halves of an environment's step around ticks that somebody else owns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from carla_rl.deploy import planning
from carla_rl.deploy.driver import Driver
from carla_rl.deploy.planned_task import PlannedTask
from carla_rl.env.core import EnvCore, StepCommand
from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Town
from carla_rl.scenarios.program import Program
from carla_rl.scenarios.runtime.engine import END_SLOT
from carla_rl.sim.carla.reading.bodies import MAX_SPEED, Body, OtherBodies, body_of
from carla_rl.sim.carla.reading.scene_reader import LightMatching
from carla_rl.sim.scene import STEP, Light, Scene
from carla_rl.sim.sensors import raw

if TYPE_CHECKING:
    from carla_rl.sim.carla.reading.world_reader import Reading

OTHER_SLOTS = 128
ROUNDING = 1e-4  # of a server's clock, s
WORLDS = np.array([0])

Control = tuple[float, float, float]
"""CARLA's throttle, steer and brake."""

Plan = Callable[[Body], Program | None]
"""Gives the route from where the vehicle is, or None if it has arrived."""

BRAKE = 0.0, 0.0, 1.0


class Pilot:
    """Drives one vehicle. It decides at the ticks that are nearest to every STEP seconds, and holds that control.

    It brakes while it has no route, and from `overrun` metres past the route's end. It plans again for a vehicle that
    was put somewhere else.
    """

    def __init__(self, driver: Driver, town: Town, vehicle_id: int, overrun: float = 0.0) -> None:
        self._driver = driver
        self._sensors = driver.sensors
        self._town = town
        self._vehicle_id = vehicle_id
        self._overrun = overrun
        self._scene = Scene.empty(town, 1, END_SLOT + OTHER_SLOTS)
        self._others = OtherBodies()
        self._lights = LightMatching(town, [])
        self._kind = PlannedTask(driver.task)
        self.core = EnvCore(self._kind, town, self._scene)

        self._plan: Plan | None = None  # until the vehicle's place is known
        self._followed: Plan | None = None
        self._last_place = 0.0, 0.0
        self._last_place_at = -math.inf
        self._has_route = False
        self._command: StepCommand | None = None  # of the last decision on this route
        self._control: Control = BRAKE
        self._decided_at = -math.inf
        self._due_at = -math.inf
        self._last_tick = math.inf

    @property
    def is_done(self) -> bool:
        return self._plan is None and not self._has_route

    def set_destination(self, destination: np.ndarray, reading: Reading) -> None:
        self._set_route(functools.partial(planning.route_to, self._town, destination=destination), reading)

    def set_plan(self, keypoints: np.ndarray, reading: Reading) -> None:
        self._set_route(functools.partial(planning.route_through, self._town, keypoints=keypoints), reading)

    def _set_route(self, plan: Plan, reading: Reading) -> None:
        seconds, actors, _ = reading
        if self._vehicle_id in actors:
            ego = body_of(actors[self._vehicle_id])
            self._follow(plan, ego)
            self._note_place(ego, seconds)
        else:  # a new vehicle has no place before the next tick
            self._plan = plan

    def _note_place(self, ego: Body, seconds: float) -> None:
        self._last_place = ego.x, ego.y
        self._last_place_at = seconds

    def _was_teleported(self, ego: Body, seconds: float) -> bool:
        return math.dist(ego[:2], self._last_place) > MAX_SPEED * (seconds - self._last_place_at)

    def _follow(self, plan: Plan, ego: Body) -> None:
        self._plan = None
        program = plan(ego)
        self._followed = plan
        self._has_route = program is not None
        self._command = None
        self._due_at = -math.inf
        if program is not None:
            self._kind.route.current = program
            self._kind.route.start_index = planning.start_index(program, ego) or 0

    def held_control(self, seconds: float) -> Control | None:
        """Call at each tick, with its time. None if a decision is due, so that `decide` has to be called."""
        tick = seconds - self._last_tick
        self._last_tick = seconds
        if self.is_done:
            return BRAKE
        if seconds == self._decided_at and self._command is not None:
            return self._control
        is_due = seconds + max(tick, 0.0) / 2 >= self._due_at - ROUNDING
        return None if is_due else self._control

    def decide(self, reading: Reading, raw_data: Mapping[str, bytes] | None = None) -> Control:
        """`raw_data` is that of each of the driver's sensors, from the same tick."""
        seconds, actors, _ = reading
        if self._vehicle_id not in actors:
            if self._has_route:
                raise CarlaRLError("the agent's vehicle is no longer in the world. Make a new agent for a new vehicle.")
            return BRAKE
        ego = body_of(actors[self._vehicle_id])
        plan = self._plan or (self._followed if self._was_teleported(ego, seconds) else None)
        if plan is not None:
            self._follow(plan, ego)
            if self.is_done:
                return BRAKE
        self._note_place(ego, seconds)

        self._fill_scene(reading, raw_data or {})
        if self._command is None:
            self._begin_route()
        else:
            self.core.process_scene(self._command, seconds - self._decided_at)
        if not self._driver.task.traffic.signals:  # the policy has never seen one
            self._scene.lights[:] = Light.OFF
        frenet = self.core.state.frenet[0]
        if frenet["s"] >= frenet["goal"] + self._overrun:
            self._has_route = False
            return BRAKE

        self._command = self.core.compute_controls(self._driver.act(self.core))
        self._control = tuple(self._command.controls[0, 0].tolist())
        self._decided_at = seconds
        is_on_time = seconds - self._due_at < STEP
        self._due_at = (self._due_at if is_on_time else seconds) + STEP
        return self._control

    def _fill_scene(self, reading: Reading, raw_data: Mapping[str, bytes]) -> None:
        seconds, actors, lights = reading
        scene = self._scene
        others = {actor_id: body_of(state) for actor_id, state in actors.items()}
        ego = others.pop(self._vehicle_id)
        scene.bodies[0, 0] = ego
        self._others.fill(scene.bodies[0, END_SLOT:], ego, others, seconds)
        raw.fill(scene, self._sensors, raw_data)
        if list(lights) != self._lights.opendrive_ids:
            self._lights = LightMatching(self._town, list(lights))
        scene.lights[0] = self._lights.by_stop_line(list(lights.values()))

    def _begin_route(self) -> None:
        self.core.draw_starts(WORLDS, [np.random.default_rng(0)], evaluating=True)
        self.core.begin_episodes(WORLDS)
        self._driver.reset()
