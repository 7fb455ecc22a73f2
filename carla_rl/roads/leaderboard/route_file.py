"""Reads and writes the Leaderboard's route files. Positions are in CARLA's frame, in metres, and yaw is in degrees."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
import re
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast
from xml.parsers import expat

import numpy as np

from carla_rl import carla_towns
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path, read_text

DEFAULT_WEATHER = {
    "cloudiness": 50.0,
    "precipitation": 0.0,
    "precipitation_deposits": 0.0,
    "wind_intensity": 0.0,
    "sun_azimuth_angle": 0.0,
    "sun_altitude_angle": 70.0,
    "fog_density": 0.0,
    "fog_distance": 0.0,
    "fog_falloff": 0.0,
    "wetness": 0.0,
    "scattering_intensity": 0.0,
    "mie_scattering_scale": 0.0,
    "rayleigh_scattering_scale": 0.0331,
    "dust_storm": 0.0,
}
"""The fields of `carla.WeatherParameters`, with the values that they have where a file leaves them out."""

NUMBERED_TYPES = {
    "Scenario10": "OppositeVehicleTakingPriority",
    "Scenario9": "SignalizedJunctionRightTurn",
    "Scenario8": "SignalizedJunctionLeftTurn",
    "Scenario7": "OppositeVehicleRunningRedLight",
    "Scenario6": "ParkedObstacleTwoWays",
    "Scenario5": "HardBreakRoute",
    "Scenario4": "VehicleTurningRoute",
    "Scenario3": "DynamicObjectCrossing",
    "Scenario2": "HardBreakRoute",
    "Scenario1": "ControlLoss",
}
"""The nearest 2.x type to each of Leaderboard 1.0's, in their order of precedence."""

MAX_LISTED_IDS = 8  # in a message
_ARCHIVES = (".gz", ".tgz", ".tar", ".zip")
_POSITION = ("x", "y", "z")
_POSE = (*_POSITION, "yaw")


@dataclasses.dataclass(frozen=True)
class ScenarioSpec:
    """A scenario as a file describes it."""

    name: str
    type: str
    trigger: tuple[float, float, float, float]  # x, y, z and yaw
    parameters: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)  # each tag's attributes


@dataclasses.dataclass(frozen=True, eq=False)
class RouteSpec:
    """A route as a file describes it."""

    id: str
    town: str  # as written; see `town_name`
    keypoints: np.ndarray  # (n, 3): x, y and z
    scenarios: tuple[ScenarioSpec, ...] = ()
    weathers: tuple[Mapping[str, float], ...] = ()  # by increasing `route_percentage`; none means DEFAULT_WEATHER
    source: str = ""  # the file's path within the folder that was read, or its name
    optional_scenarios: bool = False  # they are the whole town's: those on the route apply, and the first at a place


_TownScenarios = dict[str, tuple[ScenarioSpec, ...]]


def read_routes(
    path: str | os.PathLike[str], ids: str | None = None, scenarios_json: str | os.PathLike[str] | None = None
) -> list[RouteSpec]:
    """The routes of a file, or of all the XML files in a folder at any depth, in the order of their paths.

    `ids` selects some, as in "0,3-5". `scenarios_json` has the scenarios of Leaderboard 1.0 routes; by default, it is
    the one such file beside them.
    """
    path = expand_path(path)
    scenario_files = _ScenarioFiles(None if scenarios_json is None else expand_path(scenarios_json))
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path raises if it may not look)
    routes = []
    for file in _route_files(path) if is_folder else [path]:
        source = file.relative_to(path).as_posix() if is_folder else file.name
        for route in _read_file(file, source, scenario_files):
            if len(route.keypoints) > 1:
                routes.append(route)
            elif is_folder:  # published training sets have a few
                _warn(f"left out route {route.id} of {file}, which has fewer than two keypoints")
            else:
                raise CarlaRLError(
                    f"cannot read route {route.id} of {file}: it has fewer than two keypoints. Add its start and goal."
                )
    if not routes:
        raise CarlaRLError(f"no route in {path} has two keypoints. Add their starts and goals.")
    if scenarios_json is not None and not scenario_files.is_used:
        _warn(f"{scenarios_json} is not used, since the routes in {path} are not in the format of Leaderboard 1.0")
    return routes if ids is None else _select(routes, ids, path, is_folder)


def town_name(spec: RouteSpec) -> str:
    """The name or path that `catalog.load` takes for a route's town."""
    return _town_name(spec.town)


