"""Samples lanes from `carla.Map`, so that the geometry is the server's own, and simplifies them.

Lengths are in metres, and angles in radians.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import kernel
from carla_rl.roads.compiler.network import NEGLIGIBLE_LENGTH, Lane, Section
from carla_rl.roads.town import POINT

SAMPLE_SPACING = 0.5  # before simplification
SIMPLIFY_TOLERANCE = 0.01  # how far simplification may move a lane
MAX_PIECE_LENGTH = 8.0
MAX_PLAUSIBLE_LENGTH = 200.0  # no lane is this wide, or moves this far from one sample to the next
MIN_YAW_CORRECTION = 0.02
MAX_YAW_CORRECTION = 0.6

# In a large town, CARLA is asked for one sample in STRIDE, and for the others only where those do not lie smoothly.
STRIDE = 6
MIN_STRIDES = 5
MAX_FOURTH_DIFFERENCE = 0.012  # of smooth samples; rounding to 32 bits alone gives up to 0.008 at 10 km

_NUM_COLUMNS = len(POINT.names or ())
_YAW = 3  # the column

# The cubic through four sparse samples, as their weights at each place from the first to the last.
_CUBIC_WEIGHTS = np.vander(np.linspace(0, 3, 3 * STRIDE + 1), 4) @ np.linalg.inv(np.vander(np.arange(4.0), 4))


def sample_lane(carla_map: Any, section: Section, lane_id: int, sparsely: bool) -> np.ndarray:
    """A lane's POINTs, with the s and the direction of the road itself. Fewer than two if CARLA does not know it."""
    length = section.end - section.start
    inset = min(length / 4, 1e-3 + section.end * 2e-7)  # s passes through a 32-bit float and must stay in the section
    steps = math.ceil(length / SAMPLE_SPACING)
    sparsely &= steps >= MIN_STRIDES * STRIDE
    if sparsely:
        steps += -steps % STRIDE
    s = np.linspace(section.start + inset, section.end - inset, steps + 1)
    rows = _ask_carla(carla_map, section, lane_id, s[::STRIDE] if sparsely else s)
    if sparsely:
        is_whole = len(rows) == steps // STRIDE + 1
        rows = (
            _fill_in(carla_map, section, lane_id, s, rows) if is_whole else _ask_carla(carla_map, section, lane_id, s)
        )
    samples = rows.view(POINT)[:, 0]
    if len(samples) < 2:
        return samples

    dx, dy = (rows[1:, :2] - rows[:-1, :2]).T
    _check_plausible(samples, np.hypot(dx, dy), section, lane_id)
    # The 0.9.15 client ignores the traffic rule, so which way its yaw points is measured where the lane allows.
    yaws = samples["yaw"][:-1]
    advance = (dx * np.cos(yaws) + dy * np.sin(yaws)).sum()
    points_back = advance < 0 if abs(advance) > NEGLIGIBLE_LENGTH else not section.road.runs_forward(lane_id)
    half_turn = math.pi if points_back else 0.0
    samples["yaw"] = _unwrap(samples["yaw"] + half_turn)
    return samples


def _unwrap(yaw: np.ndarray) -> np.ndarray:
    return np.unwrap(yaw) if yaw.max() - yaw.min() >= math.pi else yaw


def _ask_carla(carla_map: Any, section: Section, lane_id: int, s: np.ndarray) -> np.ndarray:
    """(n, 6): the fields of a POINT, for each `s` at which the lane exists."""
    road_id = section.road.id
    rows = []
    for each_s in s.tolist():
        waypoint = carla_map.get_waypoint_xodr(road_id, lane_id, each_s)
        if waypoint is not None:
            transform = waypoint.transform
            location = transform.location
            yaw = math.radians(transform.rotation.yaw)
            rows.append((location.x, location.y, location.z, yaw, max(waypoint.lane_width, 0.0), each_s))
    values = np.array(rows).reshape(-1, _NUM_COLUMNS)
    if not np.isfinite(values).all():
        raise CarlaRLError(f"the geometry of {section.road} cannot be computed; check its <planView>")
    return values


