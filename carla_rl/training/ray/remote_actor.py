"""What runs on a node of the cluster: the ordinary actor, with a small shard of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from carla_rl.agents.replay.buffer import Rows, Shard
from carla_rl.agents.shared_memory import VersionedBuffer
from carla_rl.errors import CarlaRLError, SimulatorError
from carla_rl.files import write_bytes
from carla_rl.fleet import control
from carla_rl.roads import catalog
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.sim.carla.address import Server
from carla_rl.training.config.resolve import Plan
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.messages import Failed, MetricValues, Ready

MOST_ROWS = 64  # in one delivery
DELIVERY_SECONDS = 0.25  # a slow simulator delivers what it has by then
CLAIM_SECONDS = 60.0  # how long a predecessor may take to let go of the server


class MapBundle(NamedTuple):
    """A town for a node that shares no files with us. Compiled, it needs no `carla` there."""

    name: str
    text: str
    compiled: bytes


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns expected errors as a Failed, which the relay raises again as if they had happened there."""

    @functools.wraps(method)
    def report(self: RemoteActor, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except CarlaRLError as error:
            return Failed.of(error)

    return report


def revive() -> None:
    server, seconds, retries = pickle.load(sys.stdin.buffer)
    try:
        control.revive(server, seconds, retries, threading.Event())
    except CarlaRLError as error:
        sys.exit(str(error))


class RemoteActor:
    """A Ray actor. To the Actor inside, it is the ActorContext."""

    def __init__(self, plan: Plan, index: int, head: int) -> None:
        self.plan = plan
        self.policy = VersionedBuffer()
        self.warming_up = True
        self.progress = 0.0
        self._index = index
        self._sent = head
        self._stack = contextlib.ExitStack()
        self._shard = Shard(plan.space_spec, MOST_ROWS + 2, plan.worlds)
        self._shard.begin_at(head)  # so that its seeds follow its predecessor's

    @_reporting
    def open(self, server: Server | None, bundle: MapBundle | None, code: dict[str, bytes]) -> Ready:
        import torch

        from carla_rl.training.actor import Actor

        torch.set_num_threads(1)
        resources.keep_freed_memory()
        if bundle is not None:
            self._unpack(bundle)
        if code:
            self._unpack_plugins(code)
        if server is not None:
            self.plan = dataclasses.replace(self.plan, servers=(self._take(server),) * len(self.plan.servers))
        self._actor = self._stack.enter_context(contextlib.closing(Actor(self, self._index, self._shard)))
        return self._actor.open()

    def _unpack(self, bundle: MapBundle) -> None:
        path = self._store(f"{bundle.name}.xodr", bundle.text.encode())
        write_bytes(catalog.cache_path(bundle.text), bundle.compiled)
        self._change_task("towns", lambda town: path)

    def _unpack_plugins(self, code: dict[str, bytes]) -> None:
        """`code` has the contents of those plugins that are files."""
        self._change_task("plugins", lambda name: self._store(Path(name).name, code[name]) if name in code else name)

    def _store(self, name: str, data: bytes) -> str:
        path = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), name)
        path.write_bytes(data)
        return str(path)

    def _change_task(self, key: str, change: Callable[[str], str]) -> None:
        assert isinstance(self.plan.env_spec, TaskEnvSpec)
        task = self.plan.env_spec.task
        task = task.model_copy(update={key: tuple(map(change, getattr(task, key)))})
        self.plan = dataclasses.replace(self.plan, env_spec=TaskEnvSpec(task))

    def _take(self, server: Server) -> Server:
        """Claims the server, and brings it back if it is lost: the supervisor cannot reach it."""
        faults = self.plan.config.faults
        deadline = time.monotonic() + CLAIM_SECONDS
        while not server.claimed:
            try:
                server = self._stack.enter_context(server.claim())
            except CarlaRLError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        if server.version(server.timeouts.tick) is None:
            # By way of a child: Ray ends a worker's own children with it, and may hide the GPUs from them.
            environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
            command = [sys.executable, "-c", f"from {__name__} import revive; revive()"]
            order = pickle.dumps((server, faults.wait, faults.retries))
            child = subprocess.run(command, input=order, env=environment, stderr=subprocess.PIPE)
            if child.returncode:
                raise SimulatorError(child.stderr.decode(errors="replace").strip())
        return server

    @_reporting
    def collect(self, rows: int, policy: bytes | None, warming_up: bool, progress: float) -> tuple[Rows, MetricValues]:
        """Takes up to `rows` steps in every world. `policy` is None if the version here is still the newest."""
        if policy is not None:
            self.policy.publish(policy)
        self.warming_up = warming_up
        self.progress = progress
        deadline = time.monotonic() + DELIVERY_SECONDS
        for _ in range(min(rows, MOST_ROWS)):
            self._actor.step()
            if time.monotonic() > deadline:
                break
        (_, delivery) = self._shard.read(self._sent, self._shard.head)
        self._sent = self._shard.head
        metrics = dict(self._actor.metrics)
        self._actor.metrics.clear()
        return delivery, metrics

    def close(self) -> None:
        with contextlib.suppress(SimulatorError):
            self._stack.close()
