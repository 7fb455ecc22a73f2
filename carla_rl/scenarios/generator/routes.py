"""Draws whole routes, and keeps those that compile as they were meant."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import random
from collections.abc import Sequence

import numpy as np

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard import planner
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.route_file import RouteSpec
from carla_rl.roads.town import Town
from carla_rl.scenarios.generator import driving
from carla_rl.scenarios.generator.placing import Drawn, Spots, spots_of
from carla_rl.scenarios.generator.roads import Piece, Place, Roads, length_of, roads_of
from carla_rl.scenarios.generator.weather import draw_weather
from carla_rl.scenarios.program import Program, compile_route
from carla_rl.scenarios.registry import ScenarioType, scenario_types
from carla_rl.scenarios.runtime.cues import Condition

ATTEMPTS = 60  # at one route
MIN_LENGTH = 100.0  # of a route, m
RUN_OUT = (10.0, 45.0)  # after the last scenario has ended, m
GAP = (15.0, 40.0)  # from the end of one scenario to where the next may be triggered, m
NEARBY = 400.0  # within which the next scenario is looked for first, m
TRIGGER_TOLERANCE = 10.0  # along the route, in each kilometre; more means that it passes there earlier, m
MIN_WIDTH = 2.2  # of a route's lanes, m
MAX_CURVATURE = 0.3  # 1/m
MIN_TO_STOP_LINE = 12.0  # from the start, m
MEETING_DISTANCE = 2.4  # between the route and a path that crosses or joins it, m
MIN_PATH_TO_MEETING = 15.0  # m


def generate(town: Town, number: int, types: Sequence[str] = (), count: int = 1, parked: float = 0.0) -> Program:
    """The route of that number, with `count` scenarios of these types or of any that the town allows.

    Consecutive numbers take their first scenario's type in turn. `parked` is the share of parking places with a car.
    """
    for name, value, least in (("route's number", number, 0), ("count of scenarios", count, 1)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise CarlaRLError(f"the {name} is {value!r}. Give a whole number from {least}.")
    number = int(number)
    chosen = _chosen(town, types)
    first = spots_of(town, chosen[number % len(chosen)])
    later = [spots for each in chosen if not (spots := spots_of(town, each)).starts_route] if count > 1 else []
    if count > 1 and not later:
        raise CarlaRLError(f"a route can only begin with {first.type.name}. Add another type, or ask for 1 scenario.")
    rng = random.Random(number)
    for _ in range(ATTEMPTS):
        if program := _attempt(town, str(number), first, later, count, parked, rng):
            return program
    if count == 1:
        return _proven(town, first, str(number), parked)
    raise CarlaRLError(
        f"found no route in {town.name} with {count} scenarios after one another, beginning with {first.type.name}. "
        "Each needs a lane that the route has not used before. Ask for fewer, allow more types, or take a larger town."
    )


def types_in(town: Town) -> list[str]:
    """The names of the scenario types that have a place in the town, in alphabetical order."""
    tried = _tried(town)
    if tried.types != scenario_types():
        tried.fitting = [name for name, each in sorted(scenario_types().items()) if _fits(town, each)]
        tried.types = dict(scenario_types())
    return list(tried.fitting)


def _chosen(town: Town, names: Sequence[str]) -> list[ScenarioType]:
    known = scenario_types()
    if isinstance(names, str):
        names = [names]
    if not names and not types_in(town):
        raise CarlaRLError(
            f"{town.name} has no place for any scenario: its roads are too short or too narrow. Try the town City."
        )
    for name in names:
        if name not in known:
            raise CarlaRLError(unknown("scenario type", str(name), known))
        if not _fits(town, known[name]):
            refusal = _tried(town).refusals.get(known[name])
            tried = f"The last place that was tried was skipped, since {refusal}. " if refusal else ""
            raise CarlaRLError(
                f"{town.name} has no place for {name}, which needs {spots_of(town, known[name]).site.needs}. {tried}"
                f"Choose another town, or one of its types: {', '.join(types_in(town)) or 'it has none'}."
            )
    return [known[name] for name in names or types_in(town)]


@dataclasses.dataclass
class _Tried:
    proofs: dict[ScenarioType, int | None]  # for each type, a seed that gives a route
    types: dict[str, ScenarioType]  # those that were registered when `fitting` was listed
    fitting: list[str]
    refusals: dict[ScenarioType, str]  # why each was last skipped


@per_town
def _tried(town: Town) -> _Tried:
    return _Tried({}, {}, [], {})


def _fits(town: Town, scenario_type: ScenarioType) -> bool:
    """Only a route that compiles shows that it does, since a type may refuse a spot of its site."""
    proofs = _tried(town).proofs
    if scenario_type not in proofs:
        spots = spots_of(town, scenario_type)
        seeds = range(ATTEMPTS if spots.all else 0)
        working = (seed for seed in seeds if _attempt(town, "0", spots, [], 1, 0.0, random.Random(f"proof {seed}")))
        proofs[scenario_type] = next(working, None)
    return proofs[scenario_type] is not None


def _proven(town: Town, spots: Spots, route_id: str, parked: float) -> Program:
    """The last resort, for a type that seldom fits."""
    program = _attempt(town, route_id, spots, [], 1, parked, random.Random(f"proof {_tried(town).proofs[spots.type]}"))
    if program is None:
        raise CarlaRLError(f"{spots.type.name} refuses a place that it took before. Draw only from `scenario.rng`.")
    return program


def _attempt(
    town: Town, route_id: str, first: Spots, later: list[Spots], count: int, parked: float, rng: random.Random
) -> Program | None:
    roads = roads_of(town)
    spot = first.choose(rng)
    trigger = Place(spot.track, rng.uniform(spot.first, spot.last))
    drawn = first.draw(spot, trigger.u, 1, rng)
    lead_in = [] if first.starts_route else driving.lead_in(roads, trigger, rng.uniform(*first.recipe.lead_in), rng)
    if drawn is None or lead_in is None:
        return None
    pieces = [*lead_in, *drawn.pieces]
    scenarios = [(length_of(lead_in), drawn)]
    while len(scenarios) < count:
        following = _next_scenario(roads, pieces, later, len(scenarios) + 1, rng)
        if following is None:
            return None
        link, drawn = following
        pieces += link
        scenarios.append((length_of(pieces), drawn))
        pieces += drawn.pieces
    metres = rng.uniform(*RUN_OUT) + max(MIN_LENGTH - RUN_OUT[0] - length_of(pieces), 0.0)
    run_out = driving.run_out(roads, Place(pieces[-1].track, pieces[-1].end), metres, rng)
    if run_out is None:
        return None

    pieces = driving.joined([*pieces, *run_out])
    keypoints = driving.keypoints_of(roads, pieces)
    spans = _planned(roads, pieces, keypoints)
    if spans is None:
        return None
    spec = RouteSpec(route_id, town.name, keypoints, tuple(each.spec for _, each in scenarios), draw_weather(rng))
    program = compile_route(town, spec, parked, spans)
    if program.skipped and count == 1:
        _tried(town).refusals[first.type] = program.skipped[0].reason
    return program if _is_sound(program, scenarios) else None


def _next_scenario(
    roads: Roads, pieces: list[Piece], options: list[Spots], ordinal: int, rng: random.Random
) -> tuple[list[Piece], Drawn] | None:
    """With the pieces that lead to it. Its type is any that has a spot nearby, or else the nearest."""
    gap = driving.drive_on(roads, Place(pieces[-1].track, pieces[-1].end), rng.uniform(*GAP), rng)
    if gap is None:
        return None
    options = rng.sample(options, len(options))
    search = driving.reachable(roads, Place(gap[-1].track, gap[-1].end))
    for _, group in itertools.groupby(search, lambda found: found[0] // NEARBY):
        links = [link for _, link in group]
        for spots, link in itertools.product(options, links):
            track, start, earliest = link[-1]
            on_track = [spot for spot in spots.by_track.get(track, ()) if spot.last >= earliest]
            for spot in rng.sample(on_track, len(on_track)) if on_track else ():
                first = max(spot.first, earliest)
                u = rng.uniform(first, min(spot.last, first + NEARBY / 4))
                drawn = spots.draw(spot, u, ordinal, rng)
                if drawn and _is_fresh(drawn.pieces[0], [*pieces, *gap[:-1], *link[:-1]]):
                    return [*gap, *link[:-1], Piece(track, start, u)], drawn
    return None


def _is_fresh(site: Piece, driven: list[Piece]) -> bool:
    """A trigger fires when the route first passes it, and the official evaluator sets up an obstacle long before."""
    return not any(each.track == site.track and each.start < site.end and site.start - 5 < each.end for each in driven)


def _planned(roads: Roads, pieces: list[Piece], keypoints: np.ndarray) -> list[planner.Span] | None:
    """The planner's own spans, so that a file of the route gives the same; or None if it takes other lanes."""
    try:
        spans = planner.plan(roads.town, keypoints)
    except CarlaRLError:  # a keypoint is also on a lane that overlaps its own
        return None
    meant = [span for piece in pieces for span in roads.spans(piece)]
    lanes, meant_lanes = ([lane for lane, start, end in each if end - start > SPACING] for each in (spans, meant))
    return spans if lanes == meant_lanes else None


