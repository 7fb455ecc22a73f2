"""A learner updates the networks from the replay buffer. The first learner also publishes the policy and its state."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from carla_rl.agents import serialization
from carla_rl.agents.algorithms.base import SINGLE_LEARNER, Algorithm
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.policy.policy import decode_policy_as, encode_policy, read_policy_spec
from carla_rl.agents.replay.overlapped_loader import OverlappedLoader
from carla_rl.errors import DivergedError
from carla_rl.runs.policy_files import read_policy
from carla_rl.training.config.workers import LearnerConfig
from carla_rl.training.data.last_action import last_action_inputs
from carla_rl.training.runtime.messages import MetricValues
from carla_rl.training.shared_state import SharedState

PUBLISH_EVERY = {"cpu": 10, "cuda": 50}  # updates; publishing waits for a GPU, and its updates are quick
MIN_SAMPLES_PER_PUBLICATION = 800  # or with small batches, it would take a twentieth of the time


class Learner:
    def __init__(
        self, config: LearnerConfig, shared: SharedState, distributed: DistributedContext = SINGLE_LEARNER
    ) -> None:
        """Continues from the shared snapshot, if there is one."""
        self._config = config
        self._shared = shared
        self._is_first = distributed.rank == 0
        device = torch.device(config.devices[distributed.rank])
        last_action = last_action_inputs(config.env_spec, config.policy_spec)
        self.algorithm = config.algorithm(
            config.policy_spec, config.agent, config.seed, device, distributed, last_action_inputs=last_action
        )
        self.algorithm.has_teacher = config.has_teacher
        self.algorithm.accelerate()
        # Prioritized replay can work ahead only in a thread, which on a CPU would be in the way.
        prefetch = not config.repeatable and (device.type == "cuda" or not config.agent.prioritizes)
        self._loader = self.algorithm.make_loader(shared.replay, config.env_spec.goal_reward_fn, prefetch)
        self._publish_every = PUBLISH_EVERY[device.type]
        if not config.repeatable:
            self._publish_every = max(self._publish_every, MIN_SAMPLES_PER_PUBLICATION // config.agent.batch_size)
        self._scalars: dict[str, torch.Tensor] = {}
        self.metrics: MetricValues = collections.defaultdict(list)

        restored = self._restore(distributed.rank)
        if self._is_first:
            if isinstance(self._loader, OverlappedLoader):
                shared.steps_taken = self._loader.steps_taken
                shared.steps_learned = self._loader.steps_taken
            if not restored or self._rollout_weights_differ():
                self.publish()
                self.snapshot()
            shared.updates = self.algorithm.updates

    def update(self, progress: float) -> None:
        algorithm = self.algorithm
        if isinstance(self._loader, OverlappedLoader) and not self._loader.mid_round:
            self._take_rollout(self._loader)
        info = algorithm.learn(self._loader.next(progress), progress)
        self._loader.report(info.errors)
        self._scalars.update(info.scalars)
        if not self._is_first or self._loader.mid_round:
            return
        if algorithm.ON_POLICY:
            # In this order, so that a replacement has the weights that the actors collect with.
            self.snapshot()
            self.publish()
            self._shared.steps_learned = self._shared.steps_taken
        elif algorithm.updates % self._publish_every == 0:
            self.publish()
        self._shared.updates = algorithm.updates

    def _take_rollout(self, loader: OverlappedLoader) -> None:
        """All learners take the same rows, and then the actors may go on."""
        heads = [shard.head for shard in self._shared.replay.shards]
        loader.take_rollout([int(self.algorithm.distributed.broadcast(head)) for head in heads])
        if self._is_first:
            self._shared.steps_taken = loader.steps_taken

    def publish(self) -> None:
        """Shares the policy with the actors and the evaluator. Does nothing in the middle of an on-policy round."""
        if self._loader.mid_round:
            return
        algorithm = self.algorithm
        # A user's own metric may be NaN, as the mean of nothing is. That leaves a gap in its curve.
        losses = {} if "algo" in algorithm.policy_spec.code else self._scalars
        self._check_finite(losses | dict(algorithm.named_parameters()))
        for name, tensor in self._scalars.items():
            value = tensor.item()
            if math.isfinite(value):
                self.metrics[name].append(value)
        steps = algorithm.updates if self._shared.is_offline else self._shared.steps  # the shared count follows later
        notes = {**self._config.env_spec.notes(), "steps": steps, "updates": algorithm.updates}
        self._shared.policy.publish(encode_policy(algorithm.policy, algorithm.policy_spec, notes))

    def snapshot(self) -> None:
        """Shares the learner's whole state. Does nothing in the middle of an on-policy round."""
        if self._loader.mid_round:
            return
        state = self.algorithm.snapshot()
        self._check_finite(state)
        arrays, notes = self._loader.state()
        arrays |= {name: value.numpy() for name, value in state.items()}
        notes["updates"] = self.algorithm.updates
        self._shared.snapshot.publish(serialization.encode("learner", arrays, notes))

    def _restore(self, rank: int) -> bool:
        """Loads the shared snapshot and returns True, or else loads the initial policy, if there is one."""
        config = self._config
        arrays: dict[str, np.ndarray] = {}
        notes: dict[str, Any] = {}
        version, data = self._shared.snapshot.read()
        if version:
            arrays, notes = serialization.decode("learner", data, "the checkpoint")
            self.algorithm.restore(arrays)
        elif config.init_from:
            path, data = read_policy(config.init_from)
            _, policy_notes = serialization.decode("policy", data, str(path))
            stored_spec = read_policy_spec(policy_notes, str(path))
            # Its own kind of actor, with the encoder that the run trusts.
            spec = dataclasses.replace(config.policy_spec, user_actor_is_deterministic=stored_spec.deterministic)
            self.algorithm.start_from(decode_policy_as(data, str(path), spec)._network)
        own_notes = notes if self._is_first or self.algorithm.ON_POLICY else {}  # an RNG state is the first learner's
        self._loader.restore(arrays, own_notes, [config.seed, rank, self.algorithm.updates])
        return bool(version)

    def _rollout_weights_differ(self) -> bool:
        """Whether on-policy actors have other weights than this learner, so that it could not use their rollout."""
        if not self.algorithm.ON_POLICY:
            return False
        _, data = self._shared.policy.read()
        _, notes = serialization.decode("policy", data, "the learner's policy")
        return notes["updates"] != self.algorithm.updates

    def _check_finite(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Nothing that has diverged may reach the actors or a checkpoint."""
        are_finite = torch.stack([tensor.detach().sum().isfinite() for tensor in tensors.values()])
        if not are_finite.all():
            names = [name for name, is_finite in zip(tensors, are_finite, strict=True) if not is_finite]
            raise DivergedError(_explain_divergence(self.algorithm, names[0]))


def _explain_divergence(algorithm: Algorithm[Any], value_name: str) -> str:
    what = f"the loss became NaN or infinite by update {algorithm.updates:,}."
    code = algorithm.policy_spec.code
    remedy = "agent.learning_rate or agent.reward_scale" if algorithm.USES_REWARDS else "agent.learning_rate"
    if not code:
        return f"{what} Lower {remedy}."
    source = algorithm.first_nan()
    where = f"The first such value seen came from {source}." if source else f"It has reached `{value_name}`."
    return (
        f"{what} {where} The likely cause is {' or '.join(code.values())}: look for a log, root or division whose "
        f"value or gradient is not finite. If that code is right, lower {remedy}."
    )
