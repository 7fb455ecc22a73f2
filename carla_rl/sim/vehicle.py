"""The Lincoln MKZ as a bicycle model with a measured pedal response.

The pedal and steering figures are Jharsh01/carla-nmpc-expert's measurements of `mkz_2020` on CARLA 0.9.15. The
dimensions are from carla_garage and VennIntelligence/jev-drive. The grip limit is an assumption.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.sim.scene import STEP
from carla_rl.sim.settings import VehicleConfig

BLUEPRINTS = ("vehicle.lincoln.mkz_2020", "vehicle.lincoln.mkz_2017")
WHEELBASE = 2.8605
REAR_AXLE = 1.389  # behind the centre
STEERING_LAG = 0.15  # time constant; Vehicle has the same default
STEERING_PREVIEW = STEERING_LAG + STEP / 2  # how many seconds before a bend a driver must steer for it
GRIP = 9.0  # the greatest sideways acceleration
GRAVITY = 9.81
FULL_LOCK = 1.3  # no car steers further, rad

# The bicycle's steering angle at full steer, by speed.
STEER_SPEEDS = np.array([3.0, 6.0, 10.0, 15.0, 20.0])
STEER_ANGLES = np.array([1.11, 1.07, 1.05, 0.99, 0.95])

# Mean acceleration after a step of the pedal (below 0 is the brake) from each of these speeds.
MEASURED_SPEEDS = (0.0, 2.5, 5.0, 10.0, 15.0, 20.0, 25.0)
MEASURED = {
    -1.0: (None, -2.8, -5.9, -7.9, -7.5, -7.6, -6.7),
    -0.5: (None, -5.1, -5.3, -6.5, -5.2, -5.3, -4.4),
    0.0: (None, -1.2, -2.5, -5.3, -3.1, -3.0, -2.0),
    0.2: (0.1, -0.9, -1.8, -2.7, -1.3, -1.0, -1.3),
    0.4: (0.7, 0.2, 0.0, -0.1, -0.2, -0.2, -0.4),
    0.6: (1.9, 2.0, 2.5, 1.5, 1.1, 0.7, 0.6),
    0.8: (3.7, 4.2, 4.8, 3.3, 2.6, 1.7, 1.7),
    1.0: (5.4, 6.3, 6.8, 4.6, 3.4, 2.9, 2.1),
}

COASTING = list(MEASURED).index(0.0)
SHIFT_SPEEDS = np.array([7.6, 11.7, 18.1, 23.9, 34.6])  # from the same author's readout of its gear ratios
SHIFT_DOWN = 0.8  # of those speeds

_CHANGES = [f"more_{name}" for name in VehicleConfig.model_fields]
_STATE = ("speed", "curvature", "throttle", "steer", "brake", "gear_sign", "drag", "gear", "shifting")
MOTION = np.dtype([(name, "f8") for name in (*_STATE, *_CHANGES)])
"""A car's state beside its BODY. `speed` is the rear axle's; `gear_sign` is 1 forwards and -1 in reverse; `drag` is
any further deceleration. `gear` is 0 until it is chosen. The rest say how much its traits exceed the Lincoln's."""


def traits(car: VehicleConfig) -> np.ndarray:
    return np.array(list(car.as_dict().values()))


def give_traits(motions: np.ndarray, where: object, values: np.ndarray) -> None:
    for name, column in zip(_CHANGES, (values - traits(VehicleConfig())).T, strict=True):
        motions[name][where] = column  # type: ignore[call-overload]


def measuring_time(pedal: float) -> float:
    """The seconds over which a row of MEASURED was averaged."""
    return 0.4 if pedal < 0 else 1.2


