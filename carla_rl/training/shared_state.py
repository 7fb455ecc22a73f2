"""What the parts of a run share, and the pace that holds them together."""

from __future__ import annotations

import math
import time

import numpy as np

from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.shared_memory import SharedMemory, VersionedBuffer
from carla_rl.training.config.resolve import Plan

LEAD = 50  # how many updates' worth of steps the actors may get ahead


class SharedState:
    """Each actor writes its shard of `replay`. The learner writes everything else. The pace is a ratio."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.replay = ReplayBuffer(plan.space_spec, plan.replay_size, plan.actors, plan.worlds)
        self.policy = VersionedBuffer()  # a policy file
        self.snapshot = VersionedBuffer()  # the learner's whole state, for its successor and for checkpoints
        self._counter = SharedMemory(8)
        self.began = time.monotonic()  # moved back by the time spent before a resume; the clock is the machine's
        self.origin = (plan.config.collect.warmup or 0, 0)  # the steps and updates from which the ratio is held

    @property
    def descriptors(self) -> list[int]:
        files = [*self.policy.files, *self.snapshot.files, self._counter.file]
        return [file.descriptor for file in files + [shard.block.file for shard in self.replay.shards]]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def updates(self) -> int:
        return int(self._counter.bytes.view(np.int64)[0])

    @updates.setter
    def updates(self, count: int) -> None:
        self._counter.bytes.view(np.int64)[0] = count

    def updates_for(self, steps: int) -> int:
        config = self.plan.config
        (first_step, first_update) = self.origin
        steps = min(steps, config.steps or steps)
        return first_update + int(max(steps - first_step, 0) / (config.collect.steps_per_update or 1))

    @property
    def warming_up(self) -> bool:
        return self.replay.steps < (self.plan.config.collect.warmup or 0)

    def _all_collected(self, steps: int) -> bool:
        return self.plan.config.steps is not None and steps >= self.plan.config.steps

    def _can_learn(self) -> bool:
        """Not while replay is nearly empty, as it is after a resume that could not restore it."""
        config = self.plan.config
        return self.replay.size >= max(min(config.collect.warmup or 0, config.agent.batch_size) // 2, 1)

    @property
    def actors_may_step(self) -> bool:
        if self.plan.config.init_from and not self.policy.version:
            return False
        steps = self.replay.steps
        return not self._all_collected(steps) and (
            self.updates_for(steps) - self.updates < LEAD or not self._can_learn()
        )

    @property
    def steps_wanted(self) -> float:
        """How many steps the actors together may take before they ask again."""
        config = self.plan.config
        return min(LEAD * (config.collect.steps_per_update or 1) / 2, (config.steps or math.inf) - self.replay.steps)

    @property
    def update_is_due(self) -> bool:
        steps = self.replay.steps
        (first_step, first_update) = self.origin
        wanted = self.updates_for(steps)
        if not self._all_collected(steps):
            wanted = max(
                wanted, first_update + int((steps - first_step) * (self.plan.config.collect.max_updates_per_step or 0))
            )
        return self.updates < wanted and self._can_learn()

    @property
    def _share_of_time(self) -> float:
        return self.seconds / 60 / self.plan.config.minutes if self.plan.config.minutes else 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1: through the step budget and its updates, or through the time, whichever is further on."""
        budget = self.plan.config.steps
        share = 0.0
        if budget:
            share = min(self.updates / max(self.updates_for(budget), 1), self.replay.steps / budget)
        return min(max(share, self._share_of_time), 1.0)

    @property
    def finished(self) -> bool:
        return self._share_of_time >= 1 or (self._all_collected(self.replay.steps) and not self.update_is_due)


class InRounds(SharedState):
    """The on-policy pace: the actors gather a rollout under one version of the weights, and wait while it is learnt
    from. Whichever actors are working fill it, so a lost one holds up nobody. `updates` moves only between rounds."""

    @property
    def _missing(self) -> int:
        version = self.updates
        gathered = sum(np.count_nonzero(shard.made_by(version)[1]) for shard in self.replay.shards)
        return self.plan.config.agent.ppo.rollout_steps - int(gathered)

    @property
    def actors_may_step(self) -> bool:
        return self.policy.version > 0 and not self._all_collected(self.replay.steps) and self._missing > 0

    @property
    def steps_wanted(self) -> float:
        return min(self._missing, (self.plan.config.steps or math.inf) - self.replay.steps)

    @property
    def update_is_due(self) -> bool:
        return self._missing <= 0

    @property
    def progress(self) -> float:
        return min(max(self.replay.steps / (self.plan.config.steps or math.inf), self._share_of_time), 1.0)


def share(plan: Plan) -> SharedState:
    return (InRounds if plan.policy_spec.on_policy else SharedState)(plan)
