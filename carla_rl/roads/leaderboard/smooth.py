"""Turns the planner's spans into a line that a car can follow.

The spans are laid end to end, and `u` is the distance along them. Their centre lines jump sideways at each lane change,
and a little wherever lanes meet badly. A sideways offset that jumps the other way, and fades out, makes up for that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner, kernel
from carla_rl.roads.graph import DERIVATIVE_WINDOW, MAX_LANES_PER_TURN, MIN_LANE_LENGTH, ROUTE_POINT, SPACING
from carla_rl.roads.leaderboard.corridor import corridor_of, speed_limit
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.planner import Span
from carla_rl.roads.routes import RUN_OUT, Route
from carla_rl.roads.town import Town

__all__ = ["LINE_POINT", "line_along", "route_along", "speed_limit"]

MIN_RUN_OUT = 10.0  # past the goal, even where the road ends, m
CHANGE_TIME = 2.0  # of a lane change at the speed limit, s; it then takes about half of the tyres' grip
MIN_CHANGE_LENGTH = 20.0
MAX_CHANGE_LENGTH = 50.0
MIN_SQUEEZE = 0.5  # the share of its length that a lane change keeps where there is no room
MAX_JOINT_GAP = 1.2  # a greater step to the side is a lane change, m
JOINT_REACH = 4.0  # a gap or a kink is spread over this much on either side, m
MAX_STOP_LINE_SHIFT = 3.0  # between the stop lines of neighbouring lanes, m

LINE_POINT = np.dtype([("x", "f8"), ("y", "f8"), ("z", "f8"), ("yaw", "f8"), ("width", "f8"), ("lane", "i4")])
"""A point of a lane's centre line. Yaw is unwrapped."""

# The columns of a table of spans. The last five describe the joint at which a span begins.
_LANE, _START, _END, _U, _JUMP, _KINK, _FADE_FROM, _FADE_TO, _IS_CHANGE = range(9)

# The columns of a table of samples
_X, _Y, _Z, _YAW, _WIDTH, _SPAN, _OFFSET, _DISTANCE = range(8)


class _Lanes(NamedTuple):
    length: list[float]
    turn: list[float]  # how much the heading changes, either way
    road: list[int]
    stop_lines: dict[int, list[tuple[float, int]]]  # the s and the index of each


def route_along(town: Town, spans: Sequence[Span]) -> Route:
    """The route from the start of the first span to the end of the last, with its corridor."""
    _length_of(spans)
    driven, run_out = _with_run_out(town, spans)
    table = np.zeros((len(driven), _IS_CHANGE + 1))
    table[:, :_U] = driven
    _join(town.lanes, town.points, town.layout, table)
    goal_u = table[len(spans) - 1, _U] + spans[-1].end - spans[-1].start
    _place_changes(town, table, goal_u)

    samples = _smoothed(town.lanes, town.points, table, goal_u + RUN_OUT + JOINT_REACH, SPACING)
    distances = samples[:, _DISTANCE]
    length = _distance_at(samples, goal_u, SPACING)
    count = math.ceil((length + MIN_RUN_OUT) / SPACING)
    count = max(count, int(min(length + min(run_out, RUN_OUT), distances[-1]) / SPACING + 1e-6))
    points = np.empty(count + 1, ROUTE_POINT)
    lane_s, offsets = _resample(town.lanes, table, samples, SPACING, DERIVATIVE_WINDOW, points)
    corridor = corridor_of(town, points, lane_s, offsets)
    route = Route(points, length, corridor)
    _mark_stop_lines(town, driven, table, samples, route)
    return route


