"""The main loop of a worker process: an actor, a learner or the evaluator.

Each role imports its own code when it starts, unless the fork server already has.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from carla_rl import cli
from carla_rl.errors import NodeError, SimulatorError
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.messages import (
    Channel,
    Evaluate,
    Failed,
    HeartbeatMessage,
    MetricValues,
    Ready,
    Spawned,
    Stop,
)
from carla_rl.training.runtime.suspension import RunClock, continue_when_orphaned
from carla_rl.training.runtime.worker_args import STARTUP_SECONDS, WorkerArgs

if TYPE_CHECKING:
    from carla_rl.sim.carla.address import ServerAddress
    from carla_rl.training.actor import Actor
    from carla_rl.training.evaluator import Evaluator
    from carla_rl.training.ray.proxy import ActorProxy

HEARTBEAT_SECONDS = 0.25
SNAPSHOT_SECONDS = 1.0  # the most work that a learner's death undoes
PROBE_SECONDS = 2.0  # how often an idle worker checks its server
COMPILE_SECONDS = 600.0  # for torch.compile, at each of the first updates
NOTICE_SECONDS = 0.5  # for the supervisor to notice a suspension that has just ended
NICENESS = 5  # of a worker that should give way where cores are few

# How long an idle worker waits for a message before it looks for work again.
ACTOR_IDLE_SECONDS = 0.02
LEARNER_IDLE_SECONDS = 0.005
EVALUATOR_IDLE_SECONDS = 0.2

# The first learner's commands to the others. Any other number is the progress for an update.
IDLE = -1.0
STOP = -2.0


class _Stopped(BaseException):
    """Unwinds whatever is under way."""


class Worker:
    def __init__(self, channel: Channel, job: WorkerArgs, inbox: list[object], clock: RunClock) -> None:
        self._channel = channel
        self._job = job
        self._inbox = inbox
        self._clock = clock
        self._suspensions_at_heartbeat = self._count_suspensions()
        self._metrics: MetricValues = {}  # sent and cleared with each heartbeat
        self._last_heartbeat = 0.0
        self._last_probe = 0.0
        self._extra_timeout = 0.0
        signal.signal(signal.SIGTERM, lambda *_: self._inbox.append(Stop()))

    def run(self) -> None:
        job = self._job
        if job.ray is None:
            import torch

            torch.set_num_threads(job.learner.threads if job.learner else 1)
        if job.registrations:
            from carla_rl.training.registrations import register_all

            register_all(job.registrations)
        loops = {"actor": self._run_actor, "learner": self._run_learner, "evaluator": self._run_evaluator}
        if job.role == "evaluator":
            os.nice(NICENESS)  # learning comes first
        with contextlib.suppress(_Stopped):
            self._run_through_suspensions(loops[job.role])

    def _run_through_suspensions(self, loop: Callable[[], None]) -> None:
        """A time-out runs on while this process is suspended. That is no fault of the server's, so it connects anew."""
        while True:
            try:
                loop()
                return
            except (SimulatorError, NodeError) as error:
                time.sleep(NOTICE_SECONDS)
                if self._count_suspensions() == self._suspensions_at_heartbeat:
                    raise
                print(f"Connecting again after a pause, in which {error}", flush=True)
            self._heartbeat(connecting=True)

    def _count_suspensions(self) -> int:
        """Those of this process, and those that only the supervisor can notice."""
        return self._clock.count_suspensions() + self._job.shared.suspensions

    def _run_actor(self) -> None:
        actor, server = self._make_actor()
        self._metrics = actor.metrics
        with contextlib.closing(actor):
            self._heartbeat(connecting=True)
            self._channel.send(actor.open())
            while True:
                request = self._request()
                if request is not None:  # the evaluator's turn on this server
                    actor.close()
                    with contextlib.closing(self._make_evaluator()) as evaluator:
                        self._answer(request, evaluator)
                    self._heartbeat(connecting=True)
                    actor.open()
                elif self._job.rate_limiter.actors_may_step:
                    actor.step()
                    self._heartbeat()
                else:
                    self._idle(server, ACTOR_IDLE_SECONDS)

    def _run_learner(self) -> None:
        import torch

        from carla_rl.agents.distributed import DistributedContext
        from carla_rl.training.learner import Learner

        config = self._job.learner
        assert config is not None
        shared = self._job.shared
        rank = self._job.index
        device = torch.device(config.devices[rank])
        if config.uses_servers and device.type == "cpu":
            os.nice(NICENESS)  # no server should wait for its actor
        if config.agent.compile:
            self._extra_timeout = COMPILE_SECONDS
        distributed = DistributedContext.join(rank, len(config.devices), self._job.rendezvous_file, device)
        learner = Learner(config, shared, distributed)
        self._metrics = learner.metrics
        self._channel.send(Ready())

        updates_at_start = learner.algorithm.updates
        updates_at_snapshot = updates_at_start
        snapshot_time = time.monotonic()
        while True:
            # All follow the first learner. They stop together, or the others would find a peer gone.
            command = distributed.broadcast(self._learner_command())
            if command == STOP:
                break
            if command != IDLE:
                learner.update(progress=command)
                if learner.algorithm.updates - updates_at_start > config.agent.compiling_updates:
                    self._extra_timeout = 0.0
            snapshot_is_old = time.monotonic() > snapshot_time + SNAPSHOT_SECONDS
            if rank == 0 and snapshot_is_old and shared.updates > updates_at_snapshot:
                learner.snapshot()
                snapshot_time = time.monotonic()
                updates_at_snapshot = shared.updates
        if rank == 0:
            learner.publish()
            learner.snapshot()

    def _learner_command(self) -> float:
        """What this learner would do next: STOP, IDLE, or an update at this progress."""
        rate_limiter = self._job.rate_limiter
        is_idle = self._job.index == 0 and not rate_limiter.update_is_due
        try:
            self._heartbeat(wait=LEARNER_IDLE_SECONDS if is_idle else 0.0)
        except _Stopped:
            return STOP
        return rate_limiter.progress if rate_limiter.update_is_due else IDLE

    def _run_evaluator(self) -> None:
        assert self._job.evaluator is not None
        with contextlib.closing(self._make_evaluator()) as evaluator:
            self._channel.send(evaluator.open())
            while True:
                request = self._request()
                if request is None:
                    self._idle(self._job.evaluator.server, EVALUATOR_IDLE_SECONDS)
                else:
                    self._answer(request, evaluator)

    def _make_actor(self) -> tuple[Actor | ActorProxy, ServerAddress | None]:
        """The actor, and its server if that is this process's to watch."""
        job = self._job
        assert job.actor is not None
        if job.ray is not None:
            from carla_rl.training.ray.proxy import ActorProxy

            return ActorProxy(job.actor, job.ray, job.shared, job.rate_limiter, self._heartbeat), None
        from carla_rl.training.actor import Actor

        shard = job.shared.replay.shards[job.index]
        return Actor(job.actor, shard, job.shared.policy, job.rate_limiter), job.actor.server

    def _make_evaluator(self) -> Evaluator:
        from carla_rl.training.evaluator import Evaluator

        job = self._job
        assert job.evaluator is not None
        return Evaluator(job.evaluator, job.shared, job.paths, self._heartbeat)

    def _heartbeat(self, connecting: bool = False, wait: float = 0.0) -> None:
        """Tells the supervisor that this process is alive, and reads its messages for up to `wait` seconds.

        Raises _Stopped if told to stop, or if the supervisor is gone. `connecting` announces a long silence.
        """
        if connecting or time.monotonic() > self._last_heartbeat + HEARTBEAT_SECONDS:
            config = self._job.heartbeat
            timeout = config.timeout + config.tick + self._extra_timeout
            if connecting:
                timeout += STARTUP_SECONDS + config.connect
            self._channel.send(HeartbeatMessage(timeout, dict(self._metrics)))
            self._metrics.clear()
            # After a long timeout, the next call restores the usual one at once.
            self._last_heartbeat = 0.0 if connecting else time.monotonic()
        self._inbox += self._channel.receive(wait)
        if self._channel.closed or Stop() in self._inbox:
            raise _Stopped
        self._suspensions_at_heartbeat = self._count_suspensions()

    def _idle(self, server: ServerAddress | None, seconds: float) -> None:
        self._heartbeat(wait=seconds)
        if server is not None and time.monotonic() > self._last_probe + PROBE_SECONDS:
            if server.version(server.timeouts.tick) is None:
                raise SimulatorError(f"the server {server} no longer answers.")
            self._last_probe = time.monotonic()

    def _request(self) -> Evaluate | None:
        message = self._inbox[0] if self._inbox else None
        return message if isinstance(message, Evaluate) else None

    def _answer(self, request: Evaluate, evaluator: Evaluator) -> None:
        """A request stays in the inbox until it is answered."""
        self._channel.send(evaluator.answer(request))
        self._inbox.remove(request)


def _wait_for_job(channel: Channel, inbox: list[object]) -> WorkerArgs | None:
    """None if the worker is no longer needed. Other messages go to `inbox`."""
    channel.send(Spawned())
    while not channel.closed and Stop() not in inbox:
        inbox += channel.receive(1.0)
        for position, message in enumerate(inbox):
            if isinstance(message, WorkerArgs):
                del inbox[position]
                return message
    return None


def main(arguments: Sequence[str]) -> NoReturn:
    """The arguments are the role, its index and the channel's file descriptor."""
    role, index, descriptor = arguments
    resources.name_process(f"{role}-{index}")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resources.end_with_parent()
    continue_when_orphaned()
    resources.keep_freed_memory()
    cli.limit_garbage_collection()
    channel = Channel(socket.socket(fileno=int(descriptor)))
    status = 0
    try:
        inbox: list[object] = []
        job = _wait_for_job(channel, inbox)
        if job is not None:
            with RunClock() as clock:
                Worker(channel, job, inbox, clock).run()
    except Exception as error:
        failure = Failed.of(error)
        status = 1
        channel.send(failure)
        if failure.kind is Exception:
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # the client's threads can abort an interpreter that shuts down normally


if __name__ == "__main__":
    main(sys.argv[1:])
