"""`carla.VehiclePhysicsControl`. It is stored as given; its mass, torques and steer angle scale the built-in model."""

from __future__ import annotations

import math
from typing import Any

from carla_rl.server.physics.bodies import (
    FINAL_RATIO,
    GEAR_RATIOS,
    MAX_RPM,
    SHIFT_SECONDS,
    UP_RATIO,
    VEHICLE_MASS,
    WHEEL_RADIUS,
)

ENGINE_TORQUE = 550.0  # N m
BRAKE_TORQUE = 1000.0
MAX_STEER_DEGREES = 70.0
MAX_GAIN = 5.0


def _wheel(max_steer_degrees: float) -> dict[str, Any]:
    return {
        "tire_friction": 3.5,
        "damping_rate": 0.25,
        "max_steer_angle": max_steer_degrees,
        "radius": WHEEL_RADIUS * 100,  # cm
        "max_brake_torque": BRAKE_TORQUE,
        "max_handbrake_torque": 2000.0,
        "lat_stiff_max_load": 3.0,
        "lat_stiff_value": 20.0,
        "long_stiff_value": 3000.0,
        "position": [0.0, 0.0, 0.0],
    }


_FRONT_WHEEL = _wheel(MAX_STEER_DEGREES)
_REAR_WHEEL = _wheel(0.0)
_LINCOLN_FIELDS = {
    "torque_curve": [[0.0, ENGINE_TORQUE], [MAX_RPM, ENGINE_TORQUE]],
    "max_rpm": MAX_RPM,
    "moi": 1.0,
    "damping_rate_full_throttle": 0.15,
    "damping_rate_zero_throttle_clutch_engaged": 2.0,
    "damping_rate_zero_throttle_clutch_disengaged": 0.35,
    "use_gear_autobox": True,
    "gear_switch_time": SHIFT_SECONDS,
    "clutch_strength": 10.0,
    "final_ratio": FINAL_RATIO,
    "forward_gears": [[ratio, UP_RATIO / 2, UP_RATIO] for ratio in GEAR_RATIOS],
    "mass": VEHICLE_MASS,
    "drag_coefficient": 0.3,
    "center_of_mass": [0.0, 0.0, 0.0],
    "steering_curve": [[0.0, 1.0], [20.0, 0.9], [60.0, 0.8], [120.0, 0.7]],
    "wheels": [list(wheel.values()) for wheel in (_FRONT_WHEEL, _FRONT_WHEEL, _REAR_WHEEL, _REAR_WHEEL)],
    "use_sweep_wheel_collision": False,
}
LINCOLN = list(_LINCOLN_FIELDS.values())
"""Every vehicle's default, as it is on the wire: the fields in order, without their names."""


def validated(value: Any, template: Any = LINCOLN) -> Any:
    """A copy that has the shape and types of `template`, so that any client can be sent it."""
    if not isinstance(template, list):
        if not math.isfinite(value):
            raise ValueError("expected a finite number")
        return type(template)(value)
    if all(isinstance(item, list) for item in template):  # a list of any length, rather than a struct
        return [validated(item, template[0]) for item in value]
    return [validated(field, field_template) for field, field_template in zip(value, template, strict=True)]


def _by_name(control: list[Any]) -> dict[str, Any]:
    return dict(zip(_LINCOLN_FIELDS, control, strict=True))


def mass(control: list[Any]) -> float:
    return _by_name(control)["mass"]


def gains(control: list[Any]) -> dict[str, float]:
    """The factors by which it multiplies fields of the server's vehicle config."""
    fields = _by_name(control)
    wheels = [dict(zip(_FRONT_WHEEL, wheel, strict=True)) for wheel in fields["wheels"]]
    mass_factor = VEHICLE_MASS / max(fields["mass"], 1.0)
    unclipped = {
        "throttle": mass_factor * max(torque for _, torque in fields["torque_curve"]) / ENGINE_TORQUE,
        "brake": mass_factor * max(wheel["max_brake_torque"] for wheel in wheels) / BRAKE_TORQUE,
        "steering": max(wheel["max_steer_angle"] for wheel in wheels) / MAX_STEER_DEGREES,
    }
    return {name: min(max(gain, 0.0), MAX_GAIN) for name, gain in unclipped.items()}
