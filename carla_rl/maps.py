"""List the towns that names stand for, show one, or fetch one from a server."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError, unknown


def _list(flags: argparse.Namespace) -> None:
    from carla_rl.roads import catalog

    towns = catalog.known_towns()
    for name, path in towns.items():
        print(f"{name:{max(map(len, towns))}}  {'(ours)' if path.parent == catalog.own_folder() else path}")


def _show(flags: argparse.Namespace) -> None:
    from carla_rl.files import atomic
    from carla_rl.review.town_summary import draw_map, survey
    from carla_rl.roads import catalog

    town = catalog.load(flags.town)
    facts = survey(town)
    if flags.png:
        from PIL import Image

        with atomic(flags.png) as partial:
            Image.fromarray(draw_map(town)).save(partial, "PNG")
    if flags.json:
        print(json.dumps(facts))
        return
    (x0, y0, z0) = facts["low"]
    (x1, y1, z1) = facts["high"]
    print(f"{facts['name']} ({facts['hash']})")
    print(f"  {facts['lanes']:,} driving lanes, {facts['lane_km']:.1f} km in all, with {facts['dead_ends']} dead ends")
    print(f"  {facts['junctions']} junctions, {facts['lights']} traffic lights, {facts['stop_signs']} stop signs")
    print(f"  x from {x0:.0f} to {x1:.0f}, y from {y0:.0f} to {y1:.0f}, height from {z0:.1f} to {z1:.1f} m")
    print(f"  routes: {', '.join(f'{task} {count}' for task, count in facts['routes'].items())}")
    if flags.png:
        print(f"Wrote {flags.png}")


def _pull(flags: argparse.Namespace) -> None:
    from carla_rl.files import write_bytes
    from carla_rl.fleet.selection import check_servers
    from carla_rl.roads import catalog
    from carla_rl.sim.carla import towns
    from carla_rl.sim.carla.address import Server
    from carla_rl.sim.carla.connection import Connection

    with Server.parse(flags.server).claim() as server:
        check_servers([server], print)
        with contextlib.closing(Connection(server)) as connection:
            connection.open()
            listed = towns.listed_towns(connection)
            if flags.name.lower() not in listed:
                raise CarlaRLError(f"on the server {server}: {unknown('town', flags.name, listed.values())}")
            connection.take_over()
            towns.load_listed(connection, listed[flags.name.lower()])
            name, text = towns.current_map(connection)
    catalog.from_text(text, name, f"{name} of the server {server}")
    path = catalog.pulled_folder() / f"{name}.xodr"
    write_bytes(path, text.encode())
    print(f"Wrote {path}. Use it with --town {name if catalog.find(name) == path else path}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.Parser("carla-rl maps", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="the towns that can be named").set_defaults(run=_list)
    show = actions.add_parser("show", help="a town's size, and the tasks that fit it")
    show.add_argument("town", metavar="NAME|FILE")
    show.add_argument("--png", metavar="FILE", type=Path, help="also draw it, with CARLA's coordinates")
    show.add_argument("--json", action="store_true", help="print one JSON object")
    show.set_defaults(run=_show)
    pull = actions.add_parser("pull", help="load a town on a server and keep its OpenDRIVE")
    pull.add_argument("name", metavar="NAME")
    pull.add_argument("--server", metavar="HOST:PORT", required=True)
    pull.set_defaults(run=_pull)
    flags = parser.parse_args(arguments)
    flags.run(flags)
    return 0


if __name__ == "__main__":
    cli.run(main)
