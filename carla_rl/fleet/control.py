"""Starts and stops one server. Only processes and containers that we started are ever ended, by their ids."""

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
from carla_rl.fleet.record import Entry
from carla_rl.sim.carla.address import PORTS, Server

TOKEN = "CARLA_RL_SERVER_TOKEN"
STOP_SECONDS = 5.0  # between SIGTERM and SIGKILL
POLL_SECONDS = 0.2


def taken_port(port: int) -> int | None:
    """The first of a server's three ports that is in use. Unreal answers a taken port with a crash."""
    for each in range(port, port + PORTS):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", each))
            except OSError:
                return each
    return None


def start(entry: Entry) -> Entry:
    """Launches the server, detached from this process, and returns its entry with the ids. Does not wait for it."""
    entry.log.parent.mkdir(parents=True, exist_ok=True)
    command = entry.command
    container = None
    token = uuid.uuid4().hex
    if entry.kind == "docker":
        started = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if started.returncode or not started.stdout.split():
            raise CarlaRLError(
                f"Docker could not start the server on port {entry.port}:\n{started.stderr.strip()}\n"
                "Check that Docker runs, that you may use it, and that the NVIDIA container toolkit is installed."
            )
        container = started.stdout.split()[-1]
        command = ["docker", "logs", "--follow", container]
    with entry.log.open("ab") as log:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **entry.environment, TOKEN: token},
            start_new_session=True,  # CarlaUE4.sh is only a wrapper, so it is the group that must be stopped
        )
    threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie while we live
    return dataclasses.replace(entry, pid=child.pid, token=token, container=container)


def _processes(entry: Entry) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == entry.pid and psutil.Process(pid).environ().get(TOKEN) == entry.token:
                found.append(psutil.Process(pid))
    return found


def _docker(*arguments: str) -> str | None:
    try:
        return subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def is_running(entry: Entry) -> bool:
    if entry.container:
        return (_docker("inspect", "--format", "{{.State.Running}}", entry.container) or "").strip() == "true"
    return _has_processes(entry)


def _has_processes(entry: Entry) -> bool:
    """Looks more than once: a process shows no environment for an instant while it starts another program."""
    for _ in range(3):
        if _processes(entry):
            return True
        time.sleep(0.05)
    return False


def stop(entry: Entry) -> None:
    """Returns once the server is gone, even a frozen one."""
    if entry.container and _docker("rm", "--force", entry.container) is None and is_running(entry):
        raise CarlaRLError(
            f"Docker could not stop the container {entry.container[:12]}. Try `docker rm --force` on it."
        )
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        if entry.pid is None or not _has_processes(entry):
            break
        for number in signals:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(entry.pid, number)
        deadline = time.monotonic() + STOP_SECONDS
        # A dying process loses its environment before its sockets.
        while (_processes(entry) or taken_port(entry.port)) and time.monotonic() < deadline:
            time.sleep(0.05)


def wait_until_up(entry: Entry, seconds: float, leaving: threading.Event | None = None) -> str:
    """Returns the server's version, or raises an error with the end of its log."""
    deadline = time.monotonic() + seconds
    leaving = leaving or threading.Event()
    while (version := entry.server.version()) is None:
        died = not is_running(entry)
        if died or time.monotonic() > deadline or leaving.wait(POLL_SECONDS):
            tail = "\n".join(f"    {line}" for line in entry.log.read_text(errors="replace").splitlines()[-8:])
            what = "exited while starting" if died else f"did not answer within {seconds:g} s"
            raise RunError(f"the server on port {entry.port} {what}. The end of {entry.log}:\n{tail}")
    return version


def is_ours(server: Server) -> bool:
    return record.find(server) is not None


def megabytes(server: Server) -> float:
    """The memory that a server of ours uses; 0 for any other."""
    entry = record.find(server)
    if entry is not None and entry.container:
        usage = _docker("stats", "--no-stream", "--format", "{{.MemUsage}}", entry.container) or ""
        found = re.match(r"\s*([\d.]+)\s*([KMGT])", usage)
        return float(found[1]) * 1024 ** (1 + "KMGT".index(found[2])) / 1e6 if found else 0.0
    total = 0
    for process in _processes(entry) if entry else ():
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def revive(server: Server, seconds: float, retries: int, leaving: threading.Event) -> None:
    """Restarts a server of ours, with back-off, or waits for another's. Returns early if `leaving` is set."""
    deadline = time.monotonic() + seconds
    for attempt in range(retries + 1):
        if (entry := record.find(server)) is None:
            break
        try:
            stop(entry)
            with record.editing() as entries:
                if entry.port not in entries:  # stop_servers.sh came between
                    break
                if taken_port(entry.port) and server.version() is not None:
                    del entries[entry.port]  # somebody has put their own server in its place
                    return
                entry = entries[entry.port] = start(entry)
            wait_until_up(entry, deadline - time.monotonic(), leaving)
            return
        except (CarlaRLError, OSError) as error:
            if attempt == retries or time.monotonic() > deadline:
                raise RunError(f"the server {server} could not be restarted: {error}") from None
            if leaving.wait(2.0**attempt):
                return
    while server.version() is None and not leaving.wait(POLL_SECONDS):
        if time.monotonic() > deadline:
            raise RunError(
                f"the server {server} did not come back within {seconds:g} s. Restart it, or raise faults.wait."
            )
