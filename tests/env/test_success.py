"""Version 1's rules: the pace of a success, the pay for progress, starts that can be won, and why one failed."""

import math
import warnings

import gymnasium as gym
import in_process
import numpy as np
import pytest
import support

from carla_rl import Expert, evaluate
from carla_rl.env import rewards
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.env.tasks import pace
from carla_rl.env.tasks.missing_features import MissingFeatureWarning
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Signal
from carla_rl.sim.scene import CAR_EXTENTS
from carla_rl.training.actor import ready_message

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

# 100 m of Ring's straight, from its very beginning, so that a metre pays 1.
HUNDRED_METRES = {
    "town": "Ring",
    "listed_routes": [{"town": "Ring", "start": (100, 1.75, 0), "goal": (200, 1.75, 0)}],
    "routes": {"min_length": 100},
    "spawn": {"max_offset": 0, "max_heading": 0},
    "traffic": {"signals": False},
}


def make(task, mode="test", **options):
    return gym.make(f"CarlaRL/{task}", obs="vector", mode=mode, **options)


def started(task, **options):
    env = make(task, **options)
    env.reset(seed=0)
    return env.core.state


def at_speed(env, speed, until=math.inf):
    """Steers like the expert at a speed of its own, and brakes once it is that many metres along the route."""
    expert = Expert(env)

    def drive(observation):
        is_past = env.core.state.frenet["s"][0] > until
        pedal = -1 if is_past else 0.45 + 2 * (speed - 10 * observation[0])
        return pedal, expert()[1]

    return drive


def expert_failures(env):
    """Drives the episodes that have begun, and gives the failure_reason of each."""
    core = env.core
    expert = Expert(env)
    running = core.state.ending == 0
    reasons = np.full(env.num_envs, None)
    while running.any():
        core.step(np.where(running[:, None], expert(), (-1.0, 0.0)))
        ended = running & (core.state.ending > 0)
        reasons[ended] = core.kind.failure_reasons(core.state)[ended]
        running &= ~ended
    return reasons


# Pace


def paced(first_speed, speeds, waiting=()):
    """Straight's state after these speeds, whose target is 15 m/s. The car may wait in the steps of `waiting`."""
    state = started("Straight-v1", **HUNDRED_METRES)
    state.frenet["speed"] = first_speed
    pace.begin(state, np.arange(1))
    for step, speed in enumerate(speeds):
        state.frenet["speed"] = speed
        pace.update(state, np.array([step in waiting]))
    return state


@pytest.mark.parametrize(
    ("first_speed", "speeds", "waiting", "shortfall", "excess"),
    [
        (15, [12, 15, 15, 19], (), 1.5, 2),  # √(3² / 4) and √(4² / 4): one does not cancel the other
        (0, [0.2, 0.4, 0.6], (), 0, 0),  # it gains 2 m/s²
        (0, [0, 0, 0], (), math.sqrt((0.2**2 + 0.4**2 + 0.6**2) / 3), 0),
        (15, [5, 5.2], (), math.sqrt((10**2 + 9.8**2) / 2), 0),  # slowing down for nothing is not forgiven
        (15, [5, 5.2], (0,), 0, 0),
        (15, [17, 0, 0, 0], (1, 2, 3), 0, 2),  # waiting does not dilute it
    ],
)
def test_the_pace_is_a_root_mean_square(first_speed, speeds, waiting, shortfall, excess):
    state = paced(first_speed, speeds, waiting)
    assert pace.root_mean_square(state, "shortfall") == pytest.approx([shortfall], abs=1e-9)
    assert pace.root_mean_square(state, "excess") == pytest.approx([excess], abs=1e-9)


@pytest.mark.parametrize(
    ("speed", "too_slow", "too_fast"),
    [(13.49, True, False), (13.51, False, False), (15.79, False, False), (15.81, False, True)],
)
def test_the_pace_has_a_bound_on_each_side(speed, too_slow, too_fast):
    state = paced(15, [speed] * 10)
    assert (pace.too_slow(state)[0], pace.too_fast(state)[0]) == (too_slow, too_fast)


@pytest.mark.parametrize(
    ("speed", "ending", "reason"),
    [(15, "time_limit", None), (12, "time_limit", "too_slow"), (17.5, "time_limit", "too_fast")],
)
def test_a_drive_at_the_wrong_pace_is_no_success_in_version_1_only(speed, ending, reason):
    for task, expected in (("Lane-v1", reason), ("Lane-v0", None)):
        env = make(task, max_steps=200)
        last = support.drive(env, at_speed(env, speed), 0)[2][-1]
        assert (last["ending"], last["truncated"], last["failure_reason"]) == (ending, True, expected)
        assert last["is_success"] == (expected is None)


