import math

import numpy as np
import pytest
from cars import Car

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import CHANNELS
from carla_rl.env.registration import shipped_tasks
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.roads import catalog
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import BodyKind, Light

# In Grid, the lane east along y = 0 is 4 m wide, with its centre at y = 2 and a stop line at x = 108.
ROUTE = {"town": "Grid", "start": (30, 2, 0), "goal": (300, 2, 0)}


def scene(worlds=1, route=ROUTE, **changes):
    simulator = BuiltinSimulator(catalog.load("Grid"), worlds, extra_slots=2)
    core = SimulatedEnvCore(load_task("Straight", {"listed_routes": [route], **changes}).kind, simulator, "test")
    core.reset(np.arange(worlds), [np.random.default_rng(0)] * worlds)
    return core


def look(core, x=60.0, y=2.0, yaw=0.0):
    ego = core.state.scene.ego
    ego["x"] = x
    ego["y"] = y
    ego["yaw"] = yaw
    core.route_set.locate(core.state.frenet, core.state.scene.bodies)
    return core.observe()


def put(core, slot, kind, x, y, half=(2.0, 1.0), z=0.0):
    body = core.state.scene.bodies[0, slot]
    body["kind"], body["x"], body["y"], body["z"], body["half_length"], body["half_width"] = kind, x, y, z, *half


def channel(observation, name, world=0):
    return observation["bev"][world, CHANNELS.index(name)]


def extent(image):
    rows, columns = np.nonzero(image)
    return (rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)


@pytest.mark.parametrize(
    ("route", "axis", "centre", "pose"),
    [
        (ROUTE, "y", 2.0, {}),
        (
            {"town": "Grid", "start": (-1.75, -220, 90), "goal": (-1.75, -30, 90)},
            "x",
            -1.75,
            {"y": -190.0, "yaw": math.pi / 2},
        ),
    ],
)
def test_a_shift_of_20_cm_shows_at_every_sub_pixel_offset(route, axis, centre, pose):
    offsets = np.linspace(-0.5, 0.5, 101)
    core = scene(len(offsets), route)
    middles = []
    for shift in (0.0, 0.2):
        rows = look(core, **pose, **{axis: centre + offsets + shift})["bev"][:, CHANNELS.index("route"), 30]
        middles.append((rows * (np.arange(64) + 0.5)).sum(1) / rows.sum(1))
    assert np.abs(middles[1] - middles[0]) * 0.5 == pytest.approx(0.2, abs=0.035)


def test_heading_is_up_and_right_is_right():
    seen = look(scene())
    assert extent(channel(seen, "road")) == ((0, 64), (20, 36))  # the oncoming lane is to the left
    assert extent(channel(seen, "route")) == ((0, 64), (30, 34))
    assert set(np.nonzero(channel(seen, "markings"))[1] // 4) <= {4, 5, 6, 7, 8, 9}
    turned_right = channel(look(scene(), yaw=0.2), "route")
    assert np.nonzero(turned_right[0])[0].mean() == pytest.approx(31.5 - 51.5 * math.tan(0.2), abs=1)
    assert set(np.unique(turned_right)) <= set(range(0, 256, 17))
    assert len(np.unique(turned_right)) > 10


def test_road_users_are_drawn_now_and_half_a_second_ago():
    core = scene()
    put(core, 1, BodyKind.VEHICLE, 70, -2)
    for _ in range(6):
        core.step(np.array([[-1.0, 0.0]]))
    put(core, 1, BodyKind.VEHICLE, 75, -2)
    put(core, 2, BodyKind.WALKER, 65, 5, half=(0.1, 0.1))
    seen = look(core)
    assert extent(channel(seen, "vehicles")) == ((18, 26), (22, 26))
    assert extent(channel(seen, "vehicles_past")) == ((28, 36), (22, 26))
    assert channel(seen, "walkers")[41:43, 37:39].all()
    assert not channel(seen, "walkers_past").any()
    put(core, 1, BodyKind.VEHICLE, 75, -2, z=6)
    assert not channel(look(core), "vehicles").any()


@pytest.mark.parametrize("light", Light)
def test_a_stop_line_shows_in_the_channel_of_its_light(light):
    bev = scene()
    vector = scene(obs="vector")
    for core in (bev, vector):
        core.state.scene.lights[:] = light
    seen = look(bev, x=98.0)
    for name in ("red", "yellow", "green"):
        assert channel(seen, name)[31:33, 28:36].all() == channel(seen, name).any() == (name == light.name.lower())
    expected = [0, 0, 0, 0] if light == Light.OFF else [*np.eye(3)[light], 10 / 25]
    assert look(vector, x=98.0)[0, -4:] == pytest.approx(expected, abs=0.03)


def test_size_range_and_channels_are_settings():
    seen = look(scene(view={"size": 96, "range": 24, "behind": 4, "channels": ["route", "road"]}))["bev"][0]
    assert seen.shape == (2, 96, 96)
    assert extent(seen[0])[1] == (44, 52)
    assert extent(seen[1])[1] == (24, 56)


def test_state_says_nothing_of_the_road():
    core = scene()
    core.step(np.array([[0.5, -0.25]]))
    state = look(core)["state"][0]
    assert np.array_equal(state, look(core, y=2.7, yaw=0.1)["state"][0])
    assert state[5:].tolist() == [0.5, -0.25, 1.5]
    assert state[0] == pytest.approx(core.state.velocity[0, 0] / 10)


def test_the_vector_holds_errors_the_road_ahead_and_the_nearest_first():
    core = scene(obs="vector")
    put(core, 1, BodyKind.VEHICLE, 85, -2)
    put(core, 2, BodyKind.WALKER, 65, 5)
    seen = look(core, y=2.5)[0]
    assert seen[8:10] == pytest.approx([0.5, 0], abs=1e-3)
    assert seen[10:18] == pytest.approx(-0.5 / np.array([2, 4, 7, 10, 14, 18, 24, 30]), abs=1e-3)
    neighbours = seen[34:66].reshape(4, 8)
    assert neighbours[:, :4] == pytest.approx(np.array([[0, 1, 0.2, 0.1], [1, 0, 1, -0.18], [0] * 4, [0] * 4]))


@pytest.mark.parametrize("name", sorted(shipped_tasks().keys() - {"Park"}))
def test_the_view_reaches_past_the_stopping_distance(name):
    task = load_task(name)
    stopped = Car(task.target_speed).drive(0.2, hold=True).drive(10, -1).body
    assert stopped["x"] + 2.45 < task.view.range - task.view.behind
