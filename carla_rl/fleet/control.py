"""Starts, stops and restarts one server. It ends only processes and containers that we started, by their ids."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import socket
import subprocess
import threading
import time
import uuid

import psutil

from carla_rl.errors import CarlaRLError, RunError
from carla_rl.fleet import record
from carla_rl.fleet.record import ServerEntry
from carla_rl.sim.carla.address import PORTS_PER_SERVER, ServerAddress

TOKEN_VARIABLE = "CARLA_RL_SERVER_TOKEN"  # marks the processes of a server that we started
GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL
SERVER_POLL_SECONDS = 0.2
PROCESS_POLL_SECONDS = 0.05
LOG_TAIL_LINES = 8
SHORT_ID_LENGTH = 12  # of a container, as Docker prints it
_BYTES_PER_UNIT = {"K": 1024, "M": 1024**2, "G": 1024**3, "T": 1024**4}  # of `docker stats`


class WaitCancelled(Exception):
    """The caller no longer wants the server. That says nothing about its health."""


def first_port_in_use(first_port: int) -> int | None:
    """The first of a server's three ports that is in use. Unreal crashes if it finds one taken."""
    for port in range(first_port, first_port + PORTS_PER_SERVER):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return port
    return None


def start(entry: ServerEntry) -> ServerEntry:
    """Launches the server, detached from this process, and returns its entry with the ids. Does not wait for it."""
    entry.log.parent.mkdir(parents=True, exist_ok=True)
    command = entry.command
    container = None
    token = uuid.uuid4().hex
    if entry.kind == "docker":
        container = _start_container(entry)
        command = ["docker", "logs", "--follow", container]
    with entry.log.open("ab") as log:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **entry.environment, TOKEN_VARIABLE: token},
            start_new_session=True,  # CarlaUE4.sh is only a wrapper, so it is the group that must be stopped
        )
    threading.Thread(target=child.wait, daemon=True).start()  # reaps it, or it would stay a zombie
    return dataclasses.replace(entry, pid=child.pid, token=token, container=container)


