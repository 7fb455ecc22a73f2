"""Ordinary CARLA scripts, which know nothing of carla_rl. `python carla_scripts.py PORT GRID_FILE NAME` runs one.

Each is given a client whose server has just loaded the town Ring.
"""

import math
import queue
import sys
import threading
import time
import weakref

import carla

command = carla.command
Vector = carla.Vector3D


def transform_at(x, y=1.75, z=0.3, **rotation):
    return carla.Transform(carla.Location(x, y, z), carla.Rotation(**rotation))


def synchronous_world(client):
    world = client.get_world()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
    return world


def spawn(world, name, transform, parent=None, **attributes):
    blueprint = world.get_blueprint_library().find(name)
    for key, value in attributes.items():
        blueprint.set_attribute(key, str(value))
    return world.spawn_actor(blueprint, transform, attach_to=parent)


def run_for(world, seconds):
    """Returns the last frame."""
    frames = [world.tick() for _ in range(round(seconds * 20))]
    return frames[-1]


def data_of_frame(sensor_queue, frame):
    data = sensor_queue.get(timeout=60)
    while data.frame < frame:
        data = sensor_queue.get(timeout=60)
    assert data.frame == frame
    return data


def asynchronous_mode(client):
    world = client.get_world()
    ticks = []
    library = world.get_blueprint_library()
    point = world.get_map().get_spawn_points()[0]
    blueprint = library.filter("model3")[0]
    blueprint.set_attribute("color", blueprint.get_attribute("color").recommended_values[1])
    car = world.spawn_actor(blueprint, point)
    assert world.try_spawn_actor(blueprint, point) is None
    callback = world.on_tick(ticks.append)
    car.enable_constant_velocity(Vector(20, 0, 0))
    world.get_spectator().set_transform(transform_at(1, 2, 50, pitch=-90))
    world.debug.draw_string(point.location, "here")
    world.debug.draw_box(car.bounding_box, point.rotation)
    while world.wait_for_tick().find(car.id) is None or car.get_location().distance(point.location) < 5:
        pass
    world.remove_on_tick(callback)
    assert ticks
    assert world.get_spectator().get_transform().location.z == 50
    assert world.get_map().get_waypoint(car.get_location(), project_to_road=False) is not None
    assert car.destroy()


def several_clients(client):
    world = synchronous_world(client)
    car = spawn(world, "vehicle.audi.tt", transform_at(50), role_name="hero")
    frame = run_for(world, 2.5)
    other = carla.Client("127.0.0.1", int(sys.argv[1]), 1)
    other.set_timeout(60)
    other_world = other.get_world()
    while other_world.get_snapshot().frame < frame:
        time.sleep(0.01)
    (hero,) = (actor for actor in other_world.get_actors() if actor.attributes.get("role_name") == "hero")
    assert not other.apply_batch_sync([command.ApplyVehicleControl(hero, carla.VehicleControl(throttle=1))])[0].error
    run_for(world, 1)
    assert car.get_velocity().x > 4


