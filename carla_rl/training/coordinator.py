"""Decides when a run evaluates and when it ends, and gathers its checkpoints. The same with or without workers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from carla_rl.runs.ranking import excess_cost
from carla_rl.training.callbacks import Callbacks
from carla_rl.training.checkpointing import Checkpointer
from carla_rl.training.config.schema import EvalConfig
from carla_rl.training.display import format_duration
from carla_rl.training.logger import RunLogger
from carla_rl.training.rate_limiter import RateLimiter
from carla_rl.training.runtime.messages import Evaluate, Evaluated, HeartbeatMessage, Ready
from carla_rl.training.runtime.suspension import RunClock
from carla_rl.training.shared_state import SharedState

MIN_ANNOUNCED_SUSPENSION_SECONDS = 1.0


class Coordinator:
    """The main process's view of a run in progress. The Supervisor or the SerialRunner drives it."""

    def __init__(
        self,
        config: EvalConfig,
        shared: SharedState,
        rate_limiter: RateLimiter,
        logger: RunLogger,
        checkpointer: Checkpointer,
        clock: RunClock,
        callbacks: Callbacks,
    ) -> None:
        self._config = config
        self.shared = shared
        self.rate_limiter = rate_limiter
        self.logger = logger
        self.checkpointer = checkpointer
        self.clock = clock
        self.callbacks = callbacks
        self.final_evaluation_done = False
        self._last_evaluation: Evaluated | None = None
        self._last_evaluation_step = 0
        self._steps_at_start = 0
        self._clock_offset = 0.0  # from the clock's seconds to the run's
        self._suspended_seconds_seen = 0.0

    def start(self, checkpoint_state: Mapping[str, Any]) -> None:
        """Takes the state that `save_checkpoint` stored, which is empty for a new run."""
        if checkpoint_state:
            self.rate_limiter.restore(checkpoint_state)
        self._last_evaluation_step = checkpoint_state.get("evaluated_at", 0)
        self._steps_at_start = self.shared.steps
        self._clock_offset = self.shared.seconds - self.clock.now()
        self.logger.start(checkpoint_state.get("record"))

    def count_time(self) -> None:
        """Called often. It shares the training time with every process, and reports a suspension that has ended."""
        clock = self.clock
        self.shared.seconds = clock.now() + self._clock_offset
        self.shared.suspensions = clock.suspensions
        pause = clock.suspended_seconds - self._suspended_seconds_seen
        self._suspended_seconds_seen += pause
        if pause >= MIN_ANNOUNCED_SUSPENSION_SECONDS:
            self.logger.say(f"Going on after a pause of {format_duration(pause)}, which is not training time.")

    def save_checkpoint(self) -> bool:
        """False if there is nothing to save yet."""
        state = {**self.rate_limiter.state(), "evaluated_at": self._last_evaluation_step, "record": self.logger.record}
        return self.checkpointer.save(state)

    @property
    def has_advanced(self) -> bool:
        """Whether any step was collected since the start or the resume."""
        return self.shared.steps > self._steps_at_start

    @property
    def target_reached(self) -> bool:
        """Whether there are eval.stop_at_* targets, and the best policy meets all of them and any cost limit."""
        targets = {"return_mean": self._config.stop_at_return, "success_rate": self._config.stop_at_success}
        targets_set = {key: target for key, target in targets.items() if target is not None}
        best = self.logger.best
        if not targets_set or best is None or excess_cost(best):
            return False
        return all(best.get(key) is not None and best[key] >= target for key, target in targets_set.items())

    @property
    def finished(self) -> bool:
        return self.rate_limiter.finished or self.target_reached or self.callbacks.stop_requested

    @property
    def evaluation_is_due(self) -> bool:
        """Those that fall due while the evaluator is busy become one."""
        every = self._config.every or 1
        if self.shared.steps // every <= self._last_evaluation_step // every:
            return False
        final_evaluation_follows = self.rate_limiter.all_steps_collected
        return self.shared.updates > 0 and not final_evaluation_follows

    def mark_evaluation(self) -> None:
        """The evaluation that was due no longer is."""
        self._last_evaluation_step = self.shared.steps

    def final_request(self) -> Evaluate:
        """The evaluation at which a callback stopped the run is the last."""
        return Evaluate(final=True, reused=self._last_evaluation if self.callbacks.stop_requested else None)

    def handle(self, message: object) -> None:
        """Takes a message from an actor, the learner or the evaluator."""
        if isinstance(message, HeartbeatMessage):
            self.logger.add_metrics(message.metrics)
        elif isinstance(message, Ready):
            self.logger.log_ready(message)
        elif isinstance(message, Evaluated):
            self.count_time()
            self.final_evaluation_done = message.final
            self._last_evaluation = message
            row = self.logger.log_evaluation(message)
            if row is not None:
                self.callbacks.call(row)

    def record_progress(self, force: bool = False) -> None:
        """Called often. It writes what is due of the numbered policies and the logs."""
        self.count_time()
        self.checkpointer.save_numbered_policy_if_due()
        self.logger.log_progress(force)
