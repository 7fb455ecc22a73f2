"""Loads rollouts that the actors collect while the learner is still busy with the one before.

Their actions come from weights that are up to a round old. The ratio that PPO clips still compares with the weights at
the round's start, and each advantage is weighted by π_start(a)/π_actor(a), as in decoupled PPO (Hilton et al.,
arXiv:2110.00641).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from carla_rl.agents.replay.buffer import Shard
from carla_rl.agents.replay.rollout_loader import Rollout, RolloutLoader

MAX_WEIGHT = 2.0  # of one step; the greater ones are few, and would add mostly noise


class OverlappedLoader(RolloutLoader):
    """A rollout is whatever the actors have written since the last one, so a slow server's steps are never lost."""

    _heads: list[int]  # of each shard, when the last rollout was taken
    _steps: list[int]  # and its count of steps then

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return {}, {"steps_learned": self._steps, "worlds": self._worlds}

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        """Goes on after the steps that were learned from. In shards of other sizes, after all that they have."""
        shards = self._replay.shards
        learned = notes.get("steps_learned", [])
        if notes.get("worlds") != self._worlds:
            learned = [shard.steps if notes else 0 for shard in shards]
        self._heads = [shard.row_after(steps) for shard, steps in zip(shards, learned, strict=True)]
        self._steps = [shard.steps_before(head) for shard, head in zip(shards, self._heads, strict=True)]

    @property
    def _worlds(self) -> list[int]:
        return [shard.worlds for shard in self._replay.shards]

    @property
    def steps_taken(self) -> int:
        """How many of the actors' steps belong to this round's rollout or to an earlier one."""
        return sum(self._steps)

    def take_rollout(self, heads: list[int]) -> None:
        """Marks off the next round's rollout, up to this row of each shard. Call it before the round's first `next`."""
        shards = self._replay.shards
        self._rows = {}
        for shard, first, head in zip(shards, self._heads, heads, strict=True):
            safe_from = head - shard.rows // 2  # the actors are about to overwrite older rows
            self._rows[shard] = np.arange(max(first, shard.oldest + 1, safe_from), head)
        self._heads = heads
        self._steps = [shard.steps_before(head) for shard, head in zip(shards, heads, strict=True)]

    def _cells(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows[shard]
        return rows, shard.linked[rows % shard.rows]

    def _read_rollout(self) -> Rollout:
        rollout = super()._read_rollout()
        log_weight = np.minimum(rollout.log_prob - rollout.actor_log_prob, np.log(MAX_WEIGHT), dtype=np.float32)
        return rollout._replace(advantage=rollout.advantage * np.exp(log_weight))
