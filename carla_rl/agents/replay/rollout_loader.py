"""Loads the rollout that an on-policy learner's current weights collected, as minibatches with advantages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.networks.inputs import Inputs, to_device, to_inputs
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.replay.buffer import ReplayBuffer, Shard
from carla_rl.agents.spaces import Packed

CHUNK_SIZE = 512  # observations in one forward pass
NORMALISER_SAMPLES = 4096  # observations of each round that update the running statistics


class Minibatch(NamedTuple):
    observation: Inputs
    action: Tensor
    log_prob: Tensor  # of the action, under the weights at the start of the round
    advantage: Tensor  # standardised over the rollout
    target: Tensor  # the λ-return
    cost_target: Tensor | None = None  # with a cost limit: the same of the cost
    episode_costs: Tensor | None = None  # and the summed cost of each of the latest episodes
    previous_action: Tensor | None = None  # at an episode's start, the action itself
    advantage_std: Tensor | None = None  # one number, in scaled reward: what the advantages were divided by
    teacher_action: Tensor | None = None  # if a teacher has labelled some of the rollout
    is_labelled: Tensor | None = None  # bool: the steps that have one


class Rollout(NamedTuple):
    """The same on the host, with one row for each step."""

    observation: Packed
    action: np.ndarray
    log_prob: np.ndarray
    advantage: np.ndarray
    target: np.ndarray
    cost_target: np.ndarray
    actor_log_prob: np.ndarray  # as the actor stored it
    previous_action: np.ndarray
    teacher_action: np.ndarray
    is_labelled: np.ndarray
    advantage_std: float = 1.0


class OnPolicyAlgorithm(Protocol):
    """What the loader uses of its algorithm."""

    policy: PolicyNetwork
    policy_spec: PolicySpec
    seed: int
    device: torch.device
    distributed: DistributedContext
    updates: int

    @property
    def settings(self) -> AgentConfig: ...

    def evaluate_actions(self, observation: Inputs, action: Tensor) -> tuple[Tensor, Tensor]: ...

    def update_return_statistics(self, returns: Tensor) -> None: ...


class CostModel(Protocol):
    """What the loader uses of an algorithm with a cost limit."""

    lagrange_multiplier: Tensor

    def cost_value(self, observation: Inputs) -> Tensor: ...


def compute_gae(
    reward: np.ndarray, values: np.ndarray, terminated: np.ndarray, valid: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Generalised advantage estimation (arXiv:1506.02438): A = δ + γλA′, with δ = r + γ(1 − terminated)V′ − V.

    Arrays are (steps, worlds), and `values` has one more row. A step that is not `valid` gets 0. One such follows each
    ending, so a truncated episode, like one that the rollout's end cuts off, bootstraps from its last observation.
    """
    td_errors = reward + gamma * ~terminated * values[1:] - values[:-1]
    advantages = td_errors.astype(np.float32) * valid
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += gamma * gae_lambda * advantages[step + 1] * valid[step]
    return advantages


