"""Ordinary CARLA scripts, which know nothing of carla_rl. `python carla_scripts.py PORT GRID_FILE NAME` runs one.

Each is given a client whose server has just loaded the town Ring.
"""

import math
import queue
import sys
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
    actors = {
        "camera": spawn(
            world, "sensor.camera.rgb", transform_at(-6, 0, 3, pitch=-20), car, image_size_x=64, image_size_y=48
        ),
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
    assert (imu.accelerometer - Vector(0, 0, 9.81)).length() < 0.01
    assert abs(imu.compass - math.pi / 2) < 1e-3
    assert queues["lanes"].empty()

    car.apply_control(carla.VehicleControl(throttle=0.8, steer=0.1))
    frame = run_for(world, 1.8)
    imu = data_of_frame(queues["imu"], frame)
    gnss = data_of_frame(queues["gnss"], frame)
    assert abs(math.degrees(imu.gyroscope.z) - car.get_angular_velocity().z) < 0.01
    assert min(imu.accelerometer.x, imu.accelerometer.y) > 1
    tolerance = 1e-9 if "0.9.16" in client.get_client_version() else 2e-4  # the server projects as its own client does
    expected = world.get_map().transform_to_geolocation(actors["gnss"].get_location())
    assert abs(gnss.latitude - expected.latitude) + abs(gnss.longitude - expected.longitude) < tolerance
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


if __name__ == "__main__":
    connection = carla.Client("127.0.0.1", int(sys.argv[1]), 1)
    connection.set_timeout(60)
    connection.load_world("Ring")
    globals()[sys.argv[3]](connection)