def _start_container(entry: ServerEntry) -> str:
    """Returns the container's id."""
    result = subprocess.run(entry.command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    words = result.stdout.split()
    if result.returncode != 0 or not words:
        raise CarlaRLError(
            f"Docker could not start the server on port {entry.port}:\n{result.stderr.strip()}\n"
            "Check that Docker runs, that you may use it, and that the NVIDIA container toolkit is installed."
        )
    return words[-1]


def _group_processes(entry: ServerEntry) -> list[psutil.Process]:
    """The processes in the server's group that carry its token."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == entry.pid and psutil.Process(pid).environ().get(TOKEN_VARIABLE) == entry.token:
                found.append(psutil.Process(pid))
    return found


def _docker(*arguments: str) -> str | None:
    """The output of a `docker` command, or None if it failed."""
    try:
        return subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def is_running(entry: ServerEntry) -> bool:
    if entry.container:
        output = _docker("inspect", "--format", "{{.State.Running}}", entry.container)
        return output is not None and output.strip() == "true"
    return _has_processes(entry)


def _has_processes(entry: ServerEntry) -> bool:
    """Looks more than once: a process shows no environment for an instant while it starts another program."""
    for _ in range(3):
        if _group_processes(entry):
            return True
        time.sleep(PROCESS_POLL_SECONDS)
    return False


def stop(entry: ServerEntry) -> None:
    """Returns once the server is gone, even a frozen one."""
    if entry.container:
        removed = _docker("rm", "--force", entry.container) is not None
        if not removed and is_running(entry):
            short_id = entry.container[:SHORT_ID_LENGTH]
            raise CarlaRLError(f"Docker could not stop the container {short_id}. Try `docker rm --force` on it.")
    terminate = (signal.SIGTERM, signal.SIGCONT)  # a stopped process handles no signal until it is continued
    kill = (signal.SIGKILL,)
    for signals in (terminate, kill):
        if entry.pid is None or not _has_processes(entry):
            break
        for signal_number in signals:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(entry.pid, signal_number)
        _wait_for_exit(entry)


def _wait_for_exit(entry: ServerEntry) -> None:
    """Waits for the ports too, since a dying process loses its environment before its sockets."""
    deadline = time.monotonic() + GRACE_SECONDS
    while (_group_processes(entry) or first_port_in_use(entry.port)) and time.monotonic() < deadline:
        time.sleep(PROCESS_POLL_SECONDS)


def wait_until_up(entry: ServerEntry, timeout: float, cancelled: threading.Event | None = None) -> str:
    """Returns the server's version, or raises an error with the end of its log. `timeout` is in seconds.

    Raises WaitCancelled once `cancelled` is set.
    """
    deadline = time.monotonic() + timeout
    if cancelled is None:
        cancelled = threading.Event()
    while True:
        version = entry.server.version()
        if version is not None:
            return version
        if cancelled.is_set():
            raise WaitCancelled
        if not is_running(entry):
            raise _start_error(entry, "exited while starting")
        if time.monotonic() > deadline:
            raise _start_error(entry, f"did not answer within {max(timeout, 0):.0f} s")
        cancelled.wait(SERVER_POLL_SECONDS)


def _start_error(entry: ServerEntry, problem: str) -> RunError:
    lines = entry.log.read_text(errors="replace").splitlines()
    tail = "\n".join(f"    {line}" for line in lines[-LOG_TAIL_LINES:])
    return RunError(f"the server on port {entry.port} {problem}. The end of {entry.log}:\n{tail}")


def is_managed(server: ServerAddress) -> bool:
    """Whether we started it, and so may restart it."""
    return record.find(server) is not None


def memory_megabytes(server: ServerAddress) -> float:
    """The memory used by a server that we started; 0 for any other."""
    entry = record.find(server)
    if entry is None:
        return 0.0
    used_bytes = _container_memory(entry.container) if entry.container else _group_memory(entry)
    return used_bytes / 1e6


def _container_memory(container: str) -> float:
    """In bytes. Docker prints, for example, `1.5GiB / 24GiB`."""
    usage = _docker("stats", "--no-stream", "--format", "{{.MemUsage}}", container) or ""
    match = re.match(r"\s*(?P<amount>[\d.]+)\s*(?P<unit>[KMGT])", usage)
    return float(match["amount"]) * _BYTES_PER_UNIT[match["unit"]] if match else 0.0


def _group_memory(entry: ServerEntry) -> float:
    """The resident memory of the server's processes, in bytes."""
    total = 0
    for process in _group_processes(entry):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def restart_or_wait(server: ServerAddress, timeout: float, retries: int, cancelled: threading.Event) -> None:
    """Restarts a server that we started, with exponential back-off, or waits for any other to come back.

    Raises RunError after `timeout` seconds. Returns early if `cancelled` is set.
    """
    deadline = time.monotonic() + timeout
    for attempt in range(retries + 1):
        entry = record.find(server)
        if entry is None:
            break
        try:
            stop(entry)
            with record.edit() as entries:
                if entry.port not in entries:  # stop_servers.sh has run in the meantime
                    break
                if first_port_in_use(entry.port) and server.version() is not None:
                    del entries[entry.port]  # somebody has put their own server in its place
                    return
                entry = start(entry)
                entries[entry.port] = entry
            wait_until_up(entry, deadline - time.monotonic(), cancelled)
            return
        except WaitCancelled:
            return
        except (CarlaRLError, OSError) as error:
            if cancelled.is_set():
                return
            if attempt == retries or time.monotonic() > deadline:
                raise RunError(f"the server {server} could not be restarted: {error}") from None
            back_off_seconds = 2.0**attempt
            if cancelled.wait(back_off_seconds):
                return
    while server.version() is None and not cancelled.wait(SERVER_POLL_SECONDS):
        if time.monotonic() > deadline:
            raise RunError(
                f"the server {server} did not come back within {timeout:g} s. Restart it, or raise faults.wait."
            )
