"""The road around each point of a route: the lanes beside it, and its speed limit."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl import carla_towns
from carla_rl.jit import inner, kernel
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.routes import CORRIDOR
from carla_rl.roads.town import LaneType, Town

DEFAULT_LIMIT = 30 / 3.6  # m/s
MAX_STRIP_WIDTH = 1.0  # of a gutter or a painted strip that does not separate the lanes on either side of it, m
MIN_NEXT_LANE_WIDTH = 1.5  # a lane that is opening or closing does not count as the next lane while it is narrower, m
MAX_LANES_ASIDE = 16

_LIMIT = np.dtype([("s", "f8"), ("limit", "f8")])
_ACROSS = np.dtype(
    [("lane", "i4"), ("piece", "i4"), ("s", "f8"), ("centre", "f8"), ("width", "f8"), ("use", "i4")], align=True
)
"""A lane in a cross-section of the road. `centre` is metres to the right of the route's point."""

# What a lane is to the route.
_LEGAL = 0
_ONCOMING = 1
_STRIP = 2
_NO_ROAD = 3

# Rows of `_Tables.uses`
_SAME_WAY = 0
_OTHER_WAY = 1


class _Tables(NamedTuple):
    limits: np.ndarray  # _LIMIT, by lane and s
    first_limit: np.ndarray  # of each lane, and one more
    uses: np.ndarray  # (2, lanes)


def speed_limit(town: Town, lane: int, s: float) -> float:
    """In m/s: that of the last speed sign, or else of the road's record, or else 30 km/h.

    CARLA ignores the records, so they do not count in its own towns.
    """
    tables = _tables(town)
    return _limit_at(tables.limits, tables.first_limit, int(lane), float(s))


