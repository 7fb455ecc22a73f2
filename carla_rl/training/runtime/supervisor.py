"""Runs the actors, the learner and the evaluator as processes, and watches them. It never holds a CARLA client."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from carla_rl.errors import DivergedError, RunError
from carla_rl.runs.folder import PinnedPaths
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.training import registrations
from carla_rl.training.config.resolve import ResolvedConfig
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.runtime.forking.client import ForkServer
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Evaluate, Failed
from carla_rl.training.runtime.restarts import RestartingWorker
from carla_rl.training.runtime.suspension import suspending_workers
from carla_rl.training.runtime.worker_args import WorkerArgs
from carla_rl.user_code import UserCodeError

POLL_SECONDS = 0.05
STOP_POLL_SECONDS = 0.01
JOIN_SECONDS = 1.0  # for a thread that has been told to stop
GRACE_SECONDS = 8.0  # for a process to stop by itself; clusters allow about 30 s after SIGTERM


class Supervisor:
    def __init__(
        self,
        resolved: ResolvedConfig,
        coordinator: Coordinator,
        paths: PinnedPaths,
        interrupts: Interrupts,
        fork_server: ForkServer,
    ) -> None:
        self._fork_server = fork_server
        self._jobs = _make_jobs(resolved, coordinator, paths)
        self._faults = resolved.config.faults
        self._uses_ray = bool(resolved.config.ray)
        self._coordinator = coordinator
        self._logger = coordinator.logger
        self._clock = coordinator.clock
        self._interrupts = interrupts
        self._workers: list[RestartingWorker] = []
        self._checkpoint_thread = ThreadPoolExecutor(1)
        self._pending_checkpoint: Future[bool] | None = None
        self._last_step_count = 0
        self._last_step_at = self._clock.now()

    def run(self) -> None:
        """Trains to the end or until interrupted. On return or on an error, no child is left."""
        with self._clock.watched(), suspending_workers(self._clock, self._signal_workers):
            self._run()

    def _signal_workers(self, number: int) -> None:
        for worker in self._workers:
            if worker.group is not None:
                worker.group.send_signal(number)

    def _run(self) -> None:
        try:
            for job, server in self._jobs:
                worker = RestartingWorker(job, server, self._faults, self._logger, self._clock, self._fork_server)
                self._workers.append(worker)
            evaluator = next(worker for worker in self._workers if worker.job.evaluator is not None)
            self._train(evaluator)

            last_messages = self._stop([worker for worker in self._workers if worker is not evaluator])
            for message in last_messages:
                if isinstance(message, Failed) and message.kind in (DivergedError, UserCodeError):
                    raise message.kind(message.message)

            self._poll_until(lambda: evaluator.pending_request is None)
            if not self._interrupts.count:
                evaluator.request_evaluation(self._coordinator.final_request())
                self._poll_until(lambda: evaluator.pending_request is None)
        finally:
            self._stop(list(self._workers))
            self._checkpoint_thread.shutdown()

    def _train(self, evaluator: RestartingWorker) -> None:
        coordinator = self._coordinator
        while not self._interrupts.count:
            if coordinator.finished and coordinator.shared.policy.version:
                return
            if self._uses_ray:
                self._check_cluster()
            if evaluator.pending_request is None and coordinator.evaluation_is_due:
                coordinator.mark_evaluation()
                evaluator.request_evaluation(Evaluate(final=False))
            self._poll()

    def _check_cluster(self) -> None:
        """An actor that has no node waits for one, which is no failure while others collect."""
        steps = self._coordinator.shared.replay.steps
        wait = self._faults.wait
        if steps != self._last_step_count or not self._coordinator.rate_limiter.actors_may_step:
            self._last_step_count = steps
            self._last_step_at = self._clock.now()
        elif self._clock.now() > self._last_step_at + wait:
            raise RunError(
                f"no actor on the cluster has driven for {wait:g} s. See `ray status`, or raise faults.wait."
            )

    def _poll_until(self, done: Callable[[], bool]) -> None:
        while not self._interrupts.count and not done():
            self._poll()

    def _poll(self) -> None:
        """One turn of the loop: reads and restarts the workers, logs, and checkpoints."""
        time.sleep(POLL_SECONDS)
        for worker in self._workers:
            if not self._interrupts.count:  # a cluster signals every process at once, which is no fault
                for message in worker.poll():
                    self._coordinator.handle(message)
            self._logger.worker_entry(worker.name).update(worker.status())
        self._logger.processes = self._describe_processes()
        self._coordinator.record_progress()
        self._checkpoint_if_due()

    def _describe_processes(self) -> list[dict[str, Any]]:
        """For run.json."""
        processes = []
        for worker in self._workers:
            if worker.group is None:
                continue
            server = str(worker.server) if worker.server else None
            for index, member in worker.group.members.items():
                processes.append({"role": worker.job.role, "index": index, "pid": member.pid, "server": server})
        return processes

    def _checkpoint_if_due(self) -> None:
        if self._pending_checkpoint is not None and self._pending_checkpoint.done():
            self._pending_checkpoint.result()  # raises if it could not be written
            self._pending_checkpoint = None
        if self._pending_checkpoint is None and self._coordinator.checkpointer.is_due:
            self._pending_checkpoint = self._checkpoint_thread.submit(self._coordinator.save_checkpoint)

    def _stop(self, workers: list[RestartingWorker]) -> list[object]:
        """Lets them clean up, for a while or until a second Ctrl-C, then kills them. Returns their last messages."""
        for worker in workers:
            worker.request_stop()
        deadline = self._clock.now() + GRACE_SECONDS
        while any(worker.busy for worker in workers) and self._clock.now() < deadline and self._interrupts.count < 2:
            time.sleep(STOP_POLL_SECONDS)
        messages: list[object] = []
        for worker in workers:
            self._workers.remove(worker)
            self._logger.worker_entry(worker.name)["state"] = "stopped"
            if worker.group is not None:
                messages += worker.group.receive()
                worker.group.kill()
            worker.join_threads(JOIN_SECONDS)
        return messages


def _make_jobs(
    resolved: ResolvedConfig, coordinator: Coordinator, paths: PinnedPaths
) -> list[tuple[WorkerArgs, ServerAddress | None]]:
    """Each worker's job and server. Exactly one job has the evaluator's config: its own, or the last actor's."""
    make_job = functools.partial(
        WorkerArgs,
        shared=coordinator.shared,
        rate_limiter=coordinator.rate_limiter,
        paths=paths,
        heartbeat=resolved.heartbeat_config(),
        registrations=registrations.pack(resolved.config),
    )
    evaluator = resolved.evaluator_config()
    jobs: list[tuple[WorkerArgs, ServerAddress | None]] = [
        (make_job("learner", learner=resolved.learner_config()), None)
    ]
    for index in range(resolved.num_actors):
        actor = resolved.actor_config(index)
        also_evaluates = resolved.evaluator_takes_turns and index == resolved.num_actors - 1
        job = make_job(
            "actor",
            index=index,
            actor=actor,
            ray=resolved.ray_config(),
            evaluator=evaluator if also_evaluates else None,
        )
        jobs.append((job, actor.server))
    if not resolved.evaluator_takes_turns:
        jobs.append((make_job("evaluator", evaluator=evaluator), evaluator.server))
    return jobs
