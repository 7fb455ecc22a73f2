"""The actors of lights and signs, and the boxes on the lanes in which they act on vehicles."""

from __future__ import annotations

import collections
import math

import numpy as np

from carla_rl.jit import inner
from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.server import wire
from carla_rl.server.actor import CarlaActor
from carla_rl.sim.scene import BodyKind

NO_LINE = -1
MIN_LANE_LENGTH = 0.01  # m; ends a walk round a loop of lanes that have no length
HALF_HEIGHT = 1.0  # of a trigger volume, m
ABREAST_DISTANCE = 5.0  # lines that are within this many metres along the road, and
ABREAST_COSINE = 0.7  # head within about 45 degrees of each other, are on one approach
BORROW_DISTANCE = 50.0  # m; how far from its lanes a signal may stand that has no line of its own

# Unreal ignores a vehicle's heading. But our boxes are straight, so on a bend they may reach into the oncoming lane.
_ONCOMING_COSINE = -0.3

_BOX = np.dtype([(name, "f8") for name in ("x", "y", "z", "yaw", "half_length", "half_width")] + [("line", "i8")])


def boxes_before(
    town: Town, lines: np.ndarray, near: float, length: np.ndarray | float, width: np.ndarray
) -> np.ndarray:
    """A box on the way to each STOP_LINE or SIGN_LINE, which ends `near` metres before the line."""
    boxes = np.zeros(len(lines), _BOX)
    boxes["half_length"] = length / 2
    boxes["half_width"] = width / 2
    boxes["line"] = np.arange(len(lines))
    predecessors = collections.defaultdict(list)
    for lane, successor in town.links.tolist():
        predecessors[successor].append(lane)
    for box, line in zip(boxes, lines, strict=True):
        lane = int(line["lane"])
        s = line["s"] - near - box["half_length"]
        while s < 0 and len(predecessors[lane]) == 1:
            (lane,) = predecessors[lane]
            s += max(town.lanes["length"][lane], MIN_LANE_LENGTH)
        centre_line = town.centre_line(lane)
        for field in ("x", "y", "z", "yaw"):
            box[field] = np.interp(s, centre_line["s"], centre_line[field])
        overshoot = min(s, 0.0)  # where no lane or several lead here, it lies straight behind
        box["x"] += overshoot * math.cos(box["yaw"])
        box["y"] += overshoot * math.sin(box["yaw"])
    return boxes


def signal_actor(actor_id: int, type_id: str, signal: np.void, boxes: np.ndarray) -> CarlaActor:
    """The actor of a SIGNAL, whose trigger volume spans those of `boxes` that are on its nearest approach.

    As in Unreal, it stands at the roadside with its x axis across the lanes, which the Leaderboard relies on.
    """
    heading = float(signal["yaw"])
    volume = [wire.ZERO_VECTOR, wire.ZERO_VECTOR]
    if len(boxes):
        nearest = boxes[_distances(signal, boxes).argmin()]
        heading = float(nearest["yaw"])
        volume = _volume(signal, boxes, nearest)
    location = [float(signal[axis]) for axis in "xyz"]
    rotation = [0.0, math.remainder(math.degrees(heading) + 90, 360), 0.0]
    return CarlaActor(actor_id, [0, type_id, []], transform=[location, rotation], trigger_volume=volume)


def _volume(signal: np.void, boxes: np.ndarray, nearest: np.void) -> list[list[float]]:
    """Centre and half extents, in the frame of the signal's actor: x is to the traffic's right, and y against it."""
    ahead, right = _offsets(signal, boxes, nearest["yaw"])
    nearest_ahead, _ = _offsets(signal, nearest, nearest["yaw"])
    is_parallel = np.cos(boxes["yaw"] - nearest["yaw"]) > ABREAST_COSINE
    is_abreast = is_parallel & (np.abs(ahead - nearest_ahead) < ABREAST_DISTANCE)
    left_edge = (right - boxes["half_width"])[is_abreast].min()
    right_edge = (right + boxes["half_width"])[is_abreast].max()
    centre = [(left_edge + right_edge) / 2, -nearest_ahead, nearest["z"] - signal["z"] + HALF_HEIGHT]
    extents = [(right_edge - left_edge) / 2, nearest["half_length"], HALF_HEIGHT]
    return [list(map(float, centre)), list(map(float, extents))]


def _offsets(signal: np.void, boxes: np.ndarray | np.void, heading: float) -> tuple[np.ndarray, np.ndarray]:
    """How far the boxes are ahead of the signal and to its right, for traffic with this heading."""
    dx = boxes["x"] - signal["x"]
    dy = boxes["y"] - signal["y"]
    return dx * math.cos(heading) + dy * math.sin(heading), dy * math.cos(heading) - dx * math.sin(heading)


