"""List the known towns, show one, get CARLA's, fetch one from a server, or generate routes in one."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import signal
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from carla_rl import carla_towns, cli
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

TEXT_WIDTH = 100
ROUTES_PER_SEED = 10_000
MAX_SEED = 99_000  # the numbers of generated routes go up to 10**9


def _list(args: argparse.Namespace) -> None:
    from carla_rl.roads import catalog, town_cache

    towns = catalog.known_towns()
    name_width = max(map(len, towns), default=0)
    for name, path in towns.items():
        origin = "(ours)" if path.parent == town_cache.shipped_folder() else path
        damage = f" (damaged; run `{carla_towns.command(name)}`)" if catalog.is_damaged(path) else ""
        print(f"{name:{name_width}}  {origin}{damage}")
    present = {carla_towns.official_name(name) for name in towns}
    lacking = [town for town in carla_towns.TOWNS if town not in present]
    if lacking:
        print(f"\nStill to get, with `carla-rl maps get [NAME...]`: {', '.join(lacking)}")
    _note_hidden(list(carla_towns.TOWNS))


def _get(args: argparse.Namespace) -> None:
    from carla_rl.roads import catalog

    towns = carla_towns.select(args.names)
    present = [town for town in towns if _is_fetched(town)]
    lacking = [town for town in towns if town not in present]
    if present:
        print(f"Already here: {', '.join(present)}")
    if lacking:
        folder = catalog.fetched_folder()
        with _stopping_cleanly():
            carla_towns.get(lacking, folder, args.wheel, functools.partial(print, flush=True))
        print(f"The towns are in {folder}, with their credit. Use one with --town {lacking[0]}")
        _note_temporary_home()
    _note_hidden(towns)


def _is_fetched(town: str) -> bool:
    from carla_rl.roads import catalog

    path = catalog.fetched_file(town)
    return path is not None and carla_towns.TOWNS[town].matches(path)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Makes `kill` act as Ctrl-C does, so that pip is stopped and its files are removed."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("\nNo town is half-written. Run the same command again to get the rest.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _note_hidden(towns: Sequence[str]) -> None:
    from carla_rl.roads import catalog

    sys.stdout.flush()
    for name, path in catalog.known_towns().items():
        if carla_towns.official_name(name) in towns and (note := catalog.hidden_note(path)):
            print(f"note: {note}", file=sys.stderr)


def _note_temporary_home() -> None:
    if home() != preferred_home():
        print("That folder is temporary, since your home cannot be written. Copy what is in it, or set CARLA_RL_HOME.")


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
    def count(key: str, noun: str) -> str:
        return cli.counted(facts[key], noun)

    x0, y0, z0 = facts["low"]
    x1, y1, z1 = facts["high"]
    route_counts = ", ".join(f"{task} {count}" for task, count in facts["routes"].items())
    limits = f"{', '.join(map(str, facts['speed_limits']))} km/h" if facts["speed_limits"] else "none"
    lines = [
        f"{facts['name']} ({facts['hash']})",
        f"  {count('lanes', 'driving lane')}, {facts['lane_km']:.1f} km in all, with {count('dead_ends', 'dead end')}",
        f"  {count('junctions', 'junction')}, {count('lights', 'traffic light')}, {count('crosswalks', 'crosswalk')}",
        f"  {count('stop_signs', 'stop sign')} ({facts['painted_stops']:,} of them painted), "
        f"{count('yield_signs', 'yield sign')}, {count('speed_signs', 'speed sign')}",
        f"  speed limits: {limits}",
        f"  x from {x0:.0f} to {x1:.0f}, y from {y0:.0f} to {y1:.0f}, height from {z0:.1f} to {z1:.1f} m",
        f"  routes: {route_counts}",
        f"  scenario types for Drive: {len(facts['scenario_types'])}",
        "  warnings:" if facts["warnings"] else "  warnings: none",
    ]
    wrapper = textwrap.TextWrapper(TEXT_WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join([*lines, *map(wrapper.fill, facts["warnings"])])


def _routes(args: argparse.Namespace) -> None:
    from carla_rl.env.plugins import import_plugin
    from carla_rl.env.tasks.drive.sources import GENERATED
    from carla_rl.roads import catalog
    from carla_rl.roads.leaderboard.route_file import as_xml
    from carla_rl.scenarios.generator import BENCH2DRIVE_ONLY, generate

    make_output_folder(args.out.parent)
    check_output(args.out)
    for plugin in args.plugin:
        import_plugin(plugin)
    town = catalog.load(args.town)
    first = GENERATED["train"].start + args.seed * ROUTES_PER_SEED
    specs = [generate(town, first + index, args.types, args.scenarios).spec for index in range(args.count)]
    if args.town.lower().endswith(".xodr"):  # its name alone would not be found again
        specs = [dataclasses.replace(spec, town=str(catalog.find(args.town).resolve())) for spec in specs]
    write_output(args.out, as_xml(specs).encode())

    types = {scenario.type for spec in specs for scenario in spec.scenarios}
    contents = f"routes: {len(specs):,}, scenarios on each: {args.scenarios}, types: {len(types)}"
    print(f"Wrote {args.out} ({contents})", file=message_stream(args.out), flush=True)
    if extra := sorted(types & BENCH2DRIVE_ONLY):
        print(
            f"note: only Bench2Drive's evaluator and carla_rl know {', '.join(extra)}. The Leaderboard's skips them. "
            "Name other types with --types to leave them out.",
            file=sys.stderr,
        )


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("must name a type, as in Accident,ParkingCutIn")
    return names


def _pull(args: argparse.Namespace) -> None:
    from carla_rl.fleet.selection import check_servers
    from carla_rl.roads import catalog, town_cache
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
    town_cache.from_text(text, name, f"{name} of the server {server}")  # refuses a map that does not compile
    path = catalog.pulled_folder() / f"{name}.xodr"
    write_bytes(path, text.encode())
    town_argument = name if catalog.find(name) == path else path  # another town may have the same name
    print(f"Wrote {path}. Use it with --town {town_argument}")
    _note_temporary_home()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.Parser("carla-rl maps", __doc__)
    commands = parser.add_subparsers(dest="action", required=True)
    commands.add_parser("list", help="the towns that can be named").set_defaults(run=_list)
    get = commands.add_parser("get", help="download CARLA's towns; no CARLA installation is needed")
    get.add_argument("names", metavar="NAME", nargs="*", help=f"{', '.join(carla_towns.TOWNS)} (default: all)")
    get.add_argument(
        "--wheel", metavar="FILE", type=cli.path, help=f"use this copy of {carla_towns.WHEEL_NAME}, and no network"
    )
    get.set_defaults(run=_get)
    show = commands.add_parser("show", help="a town's size, and the tasks that fit it")
    show.add_argument("town", metavar="NAME|FILE")
    show.add_argument("--png", metavar="FILE", type=cli.path, help="also draw it, with CARLA's coordinates")
    show.add_argument("--json", action="store_true", help="print one JSON object")
    show.set_defaults(run=_show)
    routes = commands.add_parser("routes", help="write a Leaderboard route file of generated routes")
    routes.add_argument("town", metavar="NAME|FILE")
    routes.add_argument("--out", metavar="FILE", type=cli.path, required=True, help="the XML file to write")
    routes.add_argument(
        "--count", metavar="N", type=cli.bounded_int(1, ROUTES_PER_SEED), default=100, help="routes (default: 100)"
    )
    routes.add_argument(
        "--types", metavar="A,B", type=_names, default=(), help="scenario types (default: all that the town allows)"
    )
    routes.add_argument(
        "--scenarios", metavar="N", type=cli.bounded_int(1, 100), default=1, help="on each route (default: 1)"
    )
    routes.add_argument(
        "--seed", metavar="N", type=cli.bounded_int(0, MAX_SEED), default=0, help="each gives other routes (default: 0)"
    )
    routes.add_argument(
        "--plugin", metavar="FILE", action="append", default=[], help="a Python file or module with types of your own"
    )
    routes.set_defaults(run=_routes)
    pull = commands.add_parser("pull", help="load a town on a server and keep its OpenDRIVE")
    pull.add_argument("name", metavar="NAME")
    pull.add_argument("--server", metavar="HOST:PORT", required=True)
    pull.set_defaults(run=_pull)
    args = parser.parse_args(arguments)
    args.run(args)
    return 0


if __name__ == "__main__":
    cli.run(main)
