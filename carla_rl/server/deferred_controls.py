"""Orders that are carried out at a tick: pushes, constant velocities and Ackermann controls."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.server.bodies import Bodies
from carla_rl.sim import vehicle

GYRATION = 135.0  # a car's radius of gyration, in the centimetres that Unreal takes turning pushes in; an estimate
RESPONSE_SECONDS, ACCELERATION = 0.3, 3.0  # of the Ackermann controller, where a control names no acceleration


class Orders:
    """By slot."""

    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self._pushes: dict[int, np.ndarray] = {}  # an impulse and a force, each in x, y, z and about z
        self.constant: dict[int, Sequence[float]] = {}  # a velocity ahead, to the right and up
        self.ackermann: dict[int, tuple[float, float, float]] = {}  # the steering angle, speed and acceleration

    def push(self, slot: int, amounts: Sequence[float], lasts: bool) -> None:
        """A force `lasts` for one tick."""
        self._pushes.setdefault(slot, np.zeros((2, 4)))[int(lasts)] += amounts

    def forget(self, slot: int) -> None:
        for orders in (self._pushes, self.constant, self.ackermann):
            orders.pop(slot, None)

    def carry_out(self, seconds: float) -> None:
        bodies = self._bodies
        while self._pushes:
            slot, (impulse, force) = self._pushes.popitem()
            body = bodies.bodies[slot]
            state = bodies.states[slot]
            *change, spin = (impulse + force * seconds) / state["mass"]
            bodies.move(slot, np.add((body["vx"], body["vy"], state["vz"]), change).tolist())
            bodies.set_yaw_rate(slot, body["yaw_rate"] + math.radians(spin / GYRATION**2))
        for slot, (ahead, right, up) in self.constant.items():
            flat = complex(ahead, right) * np.exp(1j * bodies.bodies["yaw"][slot])
            bodies.move(slot, (flat.real, flat.imag, up))
        for slot, (angle, wanted, most) in self.ackermann.items():
            speed = bodies.motions["speed"][slot : slot + 1]
            most = abs(most) or ACCELERATION
            backwards = speed[0] < -0.1 or (speed[0] < 0.1 and wanted < 0)
            acceleration = np.clip((wanted - speed) / RESPONSE_SECONDS, -most, most) * (-1 if backwards else 1)
            pedal = vehicle.pedal_to_follow(acceleration, abs(speed), np.array([abs(wanted)]), np.zeros(1))[0]
            steer = min(max(angle / np.interp(abs(speed[0]), vehicle.STEER_SPEEDS, vehicle.STEER_ANGLES), -1), 1)
            bodies.drive(slot, (max(pedal, 0), steer, max(-pedal, 0), False, backwards, False, 0))
