"""The task Drive: its routes, starts, rules and observation."""

import dataclasses
import itertools
import warnings

import drive_support as drives
import gymnasium as gym
import numpy as np
import pytest
import support

from carla_rl import CarlaRLError, Expert
from carla_rl.env.config.files import load_task
from carla_rl.env.route_split import SPLITS
from carla_rl.env.tasks.drive import starts
from carla_rl.env.tasks.drive.sources import SkippedScenarioWarning
from carla_rl.env.tasks.missing_features import MissingFeatureWarning
from carla_rl.roads.leaderboard.route_file import ScenarioSpec


def make(worlds=None, **options):
    if worlds:
        return gym.make_vec("CarlaRL/Drive-v1", worlds, obs="vector", **options)
    return gym.make("CarlaRL/Drive-v1", **{"obs": "vector", **options})


# Which route


def test_every_episode_has_another_route_and_the_modes_share_none():
    drawn = [set(make(20, mode=mode).reset(seed=0)[1]["route"].tolist()) for mode in SPLITS]
    assert [len(routes) for routes in drawn] == [20, 20, 20]
    assert not any(one & other for one, other in itertools.combinations(drawn, 2))


def test_a_world_of_a_batch_is_a_single_environment_under_its_seed():
    batch = make(3)
    single = make()
    observations, _ = batch.reset(seed=5)
    observation, _ = single.reset(seed=7)
    for _ in range(60):
        np.testing.assert_array_equal(observations[2], observation)
        observations = batch.step(Expert(batch)())[0]
        observation = single.step(Expert(single)())[0]
    assert observation[0] > 0.2


def test_the_option_route_starts_that_route_at_rest():
    env = make()
    _, first = env.reset(seed=0, options={"route": 12})
    _, again = env.reset(seed=1, options={"route": 12})
    assert (first["route"], first["speed"], first["progress"]) == (12, 0, 0)
    assert (first["x"], first["y"]) == (again["x"], again["y"])
    assert make(2).reset(options={"route": [3, 12]})[1]["x"][1] == first["x"]


def test_the_other_route_tasks_take_the_option_too():
    env = gym.make("CarlaRL/Curve-v1", obs="vector")
    _, info = env.reset(options={"route": 2})
    route_set = env.core.route_set
    assert (info["x"], info["speed"]) == (route_set.points["x"][route_set.bounds[2]], 0)
    with pytest.raises(CarlaRLError, match=r"no route number 9999: in this town they go to \d+"):
        env.reset(options={"route": 9999})
    with pytest.raises(CarlaRLError, match="Park has no numbered routes"):
        gym.make("CarlaRL/Park-v1").reset(options={"route": 0})


@pytest.mark.parametrize("route", [-1, 1.5, "3", [1, 2], True, 2**63])
def test_a_route_that_is_no_number_is_refused(route):
    with pytest.raises(CarlaRLError, match="Give a whole number from 0"):
        make().reset(options={"route": route})


def test_the_settings_decide_what_is_on_a_generated_route():
    def first_scene(**drive):
        env = make(drive={"types": "ParkingCutIn", "background": False, "parked": 0, **drive})
        env.reset(options={"route": 0})
        program = env.core.route_set.programs[0]
        bodies = (env.core.state.scene.bodies["kind"] != 0).sum()
        return [each.type for each in program.placed], len(program.tables.parked) - 1, bodies

    types, parked, bodies = first_scene()
    assert (types, parked) == (["ParkingCutIn"], 0)
    assert first_scene(count=2)[0] == ["ParkingCutIn"] * 2
    assert first_scene(parked=1)[1] > 0
    assert first_scene(background=True)[2] > bodies


# Route files


@pytest.fixture
def two_towns(tmp_path):
    return drives.write(tmp_path, drives.bare("ControlLoss", town="Grid"), drives.bare("ControlLoss"))


