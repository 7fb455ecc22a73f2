"""The main loop of a child process: an actor, the learner or the evaluator."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING, Literal

from carla_rl.errors import SimulatorError
from carla_rl.runs.folder import RunPaths
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.messages import Channel, Evaluate, Failed, HeartbeatMessage, MetricValues, Ready, Stop

if TYPE_CHECKING:
    from carla_rl.sim.carla.address import Server
    from carla_rl.training.actor import Actor
    from carla_rl.training.ray.proxy import ActorProxy
    from carla_rl.training.shared_state import SharedState

BEAT_SECONDS = 0.25
SNAPSHOT_SECONDS = 1.0  # the most work that a learner's death undoes
PROBE_SECONDS = 2.0  # how often an idle worker checks on its server
STARTING_SECONDS = 120.0  # for imports and compiling, on top of the usual patience
COMPILING_SECONDS = 600.0  # for torch.compile, at each of the first updates
IDLE, STOP = -1.0, -2.0  # the first learner's orders to the others; any other is the progress for an update

Role = Literal["actor", "learner", "evaluator"]


@dataclasses.dataclass(frozen=True)
class Job:
    role: Role
    index: int
    shared: SharedState
    paths: RunPaths
    rendezvous_file: str = ""  # where several learners find one another


class _Stopped(BaseException):
    """Unwinds whatever is under way."""


class Worker:
    def __init__(self, channel: Channel, job: Job, inbox: list[object]) -> None:
        self._channel = channel
        self._job = job
        self._inbox = inbox
        self._shared = job.shared
        self._plan = job.shared.plan
        self._pending: MetricValues = {}
        self._last_beat = self._last_probe = self._more_patience = 0.0
        signal.signal(signal.SIGTERM, lambda *_: self._inbox.append(Stop()))

    def run(self) -> None:
        if self._job.role != "actor" or not self._plan.config.ray:
            import torch

            torch.set_num_threads(self._plan.learner_threads if self._job.role == "learner" else 1)
        with contextlib.suppress(_Stopped):
            {"actor": self._act, "learner": self._learn, "evaluator": self._evaluate}[self._job.role]()

    def _heartbeat(self, connecting: bool = False, wait: float = 0.0) -> None:
        """Shows the supervisor that this process lives, hears from it, and stops if told to or if it is gone."""
        if connecting or time.monotonic() > self._last_beat + BEAT_SECONDS:
            config = self._plan.config
            patience = config.faults.heartbeat_timeout + (config.timeouts.tick if self._plan.servers else 0)
            patience += self._more_patience
            if connecting:
                patience += STARTING_SECONDS + config.timeouts.start + config.timeouts.load
            self._channel.send(HeartbeatMessage(patience, dict(self._pending)))
            self._pending.clear()
            self._last_beat = 0.0 if connecting else time.monotonic()
        self._inbox += self._channel.receive(wait)
        if self._channel.closed or Stop() in self._inbox:
            raise _Stopped

    def _idle(self, server: Server | None, seconds: float) -> None:
        self._heartbeat(wait=seconds)
        if server is not None and time.monotonic() > self._last_probe + PROBE_SECONDS:
            if server.version(server.timeouts.tick) is None:
                raise SimulatorError(f"the server {server} no longer answers.")
            self._last_probe = time.monotonic()

    def _request(self) -> Evaluate | None:
        return self._inbox.pop(0) if self._inbox and isinstance(self._inbox[0], Evaluate) else None  # type: ignore[return-value]

    def _actor(self) -> tuple[Actor | ActorProxy, Server | None]:
        """The actor, and its server if that is this process's to watch."""
        shared = self._shared
        index = self._job.index
        if self._plan.config.ray:
            from carla_rl.training.ray.proxy import ActorProxy

            return ActorProxy(shared, index, self._heartbeat), None
        from carla_rl.training.actor import Actor

        return Actor(shared, index, shared.replay.shards[index]), self._plan.server_of(index)

    def _act(self) -> None:
        actor, server = self._actor()
        self._pending = actor.metrics
        with contextlib.closing(actor):
            self._heartbeat(connecting=True)
            self._channel.send(actor.open())
            while True:
                if request := self._request():  # the evaluator's turn on this server
                    from carla_rl.training.evaluator import Evaluator

                    actor.close()
                    with contextlib.closing(Evaluator(self._shared, self._job.paths, self._heartbeat)) as evaluator:
                        self._channel.send(evaluator.evaluate(request.final))
                    self._heartbeat(connecting=True)
                    actor.open()
                elif self._shared.actors_may_step:
                    actor.step()
                    self._heartbeat()
                else:
                    self._idle(server, 0.02)

    def _learn(self) -> None:
        import torch

        from carla_rl.agents.distributed import DistributedContext
        from carla_rl.training.learner import Learner

        shared = self._shared
        config = self._plan.config
        rank = self._job.index
        if self._plan.servers and self._plan.devices[rank] == "cpu":
            os.nice(5)  # where cores are few, no server should wait for its actor
        self._more_patience = COMPILING_SECONDS if config.agent.compile else 0.0
        distributed = DistributedContext.join(
            rank, config.learners, self._job.rendezvous_file, torch.device(self._plan.devices[rank])
        )
        learner = Learner(shared, distributed)
        self._pending = learner.metrics
        self._channel.send(Ready())
        saved_at = time.monotonic()
        saved_updates = learner.algorithm.updates
        done = 0
        while True:
            try:
                self._heartbeat(wait=0.005 if rank == 0 and not shared.update_is_due else 0.0)
                wish = shared.progress if shared.update_is_due else IDLE
            except _Stopped:
                wish = STOP
            if (
                order := distributed.broadcast(wish)
            ) == STOP:  # they stop together, or the others would find a peer gone
                break
            if order != IDLE:
                learner.update(order)
                if (done := done + 1) > 2 * config.agent.policy_delay:
                    self._more_patience = 0.0
            if rank == 0 and shared.updates > saved_updates and time.monotonic() > saved_at + SNAPSHOT_SECONDS:
                learner.snapshot()
                saved_at = time.monotonic()
                saved_updates = shared.updates
        if rank == 0:
            learner.publish()
            learner.snapshot()

    def _evaluate(self) -> None:
        from carla_rl.training.evaluator import Evaluator

        os.nice(5)  # where cores are few, learning comes first
        with contextlib.closing(Evaluator(self._shared, self._job.paths, self._heartbeat)) as evaluator:
            self._channel.send(evaluator.open())
            while True:
                if request := self._request():
                    self._channel.send(evaluator.evaluate(request.final))
                else:
                    self._idle(self._plan.evaluator_server, 0.2)


def main() -> None:
    """The arguments are the role and its index (for `ps`), and the channel's descriptor."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resources.end_with_parent()
    resources.keep_freed_memory()
    channel = Channel(socket.socket(fileno=int(sys.argv[-1])))
    status = 0
    try:
        inbox: list[object] = []
        while not inbox and not channel.closed:
            inbox = channel.receive(1.0)
        if inbox and isinstance(job := inbox.pop(0), Job):
            Worker(channel, job, inbox).run()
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
    from carla_rl.training.runtime.worker import main as imported_main  # so that Job is the class that pickle knows

    imported_main()
