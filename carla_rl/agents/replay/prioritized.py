"""Prioritized replay. The priorities are a learner's own, so replay itself keeps its single writers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from carla_rl.agents.config import PriorityConfig
from carla_rl.agents.replay.buffer import ReplayBuffer, Transitions, TransitionSampler, combine
from carla_rl.jit import kernel

EPSILON = 1e-3


class PrioritizedReplay:
    """A sum tree with a leaf for each cell of replay. A new transition gets the highest priority so far."""

    def __init__(self, replay: ReplayBuffer, settings: PriorityConfig) -> None:
        self._replay = replay
        self._settings = settings
        self._shape = (len(replay.shards), replay.shards[0].rows, replay.shards[0].worlds)
        self._leaves = 1 << int(np.prod(self._shape) - 1).bit_length()
        self._tree = np.zeros(2 * self._leaves)
        self._heads = np.zeros(len(replay.shards), np.int64)  # the rows that the tree knows of
        self._highest = np.ones(1)

    def sample(
        self, count: int, rng: np.random.Generator, sampler: TransitionSampler, progress: float
    ) -> tuple[Transitions, np.ndarray, np.ndarray]:
        """Draws with P ∝ (|δ| + ε)ᵃ. Returns the transitions, weights (N·P)^−β over their maximum, and their cells."""
        parts = list[Transitions]()
        cells = []
        priorities = []
        while missing := count - sum(len(part.reward) for part in parts):
            self._take_in_new_rows()
            leaves = _find(self._tree, rng.random(missing) * self._tree[1])
            shards, slots, worlds = np.unravel_index(leaves, self._shape)
            rows = self._heads[shards] - 1 - (self._heads[shards] - 1 - slots) % self._shape[1]
            for index in np.unique(shards):
                own = np.flatnonzero(shards == index)
                found, whole = sampler.transitions_at(self._replay.shards[index], rows[own], worlds[own], rng)
                parts.append(combine([found], whole))
                cells.append(np.stack([leaves, shards, rows], 1)[own[whole]])
                priorities.append(self._tree[self._leaves + leaves[own[whole]]])
                _assign(self._tree, leaves[own[~whole]], np.zeros((~whole).sum()))
        beta = self._settings.beta + progress * (1 - self._settings.beta)
        weights = np.concatenate(priorities) ** -beta
        return combine(parts), (weights / weights.max()).astype(np.float32), np.concatenate(cells)

    def update(self, cells: np.ndarray, errors: np.ndarray) -> None:
        leaves, shards, rows = cells.T
        priorities = (np.abs(errors).astype(float) + EPSILON) ** self._settings.alpha
        valid = (rows >= self._heads[shards] - self._shape[1]) & np.isfinite(priorities)  # not yet overwritten
        _assign(self._tree, leaves[valid], priorities[valid])
        self._highest[0] = priorities[valid].max(initial=self._highest[0])

    def _take_in_new_rows(self) -> None:
        _, capacity, worlds = self._shape
        for index, shard in enumerate(self._replay.shards):
            head = shard.head
            slots = np.arange(max(self._heads[index], shard.oldest), head) % capacity
            leaves = (index * capacity + slots[:, None]) * worlds + np.arange(worlds)
            _assign(self._tree, leaves.ravel(), shard.linked[slots].ravel() * self._highest[0])
            self._heads[index] = max(head, self._heads[index])

    def state(self) -> dict[str, np.ndarray]:
        leaves = self._tree[self._leaves :][: np.prod(self._shape)].reshape(self._shape)
        return {"priorities.leaves": leaves, "priorities.heads": self._heads, "priorities.highest": self._highest}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Priorities that do not fit this replay are left out, and all transitions start equal."""
        leaves = state.get("priorities.leaves")
        if leaves is not None and leaves.shape == self._shape:
            heads = state["priorities.heads"]
            if all(shard.oldest < head <= shard.head for shard, head in zip(self._replay.shards, heads, strict=True)):
                _assign(self._tree, np.arange(leaves.size), leaves.ravel().copy())
                self._heads[:] = heads
                self._highest[:] = state["priorities.highest"]


@kernel
def _assign(tree: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(leaves)):
        node = len(tree) // 2 + leaves[i]
        tree[node] = values[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _find(tree: np.ndarray, masses: np.ndarray) -> np.ndarray:
    leaves = np.empty(len(masses), np.int64)
    for i in range(len(masses)):
        node = 1
        mass = masses[i]
        while node < len(tree) // 2:
            node *= 2
            if mass >= tree[node] and tree[node + 1] > 0:
                mass -= tree[node]
                node += 1
        leaves[i] = node - len(tree) // 2
    return leaves