def sensors(client):
    world = synchronous_world(client)
    car = spawn(world, "vehicle.lincoln.mkz_2020", transform_at(50))
    one_pixel = {"image_size_x": 1, "image_size_y": 1}
    actors = {
        "camera": spawn(
            world, "sensor.camera.rgb", transform_at(-6, 0, 3, pitch=-20), car, image_size_x=64, image_size_y=48
        ),
        "depth": spawn(world, "sensor.camera.depth", transform_at(9, 0, 2, pitch=-90), car, **one_pixel),
        "tags": spawn(world, "sensor.camera.semantic_segmentation", transform_at(0, 0, 9, pitch=-90), car, **one_pixel),
        "hits": spawn(world, "sensor.lidar.ray_cast_semantic", transform_at(0, 0, 1.6), car, channels=2),
        "gnss": spawn(world, "sensor.other.gnss", transform_at(1, 0, 2), car),
        "imu": spawn(world, "sensor.other.imu", transform_at(0, 0, 0), car),
        "slow": spawn(world, "sensor.other.gnss", transform_at(0, 0, 0), car, sensor_tick=0.5, noise_alt_bias=100),
        "lanes": spawn(world, "sensor.other.lane_invasion", transform_at(0, 0, 0), car),
    }
    queues = {name: queue.Queue() for name in actors}
    for name, sensor in actors.items():
        sensor.listen(queues[name].put)
    time.sleep(0.3)
    frame = run_for(world, 2.5)
    image = data_of_frame(queues["camera"], frame)
    imu = data_of_frame(queues["imu"], frame)
    assert (image.width, image.height, image.fov, len(image.raw_data)) == (64, 48, 90, 64 * 48 * 4)
    assert image.transform.location.distance(carla.Location(44, 1.75, 3)) < 0.01
    assert image[0].b > image[0].r
    depth = data_of_frame(queues["depth"], frame)[0]
    assert abs((depth.r + 256 * depth.g + 65536 * depth.b) / (2**24 - 1) * 1000 - 2) < 1e-3
    assert data_of_frame(queues["tags"], frame)[0].r == carla.CityObjectLabel.Car
    assert data_of_frame(queues["hits"], frame)[0].object_idx == car.id
    assert (imu.accelerometer - Vector(0, 0, 9.81)).length() < 0.01
    assert abs(imu.compass - math.pi / 2) < 1e-3
    assert queues["lanes"].empty()

    car.apply_control(carla.VehicleControl(throttle=0.8, steer=0.1))
    frame = run_for(world, 1.8)
    imu = data_of_frame(queues["imu"], frame)
    gnss = data_of_frame(queues["gnss"], frame)
    assert abs(math.degrees(imu.gyroscope.z) - car.get_angular_velocity().z) < 0.01
    assert min(imu.accelerometer.x, imu.accelerometer.y) > 1
    expected = world.get_map().transform_to_geolocation(actors["gnss"].get_location())
    assert abs(gnss.latitude - expected.latitude) + abs(gnss.longitude - expected.longitude) < 1e-9
    first = queues["slow"].get(timeout=60)
    second = queues["slow"].get(timeout=60)
    assert (second.frame - first.frame, round(second.altitude)) == (10, 100)
    assert queues["lanes"].get(timeout=60).crossed_lane_markings
    for sensor in actors.values():
        sensor.stop()
    references = [weakref.ref(each) for each in queues.values()]
    del queues
    # Wait for the client's thread to drop the callbacks: it aborts a Python that exits meanwhile.
    while any(reference() for reference in references):
        time.sleep(0.01)


def batch_commands(client):
    world = synchronous_world(client)
    library = world.get_blueprint_library()
    spawns = [command.SpawnActor(library.find("vehicle.toyota.prius"), transform_at(20 * i)) for i in range(1, 8)]
    spawns[-1].then(command.SetEnableGravity(command.FutureActor, False))
    spawns.append(command.SpawnActor(library.filter("walker.pedestrian.*")[3], transform_at(10, 5, 1.2)))
    ids = [response.actor_id for response in client.apply_batch_sync(spawns, True)]
    run_for(world, 2.5)
    steady, pushed, forced, heavy, light, frozen, floating, walker = map(world.get_actor, ids)
    physics = heavy.get_physics_control()
    physics.mass *= 2
    responses = client.apply_batch_sync(
        [
            command.ApplyVehicleAckermannControl(steady, carla.VehicleAckermannControl(speed=2.0)),
            command.ApplyImpulse(pushed, Vector(3 * 1696, 0, 0)),
            command.ApplyForce(forced, Vector(60 * 1696, 0, 0)),
            command.ApplyVehiclePhysicsControl(heavy, physics),
            *(command.ApplyVehicleControl(car, carla.VehicleControl(throttle=1)) for car in (heavy, light, frozen)),
            command.SetSimulatePhysics(frozen, False),
            command.SetVehicleLightState(light.id, carla.VehicleLightState.Brake),
            command.ApplyAngularImpulse(floating, Vector(0, 0, 3e8)),
            command.ApplyTorque(floating, Vector(0, 0, 3e8)),
            command.ApplyWalkerState(walker, transform_at(12, 5, 1, yaw=180), 2.0),
        ],
        True,
    )
    errors = [response.error for response in responses]
    assert not any(errors), errors
    assert all(2.7 < car.get_velocity().x < 3 for car in (pushed, forced))
    run_for(world, 1.5)
    assert abs(steady.get_velocity().x - 2) < 0.1
    assert frozen.get_velocity().x == 0 < heavy.get_velocity().x < 0.6 * light.get_velocity().x
    assert heavy.get_physics_control().mass == 2 * 1696
    assert light.get_light_state() == carla.VehicleLightState.Brake
    assert floating.get_location().z > 0.29
    assert floating.get_angular_velocity().z > 5
    assert abs(walker.get_location().x - 8.9) < 0.1
    light.show_debug_telemetry(True)
    light.set_light_state(carla.VehicleLightState.Fog)
    assert light.get_light_state() == carla.VehicleLightState.Fog
    responses = client.apply_batch_sync([command.DestroyActor(actor) for actor in [*ids, ids[0]]], True)
    assert [bool(response.error) for response in responses] == [False] * 8 + [True]


