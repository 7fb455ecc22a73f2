"""What runs on a node of the cluster: the ordinary actor, with a small shard of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from carla_rl.agents.replay.buffer import Rows, Shard
from carla_rl.agents.shared_memory import VersionedBuffer
from carla_rl.errors import CarlaRLError, SimulatorError
from carla_rl.files import write_bytes
from carla_rl.roads import town_cache
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.training.config.schema import FaultConfig
from carla_rl.training.config.workers import ActorConfig
from carla_rl.training.ray.server_restart import restart_if_lost
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.messages import Failed, MetricValues, Ready

MAX_ROWS = 64  # from one call of `collect`
COLLECT_SECONDS = 0.25  # a slow simulator returns what it has by then
CLAIM_SECONDS = 60.0  # how long a predecessor may take to release the server
CLAIM_RETRY_SECONDS = 0.5


class MapBundle(NamedTuple):
    """A town for a node that shares no files with us. Compiled, it needs no `carla` there."""

    name: str
    text: str
    compiled: bytes


@dataclasses.dataclass
class RemoteProgress:
    """What the proxy last read from the rate limiter."""

    warming_up: bool = True
    progress: float = 0.0


def _returns_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns an expected error as a Failed, which the proxy raises again as if it had happened there."""

    @functools.wraps(method)
    def wrapper(self: RemoteActor, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except CarlaRLError as error:
            return Failed.of(error)

    return wrapper


class RemoteActor:
    """A Ray actor around an Actor."""

    def __init__(self, config: ActorConfig, faults: FaultConfig, head: int) -> None:
        """`head` is that of the proxy's shard."""
        self._config = config
        self._faults = faults
        self._policy = VersionedBuffer()
        self._progress = RemoteProgress()
        self._first_unsent_row = head
        self._stack = contextlib.ExitStack()
        self._shard = Shard(config.policy_spec.space_spec, MAX_ROWS + 2, config.num_envs)
        self._shard.begin_at(head)  # so that its seeds follow its predecessor's

    @_returns_failure
    def open(self, bundle: MapBundle | None, plugin_files: dict[str, bytes]) -> Ready:
        import torch

        from carla_rl.training.actor import Actor

        torch.set_num_threads(1)
        resources.keep_freed_memory()
        if bundle is not None:
            town_path = self._write_temporary(f"{bundle.name}.xodr", bundle.text.encode())
            write_bytes(town_cache.cache_path(bundle.text), bundle.compiled)
            self._map_task_setting("towns", lambda town: town_path)
        if plugin_files:
            paths = {name: self._write_temporary(Path(name).name, code) for name, code in plugin_files.items()}
            self._map_task_setting("plugins", lambda name: paths.get(name, name))
        if self._config.server is not None:
            server = self._claim(self._config.server)
            restart_if_lost(server, self._faults.wait, self._faults.retries)
            self._config = dataclasses.replace(self._config, server=server)
        actor = Actor(self._config, self._shard, self._policy, self._progress)
        self._actor = self._stack.enter_context(contextlib.closing(actor))
        return self._actor.open()

    @_returns_failure
    def collect(self, max_rows: int, new_policy: bytes | None, progress: RemoteProgress) -> tuple[Rows, MetricValues]:
        """Takes up to `max_rows` steps in every environment. `new_policy` is None if the one here is the newest."""
        if new_policy is not None:
            self._policy.publish(new_policy)
        self._progress.warming_up = progress.warming_up
        self._progress.progress = progress.progress
        deadline = time.monotonic() + COLLECT_SECONDS
        for _ in range(min(max_rows, MAX_ROWS)):
            self._actor.step()
            if time.monotonic() > deadline:
                break
        _, rows = self._shard.read(self._first_unsent_row, self._shard.head)
        self._first_unsent_row = self._shard.head
        metrics = dict(self._actor.metrics)
        self._actor.metrics.clear()
        return rows, metrics

    def close(self) -> None:
        with contextlib.suppress(SimulatorError):
            self._stack.close()

    def _write_temporary(self, name: str, data: bytes) -> str:
        path = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), name)
        path.write_bytes(data)
        return str(path)

    def _map_task_setting(self, key: str, change: Callable[[str], str]) -> None:
        """Changes each entry of a task's list of files."""
        assert isinstance(self._config.env_spec, TaskEnvSpec)
        task = self._config.env_spec.task
        entries = tuple(change(entry) for entry in getattr(task, key))
        env_spec = TaskEnvSpec(task.model_copy(update={key: entries}))
        self._config = dataclasses.replace(self._config, env_spec=env_spec)

    def _claim(self, server: ServerAddress) -> ServerAddress:
        deadline = time.monotonic() + CLAIM_SECONDS
        while not server.claimed:
            try:
                server = self._stack.enter_context(server.claim())
            except CarlaRLError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(CLAIM_RETRY_SECONDS)
        return server
