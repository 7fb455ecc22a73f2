"""A real actor on an environment whose every number says where it came from. Run as a script, it acts until killed."""

import os
import pickle
import sys
import types

import numpy as np

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import Field, SpaceSpec
from carla_rl.errors import SimulatorError
from carla_rl.runs.env_spec import env_spec_from
from carla_rl.training.actor import Actor
from carla_rl.training.config.workers import ActorConfig

LAYOUT = SpaceSpec((Field("observation", (20_000,)),), (1,), (-1.0,), (1.0,))  # so wide that an actor is mostly writing
LIFE, WORLD, EPISODE, STEP, ACTION = range(5)


def length(episode):
    return 2 + episode % 5


def terminates(episode):
    return episode % 2 == 0


class CountingEnv:
    """Each observation repeats (life, world, episode, step, last action). Resets follow Gymnasium's NEXT_STEP."""

    def __init__(self, life, worlds, fails_after=1_000_000):
        self.counts = np.zeros((worlds, 5), "f4")
        self.left = fails_after
        self.counts[:, LIFE] = life
        self.counts[:, WORLD] = range(worlds)
        self.counts[:, EPISODE] = range(worlds)

    def reset(self, seed):
        return np.tile(self.counts, 4000), {}

    def step(self, actions):
        self.left -= 1
        if self.left < 0:
            raise SimulatorError("the server is gone")
        counts = self.counts
        over = counts[:, STEP] == length(counts[:, EPISODE])
        counts[:, EPISODE] += over
        counts[:, STEP] = (counts[:, STEP] + 1) * ~over
        counts[:, ACTION] = actions[:, 0]
        ended = counts[:, STEP] == length(counts[:, EPISODE])
        true_end = terminates(counts[:, EPISODE])
        return np.tile(counts, 4000), counts[:, STEP].copy(), ended & true_end, ended & ~true_end, {}


def check(transitions):
    """Fails for a torn, cross-episode, mislabelled or falsely terminal transition. Returns each one's identity."""
    shape = (len(transitions.reward), -1, 5)
    before = transitions.observation["observation"].reshape(shape)
    after = transitions.next_observation["observation"].reshape(shape)
    assert (before == before[:, :1]).all()
    assert (after == after[:, :1]).all()
    before = before[:, 0]
    after = after[:, 0]
    assert np.array_equal(before[:, :STEP], after[:, :STEP])
    assert np.array_equal(before[:, STEP] + 1, after[:, STEP])
    assert np.array_equal(transitions.reward, after[:, STEP])
    assert np.array_equal(transitions.action[:, 0], after[:, ACTION])
    ended = after[:, STEP] == length(after[:, EPISODE])
    assert np.array_equal(transitions.terminated, ended & terminates(after[:, EPISODE]))
    return [tuple(row) for row in after[:, :ACTION].tolist()]


def actor_on(env, shared, index):
    """An actor that takes random actions in `env`, and writes to its shard of a SharedState for LAYOUT."""
    agent = AgentConfig()
    config = ActorConfig(
        index=index,
        env_spec=env_spec_from({}),
        server=None,
        num_envs=len(env.counts),
        policy_spec=PolicySpec.of("dsac", LAYOUT, agent),
        exploration=agent.action_noise,
        random_warmup=True,
        seed=0,
    )
    training = types.SimpleNamespace(warming_up=True, progress=0.0)
    actor = Actor(config, shared.replay.shards[index], shared.policy, training)
    actor._make_env = lambda: env
    actor.open()
    return actor


if __name__ == "__main__":
    shared, index = pickle.load(sys.stdin.buffer)
    num_envs = shared.replay.shards[index].data["reward"].shape[1]
    for line in sys.stdin.buffer:  # each life is a fork, which spares it the import of torch
        child = os.fork()
        if child == 0:
            actor = actor_on(CountingEnv(int(line), num_envs), shared, index)
            while True:
                actor.step()
        print(child, flush=True)
        print(os.waitpid(child, 0)[1], flush=True)