def test_a_single_environment_goes_to_each_routes_town(two_towns):
    env = make(routes_file=two_towns)
    for route, town in ((1, "City"), (0, "Grid")):
        assert env.reset(options={"route": route})[1]["route"] == route
        assert env.core.town.name == town
    assert {env.reset(seed=seed)[1]["route"] for seed in range(6)} == {0, 1}
    with pytest.raises(CarlaRLError, match="no route number 2"):
        env.reset(options={"route": 2})


def test_a_vector_environment_says_that_it_stays_in_one_town(two_towns):
    with pytest.warns(MissingFeatureWarning, match="only the routes in Grid. For those in City"):
        env = make(2, routes_file=two_towns)
    with pytest.raises(CarlaRLError, match=r"route number 1 is in City.*town='City'"):
        env.reset(options={"route": 1})
    with warnings.catch_warnings():
        warnings.simplefilter("error", MissingFeatureWarning)
        assert make(2, routes_file=two_towns, town="City").reset()[1]["route"].tolist() == [1, 1]


def test_route_ids_select_routes_and_so_their_towns(two_towns):
    assert load_task("Drive", {"routes_file": two_towns, "route_ids": 1}).towns == ("City",)
    assert load_task(load_task("Drive", {"routes_file": two_towns}), {"route_ids": 1}).towns == ("City",)


def test_an_environment_goes_on_after_a_route_in_an_unknown_town(tmp_path):
    spec = drives.bare("ControlLoss")
    env = make(routes_file=drives.write(tmp_path, spec, dataclasses.replace(spec, town="Atlantis")))
    for _ in range(2):
        with pytest.raises(CarlaRLError, match="Atlantis"):
            env.reset(options={"route": 1})
    assert env.reset(options={"route": 0})[1]["route"] == 0


def test_the_first_reset_starts_every_world():
    with pytest.raises(CarlaRLError, match="first reset must start every"):
        make(2).reset(options={"reset_mask": np.array([True, False])})


def test_only_a_limit_that_the_user_gives_cuts_a_long_route_short(tmp_path):
    env = drives.started(tmp_path, drives.program("ControlLoss", count=12).spec)
    assert env.core.state.frenet["goal"][0] > 1500
    env.core.state.steps[0] = 6500
    assert "ending" not in env.step([0.5, 0.0])[-1]
    batch = make(1, max_episode_steps=2, drive={"leaderboard": "2.0"})
    batch.reset(seed=0)
    assert [batch.step([[0.5, 0.0]])[3][0] for _ in range(2)] == [False, True]


def test_a_piece_of_a_route_does_not_end_with_an_emergency_vehicle_behind():
    program = drives.program("YieldToEmergencyVehicle")
    trigger = program.tables.scenarios["trigger"][0]
    assert starts._past_emergencies(program, trigger + 20) == trigger + starts.EMERGENCY_ROOM
    assert starts._past_emergencies(drives.program("ControlLoss"), 100) == 100


def test_a_task_file_names_its_route_file_from_its_own_folder(two_towns):
    path = two_towns.parent / "Mine.toml"
    path.write_text('[drive]\nroutes_file = "routes.xml"\n[traffic]\nsignals = true\n')
    task = load_task(path)
    assert (task.drive.routes_file, task.towns) == (str(two_towns), ("Grid", "City"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"town": "Ring"}, "no route in Ring. Its towns are Grid, City"),
        ({"task": "Town"}, "takes no route file. Use Drive"),
        ({"drive": {"types": "Accident"}}, "types and count are for generated routes"),
        ({"traffic": {"density": "dense"}}, "drive.background = false empties the road"),
        ({"routes_file": "nowhere.xml"}, "nowhere.xml"),
    ],
)
def test_settings_that_do_not_fit_a_route_file_are_refused(two_towns, options, message):
    with pytest.raises(CarlaRLError, match=message):
        make(**{"routes_file": two_towns, **options})


