"""The signs, speed limits and lights of a lite server, as the real client and the Leaderboard see them."""

import collections
import math

import numpy as np
import pytest
import support
import xodr

from carla_rl.roads import catalog
from carla_rl.roads.town import Signal
from carla_rl.server import triggers
from carla_rl.sim.carla.reading.scene_reader import NO_LINE, SceneReader
from carla_rl.sim.scene import BodyKind, Scene

carla = pytest.importorskip("carla")

RIGHT_LANES = (1.75, 5.25)  # the y of their centres
ONCOMING_LANE = -1.75


def signal(number, s, kind, value=0, t=-8):
    """For both right lanes."""
    return (
        f'<signal s="{s}" t="{t}" id="{number}" orientation="+" type="{kind}" value="{value}" unit="km/h">'
        '<validity fromLane="-2" toLane="-1"/></signal>'
    )


def street(folder):
    signals = [
        signal(1, 40, 274, value=60),
        signal(2, 80, 274, value=75),
        signal(3, 120, 206),
        signal(4, 160, 205),
        signal(5, 260, 1000001),
        signal(6, 260, 1000011, t=-9),  # an arrow beside that light
    ]
    paint = [
        f'<object id="{number}" name="Stencil_STOP" s="{s}" t="-1.75" hdg="0"/>' for number, s in ((7, 116), (8, 200))
    ]
    road = xodr.road(lanes=xodr.section(xodr.lane(1), xodr.lane(-1), xodr.lane(-2)), signals="".join(signals))
    return xodr.write(folder, road.replace("</road>", f"<objects>{''.join(paint)}</objects></road>"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return street(tmp_path_factory.mktemp("street"))


@pytest.fixture(scope="module")
def server(path):
    started = support.LiteServer(path.parent, ["--town", path], None, {})
    yield started
    started.kill()


@pytest.fixture
def world(server):
    world = server.client().load_world("map")
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
    return world


def spawn(world, x, y=RIGHT_LANES[0], z=0.3, yaw=0):
    blueprint = world.get_blueprint_library().find("vehicle.lincoln.mkz_2020")
    car = world.spawn_actor(blueprint, carla.Transform(carla.Location(x, y, z), carla.Rotation(yaw=yaw)))
    car.set_simulate_physics(False)
    world.tick()
    return car


def move(world, car, x):
    car.set_location(carla.Location(x, car.get_location().y, car.get_location().z))
    world.tick()


def signs_at(world, x, y):
    """The stop signs whose volume holds this place. Like the Leaderboard, it ignores the volume's rotation."""
    found = []
    for sign in world.get_actors().filter("traffic.stop"):
        volume = sign.trigger_volume
        centre = sign.get_transform().transform(volume.location)
        is_inside = abs(x - centre.x) < 1.2 * volume.extent.x and abs(y - centre.y) < 1.2 * volume.extent.y
        if is_inside and centre.distance(carla.Location(x, y, 0)) < 4:
            found.append(sign)
    return found


def test_every_signal_is_an_actor_where_the_town_has_it(world, path):
    actors = world.get_actors().filter("traffic.*")
    assert collections.Counter(actor.type_id for actor in actors) == {
        "traffic.traffic_light": 2,
        "traffic.stop": 3,
        "traffic.yield": 1,
        "traffic.speed_limit.60": 1,
        "traffic.unknown": 1,  # Unreal has no name for 75 km/h
    }
    places = sorted((actor.get_location().x, actor.get_location().y) for actor in actors)
    assert np.allclose(places, sorted(catalog.load(path).signals[["x", "y"]].tolist()), atol=1e-3)
    assert not world.get_actors().filter("traffic.yield")[0].destroy()


def test_a_landmark_leads_to_its_actor(world):
    landmarks = world.get_map().get_all_landmarks()
    assert {landmark.id for landmark in landmarks} >= set("123456")
    for landmark in landmarks:
        location = world.get_traffic_sign(landmark).get_location()
        assert location.distance_2d(landmark.transform.location) < 0.3  # the client moves a light by 0.25 m


def test_a_stop_covers_its_own_lanes_just_before_its_line(world):
    near, far = RIGHT_LANES
    assert [len(signs_at(world, 118.5, y)) for y in (near, far, ONCOMING_LANE)] == [2, 2, 0]  # a sign and its paint
    assert [len(signs_at(world, 198.5, y)) for y in (near, far, ONCOMING_LANE)] == [1, 0, 0]  # paint alone
    assert signs_at(world, 110, near) == signs_at(world, 125, near) == []


def test_a_car_starts_at_30_and_keeps_the_limit_of_the_last_sign_that_it_touched(world):
    car = spawn(world, 20)
    others = [spawn(world, 39, ONCOMING_LANE, yaw=180), spawn(world, 39, RIGHT_LANES[1], z=8), spawn(world, 60, 5.25)]
    limits = []
    for x in (34, 36, 60, 78, 100, 10):
        move(world, car, x)
        limits.append(car.get_speed_limit())
    assert limits == pytest.approx([30, 60, 60, 75, 75, 75])
    assert [other.get_speed_limit() for other in others] == [30, 30, 30]  # oncoming, above, and new past the sign
    car.destroy()
    assert spawn(world, 10).get_speed_limit() == 30


def test_a_car_at_a_stop_sign_reports_red_for_two_seconds_and_no_light(world):
    car = spawn(world, 100)
    for _ in range(2):
        move(world, car, 100)
        assert car.get_traffic_light_state() == carla.TrafficLightState.Green
        states = []
        for _ in range(50):
            move(world, car, 117)
            states.append(str(car.get_traffic_light_state()))
            assert not car.is_at_traffic_light()
        assert states == ["Red"] * 40 + ["Green"] * 10


def test_both_heads_of_a_light_span_its_lanes_and_change_together(world):
    lights = list(world.get_actors().filter("traffic.traffic_light"))
    for light in lights:
        volume = light.trigger_volume
        ends = [volume.location + carla.Location(x=side * volume.extent.x) for side in (-1, 1)]
        ends = [light.get_transform().transform(carla.Location(end)) for end in ends]
        assert np.allclose([(end.x, end.y) for end in ends], [(254.5, 0), (254.5, 7)], atol=0.1)
    lights[0].set_green_time(0.2)
    world.reset_all_traffic_lights()
    seen = set()
    for _ in range(10):
        world.tick()
        seen.add(tuple(str(light.state) for light in lights))
    assert seen == {("Green", "Green"), ("Yellow", "Yellow")}
    cars = [spawn(world, 255, y) for y in RIGHT_LANES] + [spawn(world, 255, ONCOMING_LANE, yaw=180)]
    assert [car.is_at_traffic_light() for car in cars] == [True, True, False]


def test_the_scene_has_every_light_and_takes_no_sign_for_a_body(world, path):
    town = catalog.load(path)
    ego = spawn(world, 117)
    reader = SceneReader(world, town)
    scene = Scene.empty(town, worlds=1, slots=3)
    reader.read(scene, [ego.id])
    assert scene.bodies["kind"][0].tolist() == [BodyKind.VEHICLE, BodyKind.NONE, BodyKind.NONE]
    assert NO_LINE not in reader.lights.line_of_light
    assert town.stop_lines["kind"][reader.lights.line_of_light].tolist() == [Signal.LIGHT, Signal.LIGHT]


def test_a_box_follows_its_lane_round_a_bend(tmp_path):
    bend = xodr.road(length=20, shape='<arc curvature="0.1"/>', signals=xodr.stop_sign(15))
    town = catalog.load(xodr.write(tmp_path, bend))
    (box,) = triggers.boxes_before(town, town.stop_lines, 2.0, 7.0, town.stop_lines["width"])
    (line,) = town.stop_lines
    assert math.hypot(box["x"], box["y"] + 10) == pytest.approx(11.75, abs=0.05)
    assert box["yaw"] - line["yaw"] == pytest.approx(5.5 / 11.75, abs=0.02)


def test_a_carla_town_that_the_server_lacks_gets_the_command(server):
    with pytest.raises(RuntimeError, match=r"map not found.*`carla-rl maps get Town07`"):
        server.client().load_world("Town07_Opt")
