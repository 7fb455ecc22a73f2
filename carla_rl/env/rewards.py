"""Rewards. Each preset is a sum of named terms, with one value for every world."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from carla_rl.env import plugins
from carla_rl.env import termination as endings
from carla_rl.env.config.task import Task
from carla_rl.env.state import Situation
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner

Terms = dict[str, np.ndarray]

TRACKING = ("speed", "lane", "heading", "smoothness", "infraction", "failure")
_WEIGHTS = operator.attrgetter(*TRACKING)
SLOWEST_SCALE = 3.0  # m/s; keeps the speed term finite where the target is near zero
SPEEDING = 8 / 3.6  # this far above the task's speed, `completion` pays nothing
COMFORT = (4.05, 4.9)  # m/s² along and across, beyond which `completion` pays half


def tracking(now: Situation) -> Terms:
    """`speed` is 1 at the target, 0 at rest or at twice the target, and never below -1. An episode's first action
    follows no other, so any is smooth."""
    terms, weights = np.empty((len(TRACKING), len(now.places))), _WEIGHTS(now.course.task.reward)
    _track(terms, weights, now.places, now.action, now.earlier_action, now.steps, now.hit, now.ran, endings.failed(now))
    return dict(zip(TRACKING, terms, strict=True))


@inner
def _track(
    terms: np.ndarray,
    weights: tuple[float, ...],
    places: np.ndarray,
    action: np.ndarray,
    earlier: np.ndarray,
    steps: np.ndarray,
    hit: np.ndarray,
    ran: np.ndarray,
    failed: np.ndarray,
) -> None:
    for world, place in enumerate(places):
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


def completion(now: Situation) -> Terms:
    """CaRL's kind (arXiv 2504.17838): per cent of the route gained, scaled down by soft faults. A hard fault ends the
    pay with the episode, and costs a little, which tells the policy where it happened."""
    task, places = now.course.task, now.places
    centred = 1 - np.abs(places["lateral"]) / task.endings.max_offset
    lawful = 1 - (places["speed"] - task.target_speed) / SPEEDING
    gentle = np.where((np.abs(now.acceleration) > COMFORT).any(1), 0.5, 1.0)
    gain = 100 * now.gained / places["goal"]
    return {
        "completion": np.minimum(gain, gain * centred.clip(0, 1) * lawful.clip(0, 1) * gentle),
        "infraction": -1.0 * (now.hit + now.ran > 0),
    }


def manutdmoon(now: Situation) -> Terms:
    """That of ManUtdMoon/Gym-Carla's last two branches, where a failure pays -500 and nothing else."""
    places, failed = now.places, endings.failed(now)
    driving = {
        "alive": np.full(len(places), 10.0),
        "speed": -np.square(np.hypot(*now.velocity.T) - now.course.task.target_speed) / 5,
        "heading": -100 * np.square(places["heading"]),
        "control": -5 * np.square(now.control).sum(1),
        "lane": -10 * np.square(places["lateral"]),
    }
    return {**{name: np.where(failed, 0.0, term) for name, term in driving.items()}, "failure": -500.0 * failed}


def cjy1992(now: Situation) -> Terms:
    """That of cjy1992/gym-carla."""
    task, speed, steer = now.course.task, now.places["speed"], now.control[:, 1]
    return {
        "speed": speed.copy(),
        "time": np.full(len(speed), -0.1),
        "steering": -5 * np.square(steer),
        "sideways": -0.2 * np.abs(steer) * np.square(speed),
        "collision": -200.0 * (now.scene.collided > 0),
        "speeding": -10.0 * (speed > task.target_speed),
        "lane": -1.0 * (np.abs(now.places["lateral"]) > task.endings.max_offset),
    }


def sparse(now: Situation) -> Terms:
    return {"parked": 1.0 * (now.ending == endings.GOAL)}


PRESETS = {preset.__name__: preset for preset in (tracking, completion, manutdmoon, cjy1992, sparse)}


def reward_for(task: Task) -> Callable[[Situation], Terms]:
    preset, extra = PRESETS[task.reward.preset], plugins.reward_terms(task)

    def terms(now: Situation) -> Terms:
        found = preset(now)
        for name, weight, plugin in extra:
            if name in found:
                raise CarlaRLError(f"the reward has a term '{name}' already. List yours once, under another name.")
            found[name] = weight * plugin(now)[:, 0]
        return found

    return terms if extra else preset
