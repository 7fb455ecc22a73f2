"""What launch/slurm.sh needs to make a Ray cluster of a job's nodes."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from carla_rl import cli
from carla_rl.errors import CarlaRLError, RunError
from carla_rl.training.ray.connection import check_ray, connect

JOIN_SECONDS = 600
POLL_SECONDS = 0.5
SINGLE_NODE_IP = "127.0.0.2"  # Ray replaces 127.0.0.1 by an outside address


def cpus_per_node(text: str) -> list[int]:
    """Expands SLURM_JOB_CPUS_PER_NODE, such as `32(x2),16`."""
    counts = []
    for cpus, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(cpus)] * int(repeats or 1)
    return counts


def ip_towards(hosts: Sequence[str]) -> str:
    """This node's address on the route to the other nodes. Its own name may have several, or a loopback one."""
    if not hosts:
        return SINGLE_NODE_IP
    for host in hosts:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((host, 1))  # picks a route, and sends nothing
            except OSError:
                continue
            ip = probe.getsockname()[0]
        if not ipaddress.ip_address(ip).is_loopback:
            return ip
    raise CarlaRLError(
        f"this node has no IPv4 route to the job's other nodes ({', '.join(hosts)}). Check their NodeAddr in "
        "`scontrol show node`, or submit with --nodes=1."
    )


def _scontrol_show(*arguments: str) -> str:
    result = subprocess.run(["scontrol", "show", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise CarlaRLError(f"`scontrol show {arguments[0]}` failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def _print_layout() -> None:
    """Prints the head's address, then a line for each other node: its name and CPUs."""
    check_ray()
    names = _scontrol_show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    workers = dict(zip(names, cpus_per_node(os.environ["SLURM_JOB_CPUS_PER_NODE"]), strict=True))
    del workers[os.environ["SLURMD_NODENAME"]]
    hosts = re.findall(r"\bNodeAddr=(\S+)", _scontrol_show("node", ",".join(workers))) if workers else []
    print(ip_towards(hosts))
    for name, cpus in workers.items():
        print(name, cpus)


def _wait_for_nodes(address: str, steps: Mapping[str, int]) -> None:
    """Returns once each node has joined or failed. `steps` has the process id of each other node's srun."""
    try:
        ray = connect(address)
    except ConnectionError:
        raise RunError(f"Ray has stopped on this node. Its logs are in {os.environ['RAY_TMPDIR']}.") from None
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        joined = {node["NodeName"] for node in ray.nodes() if node["Alive"]}
        missing = [name for name in steps if name not in joined]
        if not any(psutil.pid_exists(steps[name]) for name in missing) or time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
    if missing:
        print(f"Going on without {', '.join(missing)}, which did not join the cluster.")
    cpus = ray.cluster_resources()["CPU"]
    print(f"The Ray cluster at {address} has {len(joined)} node(s) and {cpus:g} CPUs.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.Parser("launch/slurm.sh", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("layout")
    wait = actions.add_parser("wait")
    wait.add_argument("address")
    wait.add_argument("steps", metavar="NODE=PID", nargs="*")
    flags = parser.parse_args(arguments)
    if flags.action == "layout":
        _print_layout()
    else:
        pairs = [step.split("=") for step in flags.steps]
        _wait_for_nodes(flags.address, {name: int(pid) for name, pid in pairs})
    return 0


if __name__ == "__main__":
    cli.run(main)
