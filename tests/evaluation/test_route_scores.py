"""The rules by which a drive with scenarios is judged."""

import numpy as np
import pytest

from carla_rl.evaluation.routes import bench2drive, results_file
from carla_rl.evaluation.routes.scoring import leaderboard_result
from carla_rl.runs.ranking import worst_first
from carla_rl.runs.route_log import Event, RouteLog
from carla_rl.scenarios.program import Placed
from carla_rl.scenarios.registry import scenario_types
from carla_rl.scenarios.runtime.criteria import CRITERIA, Offence


def criteria(*offences, speeds=(1, 1, 1, 1), **fields):
    """At the end of a route of 1,000 m, unless `fields` say otherwise. The background has a speed of 1."""
    row = np.zeros((), CRITERIA)
    for name, value in {"has_arrived": 1, "furthest": 991, **fields}.items():
        row[name] = value
    row["speed_sums"] = [(speed, 1) for speed in speeds]
    for offence in offences:
        row["counts"][offence] += 1
    return row[()]


def score(version, *offences, **fields):
    return leaderboard_result(version, criteria(*offences, **fields), 1000, "goal").score


def test_a_published_result_of_2_0():
    speeds = (0.8922, 1.3, 0.7946, 1)
    assert score("2.0", speeds=speeds) == pytest.approx(90.803279, abs=1e-6)
    assert score("2.1", speeds=speeds) == pytest.approx(100 / (1 + 0.4 * 0.1078 + 0.4 * 0.2054))
    assert score("1.0", speeds=speeds) == 100


@pytest.mark.parametrize(
    ("offence", "scores"),
    [
        (Offence.WALKER, (50, 50, 100 / 2)),
        (Offence.VEHICLE, (60, 60, 100 / 1.7)),
        (Offence.STATIC, (65, 65, 100 / 1.6)),
        (Offence.RED_LIGHT, (70, 70, 100 / 1.4)),
        (Offence.STOP_SIGN, (80, 80, 100 / 1.25)),
        (Offence.NOT_YIELDING, (100, 70, 100 / 1.4)),
        (Offence.SCENARIO_TIME_OUT, (100, 70, 100 / 1.4)),
    ],
)
def test_what_each_offence_costs_in_each_version(offence, scores):
    assert [score(version, offence) for version in ("1.0", "2.0", "2.1")] == pytest.approx(scores)


def test_an_unfinished_route_is_judged_on_what_was_completed():
    stopped = {"has_arrived": 0, "furthest": 600}
    assert score("2.0", **stopped, speeds=(1, 0.5, 0, 0)) == pytest.approx(60 * 0.85)
    assert score("2.0", Offence.OUTSIDE_LANES, **stopped, outside=60) == pytest.approx(60 * 0.9)
    assert score("2.0", has_arrived=0, furthest=960, speeds=(1, 1, 1, 0)) == pytest.approx(96 * 0.7**2)


def test_the_last_quarter_counts_twice_as_in_a_record_of_the_official_evaluator():
    collisions = [Offence.VEHICLE] * 3
    assert score("2.1", *collisions, speeds=(0.6761, 1, 1, 0.7224)) == pytest.approx(28.971735, abs=1e-6)


def test_a_quarter_ends_at_the_next_whole_metre_and_completion_has_two_decimals():
    assert score("2.0", has_arrived=0, furthest=250.51234, speeds=(0, 1, 1, 1)) == pytest.approx(25.05, abs=1e-9)
    assert score("2.0", has_arrived=0, furthest=251.5, speeds=(0, 1, 1, 1)) == pytest.approx(25.15 * 0.7)


