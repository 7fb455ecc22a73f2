"""List the known towns, show one, or fetch one from a server."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
from collections.abc import Sequence
from typing import Any

from carla_rl import cli
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import (
    check_output,
    home,
    make_output_folder,
    message_stream,
    preferred_home,
    write_bytes,
    write_output,
)


def _list(args: argparse.Namespace) -> None:
    from carla_rl.roads import catalog

    towns = catalog.known_towns()
    name_width = max(map(len, towns), default=0)
    for name, path in towns.items():
        origin = "(ours)" if path.parent == catalog.shipped_folder() else path
        print(f"{name:{name_width}}  {origin}")


def _show(args: argparse.Namespace) -> None:
    from carla_rl.review.town_summary import draw_map, summarise_town
    from carla_rl.roads import catalog

    if args.png:
        make_output_folder(args.png.parent)
        check_output(args.png)
    town = catalog.load(args.town)
    facts = summarise_town(town)
    if args.png:
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(draw_map(town)).save(png, "PNG")
        write_output(args.png, png.getvalue())
    if args.json:
        print(json.dumps(facts))
        return
    messages = message_stream(args.png)
    print(_describe(facts), file=messages)
    if args.png:
        print(f"Wrote {args.png}", file=messages)


def _describe(facts: dict[str, Any]) -> str:
    x0, y0, z0 = facts["low"]
    x1, y1, z1 = facts["high"]
    route_counts = ", ".join(f"{task} {count}" for task, count in facts["routes"].items())
    return (
        f"{facts['name']} ({facts['hash']})\n"
        f"  {facts['lanes']:,} driving lanes, {facts['lane_km']:.1f} km in all, with {facts['dead_ends']} dead ends\n"
        f"  {facts['junctions']} junctions, {facts['lights']} traffic lights, {facts['stop_signs']} stop signs\n"
        f"  x from {x0:.0f} to {x1:.0f}, y from {y0:.0f} to {y1:.0f}, height from {z0:.1f} to {z1:.1f} m\n"
        f"  routes: {route_counts}"
    )


def _pull(args: argparse.Namespace) -> None:
    from carla_rl.fleet.selection import check_servers
    from carla_rl.roads import catalog
    from carla_rl.sim.carla import towns
    from carla_rl.sim.carla.address import ServerAddress
    from carla_rl.sim.carla.connection import Connection

    with ServerAddress.parse(args.server).claim() as server:
        check_servers([server], print)
        with contextlib.closing(Connection(server)) as connection:
            connection.open()
            listed = towns.listed_towns(connection)
            if args.name.lower() not in listed:
                raise CarlaRLError(f"on the server {server}: {unknown('town', args.name, listed.values())}")
            connection.take_over()
            towns.load_listed(connection, listed[args.name.lower()])
            name, text = towns.current_map(connection)
    catalog.from_text(text, name, f"{name} of the server {server}")  # refuses a map that does not compile
    path = catalog.pulled_folder() / f"{name}.xodr"
    write_bytes(path, text.encode())
    town_argument = name if catalog.find(name) == path else path  # another town may have the same name
    print(f"Wrote {path}. Use it with --town {town_argument}")
    if home() != preferred_home():
        print("That folder is temporary, since your home cannot be written. Copy the file, or set CARLA_RL_HOME.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.Parser("carla-rl maps", __doc__)
    commands = parser.add_subparsers(dest="action", required=True)
    commands.add_parser("list", help="the towns that can be named").set_defaults(run=_list)
    show = commands.add_parser("show", help="a town's size, and the tasks that fit it")
    show.add_argument("town", metavar="NAME|FILE")
    show.add_argument("--png", metavar="FILE", type=cli.path, help="also draw it, with CARLA's coordinates")
    show.add_argument("--json", action="store_true", help="print one JSON object")
    show.set_defaults(run=_show)
    pull = commands.add_parser("pull", help="load a town on a server and keep its OpenDRIVE")
    pull.add_argument("name", metavar="NAME")
    pull.add_argument("--server", metavar="HOST:PORT", required=True)
    pull.set_defaults(run=_pull)
    args = parser.parse_args(arguments)
    args.run(args)
    return 0


if __name__ == "__main__":
    cli.run(main)
