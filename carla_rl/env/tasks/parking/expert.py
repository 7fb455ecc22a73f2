"""The expert in a parking lot."""

from __future__ import annotations

import numpy as np

from carla_rl.env.actions import to_actions
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking.config import LotConfig
from carla_rl.env.tasks.parking.lot import frame, target_bay
from carla_rl.sim import vehicle

PARKING_SPEED = 2.5  # m/s
TURNING_SPEED = 1.2
ALIGNED = 1.0  # a heading error below this lets it drive in, rad
STEERING_GAIN = 1.5


def park(lot: LotConfig, state: EnvState) -> np.ndarray:
    """Steers the rear axle onto the bay's axis, in the gear that goes in. While the car points too far from that line,
    it turns in whichever gear takes it back to the middle of the aisle."""
    ego = state.scene.ego
    bay = target_bay(state)
    speed = state.velocity[:, 0]
    origin, axis = frame(lot)
    centre = bay["x"] + 1j * bay["y"]
    nose = np.exp(1j * ego["yaw"])
    inward = 1j * axis * np.sign(((centre - origin) / axis).imag)
    entry_gear = np.sign((np.exp(1j * bay["yaw"]) / inward).real)  # 1 for forwards, -1 for reverse

    # From where the rear axle should end to where it is, with the real axis pointing into the bay.
    axle = (ego["x"] + 1j * ego["y"] - centre - vehicle.REAR_AXLE * (nose - entry_gear * inward)) / inward
    remaining = -axle.real
    off_axis = np.abs(axle.imag)
    lookahead = np.clip(0.35 * remaining - 0.3 * off_axis, 0.0, None)
    aim = -axle.imag * 1j + lookahead + 0.8 * (off_axis < 1)
    heading_error = np.angle(aim / (entry_gear * nose / inward))

    from_middle = remaining - (lot.aisle + lot.bay_depth) / 2
    gear_to_middle = np.sign((nose / inward).real) * np.sign(from_middle)
    turning_gear = np.where(np.abs(from_middle) > 1.5, gear_to_middle, np.sign(speed + 1e-9))
    entry_speed = entry_gear * np.clip(1.2 * remaining, -1, PARKING_SPEED)
    target_speed = np.where(np.abs(heading_error) < ALIGNED, entry_speed, TURNING_SPEED * turning_gear)

    gear = np.where(target_speed < 0, -1.0, 1.0)
    direction = np.where(np.abs(speed) > 0.1, np.sign(speed), gear)
    steer = vehicle.steer_for(STEERING_GAIN * heading_error * direction, np.abs(speed))
    pedal = gear * vehicle.pedal_for((np.abs(target_speed) - gear * speed) / vehicle.SPEED_RESPONSE, speed.copy())
    return to_actions(pedal, steer, speed, state.task.raw_steer)