def test_bench2drive_ends_a_drive_sooner_and_forgives_slowness():
    def judge(steps, junction=20.0, changes=()):
        drive = np.zeros(steps + 1, CRITERIA)
        drive["furthest"] = np.linspace(0, 100, steps + 1)
        drive["speed_sums"] = (0.1, 1)
        drive["has_arrived"][-1] = 1
        for field, where, value in changes:
            drive[field][where] = value
        return tuple(bench2drive.judge(drive, junction))

    assert judge(2000) == (True, True)
    assert judge(2001) == (False, True)
    assert judge(2001, junction=None) == (False, False)
    assert judge(1000, changes=[("standing", 250, 59.9)]) == (True, True)
    assert judge(1000, changes=[("standing", 250, 60)]) == (False, False)  # 5 m into the junction
    assert judge(1000, changes=[("standing", 290, 60)]) == (False, True)
    assert judge(1000, changes=[("counts", np.s_[500:, Offence.VEHICLE], 1)]) == (False, True)
    assert judge(1000, changes=[("counts", np.s_[500:, Offence.STOP_SIGN], 1)]) == (False, False)


def test_the_abilities_have_the_types_that_bench2drive_gives_them():
    assert [len(set(types)) for types in bench2drive.ABILITIES.values()] == [9, 16, 12, 2, 19]
    ours = {name for name, each in scenario_types().items() if each.family != "custom"}
    tested = set().union(*bench2drive.ABILITIES.values())
    assert ours ^ tested == {"EnterActorFlowV2", "PriorityAtJunction"}


def test_each_of_several_scenarios_is_judged_while_it_ran():
    def log(types, *events):
        return RouteLog(0, "0", "", 0, 0, None, tuple(Placed(name, name) for name in types), (), events)

    several = log(
        "ABCDE",
        *(Event(10, "trigger", 0), Event(20, "scenario_end", 0), Event(21, "red_light")),
        *(Event(30, "trigger", 1), Event(40, "scenario_time_out"), Event(40, "scenario_end", 1)),
        *(Event(50, "trigger", 2), Event(55, "contact"), Event(60, "scenario_end", 2)),
        Event(70, "trigger", 3),
    )
    assert several.outcomes(False, has_arrived=True) == [("A", True), ("B", False), ("C", False), ("D", True)]
    assert several.outcomes(False, has_arrived=False)[-1] == ("D", False)
    assert log("A").outcomes(False, has_arrived=True) == [("A", False)]
    assert RouteLog.from_stored(several.as_stored()) == several


def test_the_global_record():
    def record(index, status, length, completion, penalty, **infractions):
        return {
            "index": index,
            "route_id": f"RouteScenario_{index}_rep0",
            "status": status,
            "infractions": {key: infractions.get(key, []) for key in results_file.FIRST_LABELS},
            "scores": {"score_route": completion, "score_penalty": penalty, "score_composed": completion * penalty},
            "meta": {"route_length": length, "duration_game": 10, "duration_system": 1},
        }

    outside = "Agent went outside its route lanes for about 150.0 meters (10.0% of the completed route)"
    records = [
        record(0, "Completed", 1500, 100, 0.5, red_light=["a", "b", "c"], outside_route_lanes=[outside]),
        record(1, "Failed - Agent got blocked", 1000, 50, 1.0, vehicle_blocked=["d"]),
    ]
    overall = results_file.results(records, "1.0", "builtin")["_checkpoint"]["global_record"]
    assert overall["scores_mean"] == {"score_composed": 50, "score_route": 75, "score_penalty": 0.75}
    assert overall["scores_std_dev"] == {"score_composed": 0, "score_route": 35.355, "score_penalty": 0.354}
    rates = {key: rate for key, rate in overall["infractions"].items() if rate}
    assert rates == {"red_light": 1.5, "outside_route_lanes": 0.15, "vehicle_blocked": 0.5}
    assert overall["status"] == "Failed"
    assert overall["meta"]["exceptions"] == [["RouteScenario_1_rep0", 1, "Failed - Agent got blocked"]]


def test_the_worst_episodes_take_turns_among_the_types():
    episodes = [("A", 0, 1), ("B", 0, 4), ("B", 0, 2), ("B", 0, 3), ("C", 1, 0), ("B", 1, 9)]
    rows = [
        {"episode": number, "scenario_type": name, "success": success, "return": earned}
        for number, (name, success, earned) in enumerate(episodes)
    ]
    assert worst_first(rows) == [2, 0, 3, 1, 5, 4]
    assert worst_first([{**row, "scenario_type": None} for row in rows]) == [0, 2, 3, 1, 4, 5]
