"""`drive.replay_failures`: training returns to the routes on which it has failed."""

import gymnasium as gym
import numpy as np
import pytest

import carla_rl  # noqa: F401
from carla_rl.env.tasks.drive import failure_replay
from carla_rl.env.tasks.drive.failure_replay import KEPT_FAILURES, FailureReplay

SWERVE = (1.0, 1.0)


def share_below(replay, bound):
    generator = np.random.default_rng(0)
    return np.mean([replay.draw(generator) < bound for _ in range(4000)])


def test_the_share_is_reached_as_the_failures_fill_and_the_oldest_are_forgotten():
    replay = FailureReplay(range(10**6, 10**7), 0.5, str)
    assert share_below(replay, 10**6) == 0
    for number in range(KEPT_FAILURES // 2):
        replay.add_failure(number)
    assert share_below(replay, 10**6) == pytest.approx(0.25, abs=0.03)
    for number in range(1000, 1000 + KEPT_FAILURES):
        replay.add_failure(number)
    assert share_below(replay, 10**6) == pytest.approx(0.5, abs=0.03)
    assert share_below(replay, 1000) == 0


def test_a_route_that_always_fails_does_not_crowd_out_the_others():
    replay = FailureReplay(range(10**6, 10**7), 0.9, str)
    for number in [*range(KEPT_FAILURES), *[0] * 1000]:
        replay.add_failure(number)
    assert share_below(replay, 1) < 0.02


def routes_driven(mode, share):
    env = gym.make_vec("CarlaRL/Drive-v1", 4, mode=mode, drive={"replay_failures": share, "types": ["T_Junction"]})
    env.reset(seed=0)
    routes = []
    while len(routes) < 30:
        *_, terminated, _, info = env.step(np.tile(SWERVE, (4, 1)))
        routes += info["route"][terminated].tolist()
    return routes


@pytest.mark.parametrize(
    ("mode", "share", "repeats"), [("train", 0.9, True), ("train", 0, False), ("test", 0.9, False)]
)
def test_only_training_drives_a_failed_route_again(mode, share, repeats, monkeypatch):
    monkeypatch.setattr(failure_replay, "KEPT_FAILURES", 4)
    routes = routes_driven(mode, share)
    assert (len(set(routes)) < len(routes) / 2) if repeats else (len(set(routes)) == len(routes))
