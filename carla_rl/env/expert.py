"""A scripted driver that reads the scene: the proof that a task can be solved, and the yardstick for returns."""

from __future__ import annotations

from typing import Any

import numpy as np

from carla_rl.env.core import steer_scale
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking import goals
from carla_rl.errors import CarlaRLError
from carla_rl.sim import vehicle

SPEED_RESPONSE = 0.2  # seconds in which to close a speed error
PARKING_SPEED = 2.5


def follow_route(state: EnvState, heeds: bool = True) -> np.ndarray:
    route_set = state.route_set
    frenet = state.frenet
    speed = state.velocity[:, 0].copy()

    metres = [speed * vehicle.STEERING_PREVIEW - vehicle.REAR_AXLE, np.full_like(speed, -vehicle.REAR_AXLE)]
    soon, behind, pace = route_set.ahead(frenet, np.stack([*metres, speed * SPEED_RESPONSE], 1)).T
    bend = route_set.points["curvature"]
    steer = vehicle.steer_to_follow(bend[soon], bend[behind], frenet["lateral"], frenet["heading"], speed)

    wanted = np.minimum(route_set.targets[pace], state.limit) if heeds else route_set.targets[pace]
    acceleration = (wanted - frenet["speed"]) / SPEED_RESPONSE
    pedal = vehicle.pedal_to_follow(acceleration, speed, wanted, state.scene.ego["slope"])
    return np.clip(np.stack([pedal, steer / steer_scale(speed, route_set.task.raw_steer)], 1), -1, 1)


def park(state: EnvState) -> np.ndarray:
    """Steers the rear axle onto the bay's axis, in the gear that goes in. While the car points too far from that line,
    it turns in whichever gear takes it back to the middle of the aisle."""
    lot = state.route_set.task.lot
    ego = state.scene.ego
    bay = goals.bay_of(state)
    speed = state.velocity[:, 0]
    assert lot is not None
    (origin, axis) = goals.frame(lot)
    centre = bay["x"] + 1j * bay["y"]
    nose = np.exp(1j * ego["yaw"])
    inward = 1j * axis * np.sign(((centre - origin) / axis).imag)
    gear = np.sign((np.exp(1j * bay["yaw"]) / inward).real)
    at = (ego["x"] + 1j * ego["y"] - centre - vehicle.REAR_AXLE * (nose - gear * inward)) / inward
    left = -at.real
    staging = (lot.aisle + lot.bay_depth) / 2
    aim = -at.imag * 1j + np.clip(0.35 * left - 0.3 * np.abs(at.imag), 0.0, None) + 0.8 * (np.abs(at.imag) < 1)
    error = np.angle(aim / (gear * nose / inward))
    outwards = np.sign((nose / inward).real) * np.sign(left - staging)
    way = np.where(np.abs(error) < 1.0, gear, np.where(np.abs(left - staging) > 1.5, outwards, np.sign(speed + 1e-9)))
    wanted = np.where(np.abs(error) < 1.0, gear * np.clip(1.2 * left, -1, PARKING_SPEED), 1.2 * way)
    way = np.where(wanted < 0, -1.0, 1.0)
    steer = vehicle.steer_for(1.5 * error * np.where(np.abs(speed) > 0.1, np.sign(speed), way), np.abs(speed))
    pedal = way * vehicle.pedal_for((np.abs(wanted) - way * speed) / SPEED_RESPONSE, speed.copy())
    return np.clip(np.stack([pedal, steer / steer_scale(speed, state.route_set.task.raw_steer)], 1), -1, 1)


class Expert:
    """Drives any of our environments: single, vector or parallel. It is called like a policy, and ignores its input.

    >>> import gymnasium, carla_rl
    >>> env = gymnasium.make("CarlaRL/Straight-v0")
    >>> observation, info = env.reset(seed=0)
    >>> carla_rl.Expert(env)(observation).shape
    (2,)
    """

    _heeds = True

    def __init__(self, env: Any) -> None:
        if not hasattr(env.unwrapped, "core"):
            raise CarlaRLError("the expert drives only the environments of CarlaRL/ tasks, and parallel_env.")
        self._env = env.unwrapped
        self._core = env.unwrapped.core

    def __call__(self, observation: Any = None) -> Any:
        state = self._core.state
        actions = (park(state) if state.route_set.task.lot else follow_route(state, self._heeds)).astype(np.float32)
        if hasattr(self._env, "possible_agents"):
            return {agent: actions[self._env.possible_agents.index(agent)] for agent in self._env.agents}
        return actions.reshape(self._env.action_space.shape)


class Heedless(Expert):
    """Drives like the expert, as if there were no other road users and no signals: the control for a traffic task."""

    _heeds = False
