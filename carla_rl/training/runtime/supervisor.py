"""Runs the actors, the learner and the evaluator as processes, and watches them. It never holds a CARLA client."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from carla_rl.errors import DivergedError, RunError
from carla_rl.training.logger import Ledger
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Evaluate, Failed
from carla_rl.training.runtime.restarts import Seat
from carla_rl.training.runtime.worker import Job, Role

POLL_SECONDS = 0.05
GRACE_SECONDS = 8.0  # for a process to stop by itself; clusters allow about 30 s after SIGTERM
SUSPENDED_SECONDS = 5.0  # a gap this long in our own loop means that we were not running either


class Supervisor:
    def __init__(self, ledger: Ledger, interrupts: Interrupts) -> None:
        self._ledger, self._interrupts, self._shared = ledger, interrupts, ledger.shared
        self._seats: list[Seat] = []
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[bool] | None = None
        self._tended = time.monotonic()
        self._last_step = (0, time.monotonic())

    def run(self) -> None:
        """Trains to the end or until interrupted. On return or on an error, no child is left."""
        shared, plan, ledger = self._shared, self._shared.plan, self._ledger
        try:
            learner = self._seat("learner")
            actors = [self._seat("actor", index) for index in range(plan.actors)]
            evaluator = actors[-1] if plan.evaluator_takes_turns else self._seat("evaluator")

            def trained() -> bool:
                if ledger.finished and shared.policy.version:
                    return True
                if plan.config.ray:
                    self._check_cluster()
                if evaluator.request is None and ledger.evaluation_is_due:
                    ledger.mark_evaluation()
                    evaluator.ask(Evaluate(final=False))
                return False

            self._tend_until(trained)
            for message in self._dismiss([seat for seat in (learner, *actors) if seat is not evaluator]):
                if isinstance(message, Failed) and message.kind is DivergedError:
                    raise DivergedError(message.message)
            self._tend_until(lambda: evaluator.request is None)
            if not self._interrupts.count:
                evaluator.ask(Evaluate(final=True))
                self._tend_until(lambda: evaluator.request is None)
        finally:
            self._dismiss(list(self._seats))
            self._saver.shutdown()

    def _check_cluster(self) -> None:
        """An actor that has no node waits for one, which is no failure while others drive."""
        shared, wait = self._shared, self._shared.plan.config.faults.wait
        if shared.replay.steps != self._last_step[0] or not shared.actors_may_step:
            self._last_step = shared.replay.steps, time.monotonic()
        elif time.monotonic() > self._last_step[1] + wait:
            raise RunError(
                f"no actor on the cluster has driven for {wait:g} s. See `ray status`, or raise faults.wait."
            )

    def _seat(self, role: Role, index: int = 0) -> Seat:
        plan = self._shared.plan
        server = {"actor": plan.server_of(index), "evaluator": plan.evaluator_server, "learner": None}[role]
        self._seats.append(Seat(Job(role, index, self._shared, self._ledger.paths), server, self._ledger))
        return self._seats[-1]

    def _tend_until(self, done: Callable[[], bool]) -> None:
        ledger = self._ledger
        while not self._interrupts.count and not done():
            time.sleep(POLL_SECONDS)
            suspended, self._tended = time.monotonic() > self._tended + SUSPENDED_SECONDS, time.monotonic()
            for seat in self._seats:
                if suspended and seat.crew:
                    seat.crew.excuse_silence()
                if not self._interrupts.count:  # a cluster signals every process at once, which is no fault
                    for message in seat.tend():
                        ledger.note(message)
                ledger.part(seat.part).update(seat.describe())
            ledger.processes = [
                {"role": seat.job.role, "index": index, "pid": member.pid, "server": seat.server and str(seat.server)}
                for seat in self._seats
                for index, member in (seat.crew.members.items() if seat.crew else ())
            ]
            ledger.report()
            if self._saving is not None and self._saving.done():
                self._saving.result()
                self._saving = None
            if self._saving is None and ledger.saver.is_due:
                self._saving = self._saver.submit(ledger.save)

    def _dismiss(self, seats: list[Seat]) -> list[object]:
        """Lets them tidy up, for a while or until a second Ctrl-C, then kills them. Returns their last messages."""
        messages: list[object] = []
        for seat in seats:
            seat.leave()
        deadline = time.monotonic() + GRACE_SECONDS
        while any(seat.busy for seat in seats) and time.monotonic() < deadline and self._interrupts.count < 2:
            time.sleep(POLL_SECONDS / 5)
        for seat in seats:
            self._seats.remove(seat)
            self._ledger.part(seat.part)["state"] = "stopped"
            if seat.crew is not None:
                messages += seat.crew.receive()
                seat.crew.kill()
        return messages
