"""Transitions that take more from replay than one agent's own steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from carla_rl.agents.config import AgentConfig
from carla_rl.agents.replay.buffer import NStepSampler, Shard, Transitions, TransitionSampler
from carla_rl.agents.replay.her import GoalRewardFn, HERSampler


def make_sampler(algo: str, settings: AgentConfig, goal_reward_fn: Callable[[], GoalRewardFn]) -> TransitionSampler:
    window = NStepSampler(settings.observation.steps_back, settings.n_step, settings.gamma)
    if settings.hindsight.enabled:
        return HERSampler(window, settings.hindsight, goal_reward_fn())
    return JointSampler(window) if algo == "maddpg" else window


@dataclasses.dataclass(frozen=True)
class JointSampler:
    """Adds `others`: the `observation`, `action` and `next_observation` of the world's other agents, from the next seat
    round. Each array is (transitions, agents − 1, size)."""

    window: NStepSampler

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        (own, whole) = self.window.transitions_at(shard, row, world, rng)
        agents = shard.space_spec.agents
        theirs = world[:, None] // agents * agents + (world[:, None] + np.arange(1, agents)) % agents
        others: dict[str, object] = {"action": shard.data["action"][row[:, None] % shard.rows, theirs]}
        for name, when in (("observation", row - 1), ("next_observation", row - 1 + own.span)):
            seen, earliest = shard.observations(np.repeat(when, agents - 1), theirs.ravel(), self.window.steps_back)
            others[name] = {field: values.reshape(*theirs.shape, values.shape[1]) for field, values in seen.items()}
            whole = whole & (earliest.reshape(theirs.shape).min(1) >= shard.oldest)
        return own._replace(others=others), whole
