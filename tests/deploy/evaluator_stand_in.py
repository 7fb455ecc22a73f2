"""Calls a Leaderboard agent in the order in which the evaluators do, on a lite server, and prints the outcome as JSON.

Arguments: the agent's file, its config, and the server's port. It imports nothing of carla_rl.
"""

import enum
import importlib
import json
import queue
import sys
import types
from pathlib import Path

import carla

ROUTES = 2
ROUTE_LENGTH = 40
MAX_TICKS = 400
LIDAR = {"range": 85, "rotation_frequency": 10, "channels": 64, "points_per_second": 600000}


class AutonomousAgent:
    def __init__(self, host, port, debug):
        self.track = Track.SENSORS

    def set_global_plan(self, gps, world):
        self._global_plan_world_coord = [world[0], world[-1]]


class Provider:
    get_world = staticmethod(lambda: world)
    get_map = staticmethod(lambda: world.get_map())
    get_hero_actor = staticmethod(lambda: ego)


def offer(name, **members):
    sys.modules[name] = types.SimpleNamespace(**members)


def attach(spec):
    blueprint = world.get_blueprint_library().find(spec["type"])
    is_lidar = spec["type"] == "sensor.lidar.ray_cast"
    for name, value in (LIDAR if is_lidar else {"image_size_x": spec["width"], "image_size_y": spec["height"]}).items():
        blueprint.set_attribute(name, str(value))
    location = carla.Location(spec["x"], spec["y"], spec["z"])
    rotation = carla.Rotation(spec["pitch"], spec["yaw"], spec["roll"])
    camera = world.spawn_actor(blueprint, carla.Transform(location, rotation), attach_to=ego)
    camera.listen(lambda image: images.put((image.frame, memoryview(bytes(image.raw_data)))))
    while images.empty():
        world.tick()
    return camera


def data_of(frame):
    data = images.get(timeout=60)
    while data[0] < frame:
        data = images.get(timeout=60)
    return data


Track = enum.Enum("Track", "SENSORS MAP")
offer("leaderboard.autoagents.autonomous_agent", AutonomousAgent=AutonomousAgent, Track=Track)
offer("srunner.scenariomanager.carla_data_provider", CarlaDataProvider=Provider)
path, config, port = sys.argv[1:]
sys.path.insert(0, str(Path(path).parent))
module = importlib.import_module(Path(path).stem)
client = carla.Client("127.0.0.1", int(port))
client.set_timeout(60)
client.get_world().apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))

outcomes = []
for number in range(ROUTES):
    world = client.reload_world(reset_settings=False)
    lanes = [start for start, _ in world.get_map().get_topology() if not start.is_junction]
    start = max(lanes, key=lambda lane: len(lane.next_until_lane_end(5.0)))
    route = [(start.next(metres)[0].transform, 4) for metres in range(3, 3 + ROUTE_LENGTH)]
    route[0][0].location.z += 0.5
    ego = world.spawn_actor(world.get_blueprint_library().find("vehicle.lincoln.mkz_2020"), route[0][0])
    world.tick()

    agent = getattr(module, module.get_entry_point())("127.0.0.1", int(port), 0)
    agent.set_global_plan([], route)
    config += f"+route_{number}"  # as Bench2Drive does
    agent.setup(config)
    (spec,) = agent.sensors()
    images = queue.Queue()
    camera = None if spec["type"] == "sensor.other.gnss" else attach(spec)
    goal = route[-1][0]
    has_passed = False
    for _ in range(10 if camera else MAX_TICKS):
        frame = world.tick()
        ego.apply_control(agent.run_step({spec["id"]: data_of(frame)} if camera else {}, 0.0))
        has_passed |= (ego.get_location() - goal.location).dot(goal.get_forward_vector()) > 0
    if camera:
        camera.stop()
    agent.destroy()
    outcomes.append({"track": agent.track.name, "sensor": spec, "passed": has_passed, "pid": agent._pilot._process.pid})

is_clean = "carla_rl" not in sys.modules and str(Path(path).parent) not in sys.path
print(json.dumps({"routes": outcomes, "is_clean": is_clean}))