def test_a_quarter_above_the_target_speed_ends_the_episode():
    env = make("Straight-v1", endings={"max_speeding": 0.25})
    *_, before, last = support.drive(env, at_speed(env, 30), 0)[2]
    assert (last["ending"], last["terminated"], last["failure_reason"]) == ("speeding", True, "speeding")
    assert before["speed"] <= 18.75 < last["speed"] + 0.01
    assert last["reward_terms"]["failure"] == -10


# Rewards


def test_the_terms_of_progress():
    state = started("Navigate-v1", **HUNDRED_METRES)
    state.steps[:] = 2
    state.distance_gained[:] = 0.9
    state.frenet["speed"] = 9  # 1 m/s too fast, so 0.1 m of the gain is from speeding
    state.frenet["lateral"] = -0.5
    state.action[:] = (0.3, 0.4)
    terms = {name: term[0] for name, term in rewards.progress(state, at_fault=np.array([False])).items()}
    expected = {"progress": 0.9, "speeding": -0.2, "lane": -0.07 * 0.9 * 0.5, "smoothness": -0.02 * 0.9 * 0.25}
    assert terms == pytest.approx(expected | {"infraction": 0, "failure": 0})


def test_arriving_pays_100_and_truncates():
    env = make("Navigate-v1", **HUNDRED_METRES)
    infos = support.drive(env, Expert(env), 0)[2]
    assert sum(info["reward_terms"]["progress"] for info in infos) == pytest.approx(100)
    assert (infos[-1]["is_success"], infos[-1]["terminated"], infos[-1]["truncated"]) == (True, False, True)


def test_a_start_near_the_goal_pays_no_more_for_a_metre():
    env = gym.make_vec("CarlaRL/Navigate-v1", 50, obs="vector", **HUNDRED_METRES)
    env.reset(seed=0)
    assert env.core.state.frenet["start"].max() > 80
    info = env.step(Expert(env)())[-1]
    assert info["reward_terms"]["progress"] == pytest.approx(env.core.state.distance_gained)


def test_waiting_at_a_red_light_pays_nothing():
    env = make("Navigate-v1", town="Grid")
    _, paid, infos = support.drive(env, Expert(env), 0)
    waiting = [reward for reward, info in zip(paid, infos[1:], strict=True) if abs(info["speed"]) < 1e-3]
    assert len(waiting) > 50
    assert abs(sum(waiting)) < 0.01


def test_no_failure_earns_as_much_as_arriving():
    env = make("Navigate-v1", **HUNDRED_METRES)
    expert = Expert(env)

    def swerving(observation):
        return (0.45, 1) if env.core.state.frenet["s"][0] > 92 else expert()

    arriving = sum(support.drive(env, expert, 0)[1])
    assert arriving > 99
    for reason, driver in (
        ("blocked", at_speed(env, 8, until=93)),
        ("off_route", swerving),
        ("too_slow", at_speed(env, 4)),
        ("time_limit", at_speed(env, 0.6)),
    ):
        _, paid, infos = support.drive(env, driver, 0)
        assert infos[-1]["failure_reason"] == reason
        assert infos[-1]["progress"] > 0.6
        assert sum(paid) <= 90


@pytest.mark.parametrize(("target", "old_pay"), [(0, 1), (1.5, 0.5), (3, 0), (15, 0)])
def test_tracking_pays_nothing_for_standing_whatever_the_target(target, old_pay):
    for task, pay in (("Straight-v0", old_pay), ("Straight-v1", 0)):
        state = started(task)
        state.frenet["target"] = target
        state.frenet["speed"] = 0
        assert rewards.tracking(state)["speed"] == pytest.approx([pay])
    state.frenet["speed"] = target
    assert rewards.tracking(state)["speed"] == pytest.approx([min(target / 3, 1)])


# Starts


@pytest.mark.parametrize("task", ["Straight", "Curve", "Navigate"])
def test_the_expert_wins_from_training_starts(task):
    env = gym.make_vec(f"CarlaRL/{task}-v1", 100, obs="vector", mode="train")
    env.reset(seed=0)
    assert set(expert_failures(env)) == {None}


