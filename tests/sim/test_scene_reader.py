"""`SceneReader` on its own, in a script that owns the world and the tick."""

import math

import numpy as np
import pytest

from carla_rl.roads import catalog
from carla_rl.roads.town import Signal
from carla_rl.sim.carla.reading import world_reader
from carla_rl.sim.carla.reading.bodies import body_of
from carla_rl.sim.carla.reading.scene_reader import SceneReader
from carla_rl.sim.models import PARKED_MESHES
from carla_rl.sim.scene import BodyKind, Light, Scene

carla = pytest.importorskip("carla")


@pytest.fixture
def town():
    return catalog.load("Grid")


@pytest.fixture
def world(lite):
    """A world in synchronous mode, with a tick that is not ours."""
    client = lite("--town", "Grid").client()
    world = client.get_world()
    world.wait_for_tick()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.04))
    world.tick()
    return world


def spawn(world, blueprint_filter, point, height=0.3):
    blueprint = world.get_blueprint_library().filter(blueprint_filter)[0]
    location = carla.Location(point["x"], point["y"], point["z"] + height)
    return world.spawn_actor(blueprint, carla.Transform(location, carla.Rotation(yaw=math.degrees(point["yaw"]))))


def lane_points(town, *distances):
    """The points at these distances along the town's longest lane."""
    line = max((town.centre_line(lane) for lane in town.driving_lanes), key=len)
    from_start = np.hypot(line["x"] - line["x"][0], line["y"] - line["y"][0])
    return [line[np.abs(from_start - distance).argmin()] for distance in distances]


def tick(world, count):
    for _ in range(count):
        world.tick()


def traffic_lights(world):
    return list(world.get_actors().filter("traffic.traffic_light*"))


def world_state(world):
    return {
        "settings": str(world.get_settings()),
        "frame": world.get_snapshot().frame,
        "actors": sorted(actor.id for actor in world.get_actors()),
        "lights": [(light.id, light.state, light.is_frozen()) for light in traffic_lights(world)],
    }


def test_it_reads_bodies_and_lights_and_changes_nothing(world, town):
    ego_point, walker_point, car_point = lane_points(town, 2, 20, 35)
    car = spawn(world, "vehicle.audi.tt", car_point)
    walker = spawn(world, "walker.pedestrian.*", walker_point, height=1.2)
    ego = spawn(world, "vehicle.lincoln.mkz_2020", ego_point)
    tick(world, 25)
    ego.apply_control(carla.VehicleControl(throttle=0.8, steer=0.05))
    tick(world, 50)
    before = world_state(world)

    reader = SceneReader(world, town)
    scene = Scene.empty(town, worlds=1, slots=4)
    reader.read(scene, [ego.id])

    assert world_state(world) == before
    bodies = scene.bodies[0]
    assert bodies["kind"].tolist() == [
        BodyKind.VEHICLE,
        BodyKind.WALKER,
        BodyKind.VEHICLE,
        BodyKind.NONE,
    ]  # the nearest first
    assert math.hypot(bodies["vx"][0], bodies["vy"][0]) > 1
    assert bodies["yaw_rate"][0] > 0.01
    for body, actor in zip(bodies[:3], (ego, walker, car), strict=True):
        location = actor.get_location()
        velocity = actor.get_velocity()
        extent = actor.bounding_box.extent
        assert (body["x"], body["y"]) == (location.x, location.y)
        assert body["z"] == pytest.approx(ego_point["z"], abs=0.1)
        assert body["yaw"] == math.radians(actor.get_transform().rotation.yaw)
        assert (body["vx"], body["vy"]) == (velocity.x, velocity.y)
        assert body["yaw_rate"] == math.radians(actor.get_angular_velocity().z)
        assert (body["half_length"], body["half_width"]) == (extent.x, extent.y)

    states = {light.get_opendrive_id().encode(): int(light.state) for light in traffic_lights(world)}
    expected = [states[line["signal"]] if line["kind"] == Signal.LIGHT else Light.OFF for line in town.stop_lines]
    assert scene.lights[0].tolist() == expected
    assert {Light.RED, Light.GREEN} <= set(expected)

    # A snapshot shows a change only after a tick, so check the next one too.
    world.tick()
    after = world_state(world)
    assert after["frame"] == before["frame"] + 1
    assert after["actors"] == before["actors"]
    assert not any(light.is_frozen() for light in traffic_lights(world))


