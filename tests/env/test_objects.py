"""Every part of `obs="objects"`, against geometry that is worked out by hand."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.env.obs.objects import conflicts, lanes, road_users, route, signals
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.evaluation.video.objects import KIND_COLOURS, draw_objects
from carla_rl.rendering.scene import LIGHTS
from carla_rl.roads import catalog
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import BODY, BodyKind, Light

# In Grid, the lane east along y = 0 is 4 m wide, with its centre at y = 2, a stop line at x = 108 and a junction from
# x = 109. The oncoming lane is as wide.
EAST = {"town": "Grid", "start": (30, 2, 0), "goal": (300, 2, 0)}
SOUTH = {"town": "Grid", "start": (-1.75, -220, 90), "goal": (-1.75, -30, 90)}
LEFT_TURN = {"town": "Grid", "start": (30, 2, 0), "goal": (121.5, -90, -90)}  # by an arc of 20 m that ends at y = -11


def scene(listed=EAST, **changes):
    simulator = BuiltinSimulator(catalog.load("Grid"), 1, extra_slots=12)
    task = load_task("Straight", {"listed_routes": [listed], "obs": "objects", **changes})
    core = SimulatedEnvCore(task.kind, simulator, "test")
    core.reset(np.arange(1), [np.random.default_rng(0)])
    return core


def put(core, slot, kind=BodyKind.VEHICLE, **fields):
    body = np.zeros((), BODY)
    for name, value in {"kind": kind, "half_length": 2, "half_width": 1, **fields}.items():
        body[name] = value
    core.state.scene.bodies[0, slot] = body


def look(core, x=60.0, y=2.0, **fields):
    put(core, 0, x=x, y=y, **fields)
    core.route_set.locate(core.state.frenet, core.state.scene.bodies)
    return {key: values[0] for key, values in core.observe().items()}


def rows_of(observation):
    return [dict(zip(road_users.COLUMNS, row, strict=True)) for row in observation["objects"][observation["mask"] > 0]]


def metres_ahead(observation):
    return [round(25 * row["ahead"]) for row in rows_of(observation)]


def signal_of(observation):
    return dict(zip(signals.NAMES, observation["signal"], strict=True))


def test_a_row_describes_a_body_in_the_egos_axes_and_along_its_route():
    core = scene(SOUTH)  # heading towards +y, so its right is -x
    put(core, 3, BodyKind.BICYCLE, x=-6.75, y=-165, yaw=0, vx=3, yaw_rate=0.2, half_length=0.75, half_width=0.25)
    observation = look(core, x=-2.75, y=-190, yaw=math.pi / 2, vy=10)
    (row,) = rows_of(observation)
    row = {name: value for name, value in row.items() if name not in conflicts.COLUMNS}
    expected = dict.fromkeys(row, 0) | {
        **{"ahead": 25 / 25, "right": 4 / 25, "sin": -1, "velocity_ahead": -10 / 10, "velocity_right": -3 / 10},
        **{"speed": 3 / 10, "yaw_rate": 0.2, "length": 1.5 / 5, "width": 0.5 / 5},
        **{"route_ahead": 25 / 25, "route_right": 5 / 5, "route_sin": -1, "bicycle": 1},
    }
    assert row == pytest.approx(expected, abs=1e-3)
    assert not observation["objects"][1:].any()


def test_a_body_around_the_corner_is_on_the_route():
    core = scene(LEFT_TURN)
    put(core, 1, x=121.5, y=-40, yaw=-math.pi / 2)
    (row,) = rows_of(look(core, x=90))
    assert (row["ahead"], row["right"], row["sin"]) == pytest.approx((31.5 / 25, -42 / 25, -1))
    assert (row["route_right"], row["route_cos"]) == pytest.approx((0, 1), abs=0.01)
    assert 25 * row["route_ahead"] == pytest.approx(19 + 20 + 29, abs=0.1)


def test_a_body_behind_the_routes_start_is_placed_on_its_straight_extension():
    core = scene()
    put(core, 1, BodyKind.EMERGENCY, x=-100, y=-2, vx=30)
    (row,) = rows_of(look(core, x=40))
    assert (25 * row["route_ahead"], 5 * row["route_right"], row["emergency"]) == pytest.approx((-140, -4, 1), abs=0.01)


def test_each_kind_has_its_column_and_debris_bridges_and_far_bodies_are_left_out():
    core = scene(objects={"range": 100})
    for kind in list(BodyKind)[1:]:
        put(core, kind, kind, x=60 + 10 * kind, y=2)
    put(core, 8, x=65, y=2, z=6)
    put(core, 9, x=161, y=2)
    found = {round(25 * row["ahead"]): [kind for kind in road_users.KINDS if row[kind]] for row in rows_of(look(core))}
    assert found == {10: ["vehicle"], 20: ["walker"], 30: ["prop"], 40: ["bicycle"], 50: ["emergency"], 60: ["door"]}


def test_parked_cars_and_those_left_behind_do_not_crowd_out_what_is_coming():
    core = scene(objects={"count": 3})
    for slot, x in enumerate((75, 82, 89, 96), 1):
        put(core, slot, x=x, y=24)  # on a parallel street
    put(core, 5, x=30, y=-2, yaw=math.pi, vx=-14)  # has passed
    put(core, 6, x=160, y=-2, yaw=math.pi, vx=-14)  # oncoming
    put(core, 7, BodyKind.EMERGENCY, x=-60, y=2, vx=30)
    put(core, 8, x=100, y=-38, yaw=math.pi / 2, vy=15)  # about to cross
    assert sorted(metres_ahead(look(core))) == [-120, 40, 100]


def test_the_rows_do_not_depend_on_the_slots():
    core = scene(objects={"count": 5})
    rng = np.random.default_rng(0)
    for slot in range(1, 13):
        put(core, slot, rng.integers(1, 7), x=rng.uniform(0, 150), y=rng.normal(0, 9), vx=rng.normal(0, 9))
    first = look(core)
    assert first["mask"].all()
    for _ in range(5):
        core.state.scene.bodies[0, 1:] = rng.permutation(core.state.scene.bodies[0, 1:])
        np.testing.assert_equal(look(core), first)


def test_acceleration_is_the_mean_of_half_a_second_unless_the_slot_changed_hands():
    core = scene()
    put(core, 1, x=80, y=2, vx=10)
    put(core, 2, x=150, y=2, vx=10)
    core.state.past_bodies = core.state.scene.bodies.copy()
    core.state.steps[:] = 20
    put(core, 1, x=84.5, y=2, vx=8)
    put(core, 2, x=100, y=2, vx=8)
    assert [10 * row["acceleration"] for row in rows_of(look(core))] == pytest.approx([-4, 0])


def test_the_route_is_given_from_where_the_ego_is():
    numbers = look(scene(), y=2.5, yaw=0.1)["route"]
    assert numbers[:2] == pytest.approx([0.5, 1.0], abs=1e-3)
    ahead, right, turn, curvature = numbers[2:].reshape(-1, 4).T
    expected = (route.LOOKAHEAD - 0.5j) * np.exp(-0.1j) / route.LOOKAHEAD
    np.testing.assert_allclose(
        [ahead, right, turn, curvature], [expected.real, expected.imag, *[0 * turn] * 2], 0, 1e-3
    )

    ahead, right, turn, curvature = look(scene(LEFT_TURN), x=90)["route"][2:].reshape(-1, 4).T
    assert (80 * ahead[-1], turn[-1]) == pytest.approx((31.5, -math.pi / 2), abs=0.01)
    assert curvature.min() == pytest.approx(-10 / 12.75, rel=0.25)


def test_the_lanes_of_a_two_way_street_and_of_a_junction():
    here, *_, in_junction = look(scene(), x=55)["lanes"].reshape(len(lanes.LOOKAHEAD), -1)
    here = dict(zip(lanes.COLUMNS, here, strict=True))
    assert [5 * here[edge] for edge in lanes.EDGES] == pytest.approx([-6, -2, -2, 2, 2, 2], abs=0.01)
    assert [name for name in (*lanes.NEXT_LANES, "junction") if here[name]] == ["left_oncoming"]
    assert in_junction[-1] == 1


def test_the_lanes_of_a_task_that_keeps_its_lane_are_those_that_drive_would_plan():
    """`PolicyAgent` gives any policy the corridor of a Drive route."""
    core = gym.make("CarlaRL/Drive-v1", obs="objects", drive={"types": ["ParkingCutIn"]}).unwrapped
    core.reset(seed=0, options={"route": 0})
    route_set = core.core.route_set
    count = core.core.state.frenet["end"][0]
    planned = route_set.corridor[:count]
    without = type("Routes", (), {"corridor": None, "points": route_set.points[:count]})
    found = lanes.Corridors(core.core.town).of(without)
    in_lane = planned["centre"] == 0
    assert in_lane.mean() > 0.5
    for edge in ("road_left", "left", "right", "road_right", "left_lane", "right_lane", "junction"):
        np.testing.assert_allclose(found[edge][in_lane], planned[edge][in_lane], atol=0.05)


def test_a_light_counts_until_the_egos_rear_is_in_its_junction():
    core = scene()
    assert not look(core)["signal"][:8].any()  # it is off
    core.state.scene.lights[:] = Light.GREEN
    core.state.scene.lights[0, core.route_set.points["light"][0]] = Light.RED
    signal = signal_of(look(core))
    assert [signal[name] for name in ("red", "yellow", "green", "stop_sign", "junction")] == [1, 0, 0, 0, 1]
    assert 25 * signal["to_light"] == pytest.approx(48, abs=0.01)
    assert 25 * signal["to_light_junction"] == 25 * signal["to_junction"] == pytest.approx(49, abs=0.51)
    assert signal["limit"] == signal["limit_80"] == 1.5

    over_the_line = signal_of(look(core, x=111))
    assert (over_the_line["red"], 25 * over_the_line["to_light"]) == pytest.approx((1, -3), abs=0.01)
    assert not signal_of(look(core, x=114))["red"]


@pytest.mark.parametrize(
    ("task", "options"),
    [("Navigate", {}), ("Drive", {"drive": {"types": ["VanillaNonSignalizedTurnEncounterStopsign"]}})],
)
def test_a_stop_sign_is_served_once_the_ego_has_stopped_and_then_goes(task, options):
    env = gym.make(f"CarlaRL/{task}-v1", obs="objects", mode="validation", **options)
    expert = carla_rl.Expert(env)
    phases = ""
    observation, info = env.reset(seed=1)
    while "ending" not in info and "us-" not in phases:
        observation, *_, info = env.step(expert())
        signal = signal_of(observation)
        phase = "u" if signal["stop_sign"] else "s" if signal["stop_sign_served"] else "-"
        if phases.endswith("u") and phase == "s":
            assert info["speed"] < 0.5
            assert 0 < 25 * signal["to_stop_sign"] < 6
            assert (signal["held_up"] > 0) == (task == "Drive")
        phases += "" if phases.endswith(phase) else phase
    assert "us-" in phases or "usu" in phases


def test_it_shows_nothing_of_the_scenario_or_of_what_the_rules_allow():
    env = gym.make("CarlaRL/Drive-v1", obs="objects", drive={"types": ["AccidentTwoWays"]}).unwrapped
    env.reset(seed=0)
    for _ in range(60):
        env.step(carla_rl.Expert(env)())
    core = env.core
    before = core.observe()
    assert before["mask"].sum() > 3
    state = core.state
    engine = core.scenarios.engine
    hidden = [state.in_scenario, state.speed_allowance, state.safe_speed, state.clearance, state.frenet["target"]]
    for array in (*hidden, state.frenet["goal"]):
        array[...] = array == 0
    for array in (engine.statuses, engine.phases, engine.actors, engine.cars, *engine.tables.values()):
        array[...] = 0
    np.testing.assert_equal(core.observe(), before)


@pytest.mark.parametrize("task", ["Straight", "Town", "Drive"])
def test_it_passes_gymnasiums_checker(task):
    check_env(gym.make(f"CarlaRL/{task}-v1", obs="objects").unwrapped, skip_render_check=True)


def test_each_car_at_an_intersection_sees_the_others():
    env = carla_rl.parallel_env("Crossing", obs="objects")
    observations, _ = env.reset(seed=0)
    for agent, observation in observations.items():
        assert observation in env.observation_space(agent)
        assert observation["mask"].sum() == len(observations) - 1


@pytest.mark.slow
@pytest.mark.parametrize(("task", "algo"), [("Town", "ppo"), ("Crossing", "maddpg")])
def test_it_is_trained_on_resumed_and_recorded(task, algo, tmp_path):
    settings = {"collect.num_envs": 8, "agent.batch_size": 32, "agent.observation.history": 2, "task.max_steps": 30}
    settings |= {"eval.episodes": 2, "eval.videos": 0, "eval.final_videos": 0}
    settings |= {"agent.ppo.rollout_steps": 128} if algo == "ppo" else {"collect.warmup": 200}
    flags = {"task": task, "obs": "objects", "algo": algo, "serial": True, "sim": "builtin", "device": "cpu"}
    run = carla_rl.Trainer(**flags, steps=300, out=tmp_path / "run", settings=settings).train()
    assert carla_rl.Trainer(resume=run, steps=500).train().path == run.path
    carla_rl.evaluate_policy(run.policy, episodes=1, videos=1, out=tmp_path / "scores")
    assert len(list(tmp_path.glob("scores/**/*.mp4"))) == 1


def test_its_table_is_stored_only_where_it_plays_a_part():
    assert "objects" not in load_task("Follow").as_stored()
    assert load_task("Follow", {"obs": ["bev", "objects"]}).as_stored()["objects"] == {"count": 32, "range": 160}


def test_the_video_panel_puts_things_where_the_numbers_say():
    core = scene()
    core.state.scene.lights[:] = Light.RED
    put(core, 1, BodyKind.STATIC, x=82, y=13)
    look(core)
    image = np.zeros((176, 176, 3), np.uint8)  # two pixels a metre, with the ego in row 132
    draw_objects(image, 0, 0, 176, core.observe())
    assert tuple(image[132 - 2 * 22, 88 + 2 * 11]) == KIND_COLOURS["prop"]
    assert tuple(image[132 - 2 * 48, 88]) == LIGHTS[Light.RED]
