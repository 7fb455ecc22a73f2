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

    n_step_sampler: NStepSampler
    config: HindsightConfig
    goal_reward_fn: GoalRewardFn

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        sampler = self.n_step_sampler
        batch_size = len(row)
        if batch_size == 0:
            return sampler.transitions_at(shard, row, world, rng)

        achieved_goals = shard.data[f"obs.{ACHIEVED}"]
        future_goal = achieved_goals[self._sample_future_rows(shard, row, world, rng) % shard.rows, world]
        achieved_at_start = achieved_goals[(row - 1) % shard.rows, world]
        original_goal = shard.data[f"obs.{DESIRED}"][row % shard.rows, world]
        steps = np.arange(sampler.n_step)
        slots = (row[:, None] + steps) % shard.rows
        achieved = achieved_goals[slots, world[:, None]]  # (batch, n_step, goal size)
        stored_rewards = shard.data["reward"][slots, world[:, None]]
        stored_costs = shard.data["cost"][slots, world[:, None]]
        # After all other reads of the shard, since it checks that nothing was overwritten.
        original, valid = sampler.transitions_at(shard, row, world, rng)

        relabel = rng.random(batch_size) < self.config.relabel_fraction
        _, already_terminated = self.goal_reward_fn(achieved_at_start, future_goal)
        if already_terminated is not None:
            relabel &= ~already_terminated  # an episode with that goal would not have come this far
        goal = np.where(relabel[:, None], future_goal, original_goal)

        old_rewards, old_terminations = self._goal_rewards(achieved, original_goal)
        new_rewards, new_terminations = self._goal_rewards(achieved, goal)
        step_mask = steps < original.span[:, None]
        terminated = original.terminated
        if old_terminations is not None and new_terminations is not None:
            earlier_terminations = new_terminations.cumsum(axis=1) - new_terminations
            step_mask &= earlier_terminations == 0
            terminated_by_new_goal = (new_terminations & step_mask).any(axis=1)
            terminated_by_old_goal = old_terminations[np.arange(batch_size), original.span - 1]
            terminated = terminated_by_new_goal | (terminated & ~terminated_by_old_goal)
        step_rewards = np.where(step_mask, stored_rewards + new_rewards - old_rewards, 0)

        stacked_goal = {DESIRED: np.tile(goal, len(sampler.steps_back))}
        relabelled = Transitions(
            observation=original.observation | stacked_goal,
            action=original.action,
            reward=step_rewards @ sampler.gamma**steps,
            terminated=terminated,
            next_observation=original.next_observation | stacked_goal,
            span=step_mask.sum(axis=1),
            cost=np.where(step_mask, stored_costs, 0) @ sampler.gamma**steps,
        )
        return relabelled, valid

    def _sample_future_rows(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """For each cell, a row from there on in the same episode, drawn uniformly within the horizon."""
        rows_ahead = row[:, None] + np.arange(self.config.horizon)
        continues = (rows_ahead < shard.head) & shard.linked[rows_ahead % shard.rows, world[:, None]]
        steps_left = np.logical_and.accumulate(continues, axis=1).sum(axis=1)
        return row + (rng.random(len(row)) * steps_left).astype(int)

    def _goal_rewards(self, achieved: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Each step's reward and termination under `goal`, both (batch, n_step)."""
        batch_size, n_step, goal_size = achieved.shape
        rewards, terminations = self.goal_reward_fn(achieved.reshape(-1, goal_size), np.repeat(goal, n_step, axis=0))
        if terminations is not None:
            terminations = terminations.reshape(batch_size, n_step)
        return rewards.reshape(batch_size, n_step), terminations
