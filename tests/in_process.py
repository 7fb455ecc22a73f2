"""Commands in this process, which has loaded torch already, and the parts of a run for tests that step them by hand."""

import contextlib
import io
import json

import pytest

from carla_rl import evaluate
from carla_rl.training.actor import Actor
from carla_rl.training.config.resolve import resolve
from carla_rl.training.config.schema import Config
from carla_rl.training.learner import Learner


def output_of(command, *arguments):
    """What a command's module prints when it succeeds. It takes about 5 s less than `support.command`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert command.main(list(map(str, arguments))) == 0, output.getvalue()
    return output.getvalue()


def scores(*arguments):
    return json.loads(output_of(evaluate, *arguments, "--json"))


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