def as_xml(routes: Sequence[RouteSpec]) -> str:
    """The text of a route file in the format of Leaderboard 2.x."""
    root = ET.Element("routes")
    for route in routes:
        element = ET.SubElement(root, "route", id=route.id, town=route.town)
        if route.weathers:
            weathers = ET.SubElement(element, "weathers")
            for weather in route.weathers:
                ET.SubElement(weathers, "weather", _attributes(list(weather), list(weather.values())))
        waypoints = ET.SubElement(element, "waypoints")
        for keypoint in route.keypoints:
            ET.SubElement(waypoints, "position", _attributes(_POSITION, keypoint))
        scenarios = ET.SubElement(element, "scenarios", {"optional": "true"} if route.optional_scenarios else {})
        for scenario in route.scenarios:
            child = ET.SubElement(scenarios, "scenario", name=scenario.name, type=scenario.type)
            ET.SubElement(child, "trigger_point", _attributes(_POSE, scenario.trigger))
            for tag, attributes in scenario.parameters.items():
                ET.SubElement(child, tag, dict(attributes))
    ET.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ET.tostring(root, encoding="unicode")}\n'


def _attributes(names: Sequence[str], values: Sequence[float]) -> dict[str, str]:
    return {name: repr(float(value)) for name, value in zip(names, values, strict=True)}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _town_name(written: str) -> str:
    if written.lower().endswith(".xodr"):
        return written
    name = written.rpartition("/")[2]
    official = carla_towns.official_name(re.sub("(?i)_opt$", "", name))  # a layered map has the same roads
    return official or name


def _is_visible(name: str, suffix: str = "") -> bool:
    """Whether a name has this suffix, and is not one of the hidden copies that macOS and editors leave."""
    return name.lower().endswith(suffix) and not name.startswith(".")


def _refuse_folder(error: OSError) -> NoReturn:
    raise CarlaRLError(f"cannot read the folder {error.filename}: {error.strerror}. Check its permissions.") from None


def _route_files(folder: Path) -> list[Path]:
    files = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        real_path = Path(parent).resolve()
        if real_path in visited:  # through a link
            folders.clear()
            continue
        visited.add(real_path)
        folders[:] = sorted(filter(_is_visible, folders))
        files += [Path(parent, name) for name in names if _is_visible(name, ".xml")]
    if not files:
        raise CarlaRLError(
            f"the folder {folder} has no route files (*.xml). Give a folder that has some, unpacking any archive first."
        )
    return sorted(files)


def _read_file(file: Path, source: str, scenario_files: _ScenarioFiles) -> list[RouteSpec]:
    routes = []
    for number, element in enumerate(_route_elements(file), 1):
        try:
            route = _route(element, file, source)
        except CarlaRLError as error:
            name = element.get("id", "").strip() or f"number {number}"
            raise CarlaRLError(f"cannot read route {name} of {file}: {error}") from None
        if element.find("waypoints") is None and element.find("scenarios") is None:  # Leaderboard 1.0
            scenarios = scenario_files.scenarios(file, route.town)
            route = dataclasses.replace(route, scenarios=scenarios, optional_scenarios=True)
        routes.append(route)
    for route_id, count in collections.Counter(route.id for route in routes).items():
        if count > 1:
            _warn(f"{count} routes in {file} have the id {route_id}, so that it selects them all")
    return routes


def _route_elements(file: Path) -> list[ET.Element]:
    if file.suffix.lower() in _ARCHIVES:
        raise CarlaRLError(f"{file} is an archive. Unpack it, and give the folder.")
    text = read_text(file, "route file")
    advice = "Give a Leaderboard route file, or a folder with no other XML files."
    if not text.strip():
        raise CarlaRLError(f"the route file {file} is empty. {advice}")
    root = _parse(text, file)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    routes = list(root.iter("route"))
    if not routes:
        raise CarlaRLError(f"{file} has no <route> in its <{root.tag}>. {advice}")
    if root.tag != "route":
        for child in root:
            if next(child.iter("route"), None) is None:
                _warn(f"ignored <{child.tag}> in {file}, which is no <route>")
    return routes


def _parse(text: str, file: Path) -> ET.Element:
    """XML allows nothing before its declaration, but a pasted file often has blank lines there."""
    document = text.lstrip()
    parser: ET.XMLPullParser[ET.Element] = ET.XMLPullParser(["start", "end"])
    elements = []
    open_route = ""
    try:
        parser.feed(document)
        for event, element in cast("Iterable[tuple[str, ET.Element]]", parser.read_events()):
            elements.append(element)
            if element.tag == "route":
                open_route = element.get("id", "") if event == "start" else ""
        parser.close()
    except ET.ParseError as error:
        line = error.position[0] + text.removesuffix(document).count("\n")
        where = f"route {open_route} of {file}" if open_route else f"the route file {file}"
        raise CarlaRLError(
            f"cannot read {where}: it is not complete XML ({expat.ErrorString(error.code)}, at line {line}). "
            "Correct that, or copy the file again."
        ) from None
    return elements[0]