def test_a_skipped_scenario_is_named(tmp_path):
    spec = drives.program("ControlLoss").spec
    unknown = ScenarioSpec("Meteor_1", "Meteor", spec.scenarios[0].trigger)
    with pytest.warns(SkippedScenarioWarning, match=r"route 0 of routes.xml: .*Meteor_1 \(Meteor\).*type is unknown"):
        drives.started(tmp_path, dataclasses.replace(spec, scenarios=(unknown,)))


def test_a_large_file_holds_out_routes_and_keeps_a_path_in_one_split(tmp_path):
    specs = [drives.bare("ControlLoss", number=number) for number in range(20)]
    env = make(routes_file=drives.write(tmp_path, *specs, *specs))
    split = env.core.route_set.split(env.core.town)
    assert [len(split.routes[name]) for name in SPLITS] == [36, 2, 2]
    assert all(second - first == 20 for first, second in (split.routes["validation"], split.routes["test"]))


def test_training_drives_a_long_route_in_pieces(tmp_path):
    long_route = drives.program("ControlLoss", count=8)
    env = make(30, routes_file=drives.write(tmp_path, long_route.spec))
    env.reset(seed=0)
    frenet = env.core.state.frenet
    assert long_route.route.length > 1000
    assert frenet["start"].max() > 500
    assert 150 <= (frenet["goal"] - frenet["start"]).min() <= (frenet["goal"] - frenet["start"]).max() <= 600.1
    for _ in range(5):
        env.step(np.tile([0.5, 0.0], (30, 1)))
    assert not env.core.state.criteria["counts"].any()
    assert not env.core.state.in_scenario.any()  # those behind the start are over


def test_a_routes_weather_is_blended_by_progress(tmp_path):
    weathers = ({"route_percentage": 0.0, "precipitation": 0.0}, {"route_percentage": 100.0, "precipitation": 80.0})
    env = drives.started(tmp_path, dataclasses.replace(drives.bare("Accident"), weathers=weathers))
    drives.run(env, Expert(env), until=lambda state: state.progress[0] > 0.505)
    weather = env.core.scenarios.weather(0)
    assert (weather["precipitation"], weather["sun_altitude_angle"]) == (pytest.approx(40, abs=1), 70)


# Checkpoints


def restore(source, target):
    for saved, live in zip(source.state()[0], target.state()[0], strict=True):
        live[...] = saved
    return target.core.resume()


def test_episodes_go_on_from_their_live_arrays():
    first = make(4)
    second = make(4)
    first.reset(seed=0)
    second.reset(seed=100)
    for _ in range(80):
        first.step(Expert(first)())
    assert restore(first, second)
    for _ in range(30):
        actions = Expert(first)()
        np.testing.assert_array_equal(first.step(actions)[0], second.step(actions)[0])


def test_episodes_do_not_go_on_along_another_route(tmp_path):
    first = make(1, routes_file=drives.write(tmp_path, drives.bare("Accident")))
    first.reset(seed=0)
    second = make(1, routes_file=drives.write(tmp_path, drives.bare("ControlLoss")))
    second.reset(seed=0)
    assert not restore(first, second)

    first = make(1, routes_file=drives.write(tmp_path, drives.bare("ControlLoss"), drives.bare("Accident")))
    first.reset(options={"route": 1})
    assert not restore(first, second)


# Rules


def lane_beside(spec_of):
    """The offset of the lane to pass in, at the obstacle of a generated route."""
    program = drives.program(spec_of)
    across = program.route.corridor[int(program.tables.scenarios["trigger"][0] * 2) + 60]
    is_left = program.spec.scenarios[0].parameters["direction"]["value"] == "right"
    return float(across["left_lane" if is_left else "right_lane"])


def swerving(env, scenario_type):
    """Into the next lane for 50 m after the trigger."""
    trigger = drives.program(scenario_type).tables.scenarios["trigger"][0]
    offset = lane_beside(scenario_type)
    return lambda: drives.action(env, offset=offset * (trigger < env.core.state.frenet["s"][0] < trigger + 50))


