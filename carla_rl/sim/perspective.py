"""The RGB camera of the built-in simulator and the lite server, from any pose: roads, markings, boxes and sky.

Its images look nothing like Unreal's. Quads are drawn into a buffer of palette indices, which is then shaded into RGB.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner
from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import stop_line_outlines
from carla_rl.roads.town import Surface, Town
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.looks import Paint
from carla_rl.sim.sensors import boxes
from carla_rl.sim.sensors.boxes import ASPHALT, CAR, GRASS, LAMP, PAVEMENT, SHOULDER, SKY, WHITE, YELLOW
from carla_rl.sim.sensors.poses import on_egos
from carla_rl.sim.sensors.quads import FAR, Quads, chunks
from carla_rl.sim.sensors.rasteriser import focal_length, rasterise
from carla_rl.sim.sensors.scenery import marking_quads

MAX_SUPERSAMPLED_PIXELS = 200 * 200  # images of up to this size take 2 x 2 samples in each pixel

# Each surface lies a little above the one that it covers, m.
SURFACE_SPACING = 0.005
SURFACE_OVERLAP = 0.03

_COLOURS = np.array(  # by material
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
        *(paint.value for paint in Paint),
    ],
    np.float32,
)
SHADES = np.array([1.0, 0.8, 0.62], np.float32)
"""The brightness of a box's top, ends and sides. A palette index is `len(SHADES) * material + shade`."""
_FACE_SHADES = (np.arange(len(boxes.FACES)) + 1) // 2
_BACKGROUNDS = len(SHADES) * SKY, len(SHADES) * GRASS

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


class _Road(NamedTuple):
    quads: np.ndarray  # (quads, 4, 3)
    colours: np.ndarray  # palette indices
    quad_grid: Grid
    stop_line_grid: Grid


@tables.shared(marking_quads, boxes.faces)
def _road_of(town: Town) -> _Road:
    layers = list(_road_layers(town))
    quads = np.concatenate([corners for corners, _ in layers])
    colours = np.concatenate([np.full(len(corners), len(SHADES) * material, np.uint8) for corners, material in layers])
    quad_grid = Grid(quads[:, :, :2], reach=FAR, cell=FAR / 2)
    stop_line_grid = Grid(stop_line_outlines(town.stop_lines, 0.0), reach=FAR + boxes.LAMP_DISTANCE, cell=FAR / 2)
    return _Road(quads, colours, quad_grid, stop_line_grid)


class PerspectiveRenderer:
    """Draws camera images of one town. The road's quads are built once."""

    def __init__(self, town: Town) -> None:
        self._stop_lines = town.stop_lines
        self._road = _road_of(town)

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

        `pose` is the camera's matrix, `size` the width and height, and `fov` in degrees.
        """
        return self._draw_batch(pose[None], size, fov, bodies[None], lights[None], air)[0]

    def draw_from_egos(self, camera: CameraConfig, bodies: np.ndarray, lights: np.ndarray) -> np.ndarray:
        """uint8 (worlds, height, width, 3), from a camera on each ego of a scene's `bodies` and `lights`."""
        poses = on_egos(bodies, camera.x, camera.z, camera.pitch)
        return self._draw_batch(poses, (camera.width, camera.height), camera.fov, bodies, lights, CLEAR)

    def draw_from_ego(self, camera: CameraConfig, bodies: np.ndarray, lights: np.ndarray) -> np.ndarray:
        """The same for one world."""
        return self.draw_from_egos(camera, bodies[None], lights[None])[0]

    def _draw_batch(
        self,
        poses: np.ndarray,
        size: tuple[int, int],
        fov: float,
        bodies: np.ndarray,
        lights: np.ndarray,
        air: Atmosphere,
    ) -> np.ndarray:
        width, height = size
        samples = 2 if width * height <= MAX_SUPERSAMPLED_PIXELS else 1
        focal = focal_length(samples * width, fov)
        lighting = _lighting(air)
        images = np.empty((len(poses), height, width, 3), np.uint8)
        for rows in chunks(len(poses), samples * samples * width * height):
            layers = self._layers(poses[rows], bodies[rows], lights[rows])
            buffers = rasterise(poses[rows], layers, (samples * width, samples * height), fov)
            _shade_batch(images[rows], *buffers, poses[rows], focal, tuple(lighting), _BACKGROUNDS)
        return images

    def _layers(self, poses: np.ndarray, bodies: np.ndarray, lights: np.ndarray) -> list[Quads]:
        road = self._road
        body_boxes, _ = boxes.of_bodies(poses, bodies)
        lamps = boxes.of_lit_lamps(poses, self._stop_lines, road.stop_line_grid, lights)
        return [Quads.near(poses, road.quads, road.colours, road.quad_grid), _shaded(body_boxes), _shaded(lamps)]


def _shaded(of_cameras: boxes.Boxes) -> Quads:
    colours = len(SHADES) * of_cameras.materials[:, None] + _FACE_SHADES
    return Quads.in_turn(boxes.faces(of_cameras.shapes), colours.ravel(), len(boxes.FACES) * of_cameras.bounds)


@functools.lru_cache(maxsize=4)
def renderer_for(town: Town) -> PerspectiveRenderer:
    """The cached renderer of a town."""
    return PerspectiveRenderer(town)


def _road_layers(town: Town) -> Iterator[tuple[np.ndarray, int]]:
    """Each layer of the road: its quads, (quads, 4, 3), and its material."""
    for surface, material in ((Surface.SIDEWALK, PAVEMENT), (Surface.PAVED, SHOULDER), (Surface.DRIVING, ASPHALT)):
        segments = town.pieces(surface)
        corner_points = segments[:, None] + (0, 1, 1, 0)
        heights = town.points["z"][corner_points] + SURFACE_SPACING * (material - ASPHALT)
        yield np.dstack([town.outlines(segments, SURFACE_OVERLAP), heights]), material
    for quads, is_yellow in marking_quads(town):
        yield quads, YELLOW if is_yellow else WHITE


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


@inner
def _shade_batch(
    images: np.ndarray,
    colours: np.ndarray,
    inverse_depths: np.ndarray,
    poses: np.ndarray,
    focal: float,
    lighting: Fields,
    backgrounds: tuple[int, int],
) -> None:
    for camera in range(len(images)):
        _shade(images[camera], colours[camera], inverse_depths[camera], poses[camera], focal, lighting, backgrounds)


@inner
def _shade(
    image: np.ndarray,
    colour_buffer: np.ndarray,
    depth_buffer: np.ndarray,
    pose: np.ndarray,
    focal: float,
    lighting: Fields,
    backgrounds: tuple[int, int],
) -> None:
    """Turns palette indices into RGB with haze, and averages each pixel's samples.

    Where nothing was drawn there is sky above the horizon and grass below, both fading towards it.
    """
    palette, haze, visibility = lighting
    sky, grass = backgrounds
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
                            colour = sky
                            inverse_depth = SKY_INVERSE_DEPTH * ray_slope
                        else:
                            colour = grass
                            inverse_depth = GRASS_INVERSE_DEPTH * ray_slope
                    haze_weight = 1 / (1 + visibility * inverse_depth)
                    red += palette[colour, 0] + haze_weight * (haze[0] - palette[colour, 0])
                    green += palette[colour, 1] + haze_weight * (haze[1] - palette[colour, 1])
                    blue += palette[colour, 2] + haze_weight * (haze[2] - palette[colour, 2])
            image[y, x, 0] = red * sample_weight
            image[y, x, 1] = green * sample_weight
            image[y, x, 2] = blue * sample_weight