def _fill_in(carla_map: Any, section: Section, lane_id: int, s: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    """The rows for every `s`, from those for one in STRIDE."""
    sparse[:, _YAW] = _unwrap(sparse[:, _YAW])
    rows, is_missing = _interpolate(sparse, s, _CUBIC_WEIGHTS)
    if is_missing.any():
        rows[is_missing] = _ask_carla(carla_map, section, lane_id, s[is_missing])
    return rows


@kernel
def _interpolate(sparse: np.ndarray, s: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for every `s`, by cubics. Also marks those rows that lie among samples too rough for that."""
    rows = np.zeros((len(s), sparse.shape[1]))
    for i in range(len(s)):
        first = min(max(i // STRIDE - 1, 0), len(sparse) - 4)
        for k in range(4):
            for column in range(sparse.shape[1]):
                rows[i, column] += weights[i - first * STRIDE, k] * sparse[first + k, column]
        rows[i, -2] = max(rows[i, -2], 0.0)  # the width
        rows[i, -1] = s[i]

    is_missing = np.zeros(len(s), np.bool_)
    for first in range(len(sparse) - 4):
        for column in range(sparse.shape[1]):
            five = sparse[first : first + 5, column]
            if abs(five[0] - 4 * five[1] + 6 * five[2] - 4 * five[3] + five[4]) > MAX_FOURTH_DIFFERENCE:
                is_missing[first * STRIDE : (first + 4) * STRIDE] = True
    is_missing[::STRIDE] = False
    return rows, is_missing


def _check_plausible(samples: np.ndarray, steps: np.ndarray, section: Section, lane_id: int) -> None:
    if samples["width"].max() > MAX_PLAUSIBLE_LENGTH:
        raise CarlaRLError(f"lane {lane_id} of {section.road} is {samples['width'].max():,.0f} m wide")
    if steps.max() > MAX_PLAUSIBLE_LENGTH:
        raise CarlaRLError(f"{section.road} jumps by {steps.max():,.0f} m at s = {samples['s'][steps.argmax()]:.1f}")


def centre_line(lane: Lane) -> np.ndarray:
    """The samples in the direction of travel, with the lane's own s, and simplified."""
    rows = lane.samples[:, None].view(float)  # far quicker to copy than records
    rows = rows.copy() if lane.runs_forward else rows[::-1].copy()
    rows[:, _YAW] += 0.0 if lane.runs_forward else math.pi
    rows[:, -1] = lane.distances
    if len(rows) > 2 and lane.distances[-1] > 2 * SAMPLE_SPACING:
        _correct_yaws(rows)
    values = rows[:, :-1].copy()
    values[:, _YAW] *= 2
    keep = np.zeros(len(rows), bool)
    keep[0] = True
    keep[-1] = True
    simplify(values, keep)
    return rows[keep].view(POINT)[:, 0]


@kernel
def _correct_yaws(rows: np.ndarray) -> None:
    """CARLA's yaw is the reference line's, and is off where a lane swerves from it or changes width."""
    for i in range(len(rows)):
        # The tangent of the parabola through the three nearest rows.
        middle = min(max(i, 1), len(rows) - 2)
        before = rows[middle - 1]
        centre = rows[middle]
        after = rows[middle + 1]
        dx = (after[0] - before[0]) / 2 + (i - middle) * (after[0] - 2 * centre[0] + before[0])
        dy = (after[1] - before[1]) / 2 + (i - middle) * (after[1] - 2 * centre[1] + before[1])
        error = (math.atan2(dy, dx) - rows[i, _YAW] + math.pi) % (2 * math.pi) - math.pi
        if MIN_YAW_CORRECTION < abs(error) < MAX_YAW_CORRECTION:
            rows[i, _YAW] += error


@kernel
def simplify(values: np.ndarray, keep: np.ndarray) -> None:
    """Douglas-Peucker: marks more rows to `keep`, until interpolation restores the others.

    The first and last rows are marked already. Columns 0 and 1 are x and y.
    """
    first = 0
    while first < len(values) - 1:
        last = first + 1
        while not keep[last]:
            last += 1
        worst_error = SIMPLIFY_TOLERANCE
        split = first
        for row in range(first + 1, last):
            fraction = (row - first) / (last - first)
            for column in range(values.shape[1]):
                change = values[last, column] - values[first, column]
                error = abs(values[row, column] - (fraction * change + values[first, column]))
                if error > worst_error:
                    worst_error = error
                    split = row
        length = math.hypot(values[last, 0] - values[first, 0], values[last, 1] - values[first, 1])
        if split == first and length > MAX_PIECE_LENGTH:
            split = (first + last) // 2
        if split == first:
            first = last
        else:
            keep[split] = True
