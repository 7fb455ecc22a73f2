"""Vehicle dynamics: the Lincoln MKZ as a kinematic bicycle model with a measured pedal response, and its inverse.

A pedal is one number from -1 to 1: the throttle above 0, and the brake below. Units are metres, seconds and radians.

The pedal and steering figures are Jharsh01/carla-nmpc-expert's measurements of `mkz_2020` on CARLA 0.9.15. The
wheelbase and the rear axle are from VennIntelligence/jev-drive. The grip limit is an assumption.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.scene import STEP

BLUEPRINTS = ("vehicle.lincoln.mkz_2020", "vehicle.lincoln.mkz_2017")
WHEELBASE = 2.8605
REAR_AXLE = 1.389  # its distance behind the centre
STEERING_LAG = 0.15  # time constant; VehicleConfig has the same default
STEERING_PREVIEW = STEERING_LAG + STEP / 2  # how many seconds before a bend a driver must steer for it
SPEED_RESPONSE = 0.2  # seconds in which a driver closes a speed error
GRIP = 9.0  # the greatest lateral acceleration
GRAVITY = 9.81
MAX_STEERING_ANGLE = 1.3  # no car steers further

# The bicycle's steering angle at full steer, by speed.
STEER_SPEEDS = np.array([3.0, 6.0, 10.0, 15.0, 20.0])
STEER_ANGLES = np.array([1.11, 1.07, 1.05, 0.99, 0.95])

# For each pedal, the mean acceleration after a step input from each of these speeds.
MEASURED_SPEEDS = (0.0, 2.5, 5.0, 10.0, 15.0, 20.0, 25.0)
MEASURED_ACCELERATIONS = {
    -1.0: (None, -2.8, -5.9, -7.9, -7.5, -7.6, -6.7),
    -0.5: (None, -5.1, -5.3, -6.5, -5.2, -5.3, -4.4),
    0.0: (None, -1.2, -2.5, -5.3, -3.1, -3.0, -2.0),
    0.2: (0.1, -0.9, -1.8, -2.7, -1.3, -1.0, -1.3),
    0.4: (0.7, 0.2, 0.0, -0.1, -0.2, -0.2, -0.4),
    0.6: (1.9, 2.0, 2.5, 1.5, 1.1, 0.7, 0.6),
    0.8: (3.7, 4.2, 4.8, 3.3, 2.6, 1.7, 1.7),
    1.0: (5.4, 6.3, 6.8, 4.6, 3.4, 2.9, 2.1),
}
COASTING_ROW = list(MEASURED_ACCELERATIONS).index(0.0)
MAX_TABLE_SPEED = 60.0
AIR_DRAG = 0.001  # per metre; applies beyond the measured speeds, and gives the car a top speed

UPSHIFT_SPEEDS = np.array([7.6, 11.7, 18.1, 23.9, 34.6])  # from the same author's readout of its gear ratios
DOWNSHIFT_FRACTION = 0.8  # of those speeds

# The path-following controllers.
HOLD_PEDAL = -0.5  # keeps a stopped car in place
STOPPED_SPEED = 0.05  # a target speed below this means "stop"
HOLD_MARGIN = 0.3  # a car is held once it is within this of STOPPED_SPEED
MIN_LOOKAHEAD = 2.0
LOOKAHEAD_SECONDS = 0.5
HEADING_GAIN = 1.8

_STATE_FIELDS = ("speed", "curvature", "throttle", "steer", "brake", "gear_sign", "drag", "gear", "shifting")
_OFFSET_FIELDS = tuple(f"more_{name}" for name in VehicleConfig.model_fields)
MOTION = np.dtype([(name, "f8") for name in _STATE_FIELDS + _OFFSET_FIELDS])
"""The dynamic state of a car, beside its BODY.

