"""Runs the actors, the learner and the evaluator as processes, and watches them. It never holds a CARLA client."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from carla_rl.errors import DivergedError, RunError
from carla_rl.training.logger import RunLogger
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Evaluate, Failed
from carla_rl.training.runtime.restarts import WorkerSlot
from carla_rl.training.runtime.worker import Job, Role

POLL_SECONDS = 0.05
GRACE_SECONDS = 8.0  # for a process to stop by itself; clusters allow about 30 s after SIGTERM
SUSPENDED_SECONDS = 5.0  # a gap this long in our own loop means that we were not running either


class Supervisor:
    def __init__(self, logger: RunLogger, interrupts: Interrupts) -> None:
        self._logger = logger
        self._interrupts = interrupts
        self._shared = logger.shared
        self._slots: list[WorkerSlot] = []
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[bool] | None = None
        self._tended = time.monotonic()
        self._last_step = (0, time.monotonic())

    def run(self) -> None:
        """Trains to the end or until interrupted. On return or on an error, no child is left."""
        shared = self._shared
        plan = self._shared.plan
        logger = self._logger
        try:
            learner = self._add_slot("learner")
            actors = [self._add_slot("actor", index) for index in range(plan.actors)]
            evaluator = actors[-1] if plan.evaluator_takes_turns else self._add_slot("evaluator")

            def trained() -> bool:
                if logger.finished and shared.policy.version:
                    return True
                if plan.config.ray:
                    self._check_cluster()
                if evaluator.request is None and logger.evaluation_is_due:
                    logger.mark_evaluation()
                    evaluator.ask(Evaluate(final=False))
                return False

            self._poll_until(trained)
            for message in self._dismiss([slot for slot in (learner, *actors) if slot is not evaluator]):
                if isinstance(message, Failed) and message.kind is DivergedError:
                    raise DivergedError(message.message)
            self._poll_until(lambda: evaluator.request is None)
            if not self._interrupts.count:
                evaluator.ask(Evaluate(final=True))
                self._poll_until(lambda: evaluator.request is None)
        finally:
            self._dismiss(list(self._slots))
            self._saver.shutdown()

    def _check_cluster(self) -> None:
        """An actor that has no node waits for one, which is no failure while others drive."""
        shared = self._shared
        wait = self._shared.plan.config.faults.wait
        if shared.replay.steps != self._last_step[0] or not shared.actors_may_step:
            self._last_step = shared.replay.steps, time.monotonic()
        elif time.monotonic() > self._last_step[1] + wait:
            raise RunError(
                f"no actor on the cluster has driven for {wait:g} s. See `ray status`, or raise faults.wait."
            )

    def _add_slot(self, role: Role, index: int = 0) -> WorkerSlot:
        plan = self._shared.plan
        server = {"actor": plan.server_of(index), "evaluator": plan.evaluator_server, "learner": None}[role]
        self._slots.append(WorkerSlot(Job(role, index, self._shared, self._logger.paths), server, self._logger))
        return self._slots[-1]

    def _poll_until(self, done: Callable[[], bool]) -> None:
        logger = self._logger
        while not self._interrupts.count and not done():
            time.sleep(POLL_SECONDS)
            suspended = time.monotonic() > self._tended + SUSPENDED_SECONDS
            self._tended = time.monotonic()
            for slot in self._slots:
                if suspended and slot.group:
                    slot.group.excuse_silence()
                if not self._interrupts.count:  # a cluster signals every process at once, which is no fault
                    for message in slot.poll():
                        logger.note(message)
                logger.part(slot.part).update(slot.describe())
            logger.processes = [
                {"role": slot.job.role, "index": index, "pid": member.pid, "server": slot.server and str(slot.server)}
                for slot in self._slots
                for index, member in (slot.group.members.items() if slot.group else ())
            ]
            logger.report()
            if self._saving is not None and self._saving.done():
                self._saving.result()
                self._saving = None
            if self._saving is None and logger.checkpointer.is_due:
                self._saving = self._saver.submit(logger.save)

    def _dismiss(self, slots: list[WorkerSlot]) -> list[object]:
        """Lets them tidy up, for a while or until a second Ctrl-C, then kills them. Returns their last messages."""
        messages: list[object] = []
        for slot in slots:
            slot.leave()
        deadline = time.monotonic() + GRACE_SECONDS
        while any(slot.busy for slot in slots) and time.monotonic() < deadline and self._interrupts.count < 2:
            time.sleep(POLL_SECONDS / 5)
        for slot in slots:
            self._slots.remove(slot)
            self._logger.part(slot.part)["state"] = "stopped"
            if slot.group is not None:
                messages += slot.group.receive()
                slot.group.kill()
        return messages
