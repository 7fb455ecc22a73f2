"""Reward presets, the driving score, intervals and the rows of episodes."""

import csv
import json

import gymnasium as gym
import numpy as np
import pytest
import support

from carla_rl import CarlaRLError, Expert, evaluate
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.env.state import Infraction
from carla_rl.evaluation import intervals
from carla_rl.evaluation.driving_score import route_score


def paid(task, driver, preset, **options):
    env = gym.make(f"CarlaRL/{task}-v0", mode="eval", obs="vector", reward={"preset": preset}, **options)
    return support.drive(env, driver(env), 0)[1:]


def test_completion_pays_the_per_cent_of_the_route_and_less_for_faults():
    rewards, infos = paid("Navigate", Expert, "completion")
    assert 85 < sum(rewards) <= 100.5
    rewards, infos = paid("Navigate", TrafficBlindExpert, "completion")
    assert infos[-1]["reward_terms"]["infraction"] == -1
    assert sum(rewards) < 100 * infos[-1]["progress"] - 0.9
    assert sum(paid("Navigate", lambda env: lambda _: (-1, 0), "completion")[0][-20:]) == 0


def test_the_legacy_rewards_follow_their_formulas():
    def swerving(env):
        return lambda _: (0.6, 0.05)

    rewards, infos = paid("Straight", swerving, "manutdmoon")
    for reward, before, info in zip(rewards[:-1], infos, infos[1:], strict=False):
        steer = 0.05 / (1 + (before["speed"] / 6) ** 2)
        costs = (info["speed"] - 15) ** 2 / 5 + 100 * info["heading_error"] ** 2 + 10 * info["lateral_error"] ** 2
        assert reward == pytest.approx(10 - costs - 5 * (0.6**2 + steer**2), abs=0.3)
    assert (infos[-1]["ending"], rewards[-1]) == ("off_route", -500)

    rewards, infos = paid("Follow", TrafficBlindExpert, "cjy1992")
    for reward, info in zip(rewards[20:-1], infos[21:], strict=False):
        steer = (-info["reward_terms"]["steering"] / 5) ** 0.5
        speed = info["speed"]
        assert reward == pytest.approx(speed - 0.1 - 10 * (speed > 10) - 5 * steer**2 - 0.2 * steer * speed**2)
    assert (infos[-1]["ending"], infos[-1]["reward_terms"]["collision"]) == ("collision", -200)
    with pytest.raises(CarlaRLError, match="'lane' has no effect on the preset 'cjy1992'"):
        gym.make("CarlaRL/Straight-v0", reward={"preset": "cjy1992", "lane": 3})


def test_an_infraction_that_ends_nothing_is_paid_for_once():
    _, infos = paid("Navigate", TrafficBlindExpert, "tracking", endings={"red_light": False})
    costs = [info["reward_terms"]["infraction"] for info in infos]
    assert infos[-1]["ending"] == "goal"
    assert set(costs) == {0, -10}
    assert costs.count(-10) <= 4
    _, infos = paid("Follow", TrafficBlindExpert, "tracking", endings={"collision": False})
    assert infos[-1]["ending"] != "collision"
    assert 1 <= [info["reward_terms"]["infraction"] for info in infos].count(-10) <= 6


def test_the_driving_score_follows_each_version():
    counts = {Infraction.VEHICLE: 1, Infraction.RED_LIGHT: 2}
    assert route_score("1.0", 0.5, counts, [0.1]) == pytest.approx(50 * 0.6 * 0.7**2)
    assert route_score("2.1", 1, counts, outside=0.1) == pytest.approx(90 / (1 + 0.7 + 2 * 0.4))
    assert route_score("2.0", 1, {}, [0.8922, 0.7946]) == pytest.approx(90.803279, abs=1e-5)  # a published result


def test_giving_way_is_not_scored_as_dawdling():
    """The expert still loses a little while it pulls away."""
    assert support.scores("expert", "--task", "Junction", "--episodes", 20)["driving_score"] > 85


def test_intervals_match_the_tables():
    assert intervals.of_proportion(100, 100) == pytest.approx([0.9630, 1], abs=1e-4)
    assert intervals.of_proportion(5, 20) == pytest.approx([0.1119, 0.4687], abs=1e-4)
    for count, factor in ((2, 12.706), (5, 2.776), (10, 2.262), (31, 2.042)):
        values = np.arange(count) ** 2.0
        spread = factor * values.std(ddof=1) / count**0.5
        assert intervals.of_mean(list(values)) == pytest.approx(values.mean() + np.array([-spread, spread]), rel=2e-3)
    assert intervals.of_mean([1.0]) is None


def test_the_drive_goes_on_for_the_score_and_each_episode_has_its_row(tmp_path, capsys):
    def run(*arguments):
        evaluate.main(["heedless", "--task", "Navigate", "--town", "Grid", "--episodes", "12", *map(str, arguments)])
        return capsys.readouterr().out

    result = json.loads(run("--json", "--csv", tmp_path / "rows.csv"))
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))

    def column(name):
        return np.array([float(row[name]) for row in rows])

    assert list(column("episode")) == list(range(12))
    assert (result["leaderboard"], {row["leaderboard_ending"] for row in rows}) == ("2.1", {"goal"})
    assert column("leaderboard_red_light").sum() > column("red_light").sum() == result["endings"]["red_light"]
    assert column("driving_score") == pytest.approx(100 / (1 + 0.4 * column("leaderboard_red_light")))
    assert result["route_completion"] == pytest.approx(column("route_completion").mean())
    assert result["route_completion"] < 0.8
    assert result["infractions_per_km"] == pytest.approx(1000 * column("red_light").sum() / column("metres").sum())
    assert result["intervals"].pop("cost") == [1, 1]  # each episode ends with its first costly step
    for key, (low, high) in result["intervals"].items():
        assert low <= result[key] < high

    unscored = json.loads(run("--json", "--leaderboard", "off"))
    assert (unscored["driving_score"], unscored["return_mean"]) == (None, result["return_mean"])
    assert "by the rules of Leaderboard 1.0" in run("--leaderboard", "1.0")
