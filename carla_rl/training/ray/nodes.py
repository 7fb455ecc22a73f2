"""Asks a cluster for its nodes and the servers on each. Ray can end its caller, so `main` runs in a child."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import logging
import os
import socket
import subprocess
import sys
from typing import Any

from carla_rl import __version__
from carla_rl.errors import CarlaRLError

SURVEY_SECONDS = 90
REMEDY = "Start it with `ray start --head`, and give the address that it prints."


@dataclasses.dataclass(frozen=True)
class Node:
    ip: str
    cpus: float
    is_here: bool
    ports: list[int]  # of the servers that start_servers.sh started there


def connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    return ray


def survey(address: str) -> list[Node]:
    if importlib.util.find_spec("ray") is None:
        raise CarlaRLError("--ray needs Ray. Run: pip install ray")
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not port.isdecimal() or not host or "/" in host:
            raise CarlaRLError(f"--ray takes the head's HOST:PORT, or auto; got '{address}'.")
        try:
            socket.create_connection((host, int(port)), 5).close()
        except (OSError, OverflowError):
            raise CarlaRLError(f"no Ray cluster answers at {address}. {REMEDY}") from None
    command = [sys.executable, "-c", f"from {__name__} import main; main()", address]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        raise CarlaRLError(f"the Ray cluster at {address} did not answer in {SURVEY_SECONDS} s. {REMEDY}") from None
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2].rstrip(".")
        raise CarlaRLError(
            f"cannot use the Ray cluster at {address}: {reason}. This machine must be one of its nodes, and every node "
            f"needs the same Python, Ray and carla_rl ({__version__})."
        )
    return [Node(**node) for node in json.loads(child.stdout.strip().rpartition("\n")[2])]


def _look_around() -> tuple[str, list[int]]:
    from carla_rl.fleet import record

    return __version__, [entry.port for entry in record.read()]


def main() -> None:
    ray = connect(sys.argv[1])
    here = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    look = ray.remote(num_cpus=0)(_look_around)
    answers = ray.get(
        [look.options(resources={f"node:{node['NodeManagerAddress']}": 0.001}).remote() for node in alive]
    )
    nodes = []
    for node, (version, ports) in zip(alive, answers, strict=True):
        if version != __version__:
            sys.exit(f"the node {node['NodeManagerAddress']} has carla_rl {version}")
        nodes.append(Node(node["NodeManagerAddress"], node["Resources"].get("CPU", 0), node["NodeID"] == here, ports))
    print("\n" + json.dumps([dataclasses.asdict(node) for node in nodes]))
