"""Routes and scripted drivers for the tests of Drive and of the Leaderboard's criteria."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np

from carla_rl.env.actions import to_actions
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import as_xml
from carla_rl.scenarios.generator import generate
from carla_rl.sim import vehicle


@functools.cache
def program(scenario_type, town="City", number=0, count=1):
    return generate(catalog.load(town), number, (scenario_type,), count)


def bare(scenario_type, **options):
    """A route on which that type has a place, without the scenario."""
    return dataclasses.replace(program(scenario_type, **options).spec, scenarios=())


def write(folder, *specs):
    path = folder / "routes.xml"
    path.write_text(as_xml([dataclasses.replace(spec, id=str(number)) for number, spec in enumerate(specs)]))
    return path


def started(folder, spec, endings=None, **drive):
    """An environment at the start of that route, on an empty road unless `background` says otherwise."""
    drive = {"background": False, "parked": 0, **drive}
    env = gym.make(
        "CarlaRL/Drive-v1", obs="vector", routes_file=write(folder, spec), drive=drive, endings=endings or {}
    )
    env.reset(seed=0, options={"route": 0})
    return env


def action(env, speed=None, offset=0.0):
    """Holds that speed, or the route's, that many metres to the right of the route. It heeds nothing else."""
    state = env.core.state
    frenet = state.frenet
    own = state.velocity[:, 0].copy()
    target = state.route_speed if speed is None else np.full_like(own, speed)
    ahead = np.stack([own * vehicle.STEERING_PREVIEW, 0 * own], 1) - vehicle.REAR_AXLE
    preview, axle = state.route_set.points["curvature"][state.route_set.ahead(frenet, ahead)].T
    steer = vehicle.steer_to_follow(preview, axle, np.clip(frenet["lateral"] - offset, -1, 1), frenet["heading"], own)
    acceleration = np.minimum((target - own) / vehicle.SPEED_RESPONSE, 3.0)
    pedal = vehicle.pedal_to_follow(acceleration, own, target, state.scene.ego["slope"])
    return to_actions(pedal, steer, own, raw=False)[0]


def run(env, driver, until=lambda state: False):
    """Steps to the end of the episode, or until that holds. Returns the last info, with the `return`."""
    total = 0.0
    info = {}
    while "ending" not in info and not until(env.core.state):
        _, reward, terminated, _, info = env.step(driver())
        total += reward
        info |= {"return": total, "terminated": terminated}
    return info
