"""Sites between junctions."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from carla_rl.scenarios.generator.recipes import Recipe
from carla_rl.scenarios.generator.roads import MIN_WIDTH, OTHER_SIDE, SIDES, STEP, Beside, Piece, Place, Roads
from carla_rl.scenarios.generator.site import Layout, Site, Spot
from carla_rl.scenarios.types import KMH
from carla_rl.scenarios.waypoints import CannotPlace, Side

MIN_RADIUS = 30.0  # of a road on which a car can pass something, m
MAX_STREET_LIMIT = 61 * KMH  # of a road with pedestrians and parked cars
MIN_SECONDS_TO_SITE = 3.0  # from the trigger, at the limit
MIN_ROOMY_SAMPLES = 40  # with fewer, a town's cramped spots are used too
MAX_WEIGHT = 150.0  # a longer stretch is not chosen more often, m
BEND = (20.0, 90.0, math.radians(15))  # from so far after the trigger to so far, the road turns at least so much
MIN_SHARED_WIDTH = 2.95  # of a lane that oncoming cars cut into, m
PARKING_BEHIND = 15.0  # of a car that pulls out, m
SEQUENCE_LENGTH = 140.0  # for two lane changes, m
PASSING_SECONDS = 6.0  # in the oncoming lane, from rest


class _Stretch(NamedTuple):
    end: float  # the u up to which the road is suitable
    side: Side


Condition = Callable[[Roads, Side], np.ndarray]
"""For each sample, whether it suits a scenario of this `direction`."""


def _has(roads: Roads, side: Side, what: Beside) -> np.ndarray:
    return roads.samples[side] & what.value > 0


def _is_street(roads: Roads) -> np.ndarray:
    return roads.samples["limit"] < MAX_STREET_LIMIT


def _is_gentle(roads: Roads) -> np.ndarray:
    return roads.samples["curvature"] < 1 / MIN_RADIUS


def _any_road(roads: Roads, side: Side) -> np.ndarray:
    return np.ones(len(roads.samples), bool)


def _roadside(roads: Roads, side: Side) -> np.ndarray:
    return _has(roads, side, Beside.KERB) & _is_street(roads) & _is_gentle(roads)


def _parking(roads: Roads, side: Side) -> np.ndarray:
    return _has(roads, side, Beside.PARKING) & _is_gentle(roads)


def _beside_lane(roads: Roads, side: Side) -> np.ndarray:
    return _has(roads, side, Beside.OPEN_LANE) & _is_gentle(roads)


def _two_lanes(roads: Roads, side: Side) -> np.ndarray:
    """The obstacle is in the outer lane on its side."""
    return _beside_lane(roads, OTHER_SIDE[side]) & ~_has(roads, side, Beside.LANE)


def _two_way(roads: Roads, side: Side) -> np.ndarray:
    return _has(roads, OTHER_SIDE[side], Beside.ONCOMING) & ~_has(roads, side, Beside.LANE) & _is_gentle(roads)


def _two_way_parking(roads: Roads, side: Side) -> np.ndarray:
    return _two_way(roads, side) & _parking(roads, side)


def _wide_two_way(roads: Roads, side: Side) -> np.ndarray:
    return _two_way(roads, side) & (roads.samples["width"] >= MIN_SHARED_WIDTH)


def _three_lanes(roads: Roads, side: Side) -> np.ndarray:
    samples = roads.samples
    is_open = _has(roads, side, Beside.OPEN_LANE)
    neighbours = roads.town.layout[side][samples["lane"]]
    return is_open & np.isin(neighbours, samples["lane"][is_open])


def _before_a_bend(roads: Roads, side: Side) -> np.ndarray:
    near, far, turn = BEND
    yaw = roads.samples["yaw"]
    return np.abs(np.roll(yaw, -round(far / STEP)) - np.roll(yaw, -round(near / STEP))) > turn


def _inside_parking(roads: Roads, side: Side) -> np.ndarray:
    is_inside = roads.samples["u"] >= PARKING_BEHIND + STEP
    for steps in range(1, round(PARKING_BEHIND / STEP) + 1):
        is_inside &= np.roll(_parking(roads, side), steps)
    return is_inside


def _least_lengths(recipe: Recipe, limit: Any) -> dict[str, Any]:
    """Of the parameters that take up road, at one limit or at an array of them. Faster roads need more warning."""
    least: dict[str, Any] = {name: low for name, (low, _) in recipe.lengths.items()}
    if "distance" in least:
        least["distance"] = np.clip(MIN_SECONDS_TO_SITE * limit, *recipe.lengths["distance"])
    return least


def _oncoming_reach(limit: Any) -> Any:
    """How far beyond an obstacle the oncoming flow begins, unless a junction comes first."""
    return 1.5 * limit / KMH + 30


def _runs(roads: Roads, is_in: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last index of each run of such samples on one track."""
    is_joined = is_in[1:] & is_in[:-1] & (np.diff(roads.samples["track"]) == 0)
    return np.flatnonzero(is_in & ~np.append(False, is_joined)), np.flatnonzero(is_in & ~np.append(is_joined, False))