def _distances(signal: np.void, boxes: np.ndarray) -> np.ndarray:
    return np.hypot(boxes["x"] - signal["x"], boxes["y"] - signal["y"])


def governed_boxes(signal: np.void, boxes: np.ndarray, signal_ids: np.ndarray) -> np.ndarray:
    """Those of `boxes` that have the signal's id in `signal_ids`.

    A lane has one line however many signals stop it. A signal without any, such as a second head or the paint beside a
    stop sign, shares those of the signal that governs the nearest lane with its heading.
    """
    is_own = signal_ids == signal["id"]
    if is_own.any():
        return boxes[is_own]
    distances = _distances(signal, boxes)
    distances[np.cos(boxes["yaw"] - signal["yaw"]) <= ABREAST_COSINE] = math.inf
    if distances.min(initial=math.inf) > BORROW_DISTANCE:
        return boxes[:0]
    return boxes[signal_ids == signal_ids[distances.argmin()]]


def signal_snapshots(actors: list[CarlaActor], signals: np.ndarray) -> np.ndarray:
    """A wire.ACTOR_SNAPSHOT for the actor of each SIGNAL. The client finds a landmark's actor by the id in it."""
    snapshots = np.zeros(len(actors), wire.ACTOR_SNAPSHOT)
    snapshots["id"] = [actor.id for actor in actors]
    snapshots["active"] = 1
    snapshots["kinematics"][:, :6] = np.reshape([actor.transform for actor in actors], (-1, 6))
    snapshots["signal_id"] = signals["id"]
    return snapshots


class Triggers:
    """Finds the box that each vehicle is in. They are sorted by x, so that a large town costs little more."""

    def __init__(self, boxes: np.ndarray, by_centre: bool = False) -> None:
        """A vehicle is in a box as soon as it touches it or, with `by_centre`, only while its centre is inside."""
        self._boxes = np.sort(boxes, order="x")
        self._body_scale = 0.0 if by_centre else 1.0
        self._radius = float(np.hypot(boxes["half_length"], boxes["half_width"]).max(initial=0))

    def lines_of(self, bodies: np.ndarray) -> np.ndarray | None:
        """For each BODY, the line of its box or NO_LINE. It is None if no vehicle is in any."""
        lines = np.empty(len(bodies), np.int64)
        vehicle = int(BodyKind.VEHICLE)
        found = _find_lines(bodies, self._boxes, self._radius, self._body_scale, vehicle, LEVEL_GAP, lines)
        return lines if found else None


@inner
def _find_lines(
    bodies: np.ndarray, boxes: np.ndarray, radius: float, scale: float, kind: int, level_gap: float, out: np.ndarray
) -> bool:
    """Of several boxes, a vehicle is in the one that it entered last, which is the farthest ahead."""
    any_found = False
    for slot, body in enumerate(bodies):
        out[slot] = NO_LINE
        if body.kind != kind:
            continue
        reach = radius + body.half_length + body.half_width
        farthest = -math.inf
        for index in range(_first_beyond(boxes, body.x - reach), _first_beyond(boxes, body.x + reach)):
            box = boxes[index]
            is_near = abs(box.y - body.y) < reach and abs(box.z - body.z) < level_gap
            if is_near and math.cos(body.yaw - box.yaw) > _ONCOMING_COSINE and _overlaps(body, scale, box):
                ahead = (box.x - body.x) * math.cos(body.yaw) + (box.y - body.y) * math.sin(body.yaw)
                if ahead > farthest:
                    farthest = ahead
                    out[slot] = box.line
                    any_found = True
    return any_found


@inner
def _first_beyond(boxes: np.ndarray, x: float) -> int:
    low = 0
    high = len(boxes)
    while low < high:
        middle = (low + high) // 2
        if boxes[middle].x < x:
            low = middle + 1
        else:
            high = middle
    return low


@inner
def _overlaps(body: np.record, scale: float, box: np.record) -> bool:
    """Whether no axis of either rectangle separates them. The body's size is multiplied by `scale`."""
    for axis in (body.yaw, body.yaw + math.pi / 2, box.yaw, box.yaw + math.pi / 2):
        gap = abs((box.x - body.x) * math.cos(axis) + (box.y - body.y) * math.sin(axis))
        if gap > scale * _half_span(body, axis) + _half_span(box, axis) + 1e-3:  # two lanes' boxes leave no crack
            return False
    return True


@inner
def _half_span(box: np.record, axis: float) -> float:
    return box.half_length * abs(math.cos(box.yaw - axis)) + box.half_width * abs(math.sin(box.yaw - axis))
