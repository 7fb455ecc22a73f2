"""Reward functions. Each preset is a sum of named terms, with one value for every world."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from carla_rl.env import plugins, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError
from carla_rl.jit import Fields, inner
from carla_rl.sim.scene import STEP

Terms = dict[str, np.ndarray]
RewardFn = Callable[[EnvState], Terms]

MIN_SPEED_SCALE = 3.0  # m/s; keeps the speed term finite where the target is near zero
MAX_SPEEDING = 8 / 3.6  # this far above the task's speed, `completion` pays nothing
COMFORT = (4.05, 4.9)  # m/s² along and across, beyond which `completion` pays half

# Of `progress`. The first two are fractions of a metre's pay. Their sum, in per cent, is below a failure's cost, so
# every success that keeps to its target speed earns more than any drive that is no success.
LANE_COST = 0.07  # at the edge of the lane
SMOOTHNESS_COST = 0.02  # for a change of action of 1 or more
SPEEDING_COST = 2.0  # metres of pay for each metre gained above the route's speed
INFRACTION_COST = 10.0


class _Weights(NamedTuple):
    """Of the terms of `tracking`, in their order."""

    speed: float
    lane: float
    heading: float
    smoothness: float
    infraction: float
    failure: float


_weights_of = operator.attrgetter(*_Weights._fields)


class _Step(NamedTuple):
    frenet: np.ndarray
    action: np.ndarray
    previous_action: np.ndarray
    steps: np.ndarray
    new_collision: np.ndarray
    signal_violation: np.ndarray
    failed: np.ndarray


def tracking(state: EnvState) -> Terms:
    """`speed` is 1 at the target, 0 at rest or at twice the target, and never below -1. The other terms are costs."""
    weights = _weights_of(state.task.reward)
    step = (
        state.frenet,
        state.action,
        state.previous_action,
        state.steps,
        state.new_collision,
        state.signal_violation,
        termination.failed(state),
    )
    terms = np.empty((len(weights), len(state.frenet)))
    _tracking_terms(step, weights, terms)
    if not state.task.reward.pays_standing:
        terms[0] -= state.task.reward.speed * np.maximum(1 - state.frenet["target"] / MIN_SPEED_SCALE, 0)
    return dict(zip(_Weights._fields, terms, strict=True))


@inner
def _tracking_terms(step_fields: Fields, weight_fields: Fields, terms: np.ndarray) -> None:
    step = _Step(*step_fields)
    weights = _Weights(*weight_fields)
    for world, frenet in enumerate(step.frenet):
        speed_error = abs(frenet.speed - frenet.target) / max(frenet.target, MIN_SPEED_SCALE)
        pedal_change = step.action[world, 0] - step.previous_action[world, 0]
        steer_change = step.action[world, 1] - step.previous_action[world, 1]
        is_first = step.steps[world] <= 1  # it follows no other action, so any is smooth
        failed = step.failed[world]
        infraction = (step.new_collision[world] or step.signal_violation[world]) and not failed

        terms[0, world] = weights.speed * max(1 - speed_error, -1.0)
        terms[1, world] = weights.lane * -abs(frenet.lateral)
        terms[2, world] = weights.heading * -abs(frenet.heading)
        terms[3, world] = weights.smoothness * (0.0 if is_first else -(pedal_change**2 + steer_change**2))
        terms[4, world] = weights.infraction * (-1.0 if infraction else 0.0)
        terms[5, world] = weights.failure * (-1.0 if failed else 0.0)


def progress(state: EnvState, at_fault: np.ndarray) -> Terms:
    """Per cent of the drive gained, less costs that also go by distance: time neither pays nor costs.

    A drive that is shorter than the task's shortest route, as in training, is paid as a part of that. `at_fault` marks
    the episodes that have just ended as no success.
    """
    task = state.task
    frenet = state.frenet
    shortest = np.minimum(task.routes.min_length, frenet["goal"])
    per_metre = 100 / (task.reward.metres or np.maximum(frenet["goal"] - frenet["start"], shortest))
    past_goal = np.maximum(frenet["s"] - frenet["goal"], 0)
    gain = per_metre * (state.distance_gained - np.minimum(past_goal, np.maximum(state.distance_gained, 0)))
    pay = np.maximum(gain, 0)
    action_change = np.square(state.action - state.previous_action).sum(1) * (state.steps > 1)
    infraction = (state.new_collision + state.signal_violation > 0) & ~termination.failed(state)
    return {
        "progress": gain,
        "speeding": SPEEDING_COST * per_metre * STEP * np.minimum(state.route_speed - frenet["speed"], 0),
        "lane": -LANE_COST * pay * np.minimum(np.abs(frenet["lateral"]) / task.endings.max_offset, 1),
        "smoothness": -SMOOTHNESS_COST * pay * np.minimum(action_change, 1),
        "infraction": np.where(infraction, -INFRACTION_COST, 0.0),
        "failure": np.where(at_fault, -task.reward.failure, 0.0),
    }


def completion(state: EnvState) -> Terms:
    """CaRL's kind (arXiv 2504.17838): per cent of the route gained, scaled down by soft penalties. A hard infraction
    ends the reward with the episode, and costs a little, which tells the policy where it happened."""
    task = state.task
    frenet = state.frenet
    lane_factor = (1 - np.abs(frenet["lateral"]) / task.endings.max_offset).clip(0, 1)
    speed_factor = (1 - (frenet["speed"] - task.target_speed) / MAX_SPEEDING).clip(0, 1)
    comfort_factor = np.where((np.abs(state.acceleration) > COMFORT).any(1), 0.5, 1.0)
    gain = 100 * state.distance_gained / frenet["goal"]
    return {
        "completion": np.minimum(gain, gain * lane_factor * speed_factor * comfort_factor),
        "infraction": -1.0 * (state.new_collision + state.signal_violation > 0),
    }


def manutdmoon(state: EnvState) -> Terms:
    """That of ManUtdMoon/Gym-Carla's last two branches, where a failure pays -500 and nothing else."""
    frenet = state.frenet
    failed = termination.failed(state)
    driving = {
        "alive": np.full(len(frenet), 10.0),
        "speed": -np.square(np.hypot(*state.velocity.T) - state.task.target_speed) / 5,
        "heading": -100 * np.square(frenet["heading"]),
        "control": -5 * np.square(state.control).sum(1),
        "lane": -10 * np.square(frenet["lateral"]),
    }
    terms = {name: np.where(failed, 0.0, term) for name, term in driving.items()}
    terms["failure"] = -500.0 * failed
    return terms