def _route(element: ET.Element, file: Path, source: str) -> RouteSpec:
    route_id = _text(element.attrib, "id", "it")
    town = _text(element.attrib, "town" if "town" in element.attrib or "map" not in element.attrib else "map", "it")
    where = f"route {route_id} of {file}"
    for child in element:
        if child.tag not in ("waypoints", "waypoint", "scenarios", "weathers", "weather"):
            _warn(f"ignored <{child.tag}> in {where}")
    keypoints = _keypoints(element)
    scenarios = [_scenario(each, n, where) for n, each in enumerate(_children(element, "scenarios", "scenario"), 1)]
    is_optional = element.find("scenarios[@optional='true']") is not None
    weathers = [_weather(each.attrib, file) for each in element.findall("weathers/*")]  # published files misspell it
    weathers += [_weather({"route_percentage": "0", **each.attrib}, file) for each in element.findall("weather")]
    weathers.sort(key=lambda weather: weather["route_percentage"])
    return RouteSpec(route_id, town, keypoints, tuple(scenarios), tuple(weathers), source, is_optional)


def _keypoints(route: ET.Element) -> np.ndarray:
    positions = route.findall("waypoint")
    if route.find("waypoints") is not None:
        if positions:
            raise CarlaRLError("it has both <waypoints> and a <waypoint>. Make that a <position> in <waypoints>.")
        positions = _children(route, "waypoints", "position")
    elif not positions:
        raise CarlaRLError("it has no keypoints. Add <waypoints> with two or more <position x y z>.")
    return np.array([_numbers(each.attrib, _POSITION, f"keypoint {n}") for n, each in enumerate(positions, 1)])


def _children(route: ET.Element, group: str, tag: str) -> list[ET.Element]:
    children = route.findall(f"{group}/*")
    for child in children:
        if child.tag != tag:
            raise CarlaRLError(f"its <{group}> holds a <{child.tag}>. Only <{tag}> belongs there.")
    return children


def _scenario(element: ET.Element, number: int, where: str) -> ScenarioSpec:
    kind = _text(element.attrib, "type", f"scenario {element.get('name') or number}")
    name = element.get("name", "").strip() or f"{kind}_{number}"
    triggers = element.findall("trigger_point")
    if not triggers:
        raise CarlaRLError(f"scenario {name} has no trigger. Add <trigger_point x y z yaw>.")
    if len(triggers) > 1:
        _warn(f"scenario {name} in {where} has several trigger points; as in the Leaderboard, the first counts")
    x, y, z, yaw = _numbers(triggers[0].attrib, _POSE, f"the trigger point of scenario {name}")
    parameters = {}
    for child in element:
        if child.tag in parameters:
            _warn(f"scenario {name} in {where} has several <{child.tag}>; as in the Leaderboard, the last counts")
        if child.tag != "trigger_point":
            parameters[child.tag] = {key: value.strip() for key, value in child.attrib.items()}
    return ScenarioSpec(name, kind, (x, y, z, yaw), parameters)


def _weather(attributes: Mapping[str, str], file: Path) -> dict[str, float]:
    names = ["route_percentage", *(name for name in attributes if name in DEFAULT_WEATHER)]
    for name in sorted(attributes.keys() - {*names, "id"}):
        _warn(f"ignored '{name}' in {file}, which is no weather parameter")
    if "id" in attributes and len(names) == 1:
        _warn(f"ignored the weather '{attributes['id']}' in {file}, which has a name but no parameters")
    given = dict(zip(names, _numbers(attributes, names, "a weather"), strict=True))
    return {"route_percentage": 0.0, **DEFAULT_WEATHER, **given}


def _text(attributes: Mapping[str, Any], name: str, owner: str) -> str:
    text = str(attributes.get(name, "")).strip()
    if not text:
        raise CarlaRLError(f"{owner} has no '{name}'. Add it.")
    return text


def _numbers(attributes: Mapping[str, Any], names: Sequence[str], owner: str) -> list[float]:
    numbers = []
    for name in names:
        text = _text(attributes, name, owner)
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise CarlaRLError(f'{owner} has {name}="{text}". Write a finite number, such as -12.5.')
        numbers.append(number)
    return numbers


