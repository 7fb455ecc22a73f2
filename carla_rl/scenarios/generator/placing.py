"""Where a town allows a scenario type, and one scenario drawn at such a spot."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import math
import random
from typing import Any, NamedTuple

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.route_file import ScenarioSpec
from carla_rl.roads.town import Town
from carla_rl.scenarios.generator import driving, highway_sites, junction_sites, road_sites
from carla_rl.scenarios.generator.recipes import Recipe, recipe_of
from carla_rl.scenarios.generator.roads import Piece, Place, Roads, length_of, roads_of
from carla_rl.scenarios.generator.site import Spot, point_of
from carla_rl.scenarios.registry import ScenarioType
from carla_rl.scenarios.waypoints import CannotPlace

SITES = road_sites.SITES | junction_sites.SITES | highway_sites.SITES


class Drawn(NamedTuple):
    """A scenario with its part of the route."""

    spec: ScenarioSpec
    recipe: Recipe
    pieces: list[Piece]  # from its trigger to where it has ended


class Spots:
    """Those of one type in one town."""

    def __init__(self, roads: Roads, scenario_type: ScenarioType) -> None:
        self._roads = roads
        self.type = scenario_type
        self.recipe = recipe_of(scenario_type)
        site = self.recipe.site or scenario_type.site
        if site not in SITES:
            raise CarlaRLError(f"the scenario type {scenario_type.name} has an {unknown('site', str(site), SITES)}")
        self.site = SITES[site]
        self.starts_route = site == "parking_exit"
        self.all = list(self.site.find(roads, self.recipe))
        self._weights = list(itertools.accumulate(spot.weight for spot in self.all))

    @functools.cached_property
    def by_track(self) -> dict[int, list[Spot]]:
        by_track = collections.defaultdict(list)
        for spot in self.all:
            by_track[spot.track].append(spot)
        return by_track

    def choose(self, rng: random.Random) -> Spot:
        return rng.choices(self.all, cum_weights=self._weights)[0]

    def draw(self, spot: Spot, u: float, ordinal: int, rng: random.Random) -> Drawn | None:
        """The route's scenario of that ordinal, with its trigger at `u`. None if this draw does not fit there."""
        roads = self._roads
        recipe = self.recipe
        try:
            layout = self.site.lay_out(roads, recipe, spot, u, rng)
        except CannotPlace:
            return None
        last = layout.pieces[-1]
        timed = recipe.seconds * min(roads.limit(spot.track, u), highway_sites.TOP_TRAFFIC_SPEED)
        tail = max(recipe.tail, timed - length_of(layout.pieces))
        rest = driving.drive_on(roads, Place(last.track, last.end), tail, rng)
        if rest is None:
            return None
        trigger = roads.waypoint(spot.track, u)
        yaw = round(math.degrees(math.remainder(trigger.pose.yaw, math.tau)), 1)
        parameters = self._parameters(layout.parameters, rng)
        spec = ScenarioSpec(f"{self.type.name}_{ordinal}", self.type.name, (*point_of(trigger), yaw), parameters)
        return Drawn(spec, recipe, [*layout.pieces, *rest])

    def _parameters(self, of_site: dict[str, Any], rng: random.Random) -> dict[str, dict[str, str]]:
        """All of the type's, as a route file has them."""
        values: dict[str, Any] = {name: _draw(rng, *bounds) for name, bounds in self.recipe.ranges.items()}
        values |= {name: rng.choice(options) for name, options in self.recipe.choices.items()} | of_site
        written = {}
        for name, parameter in self.type.parameters.items():
            value = values.get(name, parameter.default)
            if value is inspect.Parameter.empty:
                raise CarlaRLError(
                    f"cannot generate the scenario type {self.type.name}: its site does not give its parameter "
                    f"'{name}'. Give that a default."
                )
            if value is not None:
                written[name] = _attributes(value)
        return written


def spots_of(town: Town, scenario_type: ScenarioType) -> Spots:
    known = _known_spots(town)
    if scenario_type not in known:
        known[scenario_type] = Spots(roads_of(town), scenario_type)
    return known[scenario_type]


@per_town
def _known_spots(town: Town) -> dict[ScenarioType, Spots]:
    return {}


def _draw(rng: random.Random, low: float, high: float) -> float:
    """A whole number between whole numbers."""
    if isinstance(low, int) and isinstance(high, int):
        return rng.randint(low, high)
    return round(rng.uniform(low, high), 2)


def _attributes(value: Any) -> dict[str, str]:
    if isinstance(value, (tuple, list)):
        return dict(zip(("from", "to") if len(value) == 2 else "xyz", map(str, value), strict=False))
    return {"value": str(int(value) if isinstance(value, bool) else value)}