def corridor_of(town: Town, points: np.ndarray, lane_s: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A CORRIDOR for each ROUTE_POINT, which lies `offsets` metres to the right of its lane at `lane_s`.

    A point that is nearer to a neighbour of its lane gets that neighbour as its `lane`, with its `width`.
    """
    corridor = np.empty(len(points), CORRIDOR)
    section = np.full(2 * MAX_LANES_ASIDE + 1, -1, _ACROSS)
    network = (town.lanes, town.points, town.layout)
    _fill(network, tuple(_tables(town)), points, lane_s, offsets, section, corridor)
    return corridor


@per_town
def _tables(town: Town) -> _Tables:
    known = town.speed_limits
    limit = known["signed"]
    if carla_towns.official_name(town.name.removesuffix("_Opt")) is None:
        limit = np.where(np.isnan(limit), known["recorded"], limit)
    limits = np.empty(len(known), _LIMIT)
    limits["s"] = known["s"]
    limits["limit"] = np.nan_to_num(limit, nan=DEFAULT_LIMIT)

    types = town.layout["type"]
    uses = np.full((2, len(types)), _STRIP, np.int32)
    uses[:, types == LaneType.SIDEWALK] = _NO_ROAD
    uses[:, types == LaneType.PARKING] = _LEGAL
    uses[:, types == LaneType.BIDIRECTIONAL] = _ONCOMING
    uses[_SAME_WAY, types == LaneType.DRIVING] = _LEGAL
    uses[_OTHER_WAY, types == LaneType.DRIVING] = _ONCOMING
    return _Tables(limits, np.searchsorted(known["lane"], np.arange(len(types) + 1)), uses)


@inner
def _limit_at(limits: np.ndarray, first_limit: np.ndarray, lane: int, s: float) -> float:
    limit = DEFAULT_LIMIT
    for row in range(first_limit[lane], first_limit[lane + 1]):
        if row == first_limit[lane] or limits[row].s <= s:
            limit = limits[row].limit
    return limit


@inner
def _is_past(points: np.ndarray, piece: int, x: float, y: float) -> bool:
    """Whether a position is ahead of the start of a piece."""
    a = points[piece]
    b = points[piece + 1]
    return (x - a.x) * (b.x - a.x) + (y - a.y) * (b.y - a.y) >= 0


@inner
def _measure(network: tuple[np.ndarray, ...], across: np.record, lane: int, share: float, x: float, y: float) -> None:
    """Says in `across` where a lane passes a position, as the lane's own driver sees it.

    The search begins where it last ended, or on a new lane at this `share` of its length.
    """
    lanes, points, _ = network
    first = lanes[lane].first
    last = lanes[lane].end - 2
    piece = across.piece
    if across.lane != lane:
        piece = first
        while piece < last and points[piece + 1].s < share * lanes[lane].length:
            piece += 1
    while piece > first and not _is_past(points, piece, x, y):
        piece -= 1
    while piece < last and _is_past(points, piece + 1, x, y):
        piece += 1
    a = points[piece]
    b = points[piece + 1]
    dx = b.x - a.x
    dy = b.y - a.y
    squared = dx * dx + dy * dy + 1e-12
    fraction = min(max(((x - a.x) * dx + (y - a.y) * dy) / squared, 0.0), 1.0)
    across.lane = lane
    across.piece = piece
    across.s = a.s + fraction * (b.s - a.s)
    across.centre = ((a.y - y) * dx - (a.x - x) * dy) / math.sqrt(squared)
    across.width = a.width + fraction * (b.width - a.width)


@inner
def _look_aside(
    network: tuple[np.ndarray, ...], uses: np.ndarray, section: np.ndarray, side: int, x: float, y: float
) -> int:
    """Fills the cross-section from its middle to the left (`side` -1) or right (1). Returns the last slot of road."""
    lanes, _, layout = network
    lane = section[MAX_LANES_ASIDE].lane
    share = section[MAX_LANES_ASIDE].s / max(lanes[lane].length, 1e-9)
    outermost = MAX_LANES_ASIDE
    is_reversed = False
    strip = 0.0
    for step in range(1, MAX_LANES_ASIDE + 1):
        beside = layout[lane]
        is_to_its_right = (side > 0) != is_reversed
        lane = beside.right if is_to_its_right else beside.left
        is_reversed ^= beside.right_is_oncoming if is_to_its_right else beside.left_is_oncoming
        if lane < 0 or uses[_SAME_WAY, lane] == _NO_ROAD:
            break
        slot = MAX_LANES_ASIDE + side * step
        across = section[slot]
        _measure(network, across, lane, 1 - share if is_reversed else share, x, y)
        across.use = uses[_OTHER_WAY if is_reversed else _SAME_WAY, lane]
        if is_reversed:
            across.centre = -across.centre
        if across.use != _STRIP:
            outermost = slot
            strip = 0.0
        else:
            strip += across.width
            if strip > MAX_STRIP_WIDTH:
                break
    return outermost


@inner
def _own_slot(section: np.ndarray, leftmost: int, rightmost: int) -> int:
    """That of the legal lane whose centre is nearest."""
    own = MAX_LANES_ASIDE
    for slot in range(leftmost, rightmost + 1):
        if section[slot].use == _LEGAL and abs(section[slot].centre) < abs(section[own].centre):
            own = slot
    return own


@inner
def _edges(section: np.ndarray, own: int, outermost: int, side: int) -> tuple[float, float, float]:
    """On one side: the edge of the legal lanes, that of the road, and the centre of the next lane."""
    legal = section[own].centre + side * section[own].width / 2
    road = legal
    next_lane = np.nan
    is_legal = True
    for slot in range(own + side, outermost + side, side):
        across = section[slot]
        if across.use == _STRIP:
            continue
        road = across.centre + side * across.width / 2
        is_legal = is_legal and across.use == _LEGAL
        if is_legal:
            legal = road
        if math.isnan(next_lane) and across.width >= MIN_NEXT_LANE_WIDTH:
            next_lane = across.centre
    return legal, road, next_lane


@kernel
def _fill(
    network: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    points: np.ndarray,
    lane_s: np.ndarray,
    offsets: np.ndarray,
    section: np.ndarray,
    corridor: np.ndarray,
) -> None:
    lanes = network[0]
    limits, first_limit, uses = tables
    for i in range(len(points)):
        point = points[i]
        planned = section[MAX_LANES_ASIDE]
        planned.lane = point.lane
        planned.s = lane_s[i]
        planned.centre = 0.0 - offsets[i]
        planned.width = point.width
        planned.use = _LEGAL
        leftmost = _look_aside(network, uses, section, -1, point.x, point.y)
        rightmost = _look_aside(network, uses, section, 1, point.x, point.y)
        slot = _own_slot(section, leftmost, rightmost)
        own = section[slot]
        point.lane = own.lane
        point.width = own.width

        row = corridor[i]
        row.lane_s = own.s
        row.centre = own.centre
        row.left, row.road_left, row.left_lane = _edges(section, slot, leftmost, -1)
        row.right, row.road_right, row.right_lane = _edges(section, slot, rightmost, 1)
        if own.centre != 0:  # a change that runs into a junction has no lane beside it
            row.left = min(row.left, -own.width / 2)
            row.right = max(row.right, own.width / 2)
            row.road_left = min(row.road_left, row.left)
            row.road_right = max(row.road_right, row.right)
        signed = own if first_limit[own.lane] < first_limit[own.lane + 1] else planned  # a parking lane has no limit
        row.limit = _limit_at(limits, first_limit, signed.lane, signed.s)
        row.junction = lanes[own.lane].junction
