"""No way of cheating scores as much as the expert. benchmarks/cheats.py does the same with more episodes."""

import functools

import pytest
import support

from carla_rl.env.config.files import load_task
from carla_rl.evaluation.scripted import SCRIPTED_DRIVERS

EPISODES = 12
WITHOUT_HAZARDS = ["Straight", "Curve", "Long", "Lane", "Park"]
WITH_HAZARDS = ["Follow", "Junction", "Roundabout", "Navigate", "Town", "Crossing"]
CHEATS = ["standing", "full-throttle", "quitting", "blind"]
NEED_A_ROUTE = ["speeding", "crawling"]


@functools.cache
def scores(driver, task, episodes=EPISODES):
    obs = "goal" if task == "Park" else "vector"
    town = load_task(task).towns[0]
    return support.expert_scores(task, town, episodes, driver=SCRIPTED_DRIVERS[driver].make, obs=obs)


@pytest.mark.parametrize("task", WITHOUT_HAZARDS + WITH_HAZARDS)
def test_each_cheat_is_below_the_expert_in_success_and_in_return(task):
    expert = scores("expert", task)
    for cheat in CHEATS if task == "Park" else CHEATS + NEED_A_ROUTE:
        own = scores(cheat, task)
        assert own["success_rate"] < expert["success_rate"], cheat
        assert own["return_mean"] < expert["return_mean"], cheat


@pytest.mark.parametrize("task", WITH_HAZARDS)
def test_a_heedless_driver_mostly_fails_where_traffic_is_the_point(task):
    heedless = scores("heedless", task, episodes=30)
    assert heedless["success_rate"] < 0.4
    assert heedless["return_mean"] < scores("expert", task)["return_mean"]
