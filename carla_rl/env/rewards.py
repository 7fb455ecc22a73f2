"""Rewards. Each preset is a sum of named terms, with one value for every world."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from carla_rl.env import plugins, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner

Terms = dict[str, np.ndarray]

TRACKING = ("speed", "lane", "heading", "smoothness", "infraction", "failure")
_WEIGHTS = operator.attrgetter(*TRACKING)
SLOWEST_SCALE = 3.0  # m/s; keeps the speed term finite where the target is near zero
SPEEDING = 8 / 3.6  # this far above the task's speed, `completion` pays nothing
COMFORT = (4.05, 4.9)  # m/s² along and across, beyond which `completion` pays half


def tracking(state: EnvState) -> Terms:
    """`speed` is 1 at the target, 0 at rest or at twice the target, and never below -1. An episode's first action
    follows no other, so any is smooth."""
    terms = np.empty((len(TRACKING), len(state.frenet)))
    weights = _WEIGHTS(state.route_set.task.reward)
    _track(
        terms,
        weights,
        state.frenet,
        state.action,
        state.earlier_action,
        state.steps,
        state.hit,
        state.ran,
        termination.failed(state),
    )
    return dict(zip(TRACKING, terms, strict=True))


@inner
def _track(
    terms: np.ndarray,
    weights: tuple[float, ...],
    frenet: np.ndarray,
    action: np.ndarray,
    earlier: np.ndarray,
    steps: np.ndarray,
    hit: np.ndarray,
    ran: np.ndarray,
    failed: np.ndarray,
) -> None:
    for world, place in enumerate(frenet):
        change = (action[world, 0] - earlier[world, 0]) ** 2 + (action[world, 1] - earlier[world, 1]) ** 2
        values = (
            max(1 - abs(place.speed - place.target) / max(place.target, SLOWEST_SCALE), -1.0),
            -abs(place.lateral),
            -abs(place.heading),
            -change if steps[world] > 1 else 0.0,
            -1.0 if (hit[world] or ran[world]) and not failed[world] else 0.0,
            -1.0 if failed[world] else 0.0,
        )
        for term, value in enumerate(values):
            terms[term, world] = weights[term] * value


def completion(state: EnvState) -> Terms:
    """CaRL's kind (arXiv 2504.17838): per cent of the route gained, scaled down by soft faults. A hard fault ends the
    pay with the episode, and costs a little, which tells the policy where it happened."""
    task = state.route_set.task
    frenet = state.frenet
    centred = 1 - np.abs(frenet["lateral"]) / task.endings.max_offset
    lawful = 1 - (frenet["speed"] - task.target_speed) / SPEEDING
    gentle = np.where((np.abs(state.acceleration) > COMFORT).any(1), 0.5, 1.0)
    gain = 100 * state.gained / frenet["goal"]
    return {
        "completion": np.minimum(gain, gain * centred.clip(0, 1) * lawful.clip(0, 1) * gentle),
        "infraction": -1.0 * (state.hit + state.ran > 0),
    }


def manutdmoon(state: EnvState) -> Terms:
    """That of ManUtdMoon/Gym-Carla's last two branches, where a failure pays -500 and nothing else."""
    frenet = state.frenet
    failed = termination.failed(state)
    driving = {
        "alive": np.full(len(frenet), 10.0),
        "speed": -np.square(np.hypot(*state.velocity.T) - state.route_set.task.target_speed) / 5,
        "heading": -100 * np.square(frenet["heading"]),
        "control": -5 * np.square(state.control).sum(1),
        "lane": -10 * np.square(frenet["lateral"]),
    }
    return {**{name: np.where(failed, 0.0, term) for name, term in driving.items()}, "failure": -500.0 * failed}


def cjy1992(state: EnvState) -> Terms:
    """That of cjy1992/gym-carla."""
    task = state.route_set.task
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


def sparse(state: EnvState) -> Terms:
    return {"parked": 1.0 * (state.ending == termination.GOAL)}


PRESETS = {preset.__name__: preset for preset in (tracking, completion, manutdmoon, cjy1992, sparse)}


def reward_for(task: TaskConfig) -> Callable[[EnvState], Terms]:
    preset = PRESETS[task.reward.preset]
    extra = plugins.reward_terms(task)

    def terms(state: EnvState) -> Terms:
        found = preset(state)
        for name, weight, plugin in extra:
            if name in found:
                raise CarlaRLError(f"the reward has a term '{name}' already. List yours once, under another name.")
            found[name] = weight * plugin(state)[:, 0]
        return found

    return terms if extra else preset
