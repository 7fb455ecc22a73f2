"""Chooses the routes of each type, by a rule that knows nothing of how they are driven."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import zlib
from pathlib import Path

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import RouteSpec, as_xml, read_routes, town_name
from carla_rl.scenarios.generator import generate
from carla_rl.scenarios.generator.routes import types_in
from carla_rl.scenarios.registry import scenario_types

SMALL_TOWNS = ("Town01", "Town02", "Town03", "Town04", "Town05", "Town06", "Town07", "Town10HD")
LARGE_TOWN = "Town12"
_ONLY_BENCH2DRIVE = ("Vanilla", "EnterFlow", "T_Junction", "SequentialLaneChange")  # parts of the names
TYPES = sorted(
    name
    for name, each in scenario_types().items()
    if each.family != "custom" and not any(part in name for part in _ONLY_BENCH2DRIVE)
)
"""The Leaderboard's 38."""


def write_route(training: Path, scenario_type: str, number: int, file: Path) -> None:
    """A published route in a small town, or else a generated one there, or else a published one in Town12.

    The evaluator takes far longer in Town12. Published routes come in the order of a checksum of their keypoints.
    """
    published = [spec for spec in _published(training) if spec.scenarios[0].type == scenario_type]
    small = [spec for spec in published if town_name(spec) in SMALL_TOWNS]
    large = [spec for spec in published if town_name(spec) == LARGE_TOWN]
    if number < len(small):
        spec = small[number]
    elif towns := [town for town in SMALL_TOWNS if scenario_type in types_in(catalog.load(town))]:
        town = towns[(zlib.crc32(scenario_type.encode()) + number) % len(towns)]
        spec = generate(catalog.load(town), number, (scenario_type,)).spec
    elif number < len(large):
        spec = large[number]
    else:
        raise CarlaRLError(
            f"{training} has {len(large)} routes of {scenario_type} in {LARGE_TOWN}, and no small town has a place for "
            "it. Add published training routes, or leave the type out of --types."
        )
    origin = f"published route {spec.id} of {spec.source}" if spec.source else "generated route"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(as_xml([dataclasses.replace(spec, id=file.stem)]) + f"<!-- {origin} -->\n")


def write_batch(files: list[Path], batch: Path) -> None:
    """One file of these routes, with the ids 0, 1 and so on."""
    specs = [read_routes(file)[0] for file in files]
    batch.write_text(as_xml([dataclasses.replace(spec, id=str(number)) for number, spec in enumerate(specs)]))


@functools.cache
def _published(training: Path) -> list[RouteSpec]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of routes with one keypoint
        specs = [spec for spec in read_routes(training) if len(spec.scenarios) == 1]
    distinct: dict[bytes, RouteSpec] = {}  # published sets repeat a route in several weathers
    for spec in specs:
        distinct.setdefault(spec.keypoints.tobytes() + spec.scenarios[0].type.encode(), spec)
    return [distinct[key] for key in sorted(distinct, key=zlib.crc32)]
