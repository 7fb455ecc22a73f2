"""Runs the same actors, learner and evaluator by turns in one process, so that a run can be repeated bit for bit."""

from __future__ import annotations

import contextlib
import itertools

import torch

from carla_rl.agents.distributed import set_device
from carla_rl.errors import DivergedError, SimulatorError
from carla_rl.runs.folder import RunPaths
from carla_rl.training.actor import Actor
from carla_rl.training.config.resolve import ResolvedConfig
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.evaluator import Evaluator
from carla_rl.training.learner import Learner
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Evaluate


class _Interrupted(BaseException):
    """Unwinds whatever is under way."""


class SerialRunner:
    def __init__(
        self, resolved: ResolvedConfig, coordinator: Coordinator, paths: RunPaths, interrupts: Interrupts
    ) -> None:
        self._coordinator = coordinator
        self._rate_limiter = coordinator.rate_limiter
        self._checkpointer = coordinator.checkpointer
        self._interrupts = interrupts
        self._suspensions_at_check = coordinator.clock.count_suspensions()
        self._evaluator_takes_turns = resolved.evaluator_takes_turns

        learner_config = resolved.learner_config()
        torch.set_num_threads(learner_config.threads)
        torch.backends.cudnn.deterministic = True
        set_device(torch.device(learner_config.devices[0]))

        shared = coordinator.shared
        self._learner = Learner(learner_config, shared)
        self._actors = [
            Actor(resolved.actor_config(index), shard, shared.policy, self._rate_limiter)
            for index, shard in enumerate(shared.replay.shards)
        ]
        self._evaluator = Evaluator(resolved.evaluator_config(), shared, paths, self._check_interrupts)

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._evaluator.close)
            for actor in self._actors:
                stack.callback(actor.close)
            try:
                self._train_through_suspensions()
            except BaseException:
                self._checkpointer.actor_states = []  # they may be half-way through a step
                with contextlib.suppress(DivergedError):  # a learner that diverged keeps its last good snapshot
                    self._learner.snapshot()
                raise

    def _train_through_suspensions(self) -> None:
        """A time-out runs on while this process is suspended. That is no fault of the server's, so it connects anew."""
        while True:
            try:
                self._train()
                return
            except SimulatorError as error:
                suspensions = self._coordinator.clock.count_suspensions()
                if suspensions == self._suspensions_at_check:
                    raise
                self._coordinator.logger.log(f"Connecting again after a pause, in which {error}")
            self._suspensions_at_check = suspensions
            self._checkpointer.actor_states = []
            self._evaluator.close()
            for actor in self._actors:
                actor.close()

    def _train(self) -> None:
        coordinator = self._coordinator
        for actor, state in itertools.zip_longest(self._actors, self._checkpointer.actor_states):
            coordinator.handle(actor.open(state))
        if not self._actors:
            coordinator.handle(self._evaluator.open())
        # The run stops only between iterations, where a checkpoint holds everything. An evaluation that is cut short
        # stays due, and is the first thing that the resumed run does.
        with contextlib.suppress(_Interrupted):
            while not coordinator.finished:
                self._check_interrupts()
                if coordinator.evaluation_is_due:
                    self._evaluate(Evaluate(final=False))
                    coordinator.mark_evaluation()
                    continue
                self._collect_and_update()
                coordinator.record_progress()
                if self._checkpointer.is_due:
                    self._prepare_checkpoint()
                    coordinator.save_checkpoint()
            request = coordinator.final_request()
            if request.reused is None:
                self._learner.publish()
            self._evaluate(request)
        self._prepare_checkpoint()

    def _collect_and_update(self) -> None:
        for actor in self._actors:
            if self._rate_limiter.actors_may_step:
                actor.step()
        while self._rate_limiter.update_is_due:
            self._learner.update(self._rate_limiter.progress)
            self._coordinator.count_time()
            if not self._actors:  # every update is due, up to the end of the run
                break
        all_metrics = [self._learner.metrics] + [actor.metrics for actor in self._actors]
        for metrics in all_metrics:
            self._coordinator.logger.add_metrics(metrics)
            metrics.clear()

    def _check_interrupts(self, connecting: bool = False) -> None:
        """Also the evaluator's heartbeat."""
        self._coordinator.count_time()
        self._suspensions_at_check = self._coordinator.clock.suspensions
        if self._interrupts.count:
            raise _Interrupted

    def _evaluate(self, request: Evaluate) -> None:
        self._learner.snapshot()  # for its critics
        if self._evaluator_takes_turns:
            self._actors[-1].close()
        self._coordinator.handle(self._evaluator.answer(request))
        if self._evaluator_takes_turns and not request.final:
            self._evaluator.close()
            self._actors[-1].open()

    def _prepare_checkpoint(self) -> None:
        self._learner.snapshot()
        states = [actor.save() for actor in self._actors]
        self._checkpointer.actor_states = [state for state in states if state is not None]