def test_a_car_that_was_destroyed_since_the_last_tick_is_no_error(world, town):
    ego_point, other_point = lane_points(town, 2, 15)
    ego = spawn(world, "vehicle.lincoln.mkz_2020", ego_point)
    other = spawn(world, "vehicle.audi.tt", other_point)
    world.tick()
    other.destroy()
    reader = SceneReader(world, town)
    scene = Scene.empty(town, worlds=1, slots=2)
    reader.read(scene, [ego.id])
    world.tick()
    reader.read(scene, [ego.id])
    assert scene.bodies["kind"][0].tolist() == [BodyKind.VEHICLE, BodyKind.NONE]


def test_it_follows_actors_that_come_and_go_and_lights_that_change(world, town):
    ego_point, near_point, far_point = lane_points(town, 2, 15, 30)
    ego = spawn(world, "vehicle.lincoln.mkz_2020", ego_point)
    far_car = spawn(world, "vehicle.audi.tt", far_point)
    reader = SceneReader(world, town)
    scene = Scene.empty(town, worlds=1, slots=2)

    def tick_and_read():
        world.tick()
        reader.read(scene, [ego.id])
        return scene.bodies[0, 1]

    other = tick_and_read()
    assert (other["x"], other["y"]) == pytest.approx((far_point["x"], far_point["y"]), abs=0.1)

    near_car = spawn(world, "vehicle.audi.tt", near_point)
    other = tick_and_read()  # there is a slot for only one
    assert (other["x"], other["y"]) == pytest.approx((near_point["x"], near_point["y"]), abs=0.1)

    near_car.destroy()
    far_car.destroy()
    world.freeze_all_traffic_lights(True)
    for light in traffic_lights(world):
        light.set_state(carla.TrafficLightState.Yellow)
    world.get_settings()  # waits for the calls above, which the tick could overtake
    assert tick_and_read()["kind"] == BodyKind.NONE
    has_light = town.stop_lines["kind"] == Signal.LIGHT
    assert (scene.lights[0, has_light] == Light.YELLOW).all()

    ego.destroy()
    with pytest.raises(RuntimeError, match="our car is gone"):
        tick_and_read()


@pytest.mark.parametrize(
    ("type_id", "mesh_path", "scale", "expected"),
    [
        ("static.prop.mesh", PARKED_MESHES + "TeslaM3/SM_TeslaM3_parked", "0.9", (0.9 * 2.396, 0.9 * 1.082)),
        ("static.prop.advertisement", "", "", (0.775, 0.143)),
        ("static.prop.bench01", "", "", (0.2, 2.0)),
    ],
)
def test_a_known_prop_keeps_its_size_when_the_server_reports_it_turned(type_id, mesh_path, scale, expected):
    description = (type_id, "", "", mesh_path, scale, (0, 0, 0.5), (0.2, 2.0, 0.5))
    body = body_of((description, 0, 0, 0, 90, 0, 0, 0, 0))
    assert (body.half_length, body.half_width) == pytest.approx(expected)


def test_an_actor_first_seen_with_an_empty_box_gets_its_size(world, town, monkeypatch):
    car = spawn(world, "vehicle.audi.tt", *lane_points(town, 20))
    world.tick()
    reader = world_reader.WorldReader(world)
    describe = world_reader._describe
    with monkeypatch.context() as dormant:
        dormant.setattr(world_reader, "_describe", lambda actor: (*describe(actor)[:-1], (0.0, 0.0, 0.0)))
        assert body_of(reader.actors(world.get_snapshot())[car.id]).half_length == 0
    for _ in range(world_reader.RELIST_INTERVAL):
        states = reader.actors(world.get_snapshot())
    assert body_of(states[car.id]).half_length == car.bounding_box.extent.x


def test_untagged_scenery_is_ground_only_in_a_generated_town():
    from carla_rl.sim.carla.collisions import is_ground

    assert is_ground("static.unknown", is_generated=True)
    assert not is_ground("static.unknown", is_generated=False)
    assert not is_ground("static.prop.container", is_generated=True)
