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
from carla_rl.errors import STOP_SERVERS, CarlaRLError
from carla_rl.fleet import control, gpus, launch_commands, record
from carla_rl.fleet.record import ServerEntry, ServerKind
from carla_rl.sim.carla.address import PORTS_PER_SERVER

# The pause between starts. Unreal servers that start together contend for their caches.
STAGGER_SECONDS = {"lite": 0.2, "unreal": 5.0, "docker": 5.0}
PORT_LIMIT = 65536
MAX_GPUS = 64


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl fleet", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("stop", help="stop the servers that `start` started", description="Stop our servers.")
    start = actions.add_parser("start", help="start servers", description=__doc__)
    add = start.add_argument
    add("count", metavar="N", nargs="?", type=cli.bounded_int(1, 1024), default=1, help="how many (default: 1)")
    add(
        "--port",
        type=cli.bounded_int(1, PORT_LIMIT - PORTS_PER_SERVER),
        default=2000,
        help="the first one's port (default: 2000)",
    )
    kinds = start.add_mutually_exclusive_group()
    kinds.add_argument("--lite", action="store_true", help="start lite servers even if CARLA_ROOT is set")
    kinds.add_argument("--docker", action="store_true", help="run carlasim/carla, or the image in CARLA_RL_IMAGE")
    add("--gpus", metavar="0,1", help="the GPUs for Unreal, counted within CUDA_VISIBLE_DEVICES (default: all)")
    add("--no-render", action="store_true", help="run Unreal without a renderer (-nullrhi)")
    add("--timeout", metavar="S", type=cli.bounded_int(1), default=300, help="seconds to wait for each (default: 300)")
    add("--dry-run", action="store_true", help="print the commands and start nothing")
    return parser


def _choose_kind(flags: argparse.Namespace) -> ServerKind:
    if flags.docker:
        return "docker"
    if os.environ.get("CARLA_ROOT") and not flags.lite:
        return "unreal"
    return "lite"


