"""A world that a test owns, as a user's script does, and untrained policies to drive in it."""

import math

import carla
import torch

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.policy.policy import encode_policy, make_inference_network
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.env.config.files import read_task
from carla_rl.runs.env_spec import env_spec_from
from carla_rl.settings import merge

LINCOLN = "vehicle.lincoln.mkz_2020"


def take_over(server, tick=0.05):
    world = server.client().get_world()
    world.wait_for_tick()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=tick))
    world.tick()
    return world


def longest_lane(world):
    """The first waypoint of the longest lane outside junctions."""
    lanes = [(a, b) for a, b in world.get_map().get_topology() if not a.is_junction]
    return max(lanes, key=lambda ends: round(ends[0].transform.location.distance(ends[1].transform.location)))[0]


def ahead(waypoint, metres):
    return waypoint.next(metres)[0]


def spawn(world, blueprint, waypoint, height=0.3):
    transform = carla.Transform(waypoint.transform.location + carla.Location(z=height), waypoint.transform.rotation)
    return world.spawn_actor(world.get_blueprint_library().find(blueprint), transform)


def drive(world, vehicle, agent, seconds, each_tick=lambda: None):
    """Until the agent is done, or for that long."""
    for _ in range(math.ceil(seconds / world.get_settings().fixed_delta_seconds)):
        if agent.done():
            return
        vehicle.apply_control(agent.run_step())
        world.tick()
        each_tick()


def untrained_policy(folder, task, **changes):
    env_spec = env_spec_from({"task": merge(read_task(task), changes)})
    spec = PolicySpec.of("dsac", env_spec.space_spec(), AgentConfig())
    path = folder / "untrained.safetensors"
    torch.manual_seed(0)
    path.write_bytes(encode_policy(make_inference_network(spec), spec, {**env_spec.notes(), "steps": 0}))
    return path
