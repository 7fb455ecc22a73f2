"""A plain perspective picture from any pose: roads, markings, boxes and sky. It looks nothing like Unreal's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import Signal, Surface, Town
from carla_rl.sim.scene import WALKER_EXTENTS, Kind, Light
from carla_rl.sim.settings import CameraConfig

NEAR = 0.05
FAR = 120.0
LAMP_BEYOND = 6.0  # a light hangs over its lane, this far past the stop line
SMOOTHED = 200 * 200  # pictures of up to this many pixels take four samples in each
SKY, GRASS, PAVEMENT, SHOULDER, ASPHALT, WHITE, YELLOW, LAMP = range(8)  # from LAMP on, one for each Light
CAR = LAMP + 4
GLASS = LAMP + 5
WALKER = LAMP + 6
_COLOURS = np.array(
    [
        *((110, 160, 230), (86, 122, 72), (168, 164, 156), (104, 104, 108), (72, 73, 78), (236, 236, 236)),
        *((232, 196, 70), (255, 50, 40), (255, 200, 30), (40, 230, 110), (30, 30, 30), (60, 100, 190), (36, 46, 62)),
        (226, 110, 160),
    ],
    np.float32,
)
SHADES = np.array([1.0, 0.8, 0.62], np.float32)  # of a box's top, ends and sides
_FACES = np.array([(4, 5, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5), (0, 1, 5, 4), (2, 3, 7, 6)])  # corners, by their bits


class Air(NamedTuple):
    """What the picture shows of the weather, in CARLA's units. The defaults are ClearNoon's."""

    cloudiness: float = 5.0
    sun_altitude: float = 45.0
    fog_density: float = 2.0


CLEAR = Air()


def frame(location: Sequence[float], pitch: float, yaw: float, roll: float = 0.0) -> np.ndarray:
    """A pose as CARLA's 4 x 4 matrix, from radians. Its columns are ahead, right, up and the position."""
    (cp, cy, cr), (sp, sy, sr) = ([part(angle) for angle in (pitch, yaw, roll)] for part in (math.cos, math.sin))
    return np.array(
        [
            (cp * cy, cy * sp * sr - sy * cr, -cy * sp * cr - sy * sr, location[0]),
            (cp * sy, sy * sp * sr + cy * cr, cy * sr - sy * sp * cr, location[1]),
            (sp, -cp * sr, cp * cr, location[2]),
            (0.0, 0.0, 0.0, 1.0),
        ]
    )


class Perspective:
    def __init__(self, town: Town) -> None:
        self._stops = town.stop_lines
        layers = []
        # Each layer lies a little above the one that it covers.
        for surface, colour in ((Surface.SIDEWALK, PAVEMENT), (Surface.PAVED, SHOULDER), (Surface.DRIVING, ASPHALT)):
            pieces = town.pieces(surface)
            heights = town.points["z"][pieces[:, None] + (0, 1, 1, 0)] + 0.005 * (colour - ASPHALT)
            layers.append((town.outlines(pieces, 0.03), heights, colour))
        layers.append((stop_line_outlines(town.stop_lines, 0.4), town.stop_lines["z"][:, None] + 0.03, WHITE))
        for yellow in (False, True):
            for double, shift in ((False, 0.0), (True, -0.15), (True, 0.15)):
                marks = town.markings[(town.markings["yellow"] == yellow) & (town.markings["double"] == double)]
                layers.append((marking_outlines(marks, 0.15, shift), marks["z"][:, None] + 0.03, WHITE + yellow))
        self._quads = np.concatenate([np.dstack([flat, z + np.zeros((len(flat), 4))]) for flat, z, _ in layers])
        self._paints = np.concatenate([np.full(len(flat), len(SHADES) * paint) for flat, _, paint in layers])
        self._grid = Grid(self._quads[:, :, :2], reach=FAR, cell=FAR / 2)

    def draw(
        self,
        pose: np.ndarray,
        size: tuple[int, int],
        fov: float,
        bodies: np.ndarray,
        lights: np.ndarray,
        air: Air = CLEAR,
    ) -> np.ndarray:
        """uint8 (height, width, 3) in RGB. `pose` is a `frame`, `size` the width and height, and `fov` in degrees."""
        (width, height) = size
        samples = 1 + (size[0] * size[1] <= SMOOTHED)
        paints, nearness = (np.zeros((samples * height, samples * width), kind) for kind in (np.uint8, np.float32))
        focal = samples * width / 2 / math.tan(math.radians(fov) / 2)
        first, end = self._grid.near(pose[:1, 3].copy(), pose[1:2, 3].copy())[0]
        _fill(paints, nearness, pose, focal, self._quads, self._paints, self._grid.items[first:end])
        kinds = int(Kind.VEHICLE), int(Kind.WALKER), int(Signal.LIGHT), int(Light.OFF)
        quads, own = _boxes(bodies, self._stops, lights, pose, 2 * WALKER_EXTENTS[2], *kinds)
        _fill(paints, nearness, pose, focal, quads, own, np.arange(len(own), dtype=np.int32))
        picture = np.empty((height, width, 3), np.uint8)
        _develop(picture, paints, nearness, pose, focal, *_lighting(air))
        return picture

    def from_ego(self, mount: CameraConfig, bodies: np.ndarray, lights: np.ndarray) -> np.ndarray:
        """What a camera on the first of these bodies sees."""
        x, y, z, yaw, slope, *_ = bodies[0].item()
        pose = frame((x, y, z), math.atan(slope), yaw) @ frame((mount.x, 0, mount.z), math.radians(mount.pitch), 0)
        return self.draw(pose, (mount.width, mount.height), mount.fov, bodies, lights)