`speed` and `curvature` are the rear axle's. `gear_sign` is 1 forwards, -1 in reverse, and 0 if the slot holds no car.
`drag` is any further deceleration. `gear` is 0 until it is chosen, and `shifting` is the time left in a gear change.
Each `more_*` field is how far that parameter of VehicleConfig exceeds its default, so that zeros give the Lincoln.
"""


def parameter_vector(config: VehicleConfig) -> np.ndarray:
    """A car's parameters as a vector, in the order of VehicleConfig's fields."""
    return np.array(list(config.as_dict().values()))


def set_parameters(motions: np.ndarray, index: object, parameters: np.ndarray) -> None:
    """Sets the parameters of the cars `motions[index]`, from one vector of `parameters` or from one for each."""
    offsets = parameters - parameter_vector(VehicleConfig())
    for name, column in zip(_OFFSET_FIELDS, offsets.T, strict=True):
        motions[name][index] = column  # type: ignore[call-overload]


def measuring_time(pedal: float) -> float:
    """The seconds over which a row of MEASURED_ACCELERATIONS was averaged."""
    return 0.4 if pedal < 0 else 1.2


def _acceleration_table() -> np.ndarray:
    """Acceleration by pedal (rows, as in MEASURED_ACCELERATIONS) and by speed (columns, 1 m/s apart)."""
    speeds = np.arange(MAX_TABLE_SPEED + 1)
    rows = []
    for pedal, means in MEASURED_ACCELERATIONS.items():
        # A mean over a time belongs to the speed half-way through it, not to the speed at its start.
        half_time = measuring_time(pedal) / 2
        mid_speeds = []
        accelerations = []
        for start_speed, mean in zip(MEASURED_SPEEDS, means, strict=True):
            if mean is not None:
                mid_speeds.append(start_speed + mean * half_time)
                accelerations.append(mean)
        air_drag = AIR_DRAG * np.maximum(speeds**2 - mid_speeds[-1] ** 2, 0)
        rows.append(np.interp(speeds, mid_speeds, accelerations) - air_drag)
    # The brake's measurements at low speed are noisy. Make sure that a harder press never brakes less.
    from_full_throttle = np.array(rows)[::-1]
    return np.minimum.accumulate(from_full_throttle)[::-1].copy()


PEDALS = np.array(list(MEASURED_ACCELERATIONS))
ACCELERATION_TABLE = _acceleration_table()


def drive(bodies: np.ndarray, motions: np.ndarray, seconds: float, ticks: int = 1) -> None:
    """Moves cars over the ground, in place, for `ticks` ticks of `seconds`. Both arrays are one-dimensional."""
    _drive(bodies, motions, seconds, ticks, PEDALS, ACCELERATION_TABLE)


def pedal_for(acceleration: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """The pedal that gives each acceleration on level ground, or the nearest that the car can."""
    return _invert_table(acceleration.ravel(), speed.ravel(), PEDALS, ACCELERATION_TABLE).reshape(speed.shape)


def pedal_to_follow(
    acceleration: np.ndarray, speed: np.ndarray, target_speed: np.ndarray, slope: np.ndarray
) -> np.ndarray:
    """The pedal for an acceleration on a slope. A car that is nearly at rest, and should be, is held by the brake."""
    hold = np.maximum(target_speed, speed - HOLD_MARGIN) < STOPPED_SPEED
    return np.where(hold, HOLD_PEDAL, pedal_for(acceleration + GRAVITY * slope, speed))


def steer_to_follow(
    preview_curvature: np.ndarray,
    axle_curvature: np.ndarray,
    lateral_error: np.ndarray,
    heading_error: np.ndarray,
    speed: np.ndarray,
) -> np.ndarray:
    """The steer that brings the car's centre onto a path: curvature feedforward, and feedback on both errors.

    The rear axle has to turn a little later and cut inside, so both curvatures are the path's at that axle:
    `axle_curvature` now, and `preview_curvature` after STEERING_PREVIEW.
    """
    course_error = heading_error + np.arctan(REAR_AXLE * axle_curvature)
    lookahead = np.maximum(MIN_LOOKAHEAD, LOOKAHEAD_SECONDS * speed)  # the distance over which an offset is closed
    curvature = preview_curvature - lateral_error / lookahead**2 - HEADING_GAIN * course_error / lookahead
    return steer_for(curvature, speed)


def steer_for(curvature: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """The steer that holds the rear axle on each curvature."""
    return np.arctan(curvature * WHEELBASE) / np.interp(speed, STEER_SPEEDS, STEER_ANGLES)


@inner
def _interpolate_row(table: np.ndarray, row: int, speed: float) -> float:
    """The acceleration at this speed, for the pedal of one row."""
    column = min(int(speed), table.shape[1] - 2)
    return table[row, column] + (speed - column) * (table[row, column + 1] - table[row, column])


@inner
def _interpolate_table(pedal: float, speed: float, pedals: np.ndarray, table: np.ndarray) -> float:
    """The Lincoln's acceleration at this pedal and speed."""
    row = 0
    while row < len(pedals) - 2 and pedal > pedals[row + 1]:
        row += 1
    low = _interpolate_row(table, row, speed)
    high = _interpolate_row(table, row + 1, speed)
    return low + (pedal - pedals[row]) / (pedals[row + 1] - pedals[row]) * (high - low)


