"""Prioritized experience replay. Each learner keeps its own priorities, so every shard still has one writer."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from carla_rl.agents.config import PriorityConfig
from carla_rl.agents.replay.buffer import ReplayBuffer, Transitions, TransitionSampler, concatenate_transitions
from carla_rl.jit import kernel

EPSILON = 1e-3  # added to each TD error, so that every transition can still be drawn


class PrioritizedReplay:
    """A sum tree with a leaf for each cell of the replay buffer. A new transition gets the highest priority so far."""

    def __init__(self, replay: ReplayBuffer, config: PriorityConfig) -> None:
        self._shards = replay.sampled_shards
        self._config = config
        self._rows = np.array([shard.rows for shard in self._shards])
        self._worlds = np.array([shard.worlds for shard in self._shards])
        self._offsets = np.cumsum([0, *(self._rows * self._worlds)])  # leaves are numbered by shard, slot and world
        # Of the stored leaves. The actors' shards are all alike, and that of a data set is not.
        self._shape: tuple[int, ...] = (int(self._offsets[-1]),)
        if replay.dataset is None:
            self._shape = (len(self._shards), self._shards[0].rows, self._shards[0].worlds)
        num_leaves = 1 << (math.prod(self._shape) - 1).bit_length()  # the next power of two
        self._tree = np.zeros(2 * num_leaves)  # node 1 is the root; node i has the children 2i and 2i + 1
        self._first_leaf = num_leaves
        self._heads = np.zeros(len(self._shards), np.int64)  # each shard's head when its rows were last added
        self._max_priority = np.ones(1)

    def sample(
        self, count: int, rng: np.random.Generator, sampler: TransitionSampler, progress: float
    ) -> tuple[Transitions, np.ndarray, np.ndarray]:
        """Draws with P ∝ (|δ| + ε)ᵃ. Returns the transitions, weights (N·P)^−β over their maximum, and their cells.

        β rises to 1 as `progress` goes from 0 to 1. The cells, (count, 3) of leaf, shard and row, are for `update`.
        """
        parts = []
        cells = []
        priorities = []
        missing = count
        while missing:
            self._add_new_rows()
            total_priority = self._tree[1]
            leaves = _find_leaves(self._tree, rng.random(missing) * total_priority)
            shards = np.searchsorted(self._offsets, leaves, side="right") - 1
            slots, worlds = np.divmod(leaves - self._offsets[shards], self._worlds[shards])
            newest_rows = self._heads[shards] - 1
            rows = newest_rows - (newest_rows - slots) % self._rows[shards]
            drawn_cells = np.stack([leaves, shards, rows], axis=1)
            for index in np.unique(shards):
                in_shard = np.flatnonzero(shards == index)
                shard = self._shards[index]
                transitions, valid = sampler.transitions_at(shard, rows[in_shard], worlds[in_shard], rng)
                kept = in_shard[valid]
                dropped = in_shard[~valid]
                parts.append(concatenate_transitions([transitions], valid))
                cells.append(drawn_cells[kept])
                priorities.append(self._tree[self._first_leaf + leaves[kept]])
                _set_leaves(self._tree, leaves[dropped], np.zeros(len(dropped)))
                missing -= len(kept)
        beta = self._config.beta + progress * (1 - self._config.beta)
        weights = np.concatenate(priorities) ** -beta
        weights = (weights / weights.max()).astype(np.float32)
        return concatenate_transitions(parts), weights, np.concatenate(cells)

    def update(self, cells: np.ndarray, td_errors: np.ndarray) -> None:
        """Sets the priorities of the cells that `sample` returned."""
        leaves, shards, rows = cells.T
        priorities = (np.abs(td_errors).astype(float) + EPSILON) ** self._config.alpha
        not_overwritten = rows >= self._heads[shards] - self._rows[shards]
        valid = not_overwritten & np.isfinite(priorities)
        _set_leaves(self._tree, leaves[valid], priorities[valid])
        self._max_priority[0] = priorities[valid].max(initial=self._max_priority[0])

    def _add_new_rows(self) -> None:
        """Gives the highest priority to the transitions that were written since the last call."""
        for index, shard in enumerate(self._shards):
            head = shard.head
            slots = np.arange(max(self._heads[index], shard.oldest), head) % shard.rows
            leaves = self._offsets[index] + slots[:, None] * shard.worlds + np.arange(shard.worlds)
            priorities = shard.linked[slots] * self._max_priority[0]
            _set_leaves(self._tree, leaves.ravel(), priorities.ravel())
            self._heads[index] = max(head, self._heads[index])

    def state(self) -> dict[str, np.ndarray]:
        """The arrays that a checkpoint stores."""
        leaves = self._tree[self._first_leaf : self._first_leaf + math.prod(self._shape)]
        return {
            "priorities.leaves": leaves.reshape(self._shape),
            "priorities.heads": self._heads,
            "priorities.highest": self._max_priority,
        }

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Priorities that do not fit this replay buffer are ignored, and all transitions start equal."""
        leaves = state.get("priorities.leaves")
        if leaves is None or leaves.shape != self._shape:
            return
        heads = state["priorities.heads"]
        if not all(shard.oldest < head <= shard.head for shard, head in zip(self._shards, heads, strict=True)):
            return
        _set_leaves(self._tree, np.arange(leaves.size), leaves.ravel().copy())
        self._heads[:] = heads
        self._max_priority[:] = state["priorities.highest"]


@kernel
def _set_leaves(tree: np.ndarray, leaves: np.ndarray, priorities: np.ndarray) -> None:
    """Sets these leaves, and the sums above them."""
    first_leaf = len(tree) // 2
    for i in range(len(leaves)):
        node = first_leaf + leaves[i]
        tree[node] = priorities[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _find_leaves(tree: np.ndarray, prefix_sums: np.ndarray) -> np.ndarray:
    """The leaf at which the running sum of priorities passes each of `prefix_sums`."""
    first_leaf = len(tree) // 2
    leaves = np.empty(len(prefix_sums), np.int64)
    for i in range(len(prefix_sums)):
        node = 1
        remaining = prefix_sums[i]
        while node < first_leaf:
            node *= 2
            if remaining >= tree[node] and tree[node + 1] > 0:
                remaining -= tree[node]
                node += 1
        leaves[i] = node - first_leaf
    return leaves