@functools.lru_cache(maxsize=4)
def perspective_of(town: Town) -> Perspective:
    return Perspective(town)


@functools.lru_cache(maxsize=8)
def _lighting(air: Air) -> tuple[np.ndarray, np.ndarray, float]:
    """The colour of each paint, that of the haze, and the distance at which the two mix evenly."""
    cloud, fog = (min(max(value / 100, 0.0), 1.0) for value in (air.cloudiness, air.fog_density))
    daylight = float(np.interp(air.sun_altitude, (-10, 5, 40), (0.2, 0.65, 1.0))) * (1 - 0.25 * cloud)
    colours = _COLOURS * daylight
    colours[SKY] += cloud * (185 * daylight - colours[SKY])
    colours[LAMP:CAR] = _COLOURS[LAMP:CAR]
    haze = np.array([205, 215, 228], np.float32) * daylight
    return (colours[:, None] * SHADES[:, None]).reshape(-1, 3), haze, 400 / (1 + 20 * fog)


@kernel
def _boxes(
    bodies: np.ndarray,
    stops: np.ndarray,
    lights: np.ndarray,
    pose: np.ndarray,
    walker_height: float,
    vehicle: int,
    walker: int,
    light: int,
    off: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The faces of the road users and the lamps in range, and their paints."""
    boxes = [(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0)][:0]  # x, y, bottom, top, yaw, slope, half sizes, paint
    for body in bodies:
        x = body.x
        y = body.y
        z = body.z
        yaw = body.yaw
        slope = body.slope
        length = body.half_length
        width = body.half_width
        if body.kind == vehicle:
            boxes.append((x, y, z + 0.15, z + 0.95, yaw, slope, length, 0.9 * width, CAR))
            boxes.append((x, y, z + 0.95, z + 1.45, yaw, slope, 0.45 * length, 0.8 * width, GLASS))
        elif body.kind == walker:
            boxes.append((x, y, z, z + walker_height, yaw, 0.0, length, width, WALKER))
    for line, stop in enumerate(stops):
        cos = math.cos(stop.yaw)
        sin = math.sin(stop.yaw)
        x = stop.x + LAMP_BEYOND * cos
        y = stop.y + LAMP_BEYOND * sin
        faces_us = cos * (x - pose[0, 3]) + sin * (y - pose[1, 3]) > abs(
            cos * (y - pose[1, 3]) - sin * (x - pose[0, 3])
        )
        if stop.kind == light and lights[line] < off and faces_us:
            boxes.append((x, y, stop.z + 4, stop.z + 4.8, stop.yaw, 0.0, 0.1, 0.4, LAMP + lights[line]))
    boxes = [box for box in boxes if math.hypot(box[0] - pose[0, 3], box[1] - pose[1, 3]) < FAR]
    quads = np.empty((len(boxes) * len(_FACES), 4, 3))
    paints = np.empty(len(boxes) * len(_FACES), np.int64)
    for number, (x, y, bottom, top, yaw, slope, length, width, paint) in enumerate(boxes):
        for face in range(len(_FACES)):
            row = number * len(_FACES) + face
            paints[row] = len(SHADES) * paint + (face + 1) // 2
            for corner, bits in enumerate(_FACES[face]):
                ahead = length if bits & 1 else -length
                right = width if bits & 2 else -width
                quads[row, corner, 0] = x + ahead * math.cos(yaw) - right * math.sin(yaw)
                quads[row, corner, 1] = y + ahead * math.sin(yaw) + right * math.cos(yaw)
                quads[row, corner, 2] = (top if bits & 4 else bottom) + ahead * slope
    return quads, paints


@kernel
def _fill(
    paints: np.ndarray,
    nearness: np.ndarray,
    pose: np.ndarray,
    focal: float,
    quads: np.ndarray,
    own: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Paints quadrilaterals wherever they are the nearest so far. Nearness is 1 / depth, linear over a flat shape."""
    (height, width) = paints.shape
    seen = np.empty((4, 3))
    outline = np.empty((8, 2))
    for quad in chosen:
        count = _project(quads, quad, pose, focal, width, height, seen, outline)
        if count < 3:
            continue
        ax = seen[2, 0] - seen[0, 0]
        ay = seen[2, 1] - seen[0, 1]
        az = seen[2, 2] - seen[0, 2]
        bx = seen[3, 0] - seen[1, 0]
        by = seen[3, 1] - seen[1, 1]
        bz = seen[3, 2] - seen[1, 2]
        nx = ay * bz - az * by
        ny = az * bx - ax * bz
        nz = ax * by - ay * bx
        distance = nx * seen[0, 0] + ny * seen[0, 1] + nz * seen[0, 2]
        if distance == 0:  # seen edge on
            continue
        top = np.inf
        bottom = -np.inf
        for corner in range(count):
            top = min(top, outline[corner, 1])
            bottom = max(bottom, outline[corner, 1])
        for row in range(math.ceil(min(max(top, 0.0), height)), math.ceil(min(max(bottom, 0.0), height))):
            left = np.inf
            right = -np.inf
            for corner in range(count):
                before = corner - 1 if corner else count - 1
                x0 = outline[before, 0]
                y0 = outline[before, 1]
                x1 = outline[corner, 0]
                y1 = outline[corner, 1]
                if (y0 <= row) != (y1 <= row):
                    x = x0 + (row - y0) / (y1 - y0) * (x1 - x0)
                    left = min(left, x)
                    right = max(right, x)
            step = ny / focal / distance
            start = (nx + nz * (height / 2 - 0.5 - row) / focal) / distance + step * (0.5 - width / 2)
            for column in range(math.ceil(min(max(left, 0.0), width)), math.ceil(min(max(right, 0.0), width))):
                near = start + step * column
                if near > nearness[row, column]:
                    nearness[row, column] = near
                    paints[row, column] = own[quad]


@inner
def _project(
    quads: np.ndarray,
    quad: int,
    pose: np.ndarray,
    focal: float,
    width: int,
    height: int,
    seen: np.ndarray,
    outline: np.ndarray,
) -> int:
    """Fills `seen` with the corners in the camera's frame, and `outline` with the columns and rows of the part that is
    in front of it. Returns how many corners that has."""
    for corner in range(4):
        x = quads[quad, corner, 0] - pose[0, 3]
        y = quads[quad, corner, 1] - pose[1, 3]
        if corner == 0 and x * x + y * y > FAR * FAR:
            return 0
        for axis in range(3):
            seen[corner, axis] = (
                x * pose[0, axis] + y * pose[1, axis] + (quads[quad, corner, 2] - pose[2, 3]) * pose[2, axis]
            )
    count = 0
    for a in range(4):
        b = (a + 1) % 4
        for cut in range(2):
            if (seen[a, 0] >= NEAR) != (cut == 1 and seen[b, 0] >= NEAR):
                share = (NEAR - seen[a, 0]) / (seen[b, 0] - seen[a, 0]) if cut else 0.0
                scale = focal / (NEAR if cut else seen[a, 0])
                outline[count, 0] = width / 2 - 0.5 + scale * (seen[a, 1] + share * (seen[b, 1] - seen[a, 1]))
                outline[count, 1] = height / 2 - 0.5 - scale * (seen[a, 2] + share * (seen[b, 2] - seen[a, 2]))
                count += 1
    return count


@inner
def _develop(
    picture: np.ndarray,
    paints: np.ndarray,
    nearness: np.ndarray,
    pose: np.ndarray,
    focal: float,
    colours: np.ndarray,
    haze: np.ndarray,
    visibility: float,
) -> None:
    """Turns paints into colours. What has none is sky above the horizon and grass below, and pales towards it."""
    (height, width) = paints.shape
    samples = len(paints) // len(picture)
    for y in range(len(picture)):
        for x in range(picture.shape[1]):
            red = green = blue = 0.0
            for row in range(y * samples, (y + 1) * samples):
                level = pose[2, 0] + pose[2, 2] * (height / 2 - 0.5 - row) / focal
                for column in range(x * samples, (x + 1) * samples):
                    paint = int(paints[row, column])
                    near = float(nearness[row, column])
                    if not paint:
                        rise = level + pose[2, 1] * (column + 0.5 - width / 2) / focal
                        paint, near = (SKY, 0.02 * rise) if rise > 0 else (GRASS * len(SHADES), -0.5 * rise)
                    pale = 1 / (1 + visibility * near)
                    red += colours[paint, 0] + pale * (haze[0] - colours[paint, 0])
                    green += colours[paint, 1] + pale * (haze[1] - colours[paint, 1])
                    blue += colours[paint, 2] + pale * (haze[2] - colours[paint, 2])
            share = 1 / (samples * samples)
            picture[y, x, 0] = red * share
            picture[y, x, 1] = green * share
            picture[y, x, 2] = blue * share