def _is_sound(program: Program, scenarios: list[tuple[float, Drawn]]) -> bool:
    """Whether a car can drive it, and each scenario begins where it was meant to and ends before the next.

    `scenarios` have the distances of their triggers.
    """
    points = program.route.points[: int(program.route.length / SPACING)]
    if program.skipped or points["to_light"][0] < MIN_TO_STOP_LINE:
        return False
    if points["width"].min() < MIN_WIDTH or np.abs(points["curvature"]).max() > MAX_CURVATURE:
        return False
    rows = program.tables.scenarios
    for row, following, (meant, drawn) in zip(
        rows, [*rows["trigger"][1:], program.route.length], scenarios, strict=True
    ):
        if abs(row["trigger"] - meant) > TRIGGER_TOLERANCE * max(meant / 1000, 1.0):
            return False
        cues = program.tables.cues[row["cue_first"] :][: row["cue_count"]]
        if cues["value"][cues["condition"] == Condition.PROGRESS.value].max() > following:
            return False
        if drawn.recipe.meets and not _meets(program, row, length_of(drawn.pieces)):
            return False
    return True


def _meets(program: Program, scenario: np.void, metres: float) -> bool:
    """Whether something that the scenario sends comes onto that much of the route, and from some way off."""
    tables = program.tables
    first = int(scenario["trigger"] / SPACING)
    route = program.route.points[first : first + int(metres / SPACING) : round(MEETING_DISTANCE / SPACING)]
    for source in tables.sources[scenario["source_first"] :][: scenario["source_count"]]:
        path = tables.paths[source["path_first"] :][: source["path_count"] : 2]
        squared = (path["x"][:, None] - route["x"]) ** 2 + (path["y"][:, None] - route["y"]) ** 2
        if 2 * source["spacing"] * (squared.min(1) < MEETING_DISTANCE**2).argmax() >= MIN_PATH_TO_MEETING:
            return True
    return False