def test_a_lane_of_the_same_direction_is_legal_and_an_oncoming_one_is_not(tmp_path):
    env = drives.started(tmp_path, drives.bare("Accident"), endings={"red_light": False})
    drives.run(env, swerving(env, "Accident"), until=lambda state: abs(state.frenet["lateral"][0]) > 2.8)
    assert not env.core.state.ending[0]

    env = drives.started(tmp_path, drives.bare("AccidentTwoWays"), endings={"red_light": False})
    info = drives.run(env, swerving(env, "AccidentTwoWays"))
    assert (info["ending"], info["terminated"]) == ("off_route", True)
    assert 1.4 < -info["lateral_error"] < 2.3


def test_arriving_pays_by_the_metre_and_standing_is_blocked(tmp_path):
    env = drives.started(tmp_path, drives.bare("Accident"))
    info = drives.run(env, Expert(env))
    assert (info["is_success"], info["terminated"]) == (True, False)
    assert 0.98 < info["return"] / (env.core.state.frenet["goal"][0] / 2) <= 1

    env.reset(options={"route": 0})
    info = drives.run(env, lambda: drives.action(env, 0))
    assert (info["ending"], info["return"], env.core.state.steps[0]) == ("blocked", pytest.approx(-50), 100)


@pytest.mark.parametrize(("factor", "reason"), [(1.2, "too_fast"), (1.6, "speeding"), (0.6, "too_slow")])
def test_the_speed_limit_sets_the_pace(tmp_path, factor, reason):
    env = drives.started(tmp_path, drives.bare("YieldToEmergencyVehicle"))
    limit = env.core.route_set.limits[0]
    assert drives.run(env, lambda: drives.action(env, factor * limit))["failure_reason"] == reason


# Observation


def test_the_speed_limit_is_observed():
    limits = {}
    for scenario_type in ("ParkingCutIn", "YieldToEmergencyVehicle"):
        env = make(drive={"types": scenario_type})
        observation, _ = env.reset(options={"route": 0})
        limits[scenario_type] = observation[7] * 10
        assert limits[scenario_type] == pytest.approx(min(drives.program(scenario_type).route.corridor["limit"][0], 25))
    assert limits["ParkingCutIn"] < 14 < limits["YieldToEmergencyVehicle"]


@pytest.mark.parametrize("obs", ["vector", "bev"])
def test_no_observation_tells_that_a_scenario_is_running(tmp_path, obs):
    """On an empty road, HardBreakRoute changes nothing that can be seen."""
    path = drives.write(tmp_path, drives.program("HardBreakRoute").spec, drives.bare("HardBreakRoute"))
    env = gym.make_vec("CarlaRL/Drive-v1", 2, obs=obs, routes_file=path, drive={"background": False})
    env.reset(seed=[0, 0], options={"route": [0, 1]})
    state = env.core.state
    while not state.in_scenario[0]:
        env.step(Expert(env)())
    state.safe_speed[0] = 0
    state.speed_allowance[0] = 30
    state.criteria["held_up"][0] = 30
    observation = env.core.observe()
    assert state.in_scenario.tolist() == [True, False]
    for part in observation.values() if obs == "bev" else [observation]:
        np.testing.assert_array_equal(part[0], part[1])


def test_the_expert_reads_nothing_of_the_scenarios_or_the_traffics_plans():
    env = make(8)
    env.reset(seed=0)
    for _ in range(120):
        env.step(Expert(env)())
    actions = Expert(env)()
    state = env.core.state
    assert state.in_scenario.any()
    state.route_set.programs.clear()
    held_up = state.criteria["held_up"].copy()
    for array in (*env.core.scenarios.live_arrays(), state.safe_speed, state.clearance, state.frenet["target"]):
        array[...] = 0
    state.criteria["held_up"] = held_up
    np.testing.assert_array_equal(Expert(env)(), actions)


def test_a_route_renders_with_its_traffic():
    env = make(render_mode="rgb_array")
    observations, _, _ = support.drive(env, lambda _: (1.0, 1.0), 0)
    assert env.render().shape == (512, 512, 3)
    assert all(env.observation_space.contains(each) for each in observations)
