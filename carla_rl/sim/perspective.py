"""A software rasteriser for camera images from any pose: roads, markings, boxes and sky.

Its images look nothing like Unreal's. Everything is drawn as quadrilaterals ("quads") into a buffer of palette indices
with a depth test, and then shaded into RGB.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import Signal, Surface, Town
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.scene import WALKER_EXTENTS, BodyKind, Light

NEAR = 0.05  # the clipping distances, m
FAR = 120.0
MAX_SUPERSAMPLED_PIXELS = 200 * 200  # images of up to this size take 2 x 2 samples in each pixel

# Sizes on the road, m. Each layer lies a little above the one that it covers.
SURFACE_SPACING = 0.005
SURFACE_OVERLAP = 0.03
MARKING_HEIGHT = 0.03
MARKING_WIDTH = 0.15
DOUBLE_MARKING_OFFSET = 0.15
STOP_LINE_WIDTH = 0.4

# A car is a body with a smaller cabin on it. Heights are in metres, and the rest are fractions of its extents.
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

# Materials, which index _COLOURS. From LAMP on there is one for each Light.
SKY, GRASS, PAVEMENT, SHOULDER, ASPHALT, WHITE, YELLOW, LAMP = range(8)
CAR = LAMP + 4
GLASS = LAMP + 5
WALKER = LAMP + 6
_COLOURS = np.array(
    [
        (110, 160, 230),  # SKY
        (86, 122, 72),  # GRASS
        (168, 164, 156),  # PAVEMENT
        (104, 104, 108),  # SHOULDER
        (72, 73, 78),  # ASPHALT
        (236, 236, 236),  # WHITE
        (232, 196, 70),  # YELLOW
        (255, 50, 40),  # LAMP + Light.RED
        (255, 200, 30),  # LAMP + Light.YELLOW
        (40, 230, 110),  # LAMP + Light.GREEN
        (30, 30, 30),  # LAMP + Light.OFF
        (60, 100, 190),  # CAR
        (36, 46, 62),  # GLASS
        (226, 110, 160),  # WALKER
    ],
    np.float32,
)
SHADES = np.array([1.0, 0.8, 0.62], np.float32)
"""The brightness of a box's top, ends and sides. A palette index is `len(SHADES) * material + shade`."""

_FACES = np.array([(4, 5, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5), (0, 1, 5, 4), (2, 3, 7, 6)])
"""The corners of a box's top, two ends and two sides. A corner's bits say whether it is in front, right and on top."""
_FRONT_BIT = 1
_RIGHT_BIT = 2
_TOP_BIT = 4

HAZE_COLOUR = np.array([205, 215, 228], np.float32)
OVERCAST_GREY = 185
CLEAR_VISIBILITY = 400  # m
# The background has no depth. For the haze, its inverse depth is this multiple of the ray's slope.
SKY_INVERSE_DEPTH = 0.02
GRASS_INVERSE_DEPTH = -0.5


class Atmosphere(NamedTuple):
    """The weather parameters that affect an image, in CARLA's units. The defaults are ClearNoon's."""

    cloudiness: float = 5.0
    sun_altitude: float = 45.0
    fog_density: float = 2.0


CLEAR = Atmosphere()


class _Lighting(NamedTuple):
    palette: np.ndarray  # float32 (palette indices, 3): RGB
    haze: np.ndarray  # float32 (3,): RGB
    visibility: float  # the distance at which a surface's colour and the haze mix evenly


class _SceneConstants(NamedTuple):
    """The values from other files that `_box_quads` needs."""

    vehicle_kind: int = int(BodyKind.VEHICLE)
    walker_kind: int = int(BodyKind.WALKER)
    light_signal: int = int(Signal.LIGHT)
    light_off: int = int(Light.OFF)
    walker_height: float = 2 * WALKER_EXTENTS[2]


_SCENE_CONSTANTS = _SceneConstants()


