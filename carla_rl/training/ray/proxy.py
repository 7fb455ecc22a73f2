"""The local proxy of an actor on the cluster. It loads no torch."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import socket
import time
from pathlib import Path
from typing import Any

from carla_rl.env import plugins
from carla_rl.errors import CarlaRLError, NodeError
from carla_rl.evaluation.envs import Heartbeat
from carla_rl.roads import catalog, town_file
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.training.config.workers import ActorConfig, RayConfig
from carla_rl.training.rate_limiter import RateLimiter
from carla_rl.training.ray import server_restart
from carla_rl.training.ray.connection import connect
from carla_rl.training.ray.nodes import on_node
from carla_rl.training.ray.remote_actor import CLAIM_SECONDS, MapBundle, RemoteActor, RemoteProgress
from carla_rl.training.runtime.messages import Failed, MetricValues, Ready
from carla_rl.training.runtime.worker_args import STARTUP_SECONDS
from carla_rl.training.shared_state import SharedState

POLL_SECONDS = 0.2
CLOSE_SECONDS = 3


class ActorProxy:
    """Has the interface of an Actor, and forwards to a RemoteActor."""

    def __init__(
        self,
        config: ActorConfig,
        ray_config: RayConfig,
        shared: SharedState,
        rate_limiter: RateLimiter,
        heartbeat: Heartbeat,
    ) -> None:
        self._config = config
        self._ray_config = ray_config
        self._shard = shared.replay.shards[config.index]
        self._policy = shared.policy
        self._rate_limiter = rate_limiter
        self._heartbeat = heartbeat
        self._sent_policy_version = 0
        self._remote: Any = None
        self.metrics: MetricValues = collections.defaultdict(list)

    def open(self) -> Ready:
        """Waits for as long as the cluster has no room, or the server's node is away."""
        faults = self._ray_config.faults
        timeouts = self._ray_config.timeouts
        bundle = self._map_bundle()
        plugin_files = self._plugin_files()
        self._ray = connect(self._ray_config.address)

        options: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        config = self._config
        if config.server is not None:
            node_ip = self._node_of(config.server.machine)
            if node_ip:
                options["resources"] = on_node(node_ip)
                options["runtime_env"] = {"env_vars": server_restart.WORKER_VARIABLES}
                config = dataclasses.replace(config, server=dataclasses.replace(config.server, host="127.0.0.1"))
        self._remote = self._ray.remote(RemoteActor).options(**options).remote(config, faults, self._shard.head)
        self._wait_for(self._remote.__ray_ready__.remote(), math.inf)
        timeout = STARTUP_SECONDS + CLAIM_SECONDS + faults.wait + timeouts.start + timeouts.load
        return self._wait_for(self._remote.open.remote(bundle, plugin_files), timeout)

    def step(self) -> None:
        """Has the remote actor take its share of the steps that the rate limiter allows."""
        ray_config = self._ray_config
        rate_limiter = self._rate_limiter
        new_policy = None
        if self._policy.version != self._sent_policy_version:
            self._sent_policy_version, new_policy = self._policy.read()
        max_rows = max(int(rate_limiter.steps_allowed / ray_config.num_actors / self._config.num_envs), 1)
        progress = RemoteProgress(rate_limiter.warming_up, rate_limiter.progress)
        call = self._remote.collect.remote(max_rows, new_policy, progress)
        rows, metrics = self._wait_for(call, ray_config.faults.heartbeat_timeout + ray_config.timeouts.tick)
        self._shard.extend(rows)
        for name, values in metrics.items():
            self.metrics[name] += values

    def close(self) -> None:
        """If this process is killed instead, Ray ends the remote actor by itself."""
        if self._remote is not None:
            remote = self._remote
            self._remote = None
            self._ray.wait([remote.close.remote()], timeout=CLOSE_SECONDS)
            self._ray.kill(remote)

    def _node_of(self, host: str) -> str | None:
        """The address of the node that `host` names, even if that node is down."""
        nodes = self._ray.nodes()
        if host == "127.0.0.1":
            local_id = self._ray.get_runtime_context().get_node_id()
            return next(node["NodeManagerAddress"] for node in nodes if node["NodeID"] == local_id)
        with contextlib.suppress(OSError):
            host = socket.gethostbyname(host)
        return host if any(node["NodeManagerAddress"] == host for node in nodes) else None

    def _map_bundle(self) -> MapBundle | None:
        env_spec = self._config.env_spec
        if not isinstance(env_spec, TaskEnvSpec):
            return None
        try:
            path = catalog.find(env_spec.task.towns[self._config.index % env_spec.num_towns])
        except CarlaRLError:
            return None  # the server may list it
        return MapBundle(path.stem, catalog.read(path), town_file.as_bytes(catalog.load(path)))

    def _plugin_files(self) -> dict[str, bytes]:
        """The contents of those plugins that are files, by name."""
        env_spec = self._config.env_spec
        if not isinstance(env_spec, TaskEnvSpec):
            return {}
        return {name: Path(name).read_bytes() for name in env_spec.task.plugins if plugins.is_file(name)}

    def _wait_for(self, call: Any, timeout: float) -> Any:
        """The result of a remote call. Heartbeats go on meanwhile."""
        deadline = time.monotonic() + timeout
        while True:
            finished, _ = self._ray.wait([call], timeout=POLL_SECONDS)
            if finished:
                break
            self._heartbeat()
            if time.monotonic() > deadline:
                raise NodeError(f"its process on the cluster was silent for {timeout:.0f} s")
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayActorError:
            raise NodeError("its process or its node on the cluster died") from None
        if isinstance(result, Failed):
            raise result.kind(result.message)
        return result
