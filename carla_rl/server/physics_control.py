"""A car's physics control. It is stored as given, and its mass, torques and steering angle scale the built-in model."""

from __future__ import annotations

import math
from typing import Any

from carla_rl.server.bodies import FINAL_RATIO, GEARS, MASS, MAX_RPM, SHIFT_SECONDS, UP_RATIO, WHEEL_RADIUS

TORQUE = 550.0
BRAKE_TORQUE = 1000.0
STEERING_ANGLE = 70.0
MASS_AT = 11
WHEELS_AT = 15

_WHEEL = [3.5, 0.25, STEERING_ANGLE, WHEEL_RADIUS * 100, BRAKE_TORQUE, 2000.0, 3.0, 20.0, 3000.0, [0.0, 0.0, 0.0]]
LINCOLN = [
    *([[0.0, TORQUE], [MAX_RPM, TORQUE]], MAX_RPM, 1.0, 0.15, 2.0, 0.35, True, SHIFT_SECONDS, 10.0, FINAL_RATIO),
    *([[ratio, UP_RATIO / 2, UP_RATIO] for ratio in GEARS], MASS, 0.3, [0.0, 0.0, 0.0]),
    [[0.0, 1.0], [20.0, 0.9], [60.0, 0.8], [120.0, 0.7]],
    [_WHEEL, _WHEEL, [*_WHEEL[:2], 0.0, *_WHEEL[3:]], [*_WHEEL[:2], 0.0, *_WHEEL[3:]]],
    False,
]


def checked(value: Any, model: Any = LINCOLN) -> Any:
    """A copy that has the shape of a physics control, so that any client can be sent it."""
    if not isinstance(model, list):
        if not math.isfinite(value):
            raise ValueError("expected a finite number")
        return type(model)(value)
    if all(isinstance(each, list) for each in model):  # a list of any length, rather than a record
        return [checked(each, model[0]) for each in value]
    return [checked(*pair) for pair in zip(value, model, strict=True)]


def gains(control: list[Any]) -> dict[str, float]:
    """The traits that it multiplies."""
    wheels = control[WHEELS_AT]
    lightness = MASS / max(control[MASS_AT], 1.0)
    found = {
        "throttle": lightness * max(torque for _, torque in control[0]) / TORQUE,
        "brake": lightness * max(wheel[4] for wheel in wheels) / BRAKE_TORQUE,
        "steering": max(wheel[2] for wheel in wheels) / STEERING_ANGLE,
    }
    return {name: min(max(gain, 0.0), 5.0) for name, gain in found.items()}
