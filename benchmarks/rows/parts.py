"""A run's learner and first actor in this process, so that each can be timed alone."""

from __future__ import annotations

import time
from typing import Any

import torch

from carla_rl.training.actor import Actor
from carla_rl.training.config import overrides
from carla_rl.training.config.keywords import as_flags
from carla_rl.training.config.resolve import resolve
from carla_rl.training.learner import Learner
from carla_rl.training.runtime import resources

WARMUP_UPDATES = 20


class Parts:
    def __init__(self, settings: dict[str, Any] | None = None, **flags: Any) -> None:
        """Takes the keywords of `Trainer`."""
        resources.keep_freed_memory()
        resolved = resolve(overrides.new_config(*as_flags(flags, settings)), print)
        self.config = resolved.config
        self.shared = resolved.make_shared_state()
        self.rate_limiter = resolved.make_rate_limiter(self.shared)
        torch.set_num_threads(resolved.learner_config().threads)
        self.learner = Learner(resolved.learner_config(), self.shared)
        shard = self.shared.replay.shards[0]
        self.actor = Actor(resolved.actor_config(0), shard, self.shared.policy, self.rate_limiter)
        self.actor.open()

    def next_batch(self) -> Any:
        return self.learner._loader.next(0.5)

    def seconds_per_update(self, seconds: float, batch: Any = None) -> float:
        """On this batch, or else on a new one each time."""
        algorithm = self.learner.algorithm
        for _ in range(WARMUP_UPDATES):
            algorithm.learn(batch or self.next_batch(), 0.5)
        first = algorithm.updates
        started_at = time.monotonic()
        while time.monotonic() < started_at + seconds:
            errors = algorithm.learn(batch or self.next_batch(), 0.5).errors
        errors.cpu()  # waits for a GPU
        return (time.monotonic() - started_at) / (algorithm.updates - first)
