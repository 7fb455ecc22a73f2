"""Small agents and made-up transitions."""

import dataclasses

import numpy as np
import pytest
import torch

from carla_rl.agents.algorithms import algorithm_class
from carla_rl.agents.algorithms.base import SINGLE_LEARNER
from carla_rl.agents.config import validate_agent_config
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.replay.buffer import Transitions
from carla_rl.agents.replay.loader import to_batch
from carla_rl.agents.replay.rollout_loader import Minibatch
from carla_rl.agents.spaces import Field, SpaceSpec

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
SOFT = ("dsac", "dsac-v1", "sac", "double-q-sac", "single-q-sac")
DETERMINISTIC = ("td3", "td4", "ddpg")
ONE_CAR = (*SOFT, *DETERMINISTIC)  # the off-policy algorithms for a single agent


def space_spec_of(*fields):
    return SpaceSpec(fields, (1,), (-1.0,), (1.0,))


FLAT = space_spec_of(Field("observation", (1,)))


def agent(algo="dsac", space_spec=FLAT, device="cpu", distributed=SINGLE_LEARNER, last_action=(), **changes):
    torch.set_num_threads(1)
    settings = validate_agent_config(algo, {"network": {"width": 32}, **changes})
    if algo == "maddpg" and space_spec.agents == 1:
        space_spec = dataclasses.replace(space_spec, agents=2)
    policy_spec = PolicySpec.of(algo, space_spec, settings)
    device = torch.device(device)
    algorithm = algorithm_class(algo)(policy_spec, settings, 0, device, distributed, last_action_inputs=last_action)
    algorithm.accelerate()
    return algorithm


def batch_for(algorithm, transitions, weight=None):
    """Of the kind that it learns from. What only PPO or MADDPG needs is made up from the rest."""
    if algorithm.policy_spec.algo == "maddpg" and not transitions.others:
        observed = {name: values[:, None] for name, values in transitions.observation.items()}
        others = {
            "observation": observed,
            "action": transitions.action[:, None].astype("f4"),
            "next_observation": observed,
        }
        transitions = transitions._replace(others=others)
    batch = to_batch(transitions, algorithm.policy_spec.inputs, algorithm.settings, algorithm.device, weight)
    if algorithm.ON_POLICY:
        return Minibatch(batch.observation, batch.action, -batch.weight, batch.reward / 15, batch.reward)
    return batch


def learn(algorithm, transitions, progress=0.0):
    return algorithm.learn(batch_for(algorithm, transitions), progress).scalars


def one_step_episodes(rng, reward, count=256):
    observation = rng.uniform(-1, 1, (count, 1)).astype("f4")
    action = rng.uniform(-1, 1, (count, 1)).astype("f4")
    packed = {"observation": observation}
    ones = np.ones(count, int)
    return Transitions(packed, action, reward(observation[:, 0], action[:, 0]), ones > 0, packed, ones)


def random_transitions(space_spec, rng, count):
    def observations():
        return {
            field.name: rng.integers(256, size=(count, field.packed_size), dtype="u1")
            if field.bits
            else rng.normal(size=(count, field.packed_size)).astype("f4")
            for field in space_spec.fields
        }

    action = rng.uniform(-1, 1, (count, space_spec.actions))
    reward = rng.normal(0, 15, count)
    return Transitions(
        observations(), action, reward, rng.random(count) < 0.3, observations(), rng.integers(1, 4, count)
    )