def _find(
    roads: Roads,
    recipe: Recipe,
    *,
    along: Condition,
    at_trigger: Condition = _any_road,
    extent: float = 0.0,
    has_oncoming_flow: bool = False,
) -> Iterator[Spot]:
    """With an oncoming flow, it prefers spots where the whole flow fits: no car then appears close to the ego."""
    samples = roads.samples
    u = samples["u"]
    least = sum(_least_lengths(recipe, samples["limit"]).values())
    for side in SIDES:
        if side not in recipe.sides:
            continue
        is_suitable = along(roads, side) & (samples["width"] >= MIN_WIDTH)
        _, lasts = _runs(roads, is_suitable)
        if not len(lasts):
            continue
        end = u[lasts[np.minimum(np.searchsorted(lasts, np.arange(len(u))), len(lasts) - 1)]]
        is_trigger = is_suitable & at_trigger(roads, side) & (u >= STEP)
        beyond = np.full(len(u), max(recipe.extent, extent))
        if has_oncoming_flow:
            roomy = np.maximum(beyond, _oncoming_reach(samples["limit"]))
            if (is_trigger & (u + least + roomy <= end)).sum() >= MIN_ROOMY_SAMPLES:
                beyond = roomy
        for first, last in zip(*_runs(roads, is_trigger & (u + least + beyond <= end)), strict=True):
            stretch = _Stretch(float(end[first] - beyond[last] + recipe.extent), side)
            weight = min(u[last] - u[first] + STEP, MAX_WEIGHT)
            yield Spot(int(samples["track"][first]), float(u[first]), float(u[last]), stretch, float(weight))


def _lay_out(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    least = _least_lengths(recipe, roads.limit(spot.track, u))
    spare = max(spot.details.end - u - recipe.extent - sum(least.values()), 0.0)
    lengths = {}
    for name, (_, high) in recipe.lengths.items():
        extra = rng.uniform(0, min(high - least[name], spare))
        spare -= extra
        lengths[name] = int(least[name] + extra) if high > least[name] else high
    end = min(u + sum(lengths.values()) + recipe.extent, roads.tracks[spot.track].length)
    return Layout([Piece(spot.track, u, end)], {**lengths, "direction": spot.details.side})


def _gap_to_pass(roads: Roads, recipe: Recipe, spot: Spot, u: float) -> float:
    """Between two oncoming cars: what they drive while the ego passes, and the road that it takes."""
    return PASSING_SECONDS * roads.limit(spot.track, u) + recipe.extent - 20


def _lay_out_two_way(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    layout = _lay_out(roads, recipe, spot, u, rng)
    if recipe.is_ours:
        greatest = _gap_to_pass(roads, recipe, spot, u) * rng.uniform(1.15, 1.5)
        layout.parameters["frequency"] = rng.randint(30, 65), round(greatest)
    return layout


def _lay_out_cyclists(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    """Every oncoming gap is the same, so each must do."""
    layout = _lay_out(roads, recipe, spot, u, rng)
    layout.parameters["frequency"] = round(_gap_to_pass(roads, recipe, spot, u) * rng.uniform(1.0, 1.3))
    return layout


def _lay_out_changes(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    pieces = []
    place = Place(spot.track, u)
    room = 0.0
    for _ in range(2):
        change_u = place.u + room + rng.uniform(5, 15)
        neighbour = roads.change(place.track, change_u, spot.details.side)
        if neighbour is None:
            raise CannotPlace("there is no room to change lanes")
        pieces.append(Piece(*place, change_u))
        room = roads.change_length(place.track, change_u)
        place = neighbour
    return Layout([*pieces, Piece(*place, min(place.u + room, roads.tracks[place.track].length))], {})


def _site(needs: str, lay_out: Callable[..., Layout] = _lay_out, **conditions: Any) -> Site:
    return Site(needs, functools.partial(_find, **conditions), lay_out)


_TWO_WAY = "a long road with one lane each way"

SITES = {
    "road": _site("a long road between junctions", along=_any_road),
    "roadside": _site("a street with a limit of up to 60 km/h", along=_roadside),
    "two_lanes": _site("a long road with two lanes in one direction", along=_two_lanes),
    "beside_lane": _site("a long road with two lanes in one direction", along=_beside_lane),
    "two_way": _site(_TWO_WAY, _lay_out_two_way, along=_two_way, has_oncoming_flow=True),
    "two_way_cyclists": _site(_TWO_WAY, _lay_out_cyclists, along=_two_way),
    "two_way_parking": _site(
        f"{_TWO_WAY} and a parking lane", _lay_out_two_way, along=_two_way_parking, has_oncoming_flow=True
    ),
    "parking": _site("a long parking lane", along=_parking),
    "parking_exit": _site("a parking lane", along=_parking, at_trigger=_inside_parking),
    "bend": _site(f"a bend in {_TWO_WAY}", along=_wide_two_way, at_trigger=_before_a_bend),
    "lane_changes": _site(
        "a long road with three lanes in one direction", _lay_out_changes, along=_three_lanes, extent=SEQUENCE_LENGTH
    ),
}
