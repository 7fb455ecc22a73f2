"""Restarts a node's server from a Ray worker, without passing on what Ray does to its workers."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

from carla_rl.errors import CarlaRLError, SimulatorError
from carla_rl.fleet import control
from carla_rl.sim.carla.address import ServerAddress

# Ray settings for a worker that may start a server. By default it makes itself nice 15, which it cannot undo without
# privileges, and rewrites CUDA_VISIBLE_DEVICES.
WORKER_VARIABLES = {"RAY_worker_niceness": "0", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def restart_if_lost(server: ServerAddress, timeout: float, retries: int) -> None:
    """The supervisor cannot reach this node's server, so it is brought back from here."""
    if server.version(server.timeouts.tick) is not None:
        return
    # By way of a child: Ray ends a worker's own children with it.
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    raylet_pid = os.getppid()
    arguments = pickle.dumps((server, timeout, retries, raylet_pid))
    child = subprocess.run(command, input=arguments, stderr=subprocess.PIPE)
    if child.returncode:
        raise SimulatorError(child.stderr.decode(errors="replace").strip())


def _take_oom_score_of(pid: int) -> None:
    """Ray makes its workers the first to be killed when memory runs out. Going back needs no privileges."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())


def main() -> None:
    """The entry point of the child process."""
    server, timeout, retries, raylet_pid = pickle.load(sys.stdin.buffer)
    _take_oom_score_of(raylet_pid)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # Ray's workers block it
    try:
        control.restart_or_wait(server, timeout, retries, threading.Event())
    except CarlaRLError as error:
        sys.exit(str(error))
