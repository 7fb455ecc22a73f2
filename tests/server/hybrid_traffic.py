"""The Traffic Manager as the Leaderboard sets it up. Run it in a loopback-only network namespace, on the town Grid."""

import signal
import sys
import time

import carla

port = int(sys.argv[1])
client = carla.Client("127.0.0.1", port)
client.set_timeout(120)
world = client.get_world()
world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
manager = client.get_trafficmanager(port + 9)
manager.set_synchronous_mode(True)
manager.set_hybrid_physics_mode(True)
manager.set_random_device_seed(0)
town = world.get_map()
lights = world.get_actors().filter("traffic.traffic_light")
world.freeze_all_traffic_lights(True)
for light in lights:
    light.set_state(carla.TrafficLightState.Red)
stop = town.get_waypoint(lights[0].get_transform().transform(lights[0].trigger_volume.location))

blueprint = world.get_blueprint_library().find("vehicle.lincoln.mkz_2020")
start = stop.previous(45)[0].transform
start.location.z += 0.3
car = world.spawn_actor(blueprint, start)
car.set_autopilot(True, port + 9)
blueprint.set_attribute("role_name", "hero")
hero = world.spawn_actor(blueprint, carla.Transform(start.location + carla.Location(z=300)))
hero.set_simulate_physics(False)


def drive(seconds):
    """Returns how far the car went, and the highest speed that it reported."""
    origin = car.get_location()
    speeds = []
    for _ in range(round(seconds * 20)):
        signal.alarm(60)  # ends this process if the manager's thread has missed the tick, and so never answers
        world.tick()
        time.sleep(0.002)  # it mostly misses one that follows at once
        location = car.get_location()
        assert town.get_waypoint(location).transform.location.distance_2d(location) < 0.9
        speeds.append(car.get_velocity().length())
    return origin.distance(car.get_location()), max(speeds)


drive(0.55)
distance, speed = drive(1.5)
assert distance > 5
assert speed == 0, "far from the hero, it is teleported"
hero.set_location(stop.transform.location + carla.Location(z=10))
distance, speed = drive(12)
assert speed > 3, "near the hero, it has physics"
assert car.is_at_traffic_light()
assert car.get_velocity().length() < 0.01
lights[0].set_state(carla.TrafficLightState.Green)
distance, _ = drive(4)
assert distance > 8
manager.shut_down()
