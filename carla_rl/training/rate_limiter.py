"""Says when the actors may step and when the learner must update, and how much of the budget is used.

Each process has its own copy of the rate limiter. The copies agree, because they read the same shared counters.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from carla_rl.training.shared_state import SharedState

MAX_ACTOR_LEAD = 50  # how many updates' worth of steps the actors may get ahead of the learner


class Budget(NamedTuple):
    """A run ends at whichever it reaches first. None is no limit."""

    steps: int | None
    minutes: float | None


class RateLimiter(abc.ABC):
    def __init__(self, shared: SharedState, budget: Budget) -> None:
        self._shared = shared
        self._budget = budget

    @property
    @abc.abstractmethod
    def actors_may_step(self) -> bool: ...

    @property
    @abc.abstractmethod
    def steps_allowed(self) -> float:
        """How many steps the actors together may take before they ask again."""

    @property
    @abc.abstractmethod
    def update_is_due(self) -> bool: ...

    @abc.abstractmethod
    def _step_progress(self, step_budget: int) -> float:
        """The fraction of the step budget that is used."""

    @property
    def warming_up(self) -> bool:
        """Whether learning has yet to start."""
        return False

    @property
    def seconds(self) -> float:
        """Training time so far, as the main process last counted it."""
        return self._shared.seconds

    @property
    def progress(self) -> float:
        """From 0 to 1: through the step budget or the time budget, whichever is further on."""
        step_progress = self._step_progress(self._budget.steps) if self._budget.steps else 0.0
        return min(max(step_progress, self._time_progress), 1.0)

    @property
    def all_steps_collected(self) -> bool:
        return self._exhausts_budget(self._shared.steps)

    @property
    def finished(self) -> bool:
        """Whether the budget is used up."""
        return self._time_progress >= 1 or (self.all_steps_collected and not self.update_is_due)

    def state(self) -> dict[str, Any]:
        """Its entries in a checkpoint, which has the keys of the off-policy ratio whatever the algorithm."""
        return {"seconds": self.seconds, "origin": (0, 0), "steps_per_update": None}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call it once the shared state is restored, and before any worker starts."""
        self._shared.seconds = state["seconds"]

    @property
    def _time_progress(self) -> float:
        return self.seconds / 60 / self._budget.minutes if self._budget.minutes else 0.0

    @property
    def _steps_left(self) -> float:
        return (self._budget.steps or math.inf) - self._shared.replay.steps

    def _exhausts_budget(self, steps: int) -> bool:
        return self._budget.steps is not None and steps >= self._budget.steps


class OffPolicyRateLimiter(RateLimiter):
    """Holds a ratio of steps to updates. A learner that would be idle goes on, up to `max_updates_per_step`."""

    def __init__(
        self,
        shared: SharedState,
        budget: Budget,
        *,
        warmup: int,
        steps_per_update: float,
        max_updates_per_step: float,
        batch_size: int,
        wait_for_policy: bool,
    ) -> None:
        super().__init__(shared, budget)
        self._warmup = warmup
        self._steps_per_update = steps_per_update
        self._max_updates_per_step = max_updates_per_step
        self._min_replay_size = max(min(warmup, batch_size) // 2, 1)
        self._wait_for_policy = wait_for_policy
        # The ratio holds from this step and this update on.
        self._first_step = warmup
        self._first_update = 0

    @property
    def warming_up(self) -> bool:
        return self._shared.replay.steps < self._warmup

    @property
    def actors_may_step(self) -> bool:
        if self._wait_for_policy and not self._shared.policy.version:
            return False
        steps = self._shared.replay.steps
        if self._exhausts_budget(steps):
            return False
        lead = self._updates_owed(steps) - self._shared.updates
        return lead < MAX_ACTOR_LEAD or not self._can_sample()

    @property
    def steps_allowed(self) -> float:
        return min(MAX_ACTOR_LEAD * self._steps_per_update / 2, self._steps_left)

    @property
    def update_is_due(self) -> bool:
        steps = self._shared.replay.steps
        limit = self._updates_owed(steps)
        if not self._exhausts_budget(steps):
            idle_limit = self._first_update + int((steps - self._first_step) * self._max_updates_per_step)
            limit = max(limit, idle_limit)
        return self._shared.updates < limit and self._can_sample()

    def state(self) -> dict[str, Any]:
        origin = (self._first_step, self._first_update)
        return {**super().state(), "origin": origin, "steps_per_update": self._steps_per_update}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        if state["steps_per_update"] == self._steps_per_update:
            self._first_step, self._first_update = state["origin"]
        else:  # a new ratio holds from here on, and owes nothing for the past
            self._first_step = max(self._shared.replay.steps, self._warmup)
            self._first_update = self._shared.updates

    def _step_progress(self, step_budget: int) -> float:
        """Of the steps or of their updates, whichever is behind."""
        total_updates = max(self._updates_owed(step_budget), 1)
        return min(self._shared.updates / total_updates, self._shared.replay.steps / step_budget)

    def _updates_owed(self, steps: int) -> int:
        """The update count that the ratio asks for at this step count."""
        if self._budget.steps:
            steps = min(steps, self._budget.steps)
        return self._first_update + int(max(steps - self._first_step, 0) / self._steps_per_update)

    def _can_sample(self) -> bool:
        """Not while the replay buffer is nearly empty, as it is after a resume that could not restore it."""
        return self._shared.replay.size >= self._min_replay_size


class OfflineRateLimiter(RateLimiter):
    """There are no actors to wait for. The budget's steps are updates."""

    @property
    def actors_may_step(self) -> bool:
        return False

    @property
    def steps_allowed(self) -> float:
        return 0

    @property
    def update_is_due(self) -> bool:
        return not self.all_steps_collected

    def _step_progress(self, step_budget: int) -> float:
        return self._shared.updates / step_budget


class OnPolicyRateLimiter(RateLimiter):
    """Alternates: the actors collect a rollout with one version of the weights, then wait while the learner uses it.

    Whichever actors are working fill the rollout, so a lost one holds up nobody. The shared update count, which is
    the weights' version, moves only between rounds.
    """

    def __init__(self, shared: SharedState, budget: Budget, rollout_steps: int) -> None:
        super().__init__(shared, budget)
        self._rollout_steps = rollout_steps

    @property
    def actors_may_step(self) -> bool:
        return self._shared.policy.version > 0 and not self.all_steps_collected and self._steps_missing() > 0

    @property
    def steps_allowed(self) -> float:
        return min(self._steps_missing(), self._steps_left)

    @property
    def update_is_due(self) -> bool:
        return self._steps_missing() <= 0

    def _step_progress(self, step_budget: int) -> float:
        return self._shared.replay.steps / step_budget

    def _steps_missing(self) -> int:
        """From the current rollout."""
        version = self._shared.updates
        collected = 0
        for shard in self._shared.replay.shards:
            _, valid = shard.cells_of_version(version)
            collected += int(np.count_nonzero(valid))
        return self._rollout_steps - collected


class OverlappedRateLimiter(OnPolicyRateLimiter):
    """The actors collect the next rollout during each round, and wait only if they have all of it before that ends."""

    @property
    def update_is_due(self) -> bool:
        return self._shared.replay.steps - self._shared.steps_learned >= self._rollout_steps

    def _steps_missing(self) -> int:
        return self._rollout_steps - (self._shared.replay.steps - self._shared.steps_taken)
