"""What every kind of site offers: the spots that suit a type, and a scenario laid out at one."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from carla_rl.scenarios.generator.recipes import Recipe
from carla_rl.scenarios.generator.roads import Piece, Roads
from carla_rl.scenarios.registry import Point
from carla_rl.scenarios.waypoints import Waypoint


class Spot(NamedTuple):
    """A range of a track in which a trigger may lie."""

    track: int
    first: float
    last: float
    details: Any  # for its site's `lay_out`
    weight: float = 1.0


class Layout(NamedTuple):
    pieces: list[Piece]  # that the route must follow, from the trigger on
    parameters: dict[str, Any]


class Site(NamedTuple):
    needs: str  # completes "it needs"
    find: Callable[[Roads, Recipe], Iterable[Spot]]
    lay_out: Callable[
        [Roads, Recipe, Spot, float, random.Random], Layout
    ]  # given the trigger's u; may raise CannotPlace


def point_of(waypoint: Waypoint) -> Point:
    x, y, z, _ = waypoint.pose
    return round(x, 2), round(y, 2), round(z, 2)