def line_along(town: Town, spans: Sequence[Span], spacing: float = 1.0) -> np.ndarray:
    """LINE_POINTs `spacing` apart from the start of the first span. Each span's lane leads into the next one's."""
    if not spacing > 0:
        raise CarlaRLError(f"cannot put points {spacing} m apart. Give a spacing above 0.")
    line = np.empty(int(_length_of(spans) / spacing + 1e-6) + 1, LINE_POINT)
    table = np.fromiter(itertools.chain.from_iterable(spans), float, 3 * len(spans)).reshape(-1, 3)
    _fill_line(town.lanes, town.points, table, float(spacing), line)
    return line


def _length_of(spans: Sequence[Span]) -> float:
    if not spans:
        raise CarlaRLError("cannot follow an empty list of spans. Give at least one.")
    length = 0.0
    for lane, start, end in spans:
        if not (lane >= 0 and -1e-6 < end - start < math.inf):
            raise CarlaRLError(f"cannot follow lane {lane} from {start} to {end} m. Give a lane, and s in its order.")
        length += end - start
    return length


@per_town
def _lanes(town: Town) -> _Lanes:
    yaw = town.points["yaw"]
    turn = np.abs(yaw[town.lanes["end"] - 1] - yaw[town.lanes["first"]])
    stop_lines: dict[int, list[tuple[float, int]]] = {}
    for index, (lane, s) in enumerate(town.stop_lines[["lane", "s"]].tolist()):
        stop_lines.setdefault(lane, []).append((s, index))
    return _Lanes(town.lanes["length"].tolist(), turn.tolist(), town.lanes["road"].tolist(), stop_lines)


def _with_run_out(town: Town, spans: Sequence[Span]) -> tuple[list[Span], float]:
    """The spans, continued straight on, and the length that this added."""
    lanes = _lanes(town)
    lane, start, end = spans[-1]
    driven = [*spans[:-1], Span(lane, start, max(end, lanes.length[lane]))]
    added = driven[-1].end - end
    while added < RUN_OUT + JOINT_REACH and town.successors[lane]:
        lane = min(town.successors[lane], key=lambda successor: _turn_ahead(town, lanes, successor))
        driven.append(Span(lane, 0.0, lanes.length[lane]))
        added += max(lanes.length[lane], MIN_LANE_LENGTH)
    return driven, added


def _turn_ahead(town: Town, lanes: _Lanes, lane: int) -> float:
    """How far a way through a junction turns, even if it is split into several lanes."""
    turn = lanes.turn[lane]
    for _ in range(MAX_LANES_PER_TURN):
        successors = town.successors[lane]
        if len(successors) != 1 or lanes.road[successors[0]] != lanes.road[lane]:
            break
        lane = successors[0]
        turn += lanes.turn[lane]
    return turn


def _place_changes(town: Town, table: np.ndarray, goal_u: float) -> None:
    """Decides where each lane change begins and ends. Changes to one side that would overlap share one S-curve."""
    changes = np.flatnonzero(table[:, _IS_CHANGE]).tolist()
    while changes:
        first = changes.pop(0)
        limit = max(speed_limit(town, table[row, _LANE], table[row, _START]) for row in (first - 1, first))
        single = min(max(CHANGE_TIME * limit, MIN_CHANGE_LENGTH), MAX_CHANGE_LENGTH)
        rows = [first]
        while changes and _continues(table, rows[-1], changes[0], single):
            rows.append(changes.pop(0))
        length = single * math.sqrt(len(rows))  # which bends as much as one change does
        shortest = MIN_SQUEEZE * length
        length = max(length, table[rows[-1], _U] - table[first, _U] + single)

        earliest, latest = _room(town.lanes, town.layout, table, first, rows[-1])
        next_change = table[changes[0], _U] if changes else math.inf  # a change back would cancel this one
        end = min(table[first, _U] + length, latest, next_change, goal_u)
        start = max(end - length, earliest)
        table[rows, _FADE_FROM] = start
        table[rows, _FADE_TO] = max(end, start + shortest)


def _continues(table: np.ndarray, row: int, later: int, reach: float) -> bool:
    is_to_same_side = table[row, _JUMP] * table[later, _JUMP] > 0
    return bool(is_to_same_side and table[later, _U] - table[row, _U] < reach)


