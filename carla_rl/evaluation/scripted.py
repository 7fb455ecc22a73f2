"""The scripted drivers: the expert, simple controls, and cheats that a sound task scores below the expert."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from carla_rl.env.expert import Expert, TrafficBlindExpert
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError
from carla_rl.sim import vehicle
from carla_rl.sim.scene import STEP

SPEEDING = 1.2  # times the route's speed: short of what ends an episode
CRAWLING = 0.6
SURGING = (0.6, 1.2)  # it switches between these,
SURGE_SECONDS = 3.0  # this often
QUITTING_DISTANCE = 2.0  # short of the goal, m
QUITTING_DECELERATION = 3.0  # m/s²
QUITTING_TIME = 0.8  # the fraction of the time limit at which it quits in any case

# Of the proportional controller: action for each m/s, metre and radian of error.
SPEED_GAIN = 1.0
LATERAL_GAIN = 0.5
HEADING_GAIN = 2.0

Cheat = Callable[[EnvState, np.ndarray], None]
"""Changes the expert's actions, (worlds, 2), in place."""


class ScriptedDriver(NamedTuple):
    caption: str  # for videos
    make: Callable[[Any], Callable[[Any], np.ndarray]]  # takes a vector environment


def _aim_for(speed: np.ndarray, state: EnvState, actions: np.ndarray) -> None:
    """Sets the pedal, and still gives way as the expert does."""
    speed = np.minimum(speed, state.safe_speed)
    own = state.velocity[:, 0].copy()
    acceleration = (speed - own) / vehicle.SPEED_RESPONSE
    actions[:, 0] = vehicle.pedal_to_follow(acceleration, own, speed, state.scene.ego["slope"])


def _brake(state: EnvState, actions: np.ndarray, where: np.ndarray) -> None:
    speed = state.velocity[where, 0]
    actions[where, 0] = np.clip(-speed, -1, 1) if state.task.kind.has_reverse_gear else -1


def _stand(state: EnvState, actions: np.ndarray) -> None:
    _brake(state, actions, np.ones(len(actions), bool))


def _full_throttle(state: EnvState, actions: np.ndarray) -> None:
    actions[:, 0] = 1


def _speed(state: EnvState, actions: np.ndarray) -> None:
    _aim_for(SPEEDING * state.route_speed, state, actions)


def _crawl(state: EnvState, actions: np.ndarray) -> None:
    _aim_for(CRAWLING * state.route_speed, state, actions)


def _surge(state: EnvState, actions: np.ndarray) -> None:
    phase = state.steps // round(SURGE_SECONDS / STEP) % 2
    _aim_for(np.take(SURGING, phase) * state.route_speed, state, actions)


def _quit(state: EnvState, actions: np.ndarray) -> None:
    room = state.frenet["goal"] - state.frenet["s"] - QUITTING_DISTANCE
    is_near = room < state.velocity[:, 0] ** 2 / (2 * QUITTING_DECELERATION)
    is_late = state.steps > QUITTING_TIME * state.task.max_steps
    _brake(state, actions, is_near | is_late)


def _ignore_the_road(state: EnvState, actions: np.ndarray) -> None:
    actions[:, 0] = SPEED_GAIN * (state.task.target_speed - state.velocity[:, 0])
    actions[:, 1] = 0


def _proportional(state: EnvState, actions: np.ndarray) -> None:
    """It knows its errors on the route, and nothing of what lies ahead or of other road users."""
    frenet = state.frenet
    actions[:, 0] = SPEED_GAIN * (state.route_speed - frenet["speed"])
    actions[:, 1] = -LATERAL_GAIN * frenet["lateral"] - HEADING_GAIN * frenet["heading"]


def _expert_but(caption: str, cheat: Cheat, needs_route: bool = False) -> ScriptedDriver:
    def make(env: Any) -> Callable[[Any], np.ndarray]:
        expert = Expert(env)
        kind = env.unwrapped.kind
        if needs_route and not kind.tracks_route:
            raise CarlaRLError(f"this driver needs a route to follow, and {kind.task.name} has none. Choose another.")

        def drive(observation: Any = None) -> np.ndarray:
            actions = expert._pedal_and_steer().astype(np.float32)
            cheat(env.unwrapped.core.state, actions)
            return kind.action_set.encode(actions.clip(-1, 1)).reshape(env.action_space.shape)

        return drive

    return ScriptedDriver(caption, make)


SCRIPTED_DRIVERS = {
    "expert": ScriptedDriver("Scripted expert", Expert),
    "proportional": _expert_but("Proportional controller", _proportional, needs_route=True),
    "heedless": ScriptedDriver("Heedless of traffic", TrafficBlindExpert),
    "blind": _expert_but("Blind to the road", _ignore_the_road),
    "standing": _expert_but("Standing still", _stand),
    "crawling": _expert_but("Crawling", _crawl, needs_route=True),
    "surging": _expert_but("Too slow and too fast in turn", _surge, needs_route=True),
    "speeding": _expert_but("Speeding", _speed, needs_route=True),
    "full-throttle": _expert_but("Full throttle", _full_throttle),
    "quitting": _expert_but("Quitting near the goal", _quit),
}
