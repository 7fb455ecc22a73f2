"""Version 1's traffic: the ego must give way, and the other road users keep around its route."""

import gymnasium as gym
import numpy as np
import pytest

from carla_rl import Expert
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.sim.scene import BodyKind

WORLDS = 40


def endings(task, driver, mode="test", **options):
    env = gym.make_vec(f"CarlaRL/{task}-v1", WORLDS, obs="vector", mode=mode, **options)
    env.reset(seed=0)
    core = env.core
    drive = driver(env)
    reasons = np.full(WORLDS, "", object)
    while (running := reasons == "").any():
        core.step(np.where(running[:, None], drive(), (-1.0, 0.0)))
        ended = running & (core.state.ending > 0)
        reasons[ended] = core.kind.failure_reasons(core.state)[ended]
    return reasons.tolist()


@pytest.mark.parametrize("task", ["Junction", "Roundabout"])
def test_forcing_a_way_in_ends_the_episode_before_any_collision(task):
    strict = endings(task, TrafficBlindExpert)
    lenient = endings(task, TrafficBlindExpert, endings={"min_gap": None})
    assert "right_of_way" not in lenient
    forgiven = [(a, b) for a, b in zip(strict, lenient, strict=True) if a != b]
    assert {a for a, _ in forgiven} == {"right_of_way"}
    assert None in {b for _, b in forgiven}  # the others braked, and it would have counted as a success


@pytest.mark.parametrize("task", ["Junction", "Roundabout"])
def test_the_expert_gives_way_from_any_training_start(task):
    assert set(endings(task, Expert, mode="train")) == {None}


def distances_from_route(env):
    """Of every other car, in each world."""
    state = env.core.state
    distances = []
    for frenet, bodies in zip(state.frenet, state.scene.bodies, strict=True):
        route = state.route_set.points[frenet["first"] : frenet["end"]]
        cars = bodies[1:][bodies["kind"][1:] == BodyKind.VEHICLE]
        distances += np.hypot(cars["x"][:, None] - route["x"], cars["y"][:, None] - route["y"]).min(1).tolist()
    return np.array(distances)


@pytest.mark.parametrize(("placement", "keeps_near"), [("route", True), ("town", False)])
def test_traffic_keeps_around_the_route(placement, keeps_near):
    env = gym.make_vec("CarlaRL/Town-v1", 4, obs="vector", mode="test", traffic={"placement": placement, "reach": 40})
    env.reset(seed=0)
    expert = Expert(env)
    for _ in range(300):
        env.step(expert())
    distances = distances_from_route(env)
    assert len(distances) > 40
    assert (distances.max() < 40 + 10) == keeps_near  # strays are looked for once a second
