"""Drives whole episodes of a task under fixed seeds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from carla_rl.env import termination
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.evaluation.driving_score import LeaderboardScorer
from carla_rl.evaluation.recorder import EpisodeRecorder
from carla_rl.evaluation.routes.driving import FULL_BRAKE, act, drive_routes, drives_in_split
from carla_rl.runs.episode import Episode

Driver = Callable[[Any], np.ndarray]
"""Maps a batch of observations to a batch of actions. One with a critic then has its estimates in `q_values`."""

MAX_EPISODES_WITH_IMAGES = 10  # in each town; the worst keep theirs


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
    A task with scenarios has those endings itself, and takes the version from its setting `drive.leaderboard`.
    """
    episodes: list[Episode] = []
    if env.core.scenarios:
        assert leaderboard is None
        for episode in drive_routes(env, driver, iter(drives_in_split(env, first_seed, numbers)), heartbeat):
            episodes.append(episode)
            _drop_surplus_images(episodes)
        return sorted(episodes, key=lambda episode: episode.number)
    at_once = env.num_envs // env.core.kind.num_agents
    for first in range(0, len(numbers), at_once):
        episodes += _drive_batch(env, driver, first_seed, numbers[first : first + at_once], heartbeat, leaderboard)
        _drop_surplus_images(episodes)
    return episodes


def reset_driver(driver: Any) -> None:
    """A policy with an observation history must forget it."""
    if hasattr(driver, "reset"):
        driver.reset()


def _drive_batch(
    env: DrivingVectorEnv,
    driver: Driver,
    first_seed: int,
    numbers: Sequence[int],
    heartbeat: Callable[[], None],
    leaderboard: str | None,
) -> list[Episode]:
    """Steps the core itself, since the vector environment would reset the worlds that finish first."""
    core = env.core
    agents = core.kind.num_agents
    number_of_row = [number for number in numbers for _ in range(agents)]
    seeds = [first_seed + number_of_row[row % len(number_of_row)] for row in range(env.num_envs)]
    observation, _ = env.reset(seed=seeds)
    reset_driver(driver)
    recorder = EpisodeRecorder(core)
    scorer = LeaderboardScorer(leaderboard, env.num_envs) if leaderboard else None

    wanted = np.arange(env.num_envs) < len(number_of_row)
    running = wanted
    while True:
        heartbeat()
        going_on = running & (core.state.ending == 0)
        driven = going_on | (wanted & scorer.running) if scorer else going_on
        actions = act(env, driver, observation, driven)
        recorder.add(running, getattr(driver, "q_values", {}))
        running = going_on
        if not driven.any():
            break
        core.step(np.where(driven[:, None], actions, FULL_BRAKE))
        observation = core.observe()
        if scorer:
            scorer.update(core.state)

    episodes = list(recorder.episodes(number_of_row))
    if agents > 1:
        episodes = [_merge_agents(episodes[first : first + agents]) for first in range(0, len(episodes), agents)]
    if scorer:
        episodes = [dataclasses.replace(each, leaderboard=scorer.result(row)) for row, each in enumerate(episodes)]
    return episodes


def _merge_agents(agents: Sequence[Episode]) -> Episode:
    """A shared episode as the car saw it that failed, or else came last. It succeeds if all do, and pays their mean."""

    def interest(episode: Episode) -> tuple[bool, bool, int]:
        at_fault = not episode.success and episode.states.ending[-1] != termination.HALTED
        return at_fault, not episode.success, len(episode.rewards)

    cars = [episode for episode in agents if episode.states.agent_id[0]]
    shown = max(cars, key=interest)
    terms = {name: np.zeros(max(len(car.rewards) for car in cars)) for name in shown.terms}
    for car in cars:
        for name, term in car.terms.items():
            terms[name][: len(term)] += term / len(cars)
    success = all(car.success for car in cars)
    other_views = [_with_shared_result(car, success, terms) for car in cars if car is not shown]
    return dataclasses.replace(_with_shared_result(shown, success, terms), other_views=other_views)


def _with_shared_result(car: Episode, success: bool, terms: Mapping[str, np.ndarray]) -> Episode:
    """One car's part of a shared episode. What is earned after it has finished is added to its last step."""
    last = len(car.rewards) - 1
    own_terms = {name: np.append(term[:last], term[last:].sum()) for name, term in terms.items()}
    ending = car.states.ending.copy()
    if car.success and not success:
        ending[-1] = termination.HALTED
    states = dataclasses.replace(car.states, ending=ending)
    return dataclasses.replace(car, success=success, terms=own_terms, states=states)


def _drop_surplus_images(episodes: list[Episode]) -> None:
    with_images = [index for index, episode in enumerate(episodes) if episode.images]
    with_images.sort(key=lambda index: episodes[index].rank)
    for index in with_images[MAX_EPISODES_WITH_IMAGES:]:
        episodes[index] = dataclasses.replace(episodes[index], images={})
