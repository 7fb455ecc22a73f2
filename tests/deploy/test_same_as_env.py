"""From the same scene, `PolicyAgent` observes and acts as the environment does.

The environment owns a lite server's world. The agent reads that world as a stranger, and its action is the one taken.
"""

import gymnasium as gym
import numpy as np
import pytest

import carla_rl
from carla_rl.env.config.files import read_task
from carla_rl.roads.graph import SPACING

carla = pytest.importorskip("carla")
from owned_world import untrained_policy  # noqa: E402

FIRST_PREDICTED = 24  # of the set's columns; the times of conflicts jump where a relative speed changes sign


def side_by_side(env, policy, steps):
    """Yields the environment's observation, the agent's observation and the agent's action."""
    observation, _ = env.reset(seed=1)
    core = env.unwrapped.core
    world = core.simulator._connection.world
    agent = carla_rl.PolicyAgent(world.get_actor(core.simulator._actors.ids[0]), policy)
    frenet = core.state.frenet[0]
    points = core.route_set.points[frenet["first"] :][: round(frenet["goal"] / SPACING) + 1]
    keypoints = points[["x", "y", "z"]].tolist()
    if core.scenarios:
        keypoints = core.scenarios.routes.programs[0].spec.keypoints.tolist()
    agent.set_global_plan([carla.Location(*keypoint) for keypoint in keypoints])
    for _ in range(steps):
        control = agent.run_step()
        own = agent._pilot.core.observe()
        action = agent._pilot._command.action[0]
        yield observation, {key: value[0] for key, value in own.items()} if isinstance(own, dict) else own[0], action
        observation, _, terminated, truncated, _ = env.step(action)
        assert (control.throttle - control.brake, control.steer) == pytest.approx(core.state.control[0], abs=1e-6)
        if terminated or truncated:
            return


def assert_same_views(steps, channels, shown):
    """Those channels must have `shown` something. The agent plans the route again, from rounded keypoints."""
    expected, views = (np.stack([step[side]["bev"] for step in steps]) for side in (0, 1))
    differences = dict(zip(channels, (views != expected).sum((0, 2, 3)), strict=True))
    pixels = dict(zip(channels, np.count_nonzero(expected, (0, 2, 3)), strict=True))
    assert all(pixels[name] for name in shown)
    assert differences.pop("route") < 0.02 * pixels["route"]
    for name, count in differences.items():  # a server's poses are in single precision
        assert count <= 1e-3 * pixels[name], name


def test_a_shipped_policy_among_cars_walkers_and_lights(lite):
    policy = carla_rl.load_policy("Town")
    with gym.make("CarlaRL/Town-v0", server=lite("--town", "Grid").address, mode="eval", **policy.task) as env:
        steps = list(side_by_side(env, "Town", 300))

    for observation, own, action in steps:
        assert own["state"] == pytest.approx(observation["state"], abs=1e-6)
        assert action == pytest.approx(policy(observation), abs=0.01)
    assert_same_views(steps, policy.task["view"]["channels"], ["vehicles_past", "walkers", "red"])


@pytest.mark.parametrize(
    ("scenario", "shown"),
    [
        ("ConstructionObstacle", ["vehicles", "props", "debris"]),
        pytest.param("VehicleTurningRoute", ["vehicles", "red", "green"], marks=pytest.mark.slow),
    ],
)
def test_the_expert_in_a_scenario_among_the_background(lite, scenario, shown, monkeypatch):
    monkeypatch.setattr("carla_rl.deploy.driver.read_task", lambda name: read_task(name) | {"obs": "bev"})
    server = lite("--town", "City")
    with gym.make(
        "CarlaRL/Drive-v1", obs="bev", server=server.address, mode="eval", drive={"types": [scenario]}
    ) as env:
        expert = carla_rl.Expert(env)
        steps = [
            (observation, own, action - expert()) for observation, own, action in side_by_side(env, "expert", 1500)
        ]
        assert env.unwrapped.core.kind.succeeded(env.unwrapped.core.state)[0]

    assert_same_views(steps, env.unwrapped.core.task.view.channels, shown)
    # A scripted actor has no physics, so its velocity is unknown until it has been seen twice.
    assert np.mean([np.abs(difference).max() < 0.01 for *_, difference in steps]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("task", "town"), [("Drive", "City"), ("Town", "Grid")])
def test_the_objects_observation(lite, tmp_path, task, town):
    path = untrained_policy(tmp_path, task, obs="objects")
    with gym.make(f"CarlaRL/{task}-v1", server=lite("--town", town).address, obs="objects", mode="eval") as env:
        steps = list(side_by_side(env, path, 60))[6:]  # by then, velocities and accelerations are known
    assert len(steps) > 5
    matched = []
    for observation, own, _ in steps:
        for key in ("state", "signal", "lanes", "route", "mask"):
            assert own[key] == pytest.approx(observation[key], abs=0.03), key
        assert observation["mask"].sum() > 2
        differences = np.abs(observation["objects"][:, None] - own["objects"])
        nearest = differences[..., :FIRST_PREDICTED].max(2).argmin(1)  # near ties may swap two rows
        matched.append(differences[np.arange(len(nearest)), nearest][observation["mask"] > 0])
    differences = np.concatenate(matched)
    assert differences[:, :FIRST_PREDICTED].max() < 0.05
    assert np.mean(differences[:, FIRST_PREDICTED:].max(1) < 0.05) > 0.995


@pytest.mark.slow
def test_the_vector_observation(lite, tmp_path):
    path = untrained_policy(tmp_path, "Drive", obs="vector")
    with gym.make("CarlaRL/Drive-v1", server=lite("--town", "City").address, obs="vector", mode="eval") as env:
        _, *steps = side_by_side(env, path, 60)  # an actor without physics has no velocity until it has been seen twice
    for observation, own, _ in steps:
        assert own == pytest.approx(observation, abs=0.02)