@kernel
def _invert_table(accelerations: np.ndarray, speeds: np.ndarray, pedals: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The pedal at which the table gives each acceleration."""
    result = np.empty(len(accelerations))
    for i in range(len(accelerations)):
        target = accelerations[i]
        speed = abs(speeds[i])
        row = 0
        high = _interpolate_row(table, row, speed)
        low = high
        while row < len(pedals) - 1 and high < target:
            row += 1
            low = high
            high = _interpolate_row(table, row, speed)
        fraction = min((target - low) / (high - low), 1.0) if high > low else 1.0
        result[i] = pedals[row] - (1 - fraction) * (pedals[row] - pedals[max(row - 1, 0)])
    return result


@inner
def _step_powertrain(motion: Any, dt: float, pedals: np.ndarray, table: np.ndarray) -> float:
    """Returns this car's acceleration over the next tick, and changes its gear if that is due."""
    pedal = -motion.brake if motion.brake > 0 else motion.throttle
    speed = abs(motion.speed)
    acceleration = _interpolate_table(pedal, speed, pedals, table)
    coasting = _interpolate_row(table, COASTING_ROW, speed)
    extra_gain = motion.more_throttle if pedal > 0 else motion.more_brake
    acceleration += motion.more_drag * coasting + extra_gain * (acceleration - coasting)
    if motion.more_shift_gap > 0:
        gear = max(int(motion.gear), 1)
        geared_speed = speed / (1 + motion.more_gearing)
        while gear <= len(UPSHIFT_SPEEDS) and geared_speed > UPSHIFT_SPEEDS[gear - 1]:
            gear += 1
        while gear > 1 and geared_speed < DOWNSHIFT_FRACTION * UPSHIFT_SPEEDS[gear - 2]:
            gear -= 1
        if 0 < motion.gear < gear:
            motion.shifting = motion.more_shift_gap
        unpowered_fraction = min(motion.shifting / dt, 1.0)
        acceleration -= max(acceleration, 0.0) * unpowered_fraction
        motion.gear = gear
        motion.shifting = max(motion.shifting - dt, 0.0)
    return acceleration


@kernel
def _full_steer_angle(speed: float) -> float:
    """Interpolates STEER_ANGLES at this speed."""
    speed = min(max(speed, STEER_SPEEDS[0]), STEER_SPEEDS[-1])
    i = 0
    while speed > STEER_SPEEDS[i + 1]:
        i += 1
    fraction = (speed - STEER_SPEEDS[i]) / (STEER_SPEEDS[i + 1] - STEER_SPEEDS[i])
    return STEER_ANGLES[i] + fraction * (STEER_ANGLES[i + 1] - STEER_ANGLES[i])


@inner
def _drive(
    bodies: np.ndarray, motions: np.ndarray, dt: float, ticks: int, pedals: np.ndarray, table: np.ndarray
) -> None:
    default_steering_response = 1 - math.exp(-dt / STEERING_LAG)
    for i in range(len(bodies)):
        body = bodies[i]
        motion = motions[i]
        if motion.gear_sign == 0:  # not a car
            continue
        steering_response = default_steering_response  # the fraction of a steering change that one tick completes
        if motion.more_steering_lag != 0:
            steering_response = 1 - math.exp(-dt / (STEERING_LAG + motion.more_steering_lag))
        heading = complex(math.cos(body.yaw), math.sin(body.yaw))
        for _ in range(ticks):
            # Longitudinal motion. Resistance slows the car, and never reverses it.
            previous_speed = motion.speed
            acceleration = _step_powertrain(motion, dt, pedals, table)
            downhill = -GRAVITY * body.slope / math.sqrt(1 + body.slope**2)
            free_speed = previous_speed + (motion.gear_sign * max(acceleration, 0.0) + downhill) * dt
            resistance = (max(-acceleration, 0.0) + motion.drag) * dt
            motion.speed = math.copysign(max(abs(free_speed) - resistance, 0.0), free_speed)
            mean_speed = (previous_speed + motion.speed) / 2

            # Steering: a first-order lag on the curvature, limited by the grip.
            angle = motion.steer * _full_steer_angle(abs(mean_speed)) * (1 + motion.more_steering)
            angle = min(max(angle, -MAX_STEERING_ANGLE), MAX_STEERING_ANGLE)
            target_curvature = math.tan(angle) / WHEELBASE
            max_curvature = GRIP / max(mean_speed * mean_speed, 1e-6)
            previous_curvature = motion.curvature
            curvature = previous_curvature + (target_curvature - previous_curvature) * steering_response
            motion.curvature = min(max(curvature, -max_curvature), max_curvature)
            yaw_change = mean_speed * (previous_curvature + motion.curvature) / 2 * dt

            # The rear axle moves along the mid-tick heading, and the centre swings about that axle.
            half_turn = complex(math.cos(yaw_change / 2), math.sin(yaw_change / 2))
            mid_heading = heading * half_turn
            next_heading = mid_heading * half_turn
            displacement = mean_speed * dt * mid_heading + REAR_AXLE * (next_heading - heading)
            heading = next_heading
            body.x += displacement.real
            body.y += displacement.imag
            body.yaw += yaw_change
        if abs(body.yaw) >= math.pi:
            body.yaw = (body.yaw + math.pi) % (2 * math.pi) - math.pi
        body.yaw_rate = motion.speed * motion.curvature
        body.vx = motion.speed * heading.real - body.yaw_rate * REAR_AXLE * heading.imag
        body.vy = motion.speed * heading.imag + body.yaw_rate * REAR_AXLE * heading.real