def towns_and_lights(client):
    with open(sys.argv[2]) as file:  # noqa: PTH123
        client.generate_opendrive_world(file.read())
    world = synchronous_world(client)
    world.reset_all_traffic_lights()
    world.tick()
    assert world.get_map().name.endswith("OpenDriveMap")
    states = carla.TrafficLightState
    light = next(each for each in world.get_actors().filter("traffic.traffic_light") if each.state == states.Green)
    line = light.get_transform()
    group = light.get_group_traffic_lights()
    place = line.transform(light.trigger_volume.location)
    car = spawn(world, "vehicle.nissan.micra", carla.Transform(place, line.rotation))
    light.set_green_time(1)
    light.set_yellow_time(0.5)
    light.set_red_time(0.5)
    seen = []
    for _ in range(5):
        run_for(world, 0.4)
        seen.append(car.get_traffic_light_state())
    assert seen == [states.Green, states.Green, states.Yellow, states.Red, states.Red]
    assert (car.get_traffic_light().id, light.get_green_time()) == (light.id, 1)
    assert any(each.state == states.Green for each in group)
    light.freeze(True)
    light.set_state(states.Off)
    run_for(world, 12)
    assert (light.state, light.is_frozen()) == (states.Off, True)
    assert client.load_world("Ring").get_map().name.endswith("Ring")
    assert len(client.get_world().get_actors().filter("vehicle.*")) == 0


def leaderboard_route(client):
    """The calls with which the Leaderboard's evaluator and ScenarioRunner set up a route."""
    world = synchronous_world(client)
    settings = world.get_settings()
    settings.tile_stream_distance = settings.actor_active_distance = 650
    world.apply_settings(settings)
    world = client.load_world("Ring", reset_settings=False)
    assert world.get_settings().synchronous_mode
    street_lights = world.get_lightmanager()
    street_lights.set_day_night_cycle(False)
    street_lights.turn_on(street_lights.get_all_lights())
    ego = spawn(world, "vehicle.lincoln.mkz_2020", transform_at(20, z=0.7, pitch=360), role_name="hero")
    spawn(world, "static.trigger.friction", transform_at(-1e4), friction=1, extent_x=1e6)
    world.tick()  # it would raise for an unknown call that was not awaited
    assert world.get_actors().filter("static.trigger.friction")[0].destroy()

    ground = world.ground_projection(carla.Location(40, 1.75, 1), 2)
    assert (ground.location, ground.label) == (carla.Location(40, 1.75, 0), carla.CityObjectLabel.Roads)
    assert world.ground_projection(carla.Location(40, 30, 1), 2).label == carla.CityObjectLabel.Terrain
    assert world.ground_projection(carla.Location(40, 1.75, 3), 2) is None

    vehicles = world.get_blueprint_library().filter("vehicle.*")

    def value_of(blueprint, name):
        attribute = blueprint.get_attribute(name)
        types = carla.ActorAttributeType
        return {types.Bool: attribute.as_bool, types.Int: attribute.as_int}.get(attribute.type, attribute.as_str)()

    def count(**wanted):
        return sum(all(value_of(each, key) == value for key, value in wanted.items()) for each in vehicles)

    assert count(base_type="car", has_lights=True, special_type="") == 5
    assert count(base_type="car", has_dynamic_doors=True) == count(base_type="car", generation=2) == 7
    assert (count(special_type="emergency"), count(base_type="bicycle"), count()) == (4, 3, 41)
    for name in ("volkswagen.t2", "carlamotors.carlacola", "kawasaki.ninja"):  # stand-ins for a missing model
        assert vehicles.find("vehicle." + name)

    # A second thread builds scenarios while the first ticks. Their actors wait underground.
    built = []

    def build():
        assert client.apply_batch_sync([]) == []
        mesh = world.get_blueprint_library().filter("static.prop.mesh")[0]
        mesh.set_attribute("mesh_path", "/Game/Carla/Static/Car/4Wheeled/ParkedVehicles/Lincoln/SM_LincolnParked")
        mesh.set_attribute("scale", "0.9")
        (response,) = client.apply_batch_sync([command.SpawnActor(mesh, transform_at(60, 5, 0))])
        walker = spawn(world, "walker.pedestrian.0001", transform_at(30, z=-50), is_invincible="false")
        world.wait_for_tick()
        walker.set_simulate_physics(False)
        walker.set_location(carla.Location(30, 1.75, -100))
        built.extend([world.get_actor(response.actor_id), walker])

    thread = threading.Thread(target=build)
    thread.start()
    while thread.is_alive():
        world.tick()
    parked, walker = built
    run_for(world, 1)
    assert abs(parked.bounding_box.extent.x - 0.9 * ego.bounding_box.extent.x) < 1e-3
    assert (walker.get_location().z, ego.get_location().z, ego.get_speed_limit()) == (-100, 0, 30)

    walker.set_transform(transform_at(30, z=1.2))
    walker.set_simulate_physics(True)
    run_for(world, 0.5)
    assert abs(walker.get_location().z - walker.bounding_box.extent.z) < 1e-3


