"""Run a lite server: the built-in simulator behind CARLA's protocol, for the real `carla` client.

It lists the towns of `maps list`, apart from our own, and takes any other as OpenDRIVE.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence

from carla_rl import cli
from carla_rl.server.wire import LATEST_PROTOCOL, PROTOCOLS
from carla_rl.sim.carla.address import PORTS_PER_SERVER
from carla_rl.sim.carla.versions import client_version


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl server", __doc__)
    add = parser.add_argument
    add(
        "--port",
        type=cli.bounded_int(1, 65536 - PORTS_PER_SERVER),
        default=2000,
        help="the RPC port; the next two are used too (default: 2000)",
    )
    add("--town", metavar="NAME|FILE", default="Grid", help="the town it starts in (default: Grid)")
    add("--host", default="127.0.0.1", help="the address to listen on; the protocol has no authentication")
    add("--client-version", choices=list(PROTOCOLS), help="the client version to serve (default: the installed one)")
    add("--tick-ms", metavar="MS", type=cli.bounded_int(0), default=0, help="make each tick take this long")
    add("--vehicle", metavar="FILE", type=cli.path, help="a vehicle file, for all its cars (default: the Lincoln)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    # Imported after parsing, so that --help is quick.
    from carla_rl.server.engine import Engine, log
    from carla_rl.server.socket_server import SocketServer, listen
    from carla_rl.sim.config import VehicleConfig

    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    version = flags.client_version or client_version() or ""
    protocol = PROTOCOLS.get(version, LATEST_PROTOCOL)
    vehicle_config = VehicleConfig.read(flags.vehicle) if flags.vehicle else None
    engine = Engine(flags.town, flags.port, protocol, tick_delay=flags.tick_ms / 1000, vehicle_config=vehicle_config)
    server = SocketServer(engine, listen(flags.host, flags.port))
    log.info("lite server for the %s client, listening on %s:%d", protocol.version, flags.host, flags.port)
    server.serve_forever()


if __name__ == "__main__":
    cli.run(main)