def test_a_start_that_points_out_of_the_lane_is_slow_enough_to_steer_back():
    for winnable, reasons in ((False, {None, "off_route"}), (True, {None})):
        spawn = {"max_offset": 0.8, "max_heading": 10, "winnable": winnable}
        env = gym.make_vec("CarlaRL/Straight-v1", 200, obs="vector", spawn=spawn)
        env.reset(seed=0)
        assert set(expert_failures(env)) == reasons


def before_a_line(town, kind, gap, goal_beyond, winnable, worlds):
    """Navigate with every start `gap` metres from the car's front to a stop line, as fast as a start may be."""
    spawn = {"winnable": winnable}
    env = gym.make_vec("CarlaRL/Navigate-v1", worlds, obs="vector", town=town, spawn=spawn, split_routes=False)
    route_set = env.core.route_set
    lines = env.core.town.stop_lines
    lines = lines[lines["kind"] == kind]
    for route, length in enumerate(route_set.lengths):
        points = route_set.points[route_set.bounds[route] : route_set.bounds[route + 1]]
        distances = np.hypot(points["x"][:, None] - lines["x"], points["y"][:, None] - lines["y"]).min(1)
        along = np.flatnonzero(distances < SPACING / 2) * SPACING
        along = along[(along > 50) & (along < length) & (along > length - goal_beyond)]
        if len(along):
            break
    assert len(along)

    def starts_from(route_set, draws, evaluating):
        distance = np.full(worlds, along[0] - CAR_EXTENTS[0] - gap)
        return route_set.starts_at(np.full(worlds, route), distance, np.tile((0.5, 0.5, 1.0), (worlds, 1)))

    env.core.kind.starts_from = starts_from
    env.reset(seed=0)
    return env


@pytest.mark.parametrize(("winnable", "reason"), [(False, "stop_sign"), (True, None)])
def test_a_start_just_before_a_stop_sign_is_slow_enough_to_stop(winnable, reason):
    env = before_a_line("Village", Signal.STOP_SIGN, gap=0.5, goal_beyond=math.inf, winnable=winnable, worlds=1)
    assert expert_failures(env).tolist() == [reason]


@pytest.mark.parametrize(("winnable", "reasons"), [(False, {None, "time_limit"}), (True, {None})])
def test_a_start_near_the_goal_has_time_to_wait_for_a_red_light(winnable, reasons):
    env = before_a_line("Village", Signal.LIGHT, gap=1, goal_beyond=10, winnable=winnable, worlds=40)
    assert set(expert_failures(env)) == reasons


# What the user is told


def test_a_run_light_and_a_run_stop_sign_have_their_own_reasons():
    env = gym.make_vec("CarlaRL/Navigate-v1", 20, obs="vector", mode="test")
    env.reset(seed=0)
    driver = TrafficBlindExpert(env)
    outcomes = set()
    for _ in range(300):
        *_, terminated, truncated, info = env.step(driver())
        ended = terminated | truncated
        if ended.any():
            assert info["_failure_reason"].tolist() == ended.tolist()
            outcomes.update(zip(info["ending"][ended], info["failure_reason"][ended], strict=True))
    assert outcomes == {("red_light", "red_light"), ("red_light", "stop_sign")}


def test_evaluate_counts_the_reasons(tmp_path):
    arguments = ["crawling", "--task", "Lane", "--episodes", 3, "--set", "task.max_steps=100"]
    result = in_process.scores(*arguments, "--csv", tmp_path / "rows.csv")
    assert (result["endings"], result["failure_reasons"]) == ({"time_limit": 3}, {"too_slow": 3})
    assert (tmp_path / "rows.csv").read_text().count("too_slow") == 3
    assert "no success: 3 too_slow" in in_process.output_of(evaluate, *arguments)


def test_a_task_that_needs_signals_warns_in_a_town_without_any(capsys):
    with pytest.warns(MissingFeatureWarning, match="Ring has no traffic lights or stop signs"):
        make("Navigate-v1", town="Ring")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make("Navigate-v1", town="Village")
        make("Navigate-v1", town="Ring", traffic={"signals": False})
        result = in_process.scores("expert", "--task", "Navigate", "--town", "Ring", "--episodes", 1)
    (warning,) = result["warnings"]
    assert capsys.readouterr().err == f"WARNING: {warning}\n"


def test_an_actor_reports_what_the_town_lacks_to_its_run():
    with pytest.warns(MissingFeatureWarning) as caught:
        env = gym.make_vec("CarlaRL/Navigate-v1", 1, obs="vector", town="Ring")
    assert ready_message(env).warnings == (str(caught[0].message),)