class RolloutLoader:
    """The on-policy `Loader`. A round is `epochs` passes over one rollout."""

    def __init__(
        self,
        replay: ReplayBuffer,
        algorithm: OnPolicyAlgorithm,
        epochs: int,
        gae_lambda: float,
        cost_model: CostModel | None = None,
    ) -> None:
        self._cost_model = cost_model
        self._replay = replay
        self._algorithm = algorithm
        self._settings = algorithm.settings
        self._epochs = epochs
        self._gae_lambda = gae_lambda
        self._minibatches_per_epoch = self._settings.rollout_steps // self._settings.batch_size
        self._minibatches: Iterator[Minibatch] = iter(())
        self._remaining = 0

    @property
    def mid_round(self) -> bool:
        return self._remaining > 0

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Between rounds it has none."""
        return {}, {}

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        """Nothing to restore: each round's shuffle is seeded by the update count."""

    def next(self, progress: float) -> Minibatch:
        if not self.mid_round:
            self._minibatches = self._round()
            self._remaining = self._epochs * self._minibatches_per_epoch
        return next(self._minibatches)

    def report(self, errors: Tensor) -> None:
        self._remaining -= 1
        if not self.mid_round:
            next(self._minibatches, None)  # runs the end of `_round`

    def _round(self) -> Iterator[Minibatch]:
        algorithm = self._algorithm
        device = algorithm.device
        distributed = algorithm.distributed
        rollout = self._read_rollout()
        algorithm.update_return_statistics(to_device(rollout.target, device))
        advantage_std = torch.tensor(rollout.advantage_std, device=device)
        episode_costs = None
        if self._cost_model:
            episode_costs = to_device(self._replay.latest_episode_costs(self._settings.cost_episodes), device)
        has_labels = rollout.is_labelled.any()

        rng = np.random.default_rng([algorithm.seed, algorithm.updates])
        shape = (self._minibatches_per_epoch, distributed.size, self._settings.batch_size // distributed.size)
        for _ in range(self._epochs):
            order = np.resize(rng.permutation(len(rollout.target)), shape)
            for indices in order[:, distributed.rank]:
                yield Minibatch(
                    observation=self._inputs(rollout.observation, indices),
                    action=to_device(rollout.action[indices], device),
                    log_prob=to_device(rollout.log_prob[indices], device),
                    advantage=to_device(rollout.advantage[indices], device),
                    target=to_device(rollout.target[indices], device),
                    cost_target=to_device(rollout.cost_target[indices], device) if self._cost_model else None,
                    episode_costs=episode_costs,
                    previous_action=to_device(rollout.previous_action[indices], device),
                    advantage_std=advantage_std,
                    teacher_action=to_device(rollout.teacher_action[indices], device) if has_labels else None,
                    is_labelled=to_device(rollout.is_labelled[indices], device) if has_labels else None,
                )
        # Only after the round, or the ratios would compare two normalisations.
        samples = self._inputs(rollout.observation, order.ravel()[:NORMALISER_SAMPLES])
        algorithm.policy.encoder.update_normalizer(samples, distributed)

    def _inputs(self, observations: Packed, indices: np.ndarray | slice) -> Inputs:
        selected = {name: values[indices] for name, values in observations.items()}
        return to_inputs(self._algorithm.policy_spec.inputs, selected, self._algorithm.device)

    def _read_rollout(self) -> Rollout:
        """Joins the parts of all shards, and standardises the advantages."""
        parts = [part for part in map(self._read_shard, self._replay.shards) if part is not None]
        names = parts[0].observation.keys()
        advantage = np.concatenate([part.advantage for part in parts])
        advantage_std = advantage.std() + 1e-8
        return Rollout(
            observation={name: np.concatenate([part.observation[name] for part in parts]) for name in names},
            action=np.concatenate([part.action for part in parts]),
            log_prob=np.concatenate([part.log_prob for part in parts]),
            advantage=(advantage - advantage.mean()) / advantage_std,
            target=np.concatenate([part.target for part in parts]),
            cost_target=np.concatenate([part.cost_target for part in parts]),
            actor_log_prob=np.concatenate([part.actor_log_prob for part in parts]),
            previous_action=np.concatenate([part.previous_action for part in parts]),
            teacher_action=np.concatenate([part.teacher_action for part in parts]),
            is_labelled=np.concatenate([part.is_labelled for part in parts]),
            advantage_std=float(advantage_std),
        )

    def _cells(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """Consecutive rows, and which of their cells end a step of the rollout."""
        return shard.cells_of_version(self._algorithm.updates)

    def _read_shard(self, shard: Shard) -> Rollout | None:
        """The rollout's steps in this shard, if there are any."""
        settings = self._settings
        rows, valid = self._cells(shard)
        used = np.flatnonzero(valid.any(1))
        if not len(used):
            return None
        rows = rows[used[0] : used[-1] + 1]
        valid = valid[used[0] : used[-1] + 1]
        action = shard.data["action"][rows % shard.rows]
        reward = settings.reward_scale * shard.data["reward"][rows % shard.rows]
        terminated = shard.data["terminated"][rows % shard.rows]

        # Row i of these grids is the state before step i, and row i + 1 the state after it.
        begins_step = np.pad(valid, ((0, 1), (0, 0)))
        ends_step = np.pad(valid, ((1, 0), (0, 0)))
        row, world = np.nonzero(begins_step | ends_step)
        observations, _ = shard.observations(rows[0] - 1 + row, world, settings.observation.steps_back)
        log_prob, state_values = self._evaluate_actions(observations, action[np.minimum(row, len(rows) - 1), world])
        values = np.zeros(begins_step.shape, np.float32)
        values[row, world] = state_values

        advantage = compute_gae(reward, values, terminated, valid, settings.gamma, self._gae_lambda)
        target = advantage + values[:-1]
        cost_target = np.zeros_like(target)
        if self._cost_model:
            cost = shard.data["cost"][rows % shard.rows]
            cost_values = np.zeros_like(values)
            cost_values[row, world] = self._cost_values(self._cost_model, observations, len(row))
            cost_advantage = compute_gae(cost, cost_values, terminated, valid, settings.gamma, self._gae_lambda)
            cost_target = cost_advantage + cost_values[:-1]
            advantage = advantage - self._cost_model.lagrange_multiplier.item() * cost_advantage
        acted_on = begins_step[row, world]
        return Rollout(
            observation={name: array[acted_on] for name, array in observations.items()},
            action=action[valid],
            log_prob=log_prob[acted_on],
            advantage=advantage[valid],
            target=target[valid],
            cost_target=cost_target[valid],
            actor_log_prob=shard.data["log_prob"][rows % shard.rows][valid],
            previous_action=shard.previous_actions(rows[0] + row[acted_on], world[acted_on]),
            teacher_action=shard.data["teacher_action"][rows % shard.rows][valid],
            is_labelled=shard.data["is_labelled"][rows % shard.rows][valid],
        )

    @torch.no_grad()
    def _cost_values(self, cost_model: CostModel, observations: Packed, count: int) -> np.ndarray:
        chunks = [slice(first, first + CHUNK_SIZE) for first in range(0, count, CHUNK_SIZE)]
        return torch.cat([cost_model.cost_value(self._inputs(observations, chunk)) for chunk in chunks]).cpu().numpy()

    @torch.no_grad()
    def _evaluate_actions(self, observations: Packed, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log probabilities and state values, a chunk at a time."""
        log_probs = []
        values = []
        for first in range(0, len(actions), CHUNK_SIZE):
            chunk = slice(first, first + CHUNK_SIZE)
            action = to_device(actions[chunk], self._algorithm.device)
            log_prob, value = self._algorithm.evaluate_actions(self._inputs(observations, chunk), action)
            log_probs.append(log_prob)
            values.append(value)
        return torch.cat(log_probs).cpu().numpy(), torch.cat(values).cpu().numpy()
