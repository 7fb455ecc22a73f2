"""A step has two halves, and whoever owns the tick sits between them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import seeding

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.env.core import EnvCore
from carla_rl.roads import catalog
from carla_rl.sim.builtin import BuiltinSimulator


@pytest.mark.parametrize("name", ["Straight", "Town", "Park"])
def test_a_script_that_owns_the_simulator_gets_what_the_environment_gives(name):
    env = gym.make_vec(f"CarlaRL/{name}-v1", 1, mode="test")
    env.reset(seed=5)

    task = load_task(name)
    town = catalog.load(task.towns[0])
    simulator = BuiltinSimulator(town, 1, task.spawn.blueprint, task.kind.actor_counts())
    core = EnvCore(task.kind, town, simulator.scene, "test")
    worlds = np.arange(1)
    starts = core.draw_starts(worlds, [seeding.np_random(5)[0]], evaluating=True)
    assert simulator.place(worlds, starts, core.traffic.lights() if core.traffic else None).all()
    core.begin_episodes(worlds)

    for _ in range(25):
        actions = carla_rl.Expert(env)().astype(float)
        observation, reward, *_ = env.step(actions)

        before = simulator.scene.bodies.copy()
        command = core.compute_controls(actions)
        np.testing.assert_array_equal(simulator.scene.bodies, before)
        for respawn in command.respawns:
            simulator.replace(*respawn)
        simulator.step(command.controls, command.lights)
        after = simulator.scene.bodies.copy()
        core.process_scene(command)
        np.testing.assert_array_equal(simulator.scene.bodies, after)

        np.testing.assert_equal(core.observe(), observation)
        np.testing.assert_equal(core.reward(), reward)
    assert np.hypot(after["x"] - starts["x"], after["y"] - starts["y"])[0, 0] > 1
