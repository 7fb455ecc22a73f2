"""A learner updates the networks from replay. The first of a team also publishes the policy and their state."""

from __future__ import annotations

import collections

import torch

from carla_rl.agents import serialization as weights
from carla_rl.agents.algorithms import METHODS
from carla_rl.agents.algorithms.base import ALONE
from carla_rl.agents.algorithms.ppo import Ppo
from carla_rl.agents.distributed import Team
from carla_rl.agents.policy.policy import encode_policy
from carla_rl.agents.replay.loader import Feed
from carla_rl.agents.replay.rollout_loader import RolloutFeed
from carla_rl.agents.replay.samplers import cutter_for
from carla_rl.errors import DivergedError
from carla_rl.runs.policies import load_policy
from carla_rl.training.runtime.messages import Tally
from carla_rl.training.shared_state import Shared

PUBLISH_EVERY = {"cpu": 10, "cuda": 50}  # updates; publishing waits for a GPU, and its updates are quick


class Learner:
    def __init__(self, shared: Shared, team: Team = ALONE) -> None:
        """Goes on from the shared snapshot, if there is one."""
        self._shared, self._leads, plan = shared, team.rank == 0, shared.plan
        config, device = plan.config, torch.device(plan.devices[team.rank])
        self.algorithm = METHODS[config.algo](plan.design, config.agent, config.seed, device, team)
        self.algorithm.accelerate()
        self._feed = self._make_feed(device, team)
        self._scalars: dict[str, torch.Tensor] = {}
        self.tally: Tally = collections.defaultdict(list)

        version, data = shared.snapshot.read()
        arrays, notes = weights.decode("learner", data, "the checkpoint") if version else ({}, {})
        if version:
            self.algorithm.restore(arrays)
        elif config.init_from:
            self.algorithm.start_from(load_policy(config.init_from)._network)
        self._feed.restore(arrays, notes if self._leads else {}, [config.seed, team.rank, self.algorithm.updates])
        if self._leads:
            if not version or (plan.design.on_policy and self._published() != self.algorithm.updates):
                self.publish()
                self.snapshot()
            shared.updates = self.algorithm.updates

    def _make_feed(self, device: torch.device, team: Team) -> Feed | RolloutFeed:
        replay, plan, config = self._shared.replay, self._shared.plan, self._shared.plan.config
        if isinstance(self.algorithm, Ppo):
            return RolloutFeed(replay, self.algorithm, config.seed)
        cutter, ahead = (
            cutter_for(config.algo, config.agent, plan.problem.judge),
            device.type == "cuda" and not config.serial,
        )
        return Feed(
            replay, cutter, plan.design.inputs, config.agent, config.agent.batch_size // team.size, device, ahead
        )

    def _published(self) -> int:
        """The updates behind the policy that the actors have."""
        return weights.decode("policy", self._shared.policy.read()[1], "the learner's policy")[1]["updates"]

    def update(self, progress: float) -> None:
        algorithm = self.algorithm
        learnt = algorithm.learn(self._feed.next(progress), progress)
        self._feed.report(learnt.errors)
        self._scalars.update(learnt.scalars)
        if not (self._leads and self._feed.settled):
            return
        if algorithm.design.on_policy:  # in this order, so that a successor has the weights that the actors drive with
            self.snapshot()
            self.publish()
        elif algorithm.updates % PUBLISH_EVERY[algorithm.device.type] == 0:
            self.publish()
        self._shared.updates = algorithm.updates

    def publish(self) -> None:
        """Like `snapshot`, it does nothing in the middle of an on-policy round."""
        if not self._feed.settled:
            return
        plan, algorithm = self._shared.plan, self.algorithm
        self._check_finite([*self._scalars.values(), *algorithm.parameters()])
        for name, value in self._scalars.items():
            self.tally[name].append(value.item())
        notes = {**plan.problem.notes(), "steps": self._shared.replay.steps, "updates": algorithm.updates}
        self._shared.policy.publish(encode_policy(algorithm.policy, plan.design, notes))

    def snapshot(self) -> None:
        if not self._feed.settled:
            return
        state = self.algorithm.snapshot()
        self._check_finite(list(state.values()))
        arrays, notes = self._feed.state()
        arrays |= {name: value.numpy() for name, value in state.items()}
        self._shared.snapshot.publish(weights.encode("learner", arrays, {**notes, "updates": self.algorithm.updates}))

    def _check_finite(self, tensors: list[torch.Tensor]) -> None:
        """Nothing that has diverged may reach the actors or a checkpoint."""
        if not torch.stack([tensor.detach().sum().isfinite() for tensor in tensors]).all():
            raise DivergedError(
                f"the loss became NaN or infinite by update {self.algorithm.updates:,}. Lower agent.learning_rate "
                "or agent.reward_scale."
            )
