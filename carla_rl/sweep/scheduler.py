"""Trains and then tests each run, as slots come free."""

from __future__ import annotations

import collections
import signal
import time
from collections.abc import Sequence

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.summary import describe_scores
from carla_rl.sweep.job import EVALUATE, TRAIN, Job
from carla_rl.sweep.progress import Progress
from carla_rl.sweep.runs import SweepRun
from carla_rl.sweep.slots import Slot
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.suspension import RunClock, suspending_workers

POLL_SECONDS = 0.1
INTERRUPTS_TO_KILL = 3  # a second one only hurries the runs, which still save


class Scheduler:
    def __init__(self, runs: Sequence[SweepRun], slots: Sequence[Slot], test_episodes: int, lock: int) -> None:
        self._runs = runs
        self._test_episodes = test_episodes
        self._lock = lock
        self._waiting = collections.deque(run for run in runs if run.test_scores(test_episodes) is None)
        self._done = len(runs) - len(self._waiting)
        self._free = collections.deque(slots)
        self._jobs: list[Job] = []
        self._progress = Progress()
        self._interrupts = Interrupts()
        self._interrupts_passed_on = 0

    def run(self) -> int:
        """Returns the signal that stopped it, or 0. On return or on an error, no child is left."""
        with self._interrupts, RunClock() as clock, suspending_workers(clock, self._suspend):
            try:
                self._run()
            finally:
                for job in self._jobs:
                    job.stop()
                while any(job.poll() is None for job in self._jobs):
                    self._pass_on_interrupts()
                    time.sleep(POLL_SECONDS)
                self._progress.close()
        return self._interrupts.signal

    def _run(self) -> None:
        while self._jobs or (self._waiting and not self._interrupts.count):
            while self._waiting and self._free and not self._interrupts.count:
                self._advance(self._waiting.popleft(), self._free.popleft())
            time.sleep(POLL_SECONDS)
            self._pass_on_interrupts()
            for job in list(self._jobs):
                status = job.poll()
                if status is not None:
                    self._jobs.remove(job)
                    self._ended(job, status)
            failed = sum(bool(run.failure) for run in self._runs)
            self._progress.show(self._jobs, self._done, failed, len(self._runs))

    def _advance(self, run: SweepRun, slot: Slot) -> None:
        """Starts what the run needs next."""
        config = run.variant.config
        try:
            if run.stored.is_finished:
                command = EVALUATE
                arguments = [*run.evaluate_arguments(self._test_episodes), *slot.evaluate_arguments(config)]
                verb = "Testing"
            else:
                command = TRAIN
                verb = "Resuming" if run.has_begun else "Training"
                arguments = [*run.train_arguments(), *slot.train_arguments(config)]
            self._jobs.append(Job(command, arguments, run, slot, self._lock))
        except (CarlaRLError, OSError) as error:
            self._fail(run, slot, str(error))
            return
        place = slot.describe()
        self._progress.say(f"{verb} {run.label} on {place}" if place else f"{verb} {run.label}")

    def _ended(self, job: Job, status: int) -> None:
        run = job.run
        scores = run.test_scores(self._test_episodes) if status == 0 else None
        if scores is not None:
            self._done += 1
            self._progress.say(f"Finished {run.label}: {describe_scores(scores)} ({self._done} of {len(self._runs)})")
            self._free.append(job.slot)
        elif self._interrupts.count:
            self._free.append(job.slot)
        elif status == 0 and job.command == TRAIN and run.stored.is_finished:
            self._advance(run, job.slot)
        else:
            self._fail(run, job.slot, job.explain_failure())

    def _fail(self, run: SweepRun, slot: Slot, reason: str) -> None:
        """A slot that has lost a server is given up while there are others, or it would fail every waiting run."""
        run.failure = reason
        self._progress.say(f"FAILED {run.label}: {reason}")
        lost = [str(server) for server in slot.servers if server.version() is None]
        if lost and (self._jobs or self._free):
            self._progress.say(f"The sweep goes on without {slot.describe()}, as {', '.join(lost)} does not answer.")
        else:
            self._free.append(slot)

    def _pass_on_interrupts(self) -> None:
        count = self._interrupts.count
        if count == self._interrupts_passed_on:
            return
        if not self._interrupts_passed_on:
            self._progress.say("Stopping. The runs are saving.")
        self._interrupts_passed_on = count
        for job in self._jobs:
            if count >= INTERRUPTS_TO_KILL:
                job.kill()
            else:
                job.stop()

    def _suspend(self, number: int) -> None:
        """A run must be able to catch the signal, to stop its own workers."""
        for job in self._jobs:
            job.signal_group(signal.SIGTSTP if number == signal.SIGSTOP else number)
