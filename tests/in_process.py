"""The parts of a run in this process, for tests that step them by hand."""

import pytest

from carla_rl.training.actor import Actor
from carla_rl.training.config.resolve import resolve
from carla_rl.training.config.schema import Config
from carla_rl.training.learner import Learner


class InProcessRun:
    def __init__(self, values):
        self.resolved = resolve(Config.parse(values), pytest.fail)
        self.shared = self.resolved.make_shared_state()
        self.rate_limiter = self.resolved.make_rate_limiter(self.shared)

    def make_learner(self):
        return Learner(self.resolved.learner_config(), self.shared)

    def open_actor(self, index=0):
        shard = self.shared.replay.shards[index]
        actor = Actor(self.resolved.actor_config(index), shard, self.shared.policy, self.rate_limiter)
        actor.open()
        return actor
