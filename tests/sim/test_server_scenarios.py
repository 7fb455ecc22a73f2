"""Drive's scenarios and background traffic on a lite server."""

import gymnasium as gym
import numpy as np
import pytest

from carla_rl.env.tasks.route.expert import follow_route
from carla_rl.scenarios.runtime.engine import END_SLOT
from carla_rl.sim.scene import BodyKind

pytest.importorskip("carla")

STEPS_AFTER_THE_HIT = 30  # what was hit is out of the way by then, if it is light


def drive_heedlessly(server, **table):
    """Returns each step's bodies up to a collision, the slot that was hit, its later kind, and the infractions."""
    with gym.make("CarlaRL/Drive-v1", server=server, obs="vector", drive={"leaderboard": "2.0", **table}) as env:
        env.reset(seed=0)
        state = env.unwrapped.core.state
        steps = []
        while not state.scene.collided[0]:
            steps.append(state.scene.bodies[0, :END_SLOT].copy())
            _, _, terminated, truncated, _ = env.step(follow_route(state, yields=False)[0])
            assert not terminated
            assert not truncated
        hit_slot = env.unwrapped.core.scenarios.engine.hit_slots[0]
        for _ in range(STEPS_AFTER_THE_HIT):
            env.step(np.array([-1.0, 0.0]))
        return np.array(steps), hit_slot, state.scene.bodies["kind"][0, hit_slot], state.criteria["counts"][0].tolist()


@pytest.mark.parametrize(
    ("scenario", "kinds"),
    [
        ("ConstructionObstacle", {BodyKind.STATIC, BodyKind.DEBRIS}),
        pytest.param("VehicleOpensDoorTwoWays", {BodyKind.DOOR}, marks=pytest.mark.slow),
    ],
)
def test_a_scenario_plays_as_on_the_built_in_simulator_through_a_collision(scenario, kinds, lite):
    server = lite("--town", "City")
    expected, *expected_outcome = drive_heedlessly(None, types=[scenario])
    bodies, *outcome = drive_heedlessly(server.address, types=[scenario])

    assert outcome == expected_outcome
    assert kinds <= set(bodies["kind"].ravel())
    assert len(bodies) - len(expected) in (0, 1)  # the sensor's event may come late
    bodies = bodies[: len(expected)]
    assert np.array_equal(bodies["kind"], expected["kind"])
    is_there = expected["kind"] != BodyKind.NONE
    assert is_there.sum(1).max() > 5
    for field in ("x", "y", "vx", "vy"):
        assert bodies[field][is_there] == pytest.approx(expected[field][is_there], abs=0.05)

    world = server.client().get_world()
    world.wait_for_tick()
    assert {actor.type_id.partition(".")[0] for actor in world.get_actors()} == {"spectator", "traffic"}
