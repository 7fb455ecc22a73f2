"""Bodies and traffic lights as boxes, and the faces of those."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner, kernel
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import Signal
from carla_rl.sim.looks import LOOKS, Paint, models_of
from carla_rl.sim.models import MODELS
from carla_rl.sim.scene import CAR_EXTENTS, BodyKind, Light
from carla_rl.sim.sensors.quads import FAR, slices_near

# A car is a body with a smaller cabin on it. Heights are the Lincoln's, m; the rest are fractions of its extents.
BODY_BOTTOM = 0.15
BODY_TOP = 0.95
CABIN_TOP = 1.45
CABIN_LENGTH = 0.45
CABIN_WIDTH = 0.8

# A traffic light is a box that hangs over its lane, m.
LAMP_DISTANCE = 6.0  # past the stop line
LAMP_BOTTOM = 4.0
LAMP_TOP = 4.8
LAMP_HALF_LENGTH = 0.1
LAMP_HALF_WIDTH = 0.4

# Materials. From LAMP on there is one for each Light.
SKY, GRASS, PAVEMENT, SHOULDER, ASPHALT, WHITE, YELLOW, LAMP = range(8)
CAR = LAMP + 4
GLASS = LAMP + 5
WALKER = LAMP + 6
PAINT = LAMP + 7  # from here on there is one for each Paint

FACES = np.array([(4, 5, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5), (0, 1, 5, 4), (2, 3, 7, 6)])
"""The corners of a box's top, two ends and two sides. A corner's bits say whether it is in front, right and on top."""
_FRONT_BIT = 1
_RIGHT_BIT = 2
_TOP_BIT = 4

_SHAPE_SIZE = 8

MODEL_HEIGHTS = np.array([2 * model.half_height for model in MODELS])


def material_of(paint: Paint) -> int:
    return PAINT + list(Paint).index(paint)


# The looks of the models, for a kernel. A part is its three spans and its material.
_PARTS = np.array([(*part.ahead, *part.right, *part.up, material_of(part.paint)) for look in LOOKS for part in look])
_FIRST_PARTS = np.cumsum([0, *map(len, LOOKS)])


class Boxes(NamedTuple):
    """Those of a batch of sensors, one sensor's after another."""

    shapes: np.ndarray  # (boxes, 8): x, y, bottom, top, yaw, slope, half length and half width
    materials: np.ndarray
    owners: np.ndarray  # the index of each one's body in the flattened batch, or of its stop line
    bounds: np.ndarray  # where each sensor's begin, and where the last one's end


class _Constants(NamedTuple):
    """The values from other files that the kernels need."""

    vehicle_kind: int = int(BodyKind.VEHICLE)
    walker_kind: int = int(BodyKind.WALKER)
    light_signal: int = int(Signal.LIGHT)
    light_off: int = int(Light.OFF)
    car_height: float = 2 * CAR_EXTENTS[2]
    far: float = FAR


_CONSTANTS = tuple(_Constants())


def of_bodies(poses: np.ndarray, bodies: np.ndarray, heights: np.ndarray | None = None) -> tuple[Boxes, np.ndarray]:
    """The boxes in range of each sensor, and the model of each body, flattened.

    `bodies` is BODY (sensors, slots). Without their `heights`, they have those of the models.
    """
    models = models_of(bodies.ravel())
    looks = models, MODEL_HEIGHTS[models] if heights is None else heights.ravel(), _PARTS, _FIRST_PARTS
    return Boxes(*_body_boxes(poses, bodies, looks, _CONSTANTS)), models


def of_lit_lamps(poses: np.ndarray, stop_lines: np.ndarray, grid: Grid, lights: np.ndarray) -> Boxes:
    """The lamps that are on and face each sensor. `grid` finds the stop lines, and `lights` is (sensors, lines)."""
    return Boxes(*_lit_lamps(poses, stop_lines, grid.items, slices_near(poses, grid), lights, _CONSTANTS))


def lamp_shapes(stop_lines: np.ndarray) -> np.ndarray:
    """The shape of every traffic light, whatever it shows."""
    return _lamp_shapes(stop_lines[stop_lines["kind"] == Signal.LIGHT])


@kernel
def faces(shapes: np.ndarray) -> np.ndarray:
    """(boxes * len(FACES), 4, 3): the corners of each face."""
    quads = np.empty((len(shapes) * len(FACES), 4, 3))
    for index, (x, y, bottom, top, yaw, slope, half_length, half_width) in enumerate(shapes):
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        for face in range(len(FACES)):
            quad = index * len(FACES) + face
            for corner in range(4):
                bits = FACES[face, corner]
                forward = half_length if bits & _FRONT_BIT else -half_length
                right = half_width if bits & _RIGHT_BIT else -half_width
                height = top if bits & _TOP_BIT else bottom
                quads[quad, corner, 0] = x + forward * cos - right * sin
                quads[quad, corner, 1] = y + forward * sin + right * cos
                quads[quad, corner, 2] = height + forward * slope
    return quads