def cjy1992(state: EnvState) -> Terms:
    """That of cjy1992/gym-carla."""
    task = state.task
    speed = state.frenet["speed"]
    steer = state.control[:, 1]
    return {
        "speed": speed.copy(),
        "time": np.full(len(speed), -0.1),
        "steering": -5 * np.square(steer),
        "sideways": -0.2 * np.abs(steer) * np.square(speed),
        "collision": -200.0 * (state.scene.collided > 0),
        "speeding": -10.0 * (speed > task.target_speed),
        "lane": -1.0 * (np.abs(state.frenet["lateral"]) > task.endings.max_offset),
    }


PRESETS: dict[str, RewardFn] = {
    "tracking": tracking,
    "completion": completion,
    "manutdmoon": manutdmoon,
    "cjy1992": cjy1992,
}
"""Those for a route. `progress` also needs the verdict of the kind of task, and `sparse` belongs to parking."""


def with_extra_terms(preset: RewardFn, task: TaskConfig) -> RewardFn:
    """Adds the user's own terms that the task names."""
    extra_terms = plugins.reward_terms(task)
    if not extra_terms:
        return preset

    def reward(state: EnvState) -> Terms:
        terms = preset(state)
        for name, weight, plugin in extra_terms:
            if name in terms:
                raise CarlaRLError(f"the reward has a term '{name}' already. List yours once, under another name.")
            terms[name] = weight * plugin(state)[:, 0]
        return terms

    return reward
