"""`info["cost"]`, and its score."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from support import drive

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.evaluation.rollouts import drive as drive_episodes
from carla_rl.evaluation.scripted import SCRIPTED_DRIVERS


def veering(observation):
    return 0.5, 0.5


def costs_and_ending(env, driver, seed=0):
    _, _, infos = drive(env, driver, seed)
    assert all(type(info["cost"]) is float for info in infos)
    return [info["cost"] for info in infos], infos[-1]["ending"]


@pytest.mark.parametrize(
    ("task", "driver", "ending", "cost"),
    [
        ("Straight-v1", carla_rl.Expert, "time_limit", 0),
        ("Straight-v1", SCRIPTED_DRIVERS["standing"].make, "blocked", 0),
        ("Straight-v1", lambda env: veering, "off_route", 1),
        ("Straight-v0", lambda env: veering, "off_route", 1),
        ("Follow-v1", TrafficBlindExpert, "collision", 1),
        ("Navigate-v1", TrafficBlindExpert, "red_light", 1),
        ("Park-v1", lambda env: lambda observation: (0.3, 0), "off_route", 1),
        pytest.param("Drive-v1", lambda env: veering, "off_route", 1, marks=pytest.mark.slow),
    ],
)
def test_only_the_step_that_ends_unsafely_costs(task, driver, ending, cost):
    options = {"Park-v1": {"endings": {"max_speeding": 9}}, "Drive-v1": {"drive": {"background": False}}}.get(task, {})
    if task != "Park-v1":
        options["obs"] = "vector"
    env = gym.make(f"CarlaRL/{task}", mode="validation", **options)
    costs, found = costs_and_ending(env, driver(env))
    assert found == ending
    assert costs == [0] * (len(costs) - 1) + [cost]


@pytest.mark.slow
def test_infractions_cost_where_they_end_nothing_and_the_score_is_their_sum():
    task = load_task("Navigate", {"obs": "vector", "endings": {"red_light": False}})
    env = gym.make("CarlaRL/Navigate-v1", task=task, mode="test")
    totals = [sum(costs_and_ending(env, TrafficBlindExpert(env), seed)[0]) for seed in range(2)]
    with contextlib.closing(EvalEnvs(task, None, 2)) as envs:
        scores = summarise(envs.drive(TrafficBlindExpert, 0))
    assert scores["cost"] == np.mean(totals) == sum(scores["infractions"].values()) / 2
    assert scores["cost"] > 1


def test_a_vector_environment_gives_it_with_the_last_step_and_none_with_the_reset():
    envs = gym.make_vec("CarlaRL/Straight-v1", 4, obs="vector")
    assert not envs.reset(seed=0)[1]["cost"].any()
    total = 0
    for _ in range(40):
        _, _, terminated, _, info = envs.step(np.tile(veering(None), (4, 1)))
        assert info["_cost"].all()
        assert (info["cost"] == terminated).all()
        total += terminated.sum()
    assert total > 4


def test_of_several_cars_those_that_collide_pay_once_and_the_score_is_their_mean():
    envs = gym.make_vec("CarlaRL/Crossing-v1", 4, mode="test")
    _, info = envs.reset(seed=[3] * 4)
    cars = np.count_nonzero(~info["resting"])
    expert = TrafficBlindExpert(envs)
    total = np.zeros(4)
    done = False
    while not done:
        _, _, terminated, truncated, info = envs.step(expert())
        total += info["cost"]
        done = (terminated | truncated).all()
    assert (total == (info["ending"] == "collision")).all()
    assert total.sum() >= 2
    assert not envs.step(expert())[-1]["cost"].any()
    assert summarise(drive_episodes(envs, expert, 3, [0], lambda: None))["cost"] == pytest.approx(total.sum() / cars)