def _select(routes: list[RouteSpec], ids: str, path: Path, is_folder: bool) -> list[RouteSpec]:
    """A range follows a file's order, as in the Leaderboard. In a folder, it follows the ids' own."""
    known = list(dict.fromkeys(route.id for route in routes))
    if is_folder:
        known.sort(key=_natural_order)
    wanted: set[str] = set()
    for item in ids.split(","):
        matches = _matching_ids(item.strip(), known)
        if not matches:
            listed = ", ".join(known[:MAX_LISTED_IDS]) + (", ..." if len(known) > MAX_LISTED_IDS else "")
            raise CarlaRLError(
                f"'{item.strip()}' is neither the id of a route in {path} nor a range from one id to a later one. "
                f"Choose from {listed}, as in '0,3-5'."
            )
        wanted.update(matches)
    return [route for route in routes if route.id in wanted]


def _natural_order(route_id: str) -> list[str | int]:
    """Puts route_9 before route_10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", route_id)]


def _matching_ids(item: str, known: list[str]) -> list[str]:
    """An id may itself have a dash."""
    if item in known:
        return [item]
    for dash in re.finditer("-", item):
        first = item[: dash.start()].strip()
        last = item[dash.end() :].strip()
        if first in known and last in known:
            return known[known.index(first) : known.index(last) + 1]
    return []


class _ScenarioFiles:
    """Finds the scenario files of Leaderboard 1.0 routes, and reads each once."""

    def __init__(self, given: Path | None) -> None:
        self._given = given
        self._by_folder: dict[Path, tuple[Path, _TownScenarios] | None] = {}
        self._warned: set[str] = set()

    @property
    def is_used(self) -> bool:
        return bool(self._by_folder)

    def scenarios(self, route_file: Path, town: str) -> tuple[ScenarioSpec, ...]:
        folder = (self._given or route_file).parent
        if folder not in self._by_folder:
            self._by_folder[folder] = self._read(folder)
        found = self._by_folder[folder]
        if found is None:
            self._warn_once(
                f"{route_file} has no scenarios: Leaderboard 1.0 keeps them in a JSON file. Put that file beside it."
            )
            return ()
        file, by_town = found
        scenarios = by_town.get(_town_name(town), ())
        if not scenarios:
            self._warn_once(f"the routes of {route_file} have no scenarios in {town}, since {file} lists none")
        return scenarios

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _warn(message)

    def _read(self, folder: Path) -> tuple[Path, _TownScenarios] | None:
        if self._given:
            return self._given, _read_scenarios(self._given)
        files = [file for file in sorted(folder.glob("*")) if _is_visible(file.name, ".json") and file.is_file()]
        files = [file for file in files if '"available_scenarios"' in read_text(file, "scenario file")]
        if len(files) > 1:
            names = ", ".join(file.name for file in files)
            raise CarlaRLError(f"{folder} has several scenario files: {names}. Keep only one beside the routes.")
        return (files[0], _read_scenarios(files[0])) if files else None


def _read_scenarios(file: Path) -> _TownScenarios:
    text = read_text(file, "scenario file")
    try:
        return _town_scenarios(json.loads(text))
    except json.JSONDecodeError as error:
        cause = f"it is not complete JSON ({error}). Correct that." if text.strip() else "it is empty. Copy it again."
    except KeyError as error:
        cause = f"{error} is missing. Give a scenario file of Leaderboard 1.0."
    except (TypeError, AttributeError):
        cause = "'available_scenarios' must be a list of objects that map a town to its scenarios. Correct that."
    except CarlaRLError as error:
        cause = str(error)
    raise CarlaRLError(f"cannot read the scenario file {file}: {cause}")


def _town_scenarios(document: Any) -> _TownScenarios:
    groups: dict[str, list[Any]] = {}
    for towns in document["available_scenarios"]:
        for town, listed in towns.items():
            groups.setdefault(_town_name(town), []).extend(listed)
    ranks = {kind: rank for rank, kind in enumerate(NUMBERED_TYPES)}
    by_town = {}
    for town, listed in groups.items():
        scenarios: list[ScenarioSpec] = []
        for group in sorted(listed, key=lambda group: ranks.get(group["scenario_type"], len(ranks))):
            kind = _text(group, "scenario_type", f"a scenario of {town}")
            for number, event in enumerate(group["available_event_configurations"], 1):
                x, y, z, yaw = _numbers(event["transform"], _POSE, f"event {number} of {kind} in {town}")
                scenarios.append(ScenarioSpec(f"{kind}_{number}", NUMBERED_TYPES.get(kind, kind), (x, y, z, yaw)))
        by_town[town] = tuple(scenarios)
    return by_town
