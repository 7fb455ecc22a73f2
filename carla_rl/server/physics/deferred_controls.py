"""Controls that take effect at a tick, not when requested: impulses, forces, constant velocities, Ackermann control."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.server.physics.bodies import Bodies
from carla_rl.sim import vehicle

GYRATION_RADIUS_CM = 135.0  # a car's; an estimate. Unreal takes torques and angular impulses in centimetres.
ACKERMANN_RESPONSE_SECONDS = 0.3  # the time constant of its speed controller
ACKERMANN_DEFAULT_ACCELERATION = 3.0  # m/s², for a control that gives none
STANDSTILL_SPEED = 0.1  # m/s

_IMPULSE = 0
_FORCE = 1


class AckermannControl(NamedTuple):
    steer: float  # radians
    speed: float  # m/s
    acceleration: float  # the most to use, in m/s²; 0 for the default


class DeferredControls:
    """The pending controls of each body, by its slot."""

    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self._loads: dict[int, np.ndarray] = {}  # (2, 4): the summed impulse and force, along x, y, z and about z
        self.constant_velocities: dict[int, Sequence[float]] = {}  # forward, right and up
        self.ackermann: dict[int, AckermannControl] = {}

    def add_impulse(self, slot: int, linear: Sequence[float] = (0.0, 0.0, 0.0), angular: float = 0.0) -> None:
        """`linear` is in the world frame, and `angular` is about z."""
        self._load(slot)[_IMPULSE] += (*linear, angular)

    def add_force(self, slot: int, linear: Sequence[float] = (0.0, 0.0, 0.0), angular: float = 0.0) -> None:
        """Like `add_impulse`, but it acts for the length of one tick."""
        self._load(slot)[_FORCE] += (*linear, angular)

    def _load(self, slot: int) -> np.ndarray:
        return self._loads.setdefault(slot, np.zeros((2, 4)))

    def clear(self, slot: int) -> None:
        for controls in (self._loads, self.constant_velocities, self.ackermann):
            controls.pop(slot, None)

    def apply(self, dt: float) -> None:
        """Impulses and forces act once. The other controls stay until they are removed."""
        while self._loads:
            slot, (impulse, force) = self._loads.popitem()
            self._apply_impulse(slot, impulse + force * dt)
        for slot, (forward, right, up) in self.constant_velocities.items():
            body = self._bodies.boxes[slot]
            horizontal = complex(forward, right) * cmath.rect(1, body["yaw"])
            self._bodies.set_velocity(slot, (horizontal.real, horizontal.imag, up + forward * body["slope"]))
        for slot, control in self.ackermann.items():
            self._apply_ackermann(slot, control)

    def _apply_impulse(self, slot: int, impulse: np.ndarray) -> None:
        body = self._bodies.boxes[slot]
        state = self._bodies.states[slot]
        per_kilogram = impulse / state["mass"]
        velocity = np.add((body["vx"], body["vy"], state["vz"]), per_kilogram[:3])
        yaw_rate_change = math.radians(per_kilogram[3] / GYRATION_RADIUS_CM**2)
        self._bodies.set_velocity(slot, velocity.tolist())
        self._bodies.set_yaw_rate(slot, body["yaw_rate"] + yaw_rate_change)

    def _apply_ackermann(self, slot: int, control: AckermannControl) -> None:
        """Converts it to throttle, brake and steer."""
        speed = self._bodies.motions["speed"][slot]
        reverse = speed < -STANDSTILL_SPEED or (speed < STANDSTILL_SPEED and control.speed < 0)
        limit = abs(control.acceleration) if control.acceleration else ACKERMANN_DEFAULT_ACCELERATION
        acceleration = np.clip((control.speed - speed) / ACKERMANN_RESPONSE_SECONDS, -limit, limit)
        if reverse:
            acceleration = -acceleration
        level_ground = np.zeros(1)
        (pedal,) = vehicle.pedal_to_follow(
            np.array([acceleration]), np.array([abs(speed)]), np.array([abs(control.speed)]), level_ground
        )
        throttle = max(pedal, 0)
        brake = max(-pedal, 0)
        max_angle = np.interp(abs(speed), vehicle.STEER_SPEEDS, vehicle.STEER_ANGLES)
        steer = min(max(control.steer / max_angle, -1), 1)
        hand_brake = False
        manual_gear_shift = False
        self._bodies.set_vehicle_control(slot, (throttle, steer, brake, hand_brake, reverse, manual_gear_shift, 0))