def _response() -> np.ndarray:
    """Acceleration by pedal (rows, as in MEASURED) and by speed (columns, 1 m/s apart)."""
    speeds = np.arange(61.0)
    rows = []
    for pedal, means in MEASURED.items():
        # A mean over a time belongs to the speed half-way through it, not to the speed at its start.
        half = measuring_time(pedal) / 2
        cells = [(v + a * half, a) for v, a in zip(MEASURED_SPEEDS, means, strict=True) if a is not None]
        at, acceleration = np.array(cells).T
        air_drag = 0.001 * np.maximum(speeds**2 - at[-1] ** 2, 0)  # beyond the measurements; gives a top speed
        rows.append(np.interp(speeds, at, acceleration) - air_drag)
    # The slow brake cells are noisy: a harder press never brakes less.
    return np.minimum.accumulate(np.array(rows)[::-1])[::-1].copy()


PEDALS = np.array(list(MEASURED))
RESPONSE = _response()


def drive(bodies: np.ndarray, motions: np.ndarray, seconds: float, ticks: int = 1) -> None:
    """Moves cars over the ground, in place, for `ticks` ticks of `seconds`. Both arrays are one-dimensional."""
    _drive(bodies, motions, seconds, ticks, PEDALS, RESPONSE)


def pedal_for(acceleration: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """The pedal that gives each acceleration on level ground, or the nearest that the car can."""
    return _invert(acceleration.ravel(), speed.ravel(), PEDALS, RESPONSE).reshape(speed.shape)


def pedal_to_follow(acceleration: np.ndarray, speed: np.ndarray, wanted: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The pedal for an acceleration on a slope. A car that is all but at rest, and is `wanted` there, is held."""
    return np.where(np.maximum(wanted, speed - 0.3) < 0.05, -0.5, pedal_for(acceleration + GRAVITY * slope, speed))


def steer_to_follow(
    soon: np.ndarray, behind: np.ndarray, lateral: np.ndarray, heading: np.ndarray, speed: np.ndarray
) -> np.ndarray:
    """The steer that brings the centre onto a path, given its errors. The rear axle has to turn a little later and
    cut inside, so the curvatures are the path's at that axle: `behind` now, and `soon` after STEERING_PREVIEW."""
    drift = heading + np.arctan(REAR_AXLE * behind)
    reach = np.maximum(2.0, 0.5 * speed)  # the distance over which an offset is closed
    return steer_for(soon - lateral / reach**2 - 1.8 * drift / reach, speed)


def steer_for(curvature: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """The steer that holds the rear axle on each curvature."""
    return np.arctan(curvature * WHEELBASE) / np.interp(speed, STEER_SPEEDS, STEER_ANGLES)


@inner
def _between(table: np.ndarray, row: int, speed: float) -> float:
    column = min(int(speed), table.shape[1] - 2)
    return table[row, column] + (speed - column) * (table[row, column + 1] - table[row, column])


@inner
def _acceleration(pedal: float, speed: float, pedals: np.ndarray, table: np.ndarray) -> float:
    row = 0
    while row < len(pedals) - 2 and pedal > pedals[row + 1]:
        row += 1
    low = _between(table, row, speed)
    high = _between(table, row + 1, speed)
    return low + (pedal - pedals[row]) / (pedals[row + 1] - pedals[row]) * (high - low)


@inner
def _response_of(car: Any, dt: float, pedals: np.ndarray, table: np.ndarray) -> float:
    """The acceleration of this car over the next tick, in which it may also change gear."""
    pedal = -car.brake if car.brake > 0 else car.throttle
    speed = abs(car.speed)
    acceleration = _acceleration(pedal, speed, pedals, table)
    coasting = _between(table, COASTING, speed)
    gain = car.more_throttle if pedal > 0 else car.more_brake
    acceleration += car.more_drag * coasting + gain * (acceleration - coasting)
    if car.more_shift_gap > 0:
        gear = max(int(car.gear), 1)
        pace = speed / (1 + car.more_gearing)
        while gear <= len(SHIFT_SPEEDS) and pace > SHIFT_SPEEDS[gear - 1]:
            gear += 1
        while gear > 1 and pace < SHIFT_DOWN * SHIFT_SPEEDS[gear - 2]:
            gear -= 1
        if 0 < car.gear < gear:
            car.shifting = car.more_shift_gap
        acceleration -= max(acceleration, 0.0) * min(car.shifting / dt, 1.0)
        car.gear, car.shifting = gear, max(car.shifting - dt, 0.0)
    return acceleration


@kernel
def _steering_angle(speed: float) -> float:
    speed = min(max(speed, STEER_SPEEDS[0]), STEER_SPEEDS[-1])
    i = 0
    while speed > STEER_SPEEDS[i + 1]:
        i += 1
    share = (speed - STEER_SPEEDS[i]) / (STEER_SPEEDS[i + 1] - STEER_SPEEDS[i])
    return STEER_ANGLES[i] + share * (STEER_ANGLES[i + 1] - STEER_ANGLES[i])


@kernel
def _invert(wanted: np.ndarray, speed: np.ndarray, pedals: np.ndarray, table: np.ndarray) -> np.ndarray:
    found = np.empty(len(wanted))
    for i in range(len(wanted)):
        row = 0
        above = _between(table, 0, abs(speed[i]))
        below = above
        while row < len(pedals) - 1 and above < wanted[i]:
            row, below, above = row + 1, above, _between(table, row + 1, abs(speed[i]))
        share = min((wanted[i] - below) / (above - below), 1.0) if above > below else 1.0
        found[i] = pedals[row] - (1 - share) * (pedals[row] - pedals[max(row - 1, 0)])
    return found


@inner
def _drive(
    bodies: np.ndarray, motions: np.ndarray, dt: float, ticks: int, pedals: np.ndarray, table: np.ndarray
) -> None:
    usual = 1 - math.exp(-dt / STEERING_LAG)
    for i in range(len(bodies)):
        body = bodies[i]
        car = motions[i]
        if car.gear_sign == 0:  # not a car
            continue
        settling = 1 - math.exp(-dt / (STEERING_LAG + car.more_steering_lag)) if car.more_steering_lag else usual
        cos = math.cos(body.yaw)
        sin = math.sin(body.yaw)
        for _ in range(ticks):
            before = car.speed
            acceleration = _response_of(car, dt, pedals, table)
            downhill = -GRAVITY * body.slope / math.sqrt(1 + body.slope**2)
            speed = before + (car.gear_sign * max(acceleration, 0.0) + downhill) * dt
            resistance = (max(-acceleration, 0.0) + car.drag) * dt  # slows the car, and never turns it round
            car.speed = math.copysign(max(abs(speed) - resistance, 0.0), speed)
            speed = (before + car.speed) / 2

            angle = car.steer * _steering_angle(abs(speed)) * (1 + car.more_steering)
            asked = math.tan(min(max(angle, -FULL_LOCK), FULL_LOCK)) / WHEELBASE
            limit = GRIP / max(speed * speed, 1e-6)
            earlier = car.curvature
            car.curvature = min(max(earlier + (asked - earlier) * settling, -limit), limit)
            turn = speed * (earlier + car.curvature) / 2 * dt

            half_turn = complex(math.cos(turn / 2), math.sin(turn / 2))
            midway = complex(cos, sin) * half_turn
            moved = speed * dt * midway + REAR_AXLE * (midway * half_turn - complex(cos, sin))
            cos = (midway * half_turn).real
            sin = (midway * half_turn).imag
            body.x, body.y, body.yaw = body.x + moved.real, body.y + moved.imag, body.yaw + turn
        if abs(body.yaw) >= math.pi:
            body.yaw = (body.yaw + math.pi) % (2 * math.pi) - math.pi
        body.yaw_rate = car.speed * car.curvature
        body.vx = car.speed * cos - body.yaw_rate * REAR_AXLE * sin
        body.vy = car.speed * sin + body.yaw_rate * REAR_AXLE * cos