def gym_carla_episodes(client):
    """The calls of cjy1992/gym-carla for its ego and its sensors, in its order. It asks for a range of 5 km."""
    world = client.get_world()
    world.set_weather(carla.WeatherParameters.ClearNoon)
    settings = world.get_settings()
    settings.fixed_delta_seconds = 0.1
    for _ in range(2):
        for pattern in ("sensor.other.collision", "sensor.lidar.ray_cast", "sensor.camera.rgb", "vehicle.*"):
            for actor in world.get_actors().filter(pattern):
                assert not actor.is_alive or actor.destroy()
        settings.synchronous_mode = False
        world.apply_settings(settings)
        spawn(world, "vehicle.lincoln.mkz_2020", transform_at(60, 5.25))
        ego = spawn(world, "vehicle.lincoln.mkz_2020", transform_at(50), color="49,8,8")
        sensors = [
            spawn(world, "sensor.other.collision", carla.Transform(), ego),
            spawn(world, "sensor.lidar.ray_cast", transform_at(0, 0, 2.1), ego, channels=32, range=5000),
            spawn(world, "sensor.camera.rgb", transform_at(0.8, 0, 1.7), ego, image_size_x=16, sensor_tick=0.02),
        ]
        queues = [queue.Queue() for _ in sensors]
        for sensor, received in zip(sensors, queues, strict=True):
            sensor.listen(received.put)
        settings.synchronous_mode = True
        world.apply_settings(settings)
        time.sleep(0.3)

        for _ in range(5):
            ego.apply_control(carla.VehicleControl(throttle=0.67))
            frame = world.tick()
        points = [detection.point for detection in data_of_frame(queues[1], frame)]
        assert data_of_frame(queues[2], frame).width == 16
        on_ground = [point for point in points if abs(point.z + 2.1) < 0.01]
        assert {(point.x > 0, point.y > 0) for point in on_ground} == {(a, b) for a in (0, 1) for b in (0, 1)}
        on_other_car = [point for point in points if point.z > -1.85 and point.x > 3]
        assert len(on_other_car) > 10
        assert all(7.5 < point.x < 12.5 and 2.5 < point.y < 4.5 for point in on_other_car)
        for sensor in sensors:
            sensor.stop()
    time.sleep(0.1)


if __name__ == "__main__":
    connection = carla.Client("127.0.0.1", int(sys.argv[1]), 1)
    connection.set_timeout(60)
    connection.load_world("Ring")
    globals()[sys.argv[3]](connection)