def _mark_stop_lines(town: Town, spans: list[Span], table: np.ndarray, samples: np.ndarray, route: Route) -> None:
    assert route.corridor is not None
    stop_lines = _lanes(town).stop_lines
    points = route.points
    stops = [(math.inf, -1)]
    for row, (lane, start, end) in enumerate(spans):
        for s, index in stop_lines.get(lane, ()):
            if not start <= s <= end + 1e-6:
                continue
            distance = _distance_at(samples, table[row, _U] + s - start, SPACING)
            stop = (distance, index)
            before = min(int(distance / SPACING), len(points) - 1)
            if points["lane"][before] != lane:  # the change of lanes comes earlier or later than the spans say
                lane_s = route.corridor["lane_s"][before]
                for other_s, other in stop_lines.get(points["lane"][before], ()):
                    if abs(other_s - lane_s) < MAX_STOP_LINE_SHIFT:
                        stop = (before * SPACING + other_s - lane_s, other)
            stops.append(stop)
    distances, indices = np.array(sorted(stops)).T
    along = np.arange(len(points)) * SPACING
    ahead = np.searchsorted(distances, along)
    points["light"] = indices[ahead]
    points["to_light"] = distances[ahead] - along


@inner
def _piece_at(lanes: np.ndarray, points: np.ndarray, lane: int, s: float) -> int:
    low = lanes[lane].first
    high = lanes[lane].end - 2
    while low < high:
        middle = (low + high + 1) // 2
        if points[middle].s <= s:
            low = middle
        else:
            high = middle - 1
    return low


@inner
def _pose(lanes: np.ndarray, points: np.ndarray, lane: int, s: float) -> tuple[float, float, float, float, float]:
    """x, y, z, yaw and width. Beyond its ends, a lane goes straight on."""
    piece = _piece_at(lanes, points, lane, s)
    a = points[piece]
    b = points[piece + 1]
    within = min(max(s, a.s), b.s)
    fraction = (within - a.s) / max(b.s - a.s, 1e-9)
    x = a.x + fraction * (b.x - a.x)
    y = a.y + fraction * (b.y - a.y)
    yaw = a.yaw + fraction * (b.yaw - a.yaw)
    if s != within:
        x += (s - within) * math.cos(yaw)
        y += (s - within) * math.sin(yaw)
    return x, y, a.z + fraction * (b.z - a.z), yaw, a.width + fraction * (b.width - a.width)


@inner
def _unwrapped(yaw: float, near: float) -> float:
    return yaw - math.tau * math.floor((yaw - near) / math.tau + 0.5)


@inner
def _fill_line(lanes: np.ndarray, points: np.ndarray, table: np.ndarray, spacing: float, line: np.ndarray) -> None:
    row = 0
    passed = 0.0  # the length of the spans before that one
    for i in range(len(line)):
        while row < len(table) - 1 and i * spacing - passed >= table[row, _END] - table[row, _START]:
            passed += table[row, _END] - table[row, _START]
            row += 1
        point = line[i]
        point.lane = int(table[row, _LANE])
        s = table[row, _START] + i * spacing - passed
        point.x, point.y, point.z, yaw, point.width = _pose(lanes, points, int(table[row, _LANE]), s)
        point.yaw = _unwrapped(yaw, line[i - 1].yaw) if i else yaw


