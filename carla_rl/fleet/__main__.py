"""Start simulator servers three ports apart, or stop the ones that were started.

The servers are Unreal from CARLA_ROOT if that is set, Unreal in Docker with --docker, and lite servers otherwise.
Arguments after `--` go to every server.
"""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.fleet import control, launch_commands, record
from carla_rl.fleet.gpus import installed_gpus
from carla_rl.fleet.record import Entry, Kind
from carla_rl.sim.carla.address import PORTS

STAGGER = {"lite": 0.2, "unreal": 5.0, "docker": 5.0}  # Unreal servers that start together fight over their caches


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl fleet", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("stop", help="stop the servers that `start` started", description="Stop our servers.")
    start = actions.add_parser("start", help="start servers", description=__doc__)
    add = start.add_argument
    add("count", metavar="N", nargs="?", type=cli.whole_number(1, 1024), default=1, help="how many (default: 1)")
    add("--port", type=cli.whole_number(1, 65536 - PORTS), default=2000, help="the first one's port (default: 2000)")
    kinds = start.add_mutually_exclusive_group()
    kinds.add_argument("--lite", action="store_true", help="start lite servers even if CARLA_ROOT is set")
    kinds.add_argument("--docker", action="store_true", help="run carlasim/carla, or the image in CARLA_RL_IMAGE")
    add("--gpus", metavar="0,1", help="the GPUs to spread Unreal servers over (default: all)")
    add("--no-render", action="store_true", help="run Unreal without a renderer (-nullrhi)")
    add("--timeout", metavar="S", type=cli.whole_number(1), default=300, help="for each to answer (default: 300)")
    add("--dry-run", action="store_true", help="print the commands and start nothing")
    return parser


def _gpus(flags: argparse.Namespace, kind: Kind) -> list[int]:
    installed = [gpu.index for gpu in installed_gpus()] if kind != "lite" else []
    if flags.gpus is None:
        return installed
    if not all(part.strip().isdecimal() for part in flags.gpus.split(",")):
        raise CarlaRLError(f"--gpus takes numbers such as 0,1; got '{flags.gpus}'.")
    wanted = [int(part) for part in flags.gpus.split(",")]
    if installed and (missing := set(wanted) - set(installed)):
        raise CarlaRLError(f"there is no GPU {min(missing)}. Choose from {', '.join(map(str, installed))}.")
    return wanted


def _plan(flags: argparse.Namespace, extra: Sequence[str]) -> list[Entry]:
    kind: Kind = "docker" if flags.docker else "unreal" if os.environ.get("CARLA_ROOT") and not flags.lite else "lite"
    ports = range(flags.port, flags.port + PORTS * flags.count, PORTS)
    if ports[-1] + PORTS > 65536:
        raise CarlaRLError(f"{flags.count} servers do not fit above port {flags.port}. Choose a lower --port.")
    gpus: Sequence[int | None] = _gpus(flags, kind) or [None]
    return [
        launch_commands.recipe(kind, port, gpus[i % len(gpus)], not flags.no_render, extra)
        for i, port in enumerate(ports)
    ]


def _start(flags: argparse.Namespace, extra: Sequence[str]) -> None:
    planned = _plan(flags, extra)
    kind = planned[0].kind
    if flags.dry_run:
        print("\n".join(shlex.join(entry.command) for entry in planned))
        return
    launch_commands.check_possible(kind)
    with record.editing() as entries:
        for entry in list(entries.values()):
            if not control.is_running(entry):
                control.stop(entry)  # removes what is left of a container
                del entries[entry.port]
        for entry in planned:
            if ours := [port for port in entries if abs(port - entry.port) < PORTS]:
                raise CarlaRLError(
                    f"a server of ours already runs on port {ours[0]}. Run launch/stop_servers.sh first, or add "
                    f"servers with --port {max(entries) + PORTS}."
                )
            if taken := control.taken_port(entry.port):
                raise CarlaRLError(f"port {taken} is in use by another program. Stop that, or choose another --port.")

    servers = f"{len(planned)} {'lite' if kind == 'lite' else 'Unreal'} server{'s' * (len(planned) > 1)}"
    why = {
        "lite": "" if flags.lite else ", because CARLA_ROOT is not set",
        "unreal": f" from {os.environ.get('CARLA_ROOT')}",
        "docker": f" from the image {launch_commands.image()} (Docker downloads it if it must)",
    }[kind]
    print(f"Starting {servers}{why}.", flush=True)
    if kind == "lite":
        print("A lite server is the built-in simulator behind CARLA's protocol. It is not Unreal.", flush=True)
    started: list[Entry] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for entry in planned:
            time.sleep(STAGGER[kind] if started else 0)
            with record.editing() as entries:
                started.append(control.start(entry))
                entries[entry.port] = started[-1]
        versions = [control.wait_until_up(entry, flags.timeout) for entry in started]
    except BaseException:  # half a fleet would be picked up by the next run
        _stop(started)
        raise
    _print_table(started, versions)
    print("`python -m carla_rl.train` now uses them. Stop them with launch/stop_servers.sh.")


def _print_table(entries: Sequence[Entry], versions: Sequence[str]) -> None:
    rows = [("SERVER", "KIND", "VERSION", "GPU", "ID", "LOG")]
    for entry, version in zip(entries, versions, strict=True):
        identity = entry.container[:12] if entry.container else str(entry.pid)
        gpu = "-" if entry.gpu is None else str(entry.gpu)
        rows.append((str(entry.server), entry.kind, version, gpu, identity, str(entry.log)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _stop(chosen: Sequence[Entry]) -> None:
    with record.editing() as entries:
        for port in [entry.port for entry in chosen if entry.port in entries]:
            control.stop(entries[port])
            del entries[port]


def main(arguments: Sequence[str] | None = None) -> int:
    ours = list(sys.argv[1:] if arguments is None else arguments)
    split = ours.index("--") if "--" in ours else len(ours)
    flags = _parser().parse_args(ours[:split])
    if flags.action == "start":
        _start(flags, ours[split + 1 :])
    elif entries := record.read():
        _stop(entries)
        print(f"Stopped the server{'s' * (len(entries) > 1)} on {', '.join(str(entry.port) for entry in entries)}.")
    else:
        print("No servers of ours are running.")
    return 0


if __name__ == "__main__":
    cli.run(main)
