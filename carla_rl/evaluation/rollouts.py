"""Drives whole episodes under fixed seeds, and records each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from carla_rl.env import termination
from carla_rl.env.core import EnvCore
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.state import SIGHT, EnvState
from carla_rl.evaluation.driving_score import LeaderboardScorer
from carla_rl.rendering import jpeg
from carla_rl.runs.episode import _FIELDS, OTHER, Episode
from carla_rl.sim.scene import Kind, Scene

Driver = Callable[[Any], np.ndarray]
"""Maps a batch of observations to a batch of actions. One with a critic then has its figures in `q_values`."""
MOST_PICTURED = 10  # episodes in a town whose images are kept: the worst
_MOTION = 12.0  # the furthest that anybody moves between the view's past and its present, m


def drive(
    env: DrivingVectorEnv,
    driver: Driver,
    first_seed: int,
    numbers: Sequence[int],
    heartbeat: Callable[[], None],
    leaderboard: str | None = None,
) -> list[Episode]:
    """Drives exactly one episode for each number, seeded `first_seed + number`. Calls `heartbeat` at every step.

    With a version of the Leaderboard, each drive goes on past its episode's end, until those rules end it too.
    """
    episodes: list[Episode] = []
    core = env.core
    worlds = env.num_envs
    num_agents = core.task.num_agents
    for done in range(0, len(numbers), worlds // num_agents):
        batch = [number for number in numbers[done : done + worlds // num_agents] for _ in range(num_agents)]
        observation, _ = env.reset(seed=[first_seed + batch[i % len(batch)] for i in range(worlds)])
        getattr(driver, "reset", lambda: None)()  # a policy with a history must forget it
        log = _Log(core)
        scorer = LeaderboardScorer(leaderboard, worlds) if leaderboard else None
        running = wanted = np.arange(worlds) < len(batch)
        while True:
            heartbeat()
            actions = driver(observation)
            log.add(running, getattr(driver, "q_values", {}))
            running = running & (core.state.ending == 0)
            if not (driven := running | (wanted & scorer.running) if scorer else running).any():
                break
            core.step(np.where(driven[:, None], actions, (-1.0, 0.0)))
            observation = core.observe()
            if scorer:
                scorer.watch(core.state)
        found = list(log.split(batch))
        if num_agents > 1:
            found = [_together(found[first : first + num_agents]) for first in range(0, len(found), num_agents)]
        for world, episode in enumerate(found):
            episodes.append(dataclasses.replace(episode, leaderboard=scorer.result(world)) if scorer else episode)
        pictured = sorted((i for i, each in enumerate(episodes) if each.images), key=lambda i: episodes[i].rank)
        for i in pictured[MOST_PICTURED:]:
            episodes[i] = dataclasses.replace(episodes[i], images={})
    return episodes


def _together(num_agents: Sequence[Episode]) -> Episode:
    """A meeting as the car saw it that failed, or else came last. It succeeds if all do, and pays their mean."""
    cars = [each for each in num_agents if each.states.agent_id[0]]
    shown = max(
        cars, key=lambda each: (len(each.rewards), each.states.ending[-1] != termination.HALTED, not each.success)
    )
    terms = {name: np.zeros(len(shown.rewards)) for name in shown.terms}
    for car in cars:
        for name, term in car.terms.items():
            terms[name][: len(term)] += term / len(cars)
    return dataclasses.replace(shown, success=all(each.success for each in cars), terms=terms)


class _Log:
    """The moments of the episodes under way, with only those road users that an observation or a picture can show."""

    def __init__(self, core: EnvCore) -> None:
        self._core = core
        self._reach = max(core.task.view.range, SIGHT) + _MOTION
        if core.task.intersection:
            self._reach = np.inf
        self._groups: dict[str, list[dict[str, np.ndarray]]] = {"now": [], "scene": [], "terms": [], "critic": []}
        self._others: list[np.ndarray] = []
        self._images: dict[str, list[bytes]] = {}  # a server has one world

    def add(self, running: np.ndarray, critic: Mapping[str, np.ndarray]) -> None:
        state = self._core.state
        worlds = np.flatnonzero(running)
        bodies = state.scene.bodies[worlds]
        ego = bodies[:, :1].copy()
        others = bodies[:, 1:]
        near = (others["kind"] != Kind.NONE) & (np.hypot(others["x"] - ego["x"], others["y"] - ego["y"]) < self._reach)
        scene = {"collided": state.scene.collided, "lights": state.scene.lights}
        for rows, group in zip(self._groups.values(), (state.columns(), scene, self._core.terms, critic), strict=True):
            rows.append({name: column[worlds] for name, column in group.items()})
        self._groups["scene"][-1].update(world=worlds, ego=ego, count=near.sum(1))
        kept = np.empty(near.sum(), OTHER)
        kept[_FIELDS] = others[near]
        kept["slot"] = np.nonzero(near)[1] + 1
        self._others.append(kept)
        for name, pictures in state.scene.pictures.items() if len(worlds) else ():
            self._images.setdefault(name, []).append(jpeg.compress(pictures[0]))

    def split(self, numbers: Sequence[int]) -> Iterator[Episode]:
        """The first worlds' episodes, under these numbers."""
        groups = [
            {name: np.concatenate([row[name] for row in rows]) for name in rows[0]} for rows in self._groups.values()
        ]
        simulator = self._core.simulator
        worlds = groups[1]["world"]
        others = np.concatenate(self._others)
        owners = np.repeat(worlds, groups[1]["count"])
        for world, number in enumerate(numbers):
            rows = np.flatnonzero(worlds == world)
            state, seen, terms, critic = ({name: column[rows] for name, column in group.items()} for group in groups)
            scene = Scene(seen["ego"], seen["collided"], seen["lights"])
            bounds = np.append(0, seen["count"].cumsum())
            states = EnvState(self._core.route_set, scene, scene.bodies, **state)
            success = bool(termination.succeeded(states)[-1])
            own = others[owners == world]
            where = number, simulator.town, simulator.name
            yield Episode(*where, success, states, own, bounds, terms, critic, images=self._images)