@inner
def _join(lanes: np.ndarray, points: np.ndarray, layout: np.ndarray, table: np.ndarray) -> None:
    """Measures the joints."""
    for row in range(1, len(table)):
        before = int(table[row - 1, _LANE])
        lane = int(table[row, _LANE])
        x, y, _, yaw, _ = _pose(lanes, points, before, table[row - 1, _END])
        next_x, next_y, _, next_yaw, _ = _pose(lanes, points, lane, table[row, _START])
        gap = (next_x - x) * math.cos(yaw) + (next_y - y) * math.sin(yaw)
        jump = (next_y - y) * math.cos(yaw) - (next_x - x) * math.sin(yaw)
        u = table[row - 1, _U] + max(table[row - 1, _END] - table[row - 1, _START] + gap, 0.0)
        table[row, _U] = u
        table[row, _JUMP] = jump
        table[row, _KINK] = _unwrapped(next_yaw, yaw) - yaw
        table[row, _FADE_FROM] = max(u - JOINT_REACH, 0.0)
        table[row, _FADE_TO] = u + JOINT_REACH
        is_neighbour = lane == layout[before].left or lane == layout[before].right
        table[row, _IS_CHANGE] = is_neighbour or abs(jump) > MAX_JOINT_GAP


@inner
def _has_room(lanes: np.ndarray, layout: np.ndarray, lane: int, side: float) -> bool:
    """Whether a lane is outside junctions, and has one of its own direction and type on this side."""
    beside = layout[lane]
    neighbour = beside.right if side > 0 else beside.left
    is_oncoming = beside.right_is_oncoming if side > 0 else beside.left_is_oncoming
    return lanes[lane].junction < 0 and neighbour >= 0 and not is_oncoming and layout[neighbour].type == beside.type


@inner
def _room(lanes: np.ndarray, layout: np.ndarray, table: np.ndarray, first: int, last: int) -> tuple[float, float]:
    """The range of u in which the changes at the joints from `first` to `last` can be made."""
    side = table[first, _JUMP]
    earliest = first - 1
    while earliest > 0 and not table[earliest, _IS_CHANGE]:
        if not _has_room(lanes, layout, int(table[earliest - 1, _LANE]), side):
            break
        earliest -= 1
    for row in range(last + 1, len(table)):
        if table[row, _IS_CHANGE]:
            break
        if not _has_room(lanes, layout, int(table[row, _LANE]), -side):
            return table[earliest, _U], table[row, _U]
    return table[earliest, _U], np.inf


@inner
def _fade(table: np.ndarray, row: int, u: float, is_past: bool) -> tuple[float, float]:
    """The offset to the right that makes up for the jump at a joint, and its derivative."""
    length = table[row, _FADE_TO] - table[row, _FADE_FROM]
    angle = math.pi * min(max((u - table[row, _FADE_FROM]) / length, 0.0), 1.0)
    done = (1 - math.cos(angle)) / 2
    jump = table[row, _JUMP]
    return jump * (done - is_past), jump * math.pi * math.sin(angle) / (2 * length)


@inner
def _round_off(table: np.ndarray, row: int, u: float, is_past: bool) -> tuple[float, float]:
    """The offset to the right that turns the kink at a joint into an arc, and its derivative."""
    reach = min(JOINT_REACH, table[row, _U])
    remaining = reach - abs(u - table[row, _U])
    if remaining <= 0:
        return 0.0, 0.0
    slope = table[row, _KINK] * remaining / (2 * reach)
    return slope * remaining / 2, -slope if is_past else slope


