"""A learner updates the networks from replay. The first of a team also publishes the policy and their state."""

from __future__ import annotations

import collections

import torch

from carla_rl.agents import serialization
from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.agents.algorithms.base import SINGLE_LEARNER
from carla_rl.agents.algorithms.ppo import PPO
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.policy.policy import encode_policy
from carla_rl.agents.replay.loader import BatchLoader
from carla_rl.agents.replay.rollout_loader import RolloutLoader
from carla_rl.agents.replay.samplers import make_sampler
from carla_rl.errors import DivergedError
from carla_rl.runs.policies import load_policy
from carla_rl.training.runtime.messages import MetricValues
from carla_rl.training.shared_state import SharedState

PUBLISH_EVERY = {"cpu": 10, "cuda": 50}  # updates; publishing waits for a GPU, and its updates are quick


class Learner:
    def __init__(self, shared: SharedState, distributed: DistributedContext = SINGLE_LEARNER) -> None:
        """Goes on from the shared snapshot, if there is one."""
        self._shared = shared
        self._leads = distributed.rank == 0
        plan = shared.plan
        config = plan.config
        device = torch.device(plan.devices[distributed.rank])
        self.algorithm = ALGORITHMS[config.algo](plan.policy_spec, config.agent, config.seed, device, distributed)
        self.algorithm.accelerate()
        self._loader = self._make_loader(device, distributed)
        self._scalars: dict[str, torch.Tensor] = {}
        self.metrics: MetricValues = collections.defaultdict(list)

        version, data = shared.snapshot.read()
        arrays, notes = serialization.decode("learner", data, "the checkpoint") if version else ({}, {})
        if version:
            self.algorithm.restore(arrays)
        elif config.init_from:
            self.algorithm.start_from(load_policy(config.init_from)._network)
        self._loader.restore(
            arrays, notes if self._leads else {}, [config.seed, distributed.rank, self.algorithm.updates]
        )
        if self._leads:
            if not version or (plan.policy_spec.on_policy and self._published() != self.algorithm.updates):
                self.publish()
                self.snapshot()
            shared.updates = self.algorithm.updates

    def _make_loader(self, device: torch.device, distributed: DistributedContext) -> BatchLoader | RolloutLoader:
        replay = self._shared.replay
        plan = self._shared.plan
        config = self._shared.plan.config
        if isinstance(self.algorithm, PPO):
            return RolloutLoader(replay, self.algorithm, config.seed)
        sampler = make_sampler(config.algo, config.agent, plan.env_spec.goal_reward_fn)
        ahead = device.type == "cuda" and not config.serial
        return BatchLoader(
            replay,
            sampler,
            plan.policy_spec.inputs,
            config.agent,
            config.agent.batch_size // distributed.size,
            device,
            ahead,
        )

    def _published(self) -> int:
        """The updates behind the policy that the actors have."""
        return serialization.decode("policy", self._shared.policy.read()[1], "the learner's policy")[1]["updates"]

    def update(self, progress: float) -> None:
        algorithm = self.algorithm
        learnt = algorithm.learn(self._loader.next(progress), progress)
        self._loader.report(learnt.errors)
        self._scalars.update(learnt.scalars)
        if not (self._leads and self._loader.settled):
            return
        if (
            algorithm.policy_spec.on_policy
        ):  # in this order, so that a successor has the weights that the actors drive with
            self.snapshot()
            self.publish()
        elif algorithm.updates % PUBLISH_EVERY[algorithm.device.type] == 0:
            self.publish()
        self._shared.updates = algorithm.updates

    def publish(self) -> None:
        """Like `snapshot`, it does nothing in the middle of an on-policy round."""
        if not self._loader.settled:
            return
        plan = self._shared.plan
        algorithm = self.algorithm
        self._check_finite([*self._scalars.values(), *algorithm.parameters()])
        for name, value in self._scalars.items():
            self.metrics[name].append(value.item())
        notes = {**plan.env_spec.notes(), "steps": self._shared.replay.steps, "updates": algorithm.updates}
        self._shared.policy.publish(encode_policy(algorithm.policy, plan.policy_spec, notes))

    def snapshot(self) -> None:
        if not self._loader.settled:
            return
        state = self.algorithm.snapshot()
        self._check_finite(list(state.values()))
        arrays, notes = self._loader.state()
        arrays |= {name: value.numpy() for name, value in state.items()}
        self._shared.snapshot.publish(
            serialization.encode("learner", arrays, {**notes, "updates": self.algorithm.updates})
        )

    def _check_finite(self, tensors: list[torch.Tensor]) -> None:
        """Nothing that has diverged may reach the actors or a checkpoint."""
        if not torch.stack([tensor.detach().sum().isfinite() for tensor in tensors]).all():
            raise DivergedError(
                f"the loss became NaN or infinite by update {self.algorithm.updates:,}. Lower agent.learning_rate "
                "or agent.reward_scale."
            )
