"""Brings an on-policy learner the steps that its present weights have driven, as minibatches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from carla_rl.agents.algorithms.ppo import PPO, Minibatch, advantages
from carla_rl.agents.networks.inputs import Inputs, to_inputs, upload
from carla_rl.agents.replay.buffer import ReplayBuffer, Shard
from carla_rl.agents.spaces import Packed

CHUNK = 512  # observations that are valued at once


class RolloutLoader:
    """Goes round by round. It is `settled` between rounds, and only then may the networks be saved or published."""

    def __init__(self, replay: ReplayBuffer, algorithm: PPO, seed: int) -> None:
        self._replay = replay
        self._algorithm = algorithm
        self._seed = seed
        self._settings = algorithm.settings
        self._coming: Iterator[Minibatch] = iter(())
        self._left = 0

    @property
    def settled(self) -> bool:
        return not self._left

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Between rounds it has none."""
        return {}, {}

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        """Each round is shuffled by its own number."""

    def next(self, progress: float) -> Minibatch:
        if self.settled:
            self._coming, rules = self._round(), self._settings.ppo
            self._left = rules.epochs * (rules.rollout_steps // self._settings.batch_size)
        return next(self._coming)

    def report(self, errors: torch.Tensor) -> None:
        self._left -= 1
        if self.settled:
            next(self._coming, None)

    def _round(self) -> Iterator[Minibatch]:
        algorithm = self._algorithm
        rules = self._settings.ppo
        size = self._settings.batch_size
        parts = [part for shard in self._replay.shards if (part := self._appraise(shard))]
        seen = {name: np.concatenate([part[0][name] for part in parts]) for name in parts[0][0]}
        action, density, advantage, target = (np.concatenate([part[1][i] for part in parts]) for i in range(4))
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        algorithm.rescale(upload(target, algorithm.device))
        rng = np.random.default_rng([self._seed, algorithm.updates])
        distributed = algorithm.distributed
        for _ in range(rules.epochs):
            order = np.resize(
                rng.permutation(len(target)), (rules.rollout_steps // size, distributed.size, size // distributed.size)
            )
            for own in order[:, distributed.rank]:
                columns = (upload(column[own], algorithm.device) for column in (action, density, advantage, target))
                yield Minibatch(self._inputs(seen, own), *columns)
        # Only now, or the ratios would compare two normalisations.
        algorithm.policy.encoder.observe(self._inputs(seen, order.ravel()[: 8 * CHUNK]), distributed)

    def _inputs(self, seen: Packed, which: Any) -> Inputs:
        algorithm = self._algorithm
        return to_inputs(
            algorithm.policy_spec.inputs, {name: each[which] for name, each in seen.items()}, algorithm.device
        )

    @torch.no_grad()
    def _appraise(self, shard: Shard) -> tuple[Packed, list[np.ndarray]] | None:
        """Of the shard's part of the rollout: observations; actions, their log densities, advantages and returns."""
        algorithm = self._algorithm
        settings = self._settings
        rows, made = shard.made_by(algorithm.updates)
        if not len(busy := np.flatnonzero(made.any(1))):
            return None
        rows = rows[busy[0] : busy[-1] + 1]
        made = made[busy[0] : busy[-1] + 1]
        action, reward, terminated = (shard.data[key][rows % shard.rows] for key in ("action", "reward", "terminated"))
        # Row i of these grids is the state before step i, and row i + 1 the state after it.
        starts = np.pad(made, ((0, 1), (0, 0)))
        ends = np.pad(made, ((1, 0), (0, 0)))
        row, world = np.nonzero(starts | ends)
        seen = shard.observations(rows[0] - 1 + row, world, settings.observation.steps_back)[0]
        taken = action[np.minimum(row, len(rows) - 1), world]
        values = np.zeros(starts.shape, np.float32)
        chunks = [slice(first, first + CHUNK) for first in range(0, len(row), CHUNK)]
        judged = [algorithm.appraise(self._inputs(seen, at), upload(taken[at], algorithm.device)) for at in chunks]
        density, values[row, world] = (torch.cat(column).cpu().numpy() for column in zip(*judged, strict=True))
        gains = advantages(
            settings.reward_scale * reward, values, terminated, made, settings.gamma, settings.ppo.gae_lambda
        )
        acted = starts[row, world]
        columns = [action[made], density[acted], gains[made], (gains + values[:-1])[made]]
        return {name: each[acted] for name, each in seen.items()}, columns
