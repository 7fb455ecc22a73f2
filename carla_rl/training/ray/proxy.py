"""The local stand-in for an actor on the cluster."""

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
from carla_rl.roads import catalog
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.training.ray.nodes import connect
from carla_rl.training.ray.remote_actor import CLAIM_SECONDS, MapBundle, RemoteActor
from carla_rl.training.runtime.messages import Failed, MetricValues, Ready
from carla_rl.training.runtime.worker import STARTING_SECONDS
from carla_rl.training.shared_state import SharedState


class ActorProxy:
    def __init__(self, shared: SharedState, index: int, heartbeat: Heartbeat) -> None:
        self._shared = shared
        self._index = index
        self._heartbeat = heartbeat
        self._plan = shared.plan
        self._shard = shared.replay.shards[index]
        self._version = 0
        self._remote: Any = None
        self.metrics: MetricValues = collections.defaultdict(list)

    def open(self) -> Ready:
        """Waits for as long as the cluster has no room, or the server's node is away."""
        plan = self._plan
        config = self._plan.config
        bundle = self._bundle()
        files = filter(plugins.is_file, config.task.plugins if config.task else ())
        code = {name: Path(name).read_bytes() for name in files}
        self._ray = connect(config.ray)
        server = plan.server_of(self._index)
        options = dict[str, Any](num_cpus=1, scheduling_strategy="SPREAD")
        if server is not None and (ip := self._node_of(server.machine)):
            options["resources"] = {f"node:{ip}": 0.001}
            server = dataclasses.replace(server, host="127.0.0.1")
        self._remote = self._ray.remote(RemoteActor).options(**options).remote(plan, self._index, self._shard.head)
        self._result(self._remote.__ray_ready__.remote(), math.inf)
        patience = STARTING_SECONDS + CLAIM_SECONDS + config.faults.wait + config.timeouts.start + config.timeouts.load
        return self._result(self._remote.open.remote(server, bundle, code), patience)

    def _node_of(self, host: str) -> str | None:
        """The address of the node that `host` names, even if that node is down."""
        nodes = self._ray.nodes()
        if host == "127.0.0.1":
            here = self._ray.get_runtime_context().get_node_id()
            return next(node["NodeManagerAddress"] for node in nodes if node["NodeID"] == here)
        with contextlib.suppress(OSError):
            host = socket.gethostbyname(host)
        return host if any(node["NodeManagerAddress"] == host for node in nodes) else None

    def _bundle(self) -> MapBundle | None:
        if not isinstance(env_spec := self._plan.env_spec, TaskEnvSpec):
            return None
        try:
            path = catalog.find(env_spec.task.towns[self._index % env_spec.num_towns])
        except CarlaRLError:
            return None  # the server may list it
        return MapBundle(path.stem, catalog.read(path), catalog.load(path).as_bytes())

    def step(self) -> None:
        shared = self._shared
        plan = self._plan
        config = self._plan.config
        policy = None
        if shared.policy.version != self._version:
            self._version, policy = shared.policy.read()
        rows = max(int(shared.steps_wanted / plan.actors / plan.worlds), 1)
        call = self._remote.collect.remote(rows, policy, shared.warming_up, shared.progress)
        delivery, metrics = self._result(call, config.faults.heartbeat_timeout + config.timeouts.tick)
        self._shard.extend(delivery)
        for name, values in metrics.items():
            self.metrics[name] += values

    def _result(self, call: Any, patience: float) -> Any:
        deadline = time.monotonic() + patience
        while not self._ray.wait([call], timeout=0.2)[0]:
            self._heartbeat()
            if time.monotonic() > deadline:
                raise NodeError(f"its process on the cluster was silent for {patience:.0f} s")
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayActorError:
            raise NodeError("its process or its node on the cluster died") from None
        if isinstance(result, Failed):
            raise result.kind(result.message)
        return result

    def close(self) -> None:
        """If this process is killed instead, Ray ends the outpost by itself."""
        if self._remote is not None:
            remote = self._remote
            self._remote = None
            self._ray.wait([remote.close.remote()], timeout=3)
            self._ray.kill(remote)