def frame(location: Sequence[float], pitch: float, yaw: float, roll: float = 0.0) -> np.ndarray:
    """A pose as CARLA's 4 x 4 matrix, from radians. Its columns are forward, right, up and the position."""
    cp = math.cos(pitch)
    sp = math.sin(pitch)
    cy = math.cos(yaw)
    sy = math.sin(yaw)
    cr = math.cos(roll)
    sr = math.sin(roll)
    return np.array(
        [
            (cp * cy, cy * sp * sr - sy * cr, -cy * sp * cr - sy * sr, location[0]),
            (cp * sy, sy * sp * sr + cy * cr, cy * sr - sy * sp * cr, location[1]),
            (sp, -cp * sr, cp * cr, location[2]),
            (0.0, 0.0, 0.0, 1.0),
        ]
    )


class PerspectiveRenderer:
    """Draws camera images of one town. The road's quads are built once."""

    def __init__(self, town: Town) -> None:
        self._stop_lines = town.stop_lines
        quads = []
        colours = []
        for outlines, heights, material in _road_layers(town):
            corner_heights = heights + np.zeros((len(outlines), 4))
            quads.append(np.dstack([outlines, corner_heights]))
            colours.append(np.full(len(outlines), len(SHADES) * material))
        self._road_quads = np.concatenate(quads)
        self._road_colours = np.concatenate(colours)
        self._grid = Grid(self._road_quads[:, :, :2], reach=FAR, cell=FAR / 2)

    def draw(
        self,
        pose: np.ndarray,
        size: tuple[int, int],
        fov: float,
        bodies: np.ndarray,
        lights: np.ndarray,
        air: Atmosphere = CLEAR,
    ) -> np.ndarray:
        """Returns uint8 (height, width, 3) in RGB, of one world's bodies and lights.

        `pose` is the camera's matrix from `frame`, `size` the width and height, and `fov` in degrees.
        """
        width, height = size
        samples = 2 if width * height <= MAX_SUPERSAMPLED_PIXELS else 1
        colour_buffer = np.zeros((samples * height, samples * width), np.uint8)
        depth_buffer = np.zeros(colour_buffer.shape, np.float32)
        focal = samples * width / 2 / math.tan(math.radians(fov) / 2)

        camera_x = pose[0:1, 3].copy()
        camera_y = pose[1:2, 3].copy()
        first, end = self._grid.near(camera_x, camera_y)[0]
        nearby_quads = self._grid.items[first:end]
        _rasterise(colour_buffer, depth_buffer, pose, focal, self._road_quads, self._road_colours, nearby_quads)

        box_quads, box_colours = _box_quads(bodies, self._stop_lines, lights, pose, _SCENE_CONSTANTS)
        every_quad = np.arange(len(box_quads), dtype=np.int32)
        _rasterise(colour_buffer, depth_buffer, pose, focal, box_quads, box_colours, every_quad)

        image = np.empty((height, width, 3), np.uint8)
        lighting = _lighting(air)
        _shade(image, colour_buffer, depth_buffer, pose, focal, lighting.palette, lighting.haze, lighting.visibility)
        return image

    def draw_from_ego(self, camera: CameraConfig, bodies: np.ndarray, lights: np.ndarray) -> np.ndarray:
        """The image from a camera on the first of these bodies."""
        x, y, z, yaw, slope, *_ = bodies[0].item()
        ego_pose = frame((x, y, z), math.atan(slope), yaw)
        mounting = frame((camera.x, 0, camera.z), math.radians(camera.pitch), 0)
        return self.draw(ego_pose @ mounting, (camera.width, camera.height), camera.fov, bodies, lights)


@functools.lru_cache(maxsize=4)
def renderer_for(town: Town) -> PerspectiveRenderer:
    """The cached renderer of a town."""
    return PerspectiveRenderer(town)