@kernel
def _smoothed(lanes: np.ndarray, points: np.ndarray, table: np.ndarray, end_u: float, step: float) -> np.ndarray:
    """Samples of the smooth line, `step` apart in u. Their _OFFSET is that of the lane changes alone."""
    count = int(end_u / step) + 2
    samples = np.zeros((count, _DISTANCE + 1))
    row = 0
    for i in range(count):
        while row < len(table) - 1 and table[row + 1, _U] < i * step:
            row += 1
        s = table[row, _START] + i * step - table[row, _U]
        x, y, z, yaw, width = _pose(lanes, points, int(table[row, _LANE]), s)
        samples[i, _X] = x
        samples[i, _Y] = y
        samples[i, _Z] = z
        samples[i, _YAW] = _unwrapped(yaw, samples[i - 1, _YAW]) if i else yaw
        samples[i, _WIDTH] = width
        samples[i, _SPAN] = row

    offsets = np.zeros(count)
    slopes = np.zeros(count)
    for row in range(1, len(table)):
        first = max(int(min(table[row, _FADE_FROM], table[row, _U] - JOINT_REACH) / step), 0)
        end = int(max(table[row, _FADE_TO], table[row, _U] + JOINT_REACH) / step) + 1
        for i in range(first, min(end, count)):
            is_past = samples[i, _SPAN] >= row
            offset, slope = _fade(table, row, i * step, is_past)
            arc_offset, arc_slope = _round_off(table, row, i * step, is_past)
            offsets[i] += offset + arc_offset
            slopes[i] += slope + arc_slope
            samples[i, _OFFSET] += offset * table[row, _IS_CHANGE]

    for i in range(count):
        if offsets[i] != 0:
            samples[i, _X] -= offsets[i] * math.sin(samples[i, _YAW])
            samples[i, _Y] += offsets[i] * math.cos(samples[i, _YAW])
            samples[i, _YAW] += math.atan(slopes[i])
        if i:
            squared = (samples[i, _X] - samples[i - 1, _X]) ** 2 + (samples[i, _Y] - samples[i - 1, _Y]) ** 2
            samples[i, _DISTANCE] = samples[i - 1, _DISTANCE] + math.sqrt(squared)
    return samples


@inner
def _between(samples: np.ndarray, i: int, fraction: float, column: int) -> float:
    return samples[i, column] + fraction * (samples[i + 1, column] - samples[i, column])


@inner
def _distance_at(samples: np.ndarray, u: float, step: float) -> float:
    """Along the smooth line."""
    i = min(int(u / step), len(samples) - 2)
    return _between(samples, i, u / step - i, _DISTANCE)


@kernel
def _resample(
    lanes: np.ndarray, table: np.ndarray, samples: np.ndarray, spacing: float, window: float, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fills in all of the ROUTE_POINTs but their stop lines. Returns each one's s and offset on its lane."""
    lane_s = np.empty(len(points))
    offsets = np.empty(len(points))
    i = 0
    for index in range(len(points)):
        distance = index * spacing
        while i < len(samples) - 2 and samples[i + 1, _DISTANCE] <= distance:
            i += 1
        fraction = (distance - samples[i, _DISTANCE]) / max(samples[i + 1, _DISTANCE] - samples[i, _DISTANCE], 1e-9)
        point = points[index]
        point.x = _between(samples, i, fraction, _X)
        point.y = _between(samples, i, fraction, _Y)
        point.z = _between(samples, i, fraction, _Z)
        point.yaw = _between(samples, i, fraction, _YAW)

        u = (i + fraction) * spacing
        row = int(samples[i, _SPAN])
        while row < samples[i + 1, _SPAN] and table[row + 1, _U] < u:
            row += 1
        if samples[i, _SPAN] != samples[i + 1, _SPAN]:  # nothing that jumps at a joint can be interpolated
            fraction = 1.0 if row > samples[i, _SPAN] else 0.0
            row = int(samples[i + int(fraction), _SPAN])
        lane = int(table[row, _LANE])
        point.lane = lane
        point.width = _between(samples, i, fraction, _WIDTH)
        lane_s[index] = min(max(table[row, _START] + u - table[row, _U], 0.0), lanes[lane].length)
        offsets[index] = _between(samples, i, fraction, _OFFSET)

    reach = round(window / 2 / spacing)
    for index in range(len(points)):
        behind = max(index - reach, 0)
        ahead = min(index + reach, len(points) - 1)
        points[index].curvature = (points[ahead].yaw - points[behind].yaw) / ((ahead - behind) * spacing)
        points[index].slope = (points[ahead].z - points[behind].z) / ((ahead - behind) * spacing)
    return lane_s, offsets
