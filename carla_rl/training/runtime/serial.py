"""Runs the same actors, learner and evaluator by turns in one process, so that a run can be repeated bit for bit."""

from __future__ import annotations

import contextlib
import itertools

import torch

from carla_rl.agents.distributed import set_device
from carla_rl.errors import DivergedError
from carla_rl.training.actor import Actor
from carla_rl.training.evaluator import Evaluator
from carla_rl.training.learner import Learner
from carla_rl.training.logger import RunLogger
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.interrupts import Interrupts


class _Interrupted(BaseException):
    pass


class SerialRun:
    def __init__(self, logger: RunLogger, interrupts: Interrupts) -> None:
        self._logger = logger
        self._interrupts = interrupts
        self._shared = logger.shared
        self._plan = logger.shared.plan
        torch.set_num_threads(self._plan.learner_threads)
        torch.backends.cudnn.deterministic = True
        resources.keep_freed_memory()
        set_device(torch.device(self._plan.devices[0]))
        self._learner = Learner(self._shared)
        self._actors = [Actor(self._shared, index, shard) for index, shard in enumerate(self._shared.replay.shards)]
        self._evaluator = Evaluator(self._shared, logger.paths, self._check_interrupts)

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._evaluator.close)
            for actor in self._actors:
                stack.callback(actor.close)
            try:
                self._train()
            except BaseException:
                self._logger.checkpointer.actor_states = []  # they may be half-way through a step
                with contextlib.suppress(DivergedError):  # a learner that diverged keeps its last good snapshot
                    self._learner.snapshot()
                raise

    def _train(self) -> None:
        logger = self._logger
        for actor, state in itertools.zip_longest(self._actors, logger.checkpointer.actor_states):
            logger.note(actor.open(state))
        # The run stops only between rounds, where a checkpoint holds everything. An evaluation that is cut short
        # stays due, and is the first thing that the resumed run does.
        with contextlib.suppress(_Interrupted):
            while not logger.finished:
                self._check_interrupts()
                if logger.evaluation_is_due:
                    self._evaluate(final=False)
                    logger.mark_evaluation()
                    continue
                self._play_round()
                logger.report()
                if logger.checkpointer.is_due:
                    self._capture()
                    logger.save()
            self._learner.publish()
            self._evaluate(final=True)
        self._capture()

    def _play_round(self) -> None:
        for actor in self._actors:
            if self._shared.actors_may_step:
                actor.step()
        while self._shared.update_is_due:
            self._learner.update(self._shared.progress)
        for metrics in (self._learner.metrics, *(actor.metrics for actor in self._actors)):
            self._logger.add_metrics(metrics)
            metrics.clear()

    def _check_interrupts(self, connecting: bool = False) -> None:
        if self._interrupts.count:
            raise _Interrupted

    def _evaluate(self, final: bool) -> None:
        self._learner.snapshot()  # for its critics
        if self._plan.evaluator_takes_turns:
            self._actors[-1].close()
        self._logger.note(self._evaluator.evaluate(final))
        if self._plan.evaluator_takes_turns and not final:
            self._evaluator.close()
            self._actors[-1].open()

    def _capture(self) -> None:
        self._learner.snapshot()
        self._logger.checkpointer.actor_states = [
            state for actor in self._actors if (state := actor.save()) is not None
        ]
