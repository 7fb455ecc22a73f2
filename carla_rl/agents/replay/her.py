"""Hindsight experience replay (HER)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from carla_rl.agents.config import HindsightConfig
from carla_rl.agents.replay.buffer import NStepSampler, Shard, Transitions
from carla_rl.agents.spaces import ACHIEVED, DESIRED

GoalRewardFn = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]
"""For a batch of achieved and desired goals: the rewards, and if the environment can say, which would terminate."""


@dataclasses.dataclass(frozen=True)
class HERSampler:
    """Hindsight experience replay (Andrychowicz et al., arXiv:1707.01495), with goals from an episode's future.

    Only the goal's own part of a reward is replaced, so any other costs stay.
    """

    window: NStepSampler
    settings: HindsightConfig
    goal_reward_fn: GoalRewardFn

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        if not len(row):
            return self.window.transitions_at(shard, row, world, rng)
        achieved = shard.data[f"obs.{ACHIEVED}"]
        rows = shard.rows
        each = np.arange(len(row))
        ahead = row[:, None] + np.arange(self.settings.horizon)
        steps = np.arange(self.window.n_step)
        future = np.logical_and.accumulate((ahead < shard.head) & shard.linked[ahead % rows, world[:, None]], 1).sum(1)
        goal = achieved[(row + (rng.random(len(row)) * future).astype(int)) % rows, world]
        start = achieved[(row - 1) % rows, world]
        real = shard.data[f"obs.{DESIRED}"][row % rows, world]
        cells = (row[:, None] + steps) % rows, world[:, None]
        reached = achieved[cells]
        paid = shard.data["reward"][cells]
        found, whole = self.window.transitions_at(
            shard, row, world, rng
        )  # last, since it checks that nothing was overwritten

        changed = rng.random(len(row)) < self.settings.relabel_fraction
        over = self.goal_reward_fn(start, goal)[1]
        if over is not None:
            changed &= ~over  # an episode with that goal would not have come this far
        goal = np.where(changed[:, None], goal, real)
        (old, ended) = self._judge_steps(reached, real)
        (new, ends) = self._judge_steps(reached, goal)
        taken = steps < found.span[:, None]
        terminated = found.terminated
        if ended is not None and ends is not None:
            taken &= ends.cumsum(1) - ends == 0
            terminated = (ends & taken).any(1) | (terminated & ~ended[each, found.span - 1])
        reward = np.where(taken, paid + new - old, 0) @ self.window.gamma**steps
        goals = {DESIRED: np.tile(goal, len(self.window.steps_back))}
        before = found.observation | goals
        after = found.next_observation | goals
        return Transitions(before, found.action, reward, terminated, after, taken.sum(1)), whole

    def _judge_steps(self, reached: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        shape = reached.shape[:2]
        reward, ends = self.goal_reward_fn(reached.reshape(-1, goal.shape[1]), np.repeat(goal, shape[1], 0))
        return reward.reshape(shape), None if ends is None else ends.reshape(shape)