@kernel
def _body_boxes(poses: np.ndarray, bodies: np.ndarray, looks: Fields, constant_fields: Fields) -> Fields:
    models, heights, parts, first_parts = looks
    constants = _Constants(*constant_fields)
    boxes = _no_boxes()
    bounds = np.zeros(len(poses) + 1, np.int64)
    for sensor, pose in enumerate(poses):
        own = _no_boxes()
        for slot, body in enumerate(bodies[sensor]):
            owner = sensor * bodies.shape[1] + slot
            height = heights[owner]
            if body.kind == constants.vehicle_kind:
                scale = height / constants.car_height
                waist = body.z + scale * BODY_TOP
                roof = body.z + scale * CABIN_TOP
                own.append((_centred(body, body.z + BODY_BOTTOM, waist, body.slope, 1.0, 1.0), CAR, owner))
                own.append((_centred(body, waist, roof, body.slope, CABIN_LENGTH, CABIN_WIDTH), GLASS, owner))
            elif body.kind == constants.walker_kind:
                own.append((_centred(body, body.z, body.z + height, 0.0, 1.0, 1.0), WALKER, owner))
            elif body.kind != 0:
                for part in parts[first_parts[models[owner]] : first_parts[models[owner] + 1]]:
                    own.append((_shape_of_part(body, part, height), int(part[-1]), owner))
        for box in own:
            if _distance(box[0], pose) < constants.far:
                boxes.append(box)
        bounds[sensor + 1] = len(boxes)
    return _as_arrays(boxes, bounds)


@kernel
def _lit_lamps(
    poses: np.ndarray,
    stop_lines: np.ndarray,
    items: np.ndarray,
    slices: np.ndarray,
    lights: np.ndarray,
    constant_fields: Fields,
) -> Fields:
    constants = _Constants(*constant_fields)
    boxes = _no_boxes()
    bounds = np.zeros(len(poses) + 1, np.int64)
    for sensor, pose in enumerate(poses):
        for index in items[slices[sensor, 0] : slices[sensor, 1]]:
            line = stop_lines[index]
            if line.kind != constants.light_signal or lights[sensor, index] >= constants.light_off:
                continue
            shape = _shape_of_lamp(line)
            dx = shape[0] - pose[0, 3]
            dy = shape[1] - pose[1, 3]
            along_lane = math.cos(line.yaw) * dx + math.sin(line.yaw) * dy
            across_lane = math.cos(line.yaw) * dy - math.sin(line.yaw) * dx
            if along_lane > abs(across_lane) and _distance(shape, pose) < constants.far:
                boxes.append((shape, LAMP + lights[sensor, index], np.int64(index)))
        bounds[sensor + 1] = len(boxes)
    return _as_arrays(boxes, bounds)


@kernel
def _lamp_shapes(stop_lines: np.ndarray) -> np.ndarray:
    shapes = np.empty((len(stop_lines), _SHAPE_SIZE))
    for index, line in enumerate(stop_lines):
        for column, value in enumerate(_shape_of_lamp(line)):
            shapes[index, column] = value
    return shapes


@kernel
def _no_boxes() -> list[Any]:
    """An empty list of the right type. A box is its shape, material and owner."""
    return [((0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0), 0, 0)][:0]


@kernel
def _as_arrays(boxes: list[Any], bounds: np.ndarray) -> Fields:
    shapes = np.empty((len(boxes), _SHAPE_SIZE))
    materials = np.empty(len(boxes), np.int64)
    owners = np.empty(len(boxes), np.int64)
    for index, (shape, material, owner) in enumerate(boxes):
        for column, value in enumerate(shape):
            shapes[index, column] = value
        materials[index] = material
        owners[index] = owner
    return shapes, materials, owners, bounds


@inner
def _distance(shape: Fields, pose: np.ndarray) -> float:
    return math.hypot(shape[0] - pose[0, 3], shape[1] - pose[1, 3])


@inner
def _centred(body: Any, bottom: float, top: float, slope: float, length: float, width: float) -> Fields:
    """`length` and `width` are fractions of the body's."""
    return body.x, body.y, bottom, top, body.yaw, slope, length * body.half_length, width * body.half_width


@inner
def _shape_of_part(body: Any, part: np.ndarray, height: float) -> Fields:
    back, front, left, right, bottom, top, _ = part
    ahead = (back + front) / 2 * body.half_length
    aside = (left + right) / 2 * body.half_width
    x = body.x + ahead * math.cos(body.yaw) - aside * math.sin(body.yaw)
    y = body.y + ahead * math.sin(body.yaw) + aside * math.cos(body.yaw)
    z = body.z + ahead * body.slope
    half_length = (front - back) / 2 * body.half_length
    half_width = (right - left) / 2 * body.half_width
    return x, y, z + bottom * height, z + top * height, body.yaw, body.slope, half_length, half_width


@inner
def _shape_of_lamp(line: Any) -> Fields:
    x = line.x + LAMP_DISTANCE * math.cos(line.yaw)
    y = line.y + LAMP_DISTANCE * math.sin(line.yaw)
    return x, y, line.z + LAMP_BOTTOM, line.z + LAMP_TOP, line.yaw, 0.0, LAMP_HALF_LENGTH, LAMP_HALF_WIDTH
