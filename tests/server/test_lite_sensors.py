"""The lite server's lidars and its semantic and depth cameras, through the real client, against geometry done by hand.

In Ring, a level road runs along the x axis, and is paved for 9.5 m to each side. Nothing lies beside it.
"""

import math
import queue

import gymnasium as gym
import numpy as np
import pytest
import support

from carla_rl import Expert
from carla_rl.sim.sensors.tags import Tag

carla = pytest.importorskip("carla")
Label = carla.CityObjectLabel

LIDAR = "sensor.lidar.ray_cast"
SEMANTIC_LIDAR = "sensor.lidar.ray_cast_semantic"
LINCOLN = "vehicle.lincoln.mkz_2020"
HALF_LENGTH = 2.4462
TICK = 0.05
LOSSLESS = {"dropoff_general_rate": 0, "dropoff_zero_intensity": 0}
RING = {"channels": 1, "upper_fov": -30, "rotation_frequency": 20, "points_per_second": 20 * 3600}
"""From 2 m up, 3,600 rays that each meet the road after 4 m."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = support.LiteServer(tmp_path_factory.mktemp("lite"), ["--town", "Ring"], None, {})
    yield started
    started.kill()


@pytest.fixture
def world(server):
    world = server.client().get_world()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=TICK))
    yield world
    world.tick()
    for actor in world.get_actors():
        if actor.type_id != "spectator":
            actor.destroy()
    world.apply_settings(carla.WorldSettings())


def at(x=100.0, y=0.0, z=2.0, **rotation):
    return carla.Transform(carla.Location(x, y, z), carla.Rotation(**rotation))


def spawn(world, name, transform, parent=None, **attributes):
    blueprint = world.get_blueprint_library().find(name)
    for key, value in attributes.items():
        blueprint.set_attribute(key, str(value))
    return world.spawn_actor(blueprint, transform, attach_to=parent)


def stand(world, name, x, y=0.0, z=0.0, **rotation):
    actor = spawn(world, name, at(x, y, z + 0.3, **rotation))
    actor.set_simulate_physics(False)
    actor.set_transform(at(x, y, z, **rotation))
    return actor


def measure(world, name, transform, count=1, parent=None, **attributes):
    """The first measurements of a new sensor."""
    sensor = spawn(world, name, transform, parent, **attributes)
    received = queue.Queue()
    sensor.listen(received.put)

    def has_enough():
        world.tick()
        return received.qsize() >= count

    support.wait_for(has_enough)
    sensor.stop()
    return [received.get() for _ in range(count)]


def points_of(measurement):
    return np.array([(each.point.x, each.point.y, each.point.z) for each in measurement]).reshape(-1, 3)


def azimuths_of(measurement):
    x, y, _ = points_of(measurement).T
    return np.degrees(np.arctan2(y, x))


def pixels_of(image):
    return np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4).copy()


def test_our_tags_are_the_clients():
    theirs = {label.name.lower(): int(label) for label in Label.values.values() if label != Label.Any}
    assert {tag.name.replace("_", "").lower(): tag.value for tag in Tag} == theirs


def test_a_default_lidar_sweeps_half_a_turn_in_a_tick_from_behind_and_to_the_right(world):
    first, second = measure(world, LIDAR, at(), 2, **LOSSLESS)
    columns = 88  # 56,000 points a second in 32 channels, for 0.05 s
    # From 10° down to -30°, channel 17 is the first to meet the road within 10 m: 2 / sin(11.94°) is 9.67.
    assert first.channels == 32
    assert [first.get_point_count(channel) for channel in range(32)] == [0] * 17 + [columns] * 15
    assert (first.horizontal_angle, second.horizontal_angle) == pytest.approx((math.pi, 0), abs=1e-6)

    elevations = np.radians(10 - 40 / 31 * np.arange(17, 32))[:, None]
    for measurement, start in ((first, -math.pi), (second, 0)):
        azimuths = start + math.pi / columns * np.arange(columns)
        out = -2 / np.tan(elevations)
        expected = np.broadcast_arrays(out * np.cos(azimuths), out * np.sin(azimuths), -2)
        assert points_of(measurement) == pytest.approx(np.dstack(expected).reshape(-1, 3), abs=1e-4)
    intensities = np.frombuffer(first.raw_data, np.float32)[3::4]
    assert intensities == pytest.approx(np.exp(-0.004 * 2 / np.sin(-elevations)).repeat(columns))


def test_the_horizontal_field_of_view_is_swept_at_the_rotation_frequency(world):
    attributes = RING | LOSSLESS | {"horizontal_fov": 90, "rotation_frequency": 30, "points_per_second": 120}
    first, second = measure(world, LIDAR, at(), 2, **attributes)
    assert azimuths_of(first) == pytest.approx([-45, -22.5, 0, 22.5, -45, -22.5], abs=1e-3)
    assert azimuths_of(second)[0] == pytest.approx(0, abs=1e-3)


def test_a_sensor_tick_skips_ticks_and_does_not_make_up_for_them(world):
    first, second = measure(world, LIDAR, at(), 2, **RING | LOSSLESS | {"rotation_frequency": 10, "sensor_tick": 0.1})
    assert (second.frame - first.frame, len(second)) == (2, 3600)
    assert np.ptp(azimuths_of(second)) == pytest.approx(180, abs=0.1)


def test_too_few_points_for_a_column_give_an_empty_measurement(world):
    (measurement,) = measure(world, LIDAR, at(), points_per_second=100)
    assert (len(measurement), measurement.channels) == (0, 32)


def test_rays_are_dropped_at_random_and_by_the_seed(world):
    first, second = measure(world, LIDAR, at(), 2, **RING)
    (again,) = measure(world, LIDAR, at(), **RING)
    (other,) = measure(world, LIDAR, at(), **RING, noise_seed=1)
    assert len(first) / 3600 == pytest.approx(0.55, abs=0.03)
    assert bytes(first.raw_data) == bytes(again.raw_data)
    assert len({bytes(each.raw_data) for each in (first, second, other)}) == 3


@pytest.mark.parametrize(("intensity", "kept"), [(0.81, 1), (0.4, 0.8), (0.01, 0.605)])
def test_faint_returns_are_dropped_more_often(world, intensity, kept):
    attributes = RING | {"dropoff_general_rate": 0, "atmosphere_attenuation_rate": -math.log(intensity) / 4}
    (measurement,) = measure(world, LIDAR, at(), **attributes)
    assert measurement[0].intensity == pytest.approx(intensity, rel=1e-4)
    assert len(measurement) / 3600 == pytest.approx(kept, abs=0.03 if kept < 1 else 0)


def test_noise_moves_a_point_along_its_ray(world):
    (measurement,) = measure(world, LIDAR, at(), **RING | LOSSLESS, noise_stddev=0.1)
    points = points_of(measurement)
    distances = np.linalg.norm(points, axis=1)
    assert (distances.mean(), distances.std()) == pytest.approx((4, 0.1), abs=0.005)
    assert points[:, 2] / distances == pytest.approx(-0.5, abs=1e-5)
    assert len({each.intensity for each in measurement}) == 1


def test_the_semantic_lidar_names_what_it_hits_in_its_own_frame(world):
    car = stand(world, LINCOLN, 110)
    bus = stand(world, "vehicle.mitsubishi.fusorosa", 80)
    walker = stand(world, "walker.pedestrian.0001", 100, -5, z=0.93)
    level = {"channels": 2, "upper_fov": 0, "range": 50, "rotation_frequency": 20, "points_per_second": 20 * 8}
    (measurement,) = measure(world, SEMANTIC_LIDAR, at(z=0.7, yaw=90), **level)  # it faces +y, with +x on its left
    found = [(each.object_tag, each.object_idx) for each in measurement]
    on_road = [(Label.Roads, 0)] * 4
    assert found == [(Label.Pedestrians, walker.id), (Label.Car, car.id), (Label.Bus, bus.id), *on_road]
    expected = [(-5 + 0.19, 0, 0), (0, HALF_LENGTH - 10, 0), (0, 20 - 5.136, 0)]
    assert points_of(measurement)[:3] == pytest.approx(np.array(expected), abs=1e-3)
    assert [each.cos_inc_angle for each in measurement] == pytest.approx([1] * 3 + [0.5] * 4, abs=1e-5)
    assert len(measurement.raw_data) == 24 * 7
    assert bus.semantic_tags == [Label.Bus]
    assert not world.get_blueprint_library().find(SEMANTIC_LIDAR).has_attribute("dropoff_general_rate")


def test_a_lidar_hits_its_own_car_and_never_the_paint_and_needs_no_rendering(world):
    world.apply_settings(carla.WorldSettings(True, no_rendering_mode=True, fixed_delta_seconds=TICK))
    car = stand(world, LINCOLN, 100, 1.75)
    (measurement,) = measure(world, SEMANTIC_LIDAR, at(0, 0, 1.8), parent=car, rotation_frequency=20, range=30)
    assert {(each.object_tag, each.object_idx) for each in measurement} == {(Label.Roads, 0), (Label.Car, car.id)}
    on_road = points_of(measurement)[[each.object_idx == 0 for each in measurement]]
    assert on_road[:, 2] == pytest.approx(-1.8, abs=1e-4)
    assert (on_road[:, 1].min(), on_road[:, 1].max()) == pytest.approx((-11.25, 7.75), abs=0.1)


CAMERA = {"image_size_x": 200, "image_size_y": 100}  # with 90°, its focal length is 100 pixels


def test_depth_is_along_the_axis_in_24_bits_with_red_lowest(world):
    stand(world, LINCOLN, 110 + HALF_LENGTH)
    (image,) = measure(world, "sensor.camera.depth", at(z=0.5), **CAMERA)
    blue, green, red, alpha = pixels_of(image).transpose(2, 0, 1).astype(float)
    metres = (red + 256 * green + 65536 * blue) / (2**24 - 1) * 1000
    assert metres[46:53, 91:109] == pytest.approx(10, abs=1e-3)
    for row in (60, 99):  # the road, as deep over the paint as beside it
        assert metres[row] == pytest.approx(0.5 * 100 / (row + 0.5 - 50), abs=1e-3)
    assert (metres[:30] == 1000).all()
    assert (alpha == 255).all()
    image.convert(carla.ColorConverter.LogarithmicDepth)
    assert pixels_of(image)[50, 100, 0] == pytest.approx(255 * (1 + math.log(0.01) / 5.70378), abs=1)


def test_the_tag_is_in_the_red_channel(world):
    stand(world, LINCOLN, 110 + HALF_LENGTH)
    stand(world, "vehicle.bh.crossbike", 105, 3, yaw=90)
    stand(world, "static.prop.container", 110, -4)
    (image,) = measure(world, "sensor.camera.semantic_segmentation", at(z=1), **CAMERA)
    pixels = pixels_of(image)
    tags = pixels[:, :, 2]
    assert (pixels[:, :, [0, 1, 3]] == (0, 0, 255)).all()
    assert np.flatnonzero(tags[55] == int(Label.Car)).tolist() == list(range(91, 109))  # 0.918 m to each side at 10 m
    assert (tags[0, 0], tags[99, 100], tags[50, 60]) == (Label.Sky, Label.Roads, Label.Dynamic)
    assert (tags[99, 107], tags[45, 160], tags[66, 169]) == (Label.RoadLines, Label.Rider, Label.Bicycle)
    image.convert(carla.ColorConverter.CityScapesPalette)
    assert pixels_of(image)[55, 100, :3].tolist() == [142, 0, 0]


@pytest.mark.parametrize("attribute", [{"channels": 0}, {"lower_fov": 20}, {"horizontal_fov": 0}, {"range": "nan"}])
def test_a_bad_attribute_is_named(world, attribute):
    with pytest.raises(RuntimeError, match=f"the attribute {next(iter(attribute))}"):
        spawn(world, LIDAR, at(), **attribute)


@pytest.mark.parametrize("ticks", [2, 3])
def test_an_environment_gets_a_whole_turn_and_the_images_of_its_own_tick(server, ticks):
    senses = ["depth", "lidar", "semantic"]
    lidar = {"dropoff": 0, "channels": 16, "points": 4000}
    with gym.make("CarlaRL/Follow-v1", server=server.address, obs=senses, lidar=lidar, ticks=ticks) as env:
        core = env.unwrapped.core
        expert = Expert(env)
        observation, _ = env.reset(seed=0)
        for _ in range(8):
            earlier = observation
            observation = env.step(expert() + np.array([0, 0.1], np.float32))[0]
            assert sorted(core.state.scene.readings) == senses
            core.state.scene.readings = {}
            simulated = core.observe()
            for name in senses:
                errors, stale_errors = ((each[name] != simulated[name]).sum() for each in (observation, earlier))
                assert errors <= 4 < stale_errors, name
