"""Asks a cluster for its nodes and the servers on each. Ray can end its caller, so `main` runs in a child."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import socket
import subprocess
import sys

from carla_rl import __version__
from carla_rl.errors import CarlaRLError
from carla_rl.training.ray.connection import TOKEN_REMEDY, check_ray, connect, token_problem

QUERY_SECONDS = 90
CONNECT_SECONDS = 5
REMEDY = "Start it with `ray start --head`, and give the address that it prints."
# Older versions of Ray try a refused token 20 times, and name the cause only in their log.
QUERY_VARIABLES = {"RAY_NUM_REDIS_GET_RETRIES": "3"}
TOKEN_ERRORS = re.compile("AuthenticationError|InvalidAuthToken|Unauthenticated|RAY_AUTH_TOKEN_PATH")


@dataclasses.dataclass(frozen=True)
class Node:
    ip: str
    cpus: float
    is_local: bool
    ports: list[int]  # of the servers that start_servers.sh started there


def on_node(ip: str) -> dict[str, float]:
    """The `resources` option that pins a Ray task or actor to a node."""
    return {f"node:{ip}": 0.001}


def list_nodes(address: str) -> list[Node]:
    """The cluster's live nodes. Raises if it cannot be used."""
    warning = check_ray()
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not port.isdecimal() or not host or "/" in host:
            raise CarlaRLError(f"--ray takes the head's HOST:PORT, or auto; got '{address}'.")
        try:
            socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        except (OSError, OverflowError):
            raise CarlaRLError(f"no Ray cluster answers at {address}. {REMEDY}") from None
    command = [sys.executable, "-c", f"from {__name__} import main; main()", address]
    environment = {**QUERY_VARIABLES, **os.environ}
    try:
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        raise CarlaRLError(f"the Ray cluster at {address} did not answer in {QUERY_SECONDS} s. {REMEDY}") from None
    if child.returncode and TOKEN_ERRORS.search(child.stdout + child.stderr):
        raise CarlaRLError(
            f"authentication with the Ray cluster at {address} failed: {token_problem()}. {TOKEN_REMEDY}"
        )
    if child.returncode:
        reason = _last_line(child.stderr).rstrip(".")
        raise CarlaRLError(
            f"cannot use the Ray cluster at {address}: {reason}. This machine must be one of its nodes, and every node "
            f"needs the same Python, Ray and carla_rl ({__version__})."
        )
    if warning:
        print(warning, file=sys.stderr)
    return [Node(**node) for node in json.loads(_last_line(child.stdout))]


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _version_and_ports() -> tuple[str, list[int]]:
    """Runs on each node."""
    from carla_rl.fleet import record

    return __version__, [entry.port for entry in record.read()]


def main() -> None:
    """Prints the nodes as JSON, on the last line."""
    ray = connect(sys.argv[1])
    local_id = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    query = ray.remote(num_cpus=0)(_version_and_ports)
    calls = [query.options(resources=on_node(node["NodeManagerAddress"])).remote() for node in alive]
    nodes = []
    for node, (version, ports) in zip(alive, ray.get(calls), strict=True):
        ip = node["NodeManagerAddress"]
        if version != __version__:
            sys.exit(f"the node {ip} has carla_rl {version}")
        nodes.append(Node(ip, node["Resources"].get("CPU", 0), node["NodeID"] == local_id, ports))
    print("\n" + json.dumps([dataclasses.asdict(node) for node in nodes]))