def _road_layers(town: Town) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Each layer of the road: outlines (quads, 4, 2), heights that broadcast to (quads, 4), and its material."""
    for surface, material in ((Surface.SIDEWALK, PAVEMENT), (Surface.PAVED, SHOULDER), (Surface.DRIVING, ASPHALT)):
        segments = town.pieces(surface)
        corner_points = segments[:, None] + (0, 1, 1, 0)
        heights = town.points["z"][corner_points] + SURFACE_SPACING * (material - ASPHALT)
        yield town.outlines(segments, SURFACE_OVERLAP), heights, material

    stop_lines = town.stop_lines
    yield stop_line_outlines(stop_lines, STOP_LINE_WIDTH), stop_lines["z"][:, None] + MARKING_HEIGHT, WHITE

    for is_yellow, material in ((False, WHITE), (True, YELLOW)):
        for is_double, offset in ((False, 0.0), (True, -DOUBLE_MARKING_OFFSET), (True, DOUBLE_MARKING_OFFSET)):
            selected = (town.markings["yellow"] == is_yellow) & (town.markings["double"] == is_double)
            markings = town.markings[selected]
            yield marking_outlines(markings, MARKING_WIDTH, offset), markings["z"][:, None] + MARKING_HEIGHT, material


@functools.lru_cache(maxsize=8)
def _lighting(air: Atmosphere) -> _Lighting:
    cloud = min(max(air.cloudiness / 100, 0.0), 1.0)
    fog = min(max(air.fog_density / 100, 0.0), 1.0)
    sunlight = float(np.interp(air.sun_altitude, (-10, 5, 40), (0.2, 0.65, 1.0)))  # night, dusk and day
    daylight = sunlight * (1 - 0.25 * cloud)
    colours = _COLOURS * daylight
    colours[SKY] += cloud * (OVERCAST_GREY * daylight - colours[SKY])
    colours[LAMP:CAR] = _COLOURS[LAMP:CAR]  # lamps give their own light
    palette = (colours[:, None] * SHADES[:, None]).reshape(-1, 3)
    return _Lighting(palette, haze=HAZE_COLOUR * daylight, visibility=CLEAR_VISIBILITY / (1 + 20 * fog))


@kernel
def _box_quads(
    bodies: np.ndarray, stop_lines: np.ndarray, lights: np.ndarray, pose: np.ndarray, constants: _SceneConstants
) -> tuple[np.ndarray, np.ndarray]:
    """The faces of the road users and traffic lights in range, (quads, 4, 3), and their palette indices."""
    camera_x = pose[0, 3]
    camera_y = pose[1, 3]
    # A box is x, y, bottom, top, yaw, slope, half length, half width and material. The slice gives an empty typed list.
    boxes = [(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0)][:0]
    for body in bodies:
        x = body.x
        y = body.y
        z = body.z
        yaw = body.yaw
        slope = body.slope
        half_length = body.half_length
        half_width = body.half_width
        if body.kind == constants.vehicle_kind:
            boxes.append((x, y, z + BODY_BOTTOM, z + BODY_TOP, yaw, slope, half_length, half_width, CAR))
            cabin_length = CABIN_LENGTH * half_length
            cabin_width = CABIN_WIDTH * half_width
            boxes.append((x, y, z + BODY_TOP, z + CABIN_TOP, yaw, slope, cabin_length, cabin_width, GLASS))
        elif body.kind == constants.walker_kind:
            boxes.append((x, y, z, z + constants.walker_height, yaw, 0.0, half_length, half_width, WALKER))
    for index, line in enumerate(stop_lines):
        cos = math.cos(line.yaw)
        sin = math.sin(line.yaw)
        x = line.x + LAMP_DISTANCE * cos
        y = line.y + LAMP_DISTANCE * sin
        along_lane = cos * (x - camera_x) + sin * (y - camera_y)
        across_lane = cos * (y - camera_y) - sin * (x - camera_x)
        faces_camera = along_lane > abs(across_lane)
        if line.kind == constants.light_signal and lights[index] < constants.light_off and faces_camera:
            bottom = line.z + LAMP_BOTTOM
            top = line.z + LAMP_TOP
            boxes.append((x, y, bottom, top, line.yaw, 0.0, LAMP_HALF_LENGTH, LAMP_HALF_WIDTH, LAMP + lights[index]))
    boxes = [box for box in boxes if math.hypot(box[0] - camera_x, box[1] - camera_y) < FAR]

    quads = np.empty((len(boxes) * len(_FACES), 4, 3))
    colours = np.empty(len(boxes) * len(_FACES), np.int64)
    for index, (x, y, bottom, top, yaw, slope, half_length, half_width, material) in enumerate(boxes):
        for face in range(len(_FACES)):
            quad = index * len(_FACES) + face
            shade = (face + 1) // 2
            colours[quad] = len(SHADES) * material + shade
            for corner, bits in enumerate(_FACES[face]):
                forward = half_length if bits & _FRONT_BIT else -half_length
                right = half_width if bits & _RIGHT_BIT else -half_width
                height = top if bits & _TOP_BIT else bottom
                quads[quad, corner, 0] = x + forward * math.cos(yaw) - right * math.sin(yaw)
                quads[quad, corner, 1] = y + forward * math.sin(yaw) + right * math.cos(yaw)
                quads[quad, corner, 2] = height + forward * slope
    return quads, colours


@kernel
def _rasterise(
    colour_buffer: np.ndarray,
    depth_buffer: np.ndarray,
    pose: np.ndarray,
    focal: float,
    quads: np.ndarray,
    colours: np.ndarray,
    selected: np.ndarray,
) -> None:
    """Draws the `selected` quads wherever they are the nearest so far.

    The depth buffer holds 1 / depth, which is linear over the image of a flat shape.
    """
    height, width = colour_buffer.shape
    corners = np.empty((4, 3))
    outline = np.empty((8, 2))
    for quad in selected:
        num_vertices = _project(quads, quad, pose, focal, width, height, corners, outline)
        if num_vertices < 3:
            continue

        # The quad's plane: its normal n is the cross product of its diagonals a and b.
        ax = corners[2, 0] - corners[0, 0]
        ay = corners[2, 1] - corners[0, 1]
        az = corners[2, 2] - corners[0, 2]
        bx = corners[3, 0] - corners[1, 0]
        by = corners[3, 1] - corners[1, 1]
        bz = corners[3, 2] - corners[1, 2]
        nx = ay * bz - az * by
        ny = az * bx - ax * bz
        nz = ax * by - ay * bx
        plane_offset = nx * corners[0, 0] + ny * corners[0, 1] + nz * corners[0, 2]
        if plane_offset == 0:  # seen edge on
            continue

        top = np.inf
        bottom = -np.inf
        for vertex in range(num_vertices):
            top = min(top, outline[vertex, 1])
            bottom = max(bottom, outline[vertex, 1])
        for row in range(_first_pixel(top, height), _first_pixel(bottom, height)):
            # The span of this scanline that lies inside the outline.
            left = np.inf
            right = -np.inf
            for vertex in range(num_vertices):
                previous = vertex - 1 if vertex > 0 else num_vertices - 1
                x0 = outline[previous, 0]
                y0 = outline[previous, 1]
                x1 = outline[vertex, 0]
                y1 = outline[vertex, 1]
                if (y0 <= row) != (y1 <= row):
                    x = x0 + (row - y0) / (y1 - y0) * (x1 - x0)
                    left = min(left, x)
                    right = max(right, x)
            per_column = ny / focal / plane_offset
            at_centre = (nx + nz * (height / 2 - 0.5 - row) / focal) / plane_offset
            at_first_column = at_centre + per_column * (0.5 - width / 2)
            for column in range(_first_pixel(left, width), _first_pixel(right, width)):
                inverse_depth = at_first_column + per_column * column
                if inverse_depth > depth_buffer[row, column]:
                    depth_buffer[row, column] = inverse_depth
                    colour_buffer[row, column] = colours[quad]


@inner
def _first_pixel(position: float, size: int) -> int:
    """The first row or column at or after a position, clipped to the range from 0 to `size`."""
    return math.ceil(min(max(position, 0.0), size))


@inner
def _project(
    quads: np.ndarray,
    quad: int,
    pose: np.ndarray,
    focal: float,
    width: int,
    height: int,
    corners: np.ndarray,
    outline: np.ndarray,
) -> int:
    """Projects one quad, and returns the number of vertices of the part that is in front of the camera.

    Fills `corners` with its corners in the camera's frame, and `outline` with the column and row of each such vertex.
    """
    for corner in range(4):
        x = quads[quad, corner, 0] - pose[0, 3]
        y = quads[quad, corner, 1] - pose[1, 3]
        if corner == 0 and x * x + y * y > FAR * FAR:
            return 0
        z = quads[quad, corner, 2] - pose[2, 3]
        for axis in range(3):
            corners[corner, axis] = x * pose[0, axis] + y * pose[1, axis] + z * pose[2, axis]

    # Clip each edge against the near plane (Sutherland-Hodgman).
    centre_column = width / 2 - 0.5
    centre_row = height / 2 - 0.5
    num_vertices = 0
    for a in range(4):
        b = (a + 1) % 4
        a_in_front = corners[a, 0] >= NEAR
        b_in_front = corners[b, 0] >= NEAR
        if a_in_front:
            scale = focal / corners[a, 0]
            outline[num_vertices, 0] = centre_column + scale * corners[a, 1]
            outline[num_vertices, 1] = centre_row - scale * corners[a, 2]
            num_vertices += 1
        if a_in_front != b_in_front:
            fraction = (NEAR - corners[a, 0]) / (corners[b, 0] - corners[a, 0])
            right = corners[a, 1] + fraction * (corners[b, 1] - corners[a, 1])
            up = corners[a, 2] + fraction * (corners[b, 2] - corners[a, 2])
            scale = focal / NEAR
            outline[num_vertices, 0] = centre_column + scale * right
            outline[num_vertices, 1] = centre_row - scale * up
            num_vertices += 1
    return num_vertices


@inner
def _shade(
    image: np.ndarray,
    colour_buffer: np.ndarray,
    depth_buffer: np.ndarray,
    pose: np.ndarray,
    focal: float,
    palette: np.ndarray,
    haze: np.ndarray,
    visibility: float,
) -> None:
    """Turns palette indices into RGB with haze, and averages each pixel's samples.

    Where nothing was drawn there is sky above the horizon and grass below, both fading towards it.
    """
    height, width = colour_buffer.shape
    samples = len(colour_buffer) // len(image)
    sample_weight = 1 / (samples * samples)
    for y in range(len(image)):
        for x in range(image.shape[1]):
            red = 0.0
            green = 0.0
            blue = 0.0
            for row in range(y * samples, (y + 1) * samples):
                slope_at_centre = pose[2, 0] + pose[2, 2] * (height / 2 - 0.5 - row) / focal
                for column in range(x * samples, (x + 1) * samples):
                    colour = int(colour_buffer[row, column])
                    inverse_depth = float(depth_buffer[row, column])
                    if colour == 0:
                        ray_slope = slope_at_centre + pose[2, 1] * (column + 0.5 - width / 2) / focal
                        if ray_slope > 0:
                            colour = SKY
                            inverse_depth = SKY_INVERSE_DEPTH * ray_slope
                        else:
                            colour = GRASS * len(SHADES)
                            inverse_depth = GRASS_INVERSE_DEPTH * ray_slope
                    haze_weight = 1 / (1 + visibility * inverse_depth)
                    red += palette[colour, 0] + haze_weight * (haze[0] - palette[colour, 0])
                    green += palette[colour, 1] + haze_weight * (haze[1] - palette[colour, 1])
                    blue += palette[colour, 2] + haze_weight * (haze[2] - palette[colour, 2])
            image[y, x, 0] = red * sample_weight
            image[y, x, 1] = green * sample_weight
            image[y, x, 2] = blue * sample_weight
