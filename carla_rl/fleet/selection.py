"""Decides which servers a command uses, and checks them before it starts."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from carla_rl.errors import START_SERVERS, STOP_SERVERS, CarlaRLError, SimulatorError
from carla_rl.fleet import control, record
from carla_rl.sim.carla.address import ServerAddress, ServerInUseError, Timeouts, check_ports_disjoint
from carla_rl.sim.carla.versions import check_version, release, require_client


def choose_servers(sim: str, addresses: Sequence[str], timeouts: Timeouts) -> list[ServerAddress]:
    """The servers that were named, else those that we started. An empty list means the built-in simulator."""
    if sim == "builtin":
        if addresses:
            raise CarlaRLError("--servers cannot go with --sim builtin. Leave out one of them.")
        return []
    if addresses:
        servers = [ServerAddress.parse(address, timeouts) for address in addresses]
        check_ports_disjoint(servers)
        return servers
    entries = record.read()
    for entry in entries:
        if not control.is_running(entry) and entry.server.version() is None:
            raise CarlaRLError(
                f"the server that was started on port {entry.port} is no longer running (its log is {entry.log}). Run "
                f"{STOP_SERVERS} and start the servers again, or use --sim builtin."
            )
    if sim == "carla" and not entries:
        raise CarlaRLError(f"--sim carla needs servers. Run {START_SERVERS}, or give --servers HOST:PORT.")
    return [dataclasses.replace(entry.server, timeouts=timeouts) for entry in entries]


def check_servers(servers: Sequence[ServerAddress], report: Callable[[str], None]) -> None:
    """Each must answer, and match the client's version. This creates no `carla.Client`."""
    require_client()
    for server in servers:
        version = server.version()
        if version is None:
            report(f"Waiting up to {server.timeouts.start:g} s for the server {server}.")
            try:
                version = server.wait()
            except SimulatorError as error:
                raise CarlaRLError(str(error)) from None
        check_version(server, version)
        if release(version) is None:
            report(f"The server {server} names no release ({version}). If the client aborts, install that build's own.")


def check_renders(server: ServerAddress) -> None:
    """A camera crashes an Unreal server that has no renderer."""
    entry = record.find(server)
    if entry is not None and not entry.renders and control.is_running(entry):
        raise CarlaRLError(
            f"the server {server} was started with --no-render, and a camera would crash it. Start it again without "
            "that flag, or use no camera (--obs bev, and task.chase off)."
        )


def claim_first_free(servers: Sequence[ServerAddress], stack: contextlib.ExitStack) -> ServerAddress:
    """Claims the first server that no run is using, until `stack` closes."""
    for server in servers[:-1]:
        with contextlib.suppress(CarlaRLError):
            return stack.enter_context(server.claim())
    return stack.enter_context(servers[-1].claim())


def claim_all_free(
    servers: Sequence[ServerAddress], stack: contextlib.ExitStack, most: int | None = None
) -> list[ServerAddress]:
    """Those that no run is using, until `stack` closes. It is an error if all are in use."""
    claimed: list[ServerAddress] = []
    for server in servers:
        if len(claimed) == most:
            break
        try:
            claimed.append(stack.enter_context(server.claim()))
        except ServerInUseError:
            if not claimed and server is servers[-1]:
                raise
    return claimed