def _parse_gpus(text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    if not all(part.strip().isdecimal() for part in parts):
        raise CarlaRLError(f"--gpus takes numbers such as 0,1; got '{text}'.")
    return [int(part) for part in parts]


def _choose_gpus(ordinals: Sequence[int], renders: bool) -> list[gpus.Gpu]:
    """The GPUs for Unreal servers. An empty list leaves the choice to a server, or means that it needs none."""
    installed, _ = gpus.query_driver()
    if not installed and not ordinals and not gpus.is_restricted():
        return []
    unchecked = [gpus.Gpu(index) for index in range(MAX_GPUS)]  # without nvidia-smi, numbers are taken on trust
    visible = gpus.visible_gpus(installed or unchecked)
    if renders and not visible:
        if gpus.mig_is_selected():
            cause = "names a MIG instance, and Unreal needs a whole GPU to render"
        elif installed:
            cause = f"leaves none of this machine's {len(installed)} GPU(s), and Unreal needs one to render"
        else:
            cause = "holds no GPU's number, and `nvidia-smi` lists none"
        raise CarlaRLError(f"{gpus.visibility()} {cause}. Change or unset it, or use --no-render or --lite.")
    gpus.check_ordinals(ordinals, len(visible))
    return [visible[ordinal] for ordinal in ordinals] or visible


def _plan(flags: argparse.Namespace, server_arguments: Sequence[str]) -> list[ServerEntry]:
    """An entry for each server to start. They take the GPUs in turn."""
    kind = _choose_kind(flags)
    ports = range(flags.port, flags.port + PORTS_PER_SERVER * flags.count, PORTS_PER_SERVER)
    if ports[-1] + PORTS_PER_SERVER > PORT_LIMIT:
        raise CarlaRLError(f"{flags.count} servers do not fit above port {flags.port}. Choose a lower --port.")
    ordinals = _parse_gpus(flags.gpus)
    renders = not flags.no_render and launch_commands.has_renderer(server_arguments)
    chosen = [] if kind == "lite" else _choose_gpus(ordinals, renders)
    if kind == "lite" and ordinals:
        print("Lite servers use no GPU, so --gpus has no effect.", file=sys.stderr)
    planned = []
    for index, port in enumerate(ports):
        gpu = chosen[index % len(chosen)] if chosen else None
        planned.append(launch_commands.plan_server(kind, port, gpu, not flags.no_render, server_arguments))
    return planned


def _start(flags: argparse.Namespace, server_arguments: Sequence[str]) -> None:
    planned = _plan(flags, server_arguments)
    kind = planned[0].kind
    if flags.dry_run:
        print("\n".join(shlex.join(entry.command) for entry in planned))
        return
    launch_commands.check_prerequisites(kind)
    with record.edit() as entries:
        _remove_dead(entries)
        _check_ports_free(planned, entries)
    _announce(kind, len(planned), lite_requested=flags.lite)

    started: list[ServerEntry] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it, too, runs the clean-up below
    try:
        for entry in planned:
            if started:
                time.sleep(STAGGER_SECONDS[kind])
            with record.edit() as entries:
                started.append(control.start(entry))
                entries[entry.port] = started[-1]
        versions = [control.wait_until_up(entry, flags.timeout) for entry in started]
    except BaseException:  # half a fleet would be picked up by the next run
        _stop(started)
        raise
    _print_table(started, versions)
    print(f"`python -m carla_rl.train` now uses them. Stop them with {STOP_SERVERS}.")


def _remove_dead(entries: dict[int, ServerEntry]) -> None:
    for entry in list(entries.values()):
        if not control.is_running(entry):
            control.stop(entry)  # removes what is left of a container
            del entries[entry.port]


def _check_ports_free(planned: Sequence[ServerEntry], running: dict[int, ServerEntry]) -> None:
    for entry in planned:
        for port in running:
            if abs(port - entry.port) < PORTS_PER_SERVER:
                raise CarlaRLError(
                    f"a server of ours already runs on port {port}. Run {STOP_SERVERS} first, or add "
                    f"servers with --port {max(running) + PORTS_PER_SERVER}."
                )
        taken = control.first_port_in_use(entry.port)
        if taken:
            raise CarlaRLError(f"port {taken} is in use by another program. Stop that, or choose another --port.")


def _announce(kind: ServerKind, count: int, lite_requested: bool) -> None:
    noun = "servers" if count > 1 else "server"
    if kind == "lite":
        reason = "" if lite_requested else ", because CARLA_ROOT is not set"
        print(f"Starting {count} lite {noun}{reason}.")
        print("A lite server is the built-in simulator behind CARLA's protocol. It is not Unreal.", flush=True)
        return
    if kind == "docker":
        source = f"the image {launch_commands.docker_image()} (Docker downloads it if it must)"
    else:
        source = os.environ["CARLA_ROOT"]
    print(f"Starting {count} Unreal {noun} from {source}.", flush=True)


def _print_table(entries: Sequence[ServerEntry], versions: Sequence[str]) -> None:
    rows = [("SERVER", "KIND", "VERSION", "GPU", "ID", "LOG")]
    for entry, version in zip(entries, versions, strict=True):
        identifier = entry.container[: control.SHORT_ID_LENGTH] if entry.container else str(entry.pid)
        gpu = "-" if entry.gpu is None else str(entry.gpu)
        rows.append((str(entry.server), entry.kind, version, gpu, identifier, str(entry.log)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def _stop(servers: Sequence[ServerEntry]) -> None:
    """Stops what the record now has on their ports, since a run may have restarted them."""
    with record.edit() as entries:
        for server in servers:
            if server.port in entries:
                control.stop(entries[server.port])
                del entries[server.port]


def _stop_all() -> None:
    entries = record.read()
    if not entries:
        print("No servers of ours are running.")
        return
    _stop(entries)
    noun = "servers" if len(entries) > 1 else "server"
    ports = ", ".join(str(entry.port) for entry in entries)
    print(f"Stopped the {noun} on {ports}.")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    flags = _parser().parse_args(arguments[:separator])
    if flags.action == "start":
        _start(flags, server_arguments=arguments[separator + 1 :])
    else:
        _stop_all()
    return 0


if __name__ == "__main__":
    cli.run(main)
