"""Small agents and made-up transitions."""

import dataclasses

import numpy as np
import pytest
import torch

from carla_rl.agents.algorithms import METHODS
from carla_rl.agents.algorithms.base import ALONE
from carla_rl.agents.algorithms.ppo import Minibatch
from carla_rl.agents.config import Agent
from carla_rl.agents.names import OFF_POLICY
from carla_rl.agents.policy.spec import Design
from carla_rl.agents.replay.buffer import Transitions
from carla_rl.agents.replay.loader import to_batch
from carla_rl.agents.spaces import Field, Layout

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
ONE_CAR = [algo for algo in OFF_POLICY if algo != "maddpg"]


def layout_of(*fields):
    return Layout(fields, (1,), (-1.0,), (1.0,))


FLAT = layout_of(Field("observation", (1,)))


def agent(algo="dsac", layout=FLAT, device="cpu", team=ALONE, **changes):
    torch.set_num_threads(1)
    settings = Agent.parse({"network": {"width": 32}, **changes})
    if algo == "maddpg" and layout.agents == 1:
        layout = dataclasses.replace(layout, agents=2)
    algorithm = METHODS[algo](Design.of(algo, layout, settings), settings, 0, torch.device(device), team)
    algorithm.accelerate()
    return algorithm


def batch_for(algorithm, transitions, weight=None):
    """Of the kind that it learns from. What only PPO or MADDPG needs is made up from the rest."""
    if algorithm.design.algo == "maddpg" and not transitions.others:
        seen = {name: values[:, None] for name, values in transitions.observation.items()}
        others = {"observation": seen, "action": transitions.action[:, None].astype("f4"), "next_observation": seen}
        transitions = transitions._replace(others=others)
    batch = to_batch(transitions, algorithm.design.inputs, algorithm.settings, algorithm.device, weight)
    if algorithm.design.on_policy:
        return Minibatch(batch.observation, batch.action, -batch.weight, batch.reward / 15, batch.reward)
    return batch


def learn(algorithm, transitions, progress=0.0):
    return algorithm.learn(batch_for(algorithm, transitions), progress).scalars


def one_step_episodes(rng, reward, count=256):
    observation, action = (rng.uniform(-1, 1, (count, 1)).astype("f4") for _ in range(2))
    packed, ones = {"observation": observation}, np.ones(count, int)
    return Transitions(packed, action, reward(observation[:, 0], action[:, 0]), ones > 0, packed, ones)


def random_transitions(layout, rng, count):
    def observations():
        return {
            field.name: rng.integers(256, size=(count, field.packed_size), dtype="u1")
            if field.bits
            else rng.normal(size=(count, field.packed_size)).astype("f4")
            for field in layout.fields
        }

    action, reward = rng.uniform(-1, 1, (count, layout.actions)), rng.normal(0, 15, count)
    return Transitions(
        observations(), action, reward, rng.random(count) < 0.3, observations(), rng.integers(1, 4, count)
    )
