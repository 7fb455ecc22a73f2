"""Samples joint transitions, for critics that see every agent of a world."""

from __future__ import annotations

import dataclasses

import numpy as np

from carla_rl.agents.replay.buffer import NStepSampler, Shard, Transitions


@dataclasses.dataclass(frozen=True)
class JointSampler:
    """Adds `others`: the `observation`, `action` and `next_observation` of the world's other agents.

    Each array is (transitions, agents − 1, size). The others start at the next agent index, and wrap around.
    """

    own_sampler: NStepSampler

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        own, valid = self.own_sampler.transitions_at(shard, row, world, rng)
        agents = shard.space_spec.agents
        first_of_world = world[:, None] // agents * agents
        other_columns = first_of_world + (world[:, None] + np.arange(1, agents)) % agents
        shape = other_columns.shape

        others: dict[str, object] = {"action": shard.data["action"][row[:, None] % shard.rows, other_columns]}
        for name, observed_row in (("observation", row - 1), ("next_observation", row - 1 + own.span)):
            rows = np.repeat(observed_row, agents - 1)
            observations, earliest_row = shard.observations(rows, other_columns.ravel(), self.own_sampler.steps_back)
            others[name] = {field: values.reshape(*shape, values.shape[1]) for field, values in observations.items()}
            valid = valid & (earliest_row.reshape(shape).min(1) >= shard.oldest)
        return own._replace(others=others), valid
