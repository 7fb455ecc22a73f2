"""Rasterises the bird's-eye view: heading up, with the car at the centre column.

Shapes are filled straight from the town's outlines rather than cut from a raster. That serves any size and range, and
lets each shape be dropped when it lies on another level.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from carla_rl.env.config.task import BevConfig
from carla_rl.env.state import EnvState
from carla_rl.jit import Fields, inner, kernel
from carla_rl.roads.cache import tables
from carla_rl.roads.graph import SPACING
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import LEVEL_GAP, Surface, Town
from carla_rl.sim.scene import VEHICLE_KINDS, BodyKind, Light

ROUTE_WIDTH = 2.0  # m
ROUTE_BITS = 4  # the route's edges carry coverage, which shows shifts far below a pixel; other channels are binary
SUBROWS = 4  # scan lines in each row of the route's channel
UPRIGHT_SLOPE = 0.3  # an edge that moves fewer columns than this in a row needs only one scan line there
MIN_HALF_EXTENT = 0.75  # of a road user, pixels
WORD_BITS = 64  # pixels of a row that are filled at once; also the bytes of a cache line
ROW_BLOCK = 8  # rows that are filled at once, as one SIMD vector

# The rows of a palette, which gives the channel of the route, each Light, and each BodyKind now and before; or -1.
# ALSO_NOW is for a kind that shows in a second channel.
ROUTE, LIGHTS, NOW, PAST, ALSO_NOW = range(5)

Point = tuple[float, float]
"""A column and a row."""


class _View(NamedTuple):
    palette: np.ndarray
    pixel: float  # its side, m
    behind: float  # m
    points_behind: int  # of the route
    points_ahead: int
    level_gap: float
    only_route_lights: bool


class _Quads(NamedTuple):
    """The town's quads."""

    corners: np.ndarray  # (shapes, 4, 2)
    heights: np.ndarray
    radii: np.ndarray  # how many pixels each reaches from its first corner
    channels: np.ndarray  # for stop line k, -1 - k: its channel depends on its light
    grid: Grid


class _Shapes(NamedTuple):
    """The same, for a kernel."""

    corners: np.ndarray
    heights: np.ndarray
    radii: np.ndarray
    channels: np.ndarray
    by_cell: np.ndarray  # their numbers, cell after cell of a Grid


class _Worlds(NamedTuple):
    bodies: np.ndarray
    past_bodies: np.ndarray
    lights: np.ndarray
    frenet: np.ndarray
    route: np.ndarray  # the points that `frenet` indexes
    nearby: np.ndarray  # (worlds, 2): the range of `by_cell` that each view may show


class _Camera(NamedTuple):
    x: float  # of the ego
    y: float
    cos: float  # of its yaw, over the side of a pixel
    sin: float
    column: float  # where it is in the image
    row: float


class BevRenderer:
    def __init__(self, town: Town, config: BevConfig) -> None:
        view = _View(
            palette=_palette(config),
            pixel=config.range / config.size,
            behind=config.behind,
            points_behind=round(config.behind / SPACING) + 6,
            points_ahead=round(1.5 * config.range / SPACING),
            level_gap=LEVEL_GAP,
            only_route_lights=config.signals == "route",
        )
        channels = {name: channel for channel, name in enumerate(config.channels)}
        quads = _town_quads(town, config.range, view.pixel, channels.get("road"), channels.get("markings"))
        self._grid = quads.grid
        self._view = tuple(view)
        self._shapes = tuple(_Shapes(quads.corners, quads.heights, quads.radii, quads.channels, quads.grid.items))
        self._image_shape = len(config.channels), config.size, config.size
        self._centre_ahead = config.range / 2 - config.behind

    def draw(self, state: EnvState) -> np.ndarray:
        """uint8 (worlds, channels, size, size)."""
        bodies = state.scene.bodies
        route = state.route_set.points
        x = np.empty(len(bodies))
        y = np.empty(len(bodies))
        _fill_view_centres(x, y, bodies, self._centre_ahead)
        nearby = self._grid.near(x, y)
        size = len(bodies) * math.prod(self._image_shape)
        pixels = np.empty(size + 2 * WORD_BITS, np.uint8)
        worlds = bodies, state.past_bodies, state.scene.lights, state.frenet, route, nearby
        first = _draw(pixels, self._image_shape, worlds, self._shapes, self._view)
        return pixels[first : first + size].reshape(len(bodies), *self._image_shape)


def _palette(config: BevConfig) -> np.ndarray:
    cells: dict[str, tuple[int, Any]] = {
        "route": (ROUTE, 0),
        "red": (LIGHTS, Light.RED),
        "yellow": (LIGHTS, Light.YELLOW),
        "green": (LIGHTS, Light.GREEN),
        "vehicles": (NOW, VEHICLE_KINDS),
        "walkers": (NOW, BodyKind.WALKER),
        "vehicles_past": (PAST, VEHICLE_KINDS),
        "walkers_past": (PAST, BodyKind.WALKER),
        "props": (NOW, BodyKind.STATIC),
        "debris": (NOW, BodyKind.DEBRIS),
        "emergency": (ALSO_NOW, BodyKind.EMERGENCY),
    }
    palette = np.full((ALSO_NOW + 1, len(BodyKind)), -1)
    for channel, name in enumerate(config.channels):
        if name in cells:
            palette[cells[name]] = channel
    return palette


@tables.shared()
def _town_quads(town: Town, view_range: float, pixel: float, road: int | None, markings: int | None) -> _Quads:
    """`road` and `markings` are channels. Thin things are a pixel wide at least, or they could miss every centre."""
    corners = []
    heights = []
    channels = []
    if road is not None:
        pieces = town.pieces(Surface.DRIVING, Surface.PAVED)
        corners.append(town.outlines(pieces, margin=0.05))
        heights.append((town.points["z"][pieces] + town.points["z"][pieces + 1]) / 2)
        channels.append(np.full(len(pieces), road))
    if markings is not None:
        corners.append(marking_outlines(town.markings, max(pixel, 0.15)))
        heights.append(town.markings["z"])
        channels.append(np.full(len(town.markings), markings))
    corners.append(stop_line_outlines(town.stop_lines, max(2 * pixel, 1.0)))
    heights.append(town.stop_lines["z"])
    channels.append(-1 - np.arange(len(town.stop_lines)))
    quads = np.concatenate(corners)
    radii = np.linalg.norm(quads - quads[:, :1], axis=2).max(1, initial=0) / pixel
    grid = Grid(quads, reach=view_range / math.sqrt(2), cell=view_range / 4)
    return _Quads(quads, np.concatenate(heights, dtype=float), radii, np.concatenate(channels), grid)


@inner
def _list_route_lines(lines: np.ndarray, route: np.ndarray, frenet: Any) -> int:
    """Writes the stop lines on the next `len(lines)` points of the route into `lines`, and returns their number."""
    count = 0
    for i in range(frenet.index, min(frenet.index + len(lines), frenet.end)):
        if route[i].to_light < 2:
            lines[count] = route[i].light
            count += 1
    return count


@inner
def _contains(lines: np.ndarray, line: int) -> bool:
    found = False
    for other in lines:
        found |= other == line
    return found


@inner
def _fill_view_centres(x: np.ndarray, y: np.ndarray, bodies: np.ndarray, ahead: float) -> None:
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        x[world] = ego.x + ahead * math.cos(ego.yaw)
        y[world] = ego.y + ahead * math.sin(ego.yaw)


@kernel
def _draw(
    pixels: np.ndarray, shape: tuple[int, ...], world_fields: Fields, shape_fields: Fields, view_fields: Fields
) -> int:
    """Writes images of this shape into `pixels`, which has two cache lines to spare. Returns where they begin.

    Shapes are drawn as bits, (channel, word of a row, row), which stay in the cache. Each pixel is then written once.
    """
    worlds = _Worlds(*world_fields)
    shapes = _Shapes(*shape_fields)
    view = _View(*view_fields)
    channels, size, _ = shape
    first_pixel = int(-np.int64(pixels.ctypes.data) % WORD_BITS)
    bits = np.zeros((channels, (size + WORD_BITS - 1) // WORD_BITS, size + ROW_BLOCK), np.uint64)
    deltas = np.zeros((size, size + 2), np.float32)
    extents = np.zeros((size, 2), np.int64)
    route_lines = np.empty(view.points_ahead, np.int64)
    route_channel = view.palette[ROUTE, 0]
    for world in range(len(worlds.bodies)):
        ego = worlds.bodies[world, 0]
        cos = math.cos(ego.yaw) / view.pixel
        sin = math.sin(ego.yaw) / view.pixel
        camera = _Camera(ego.x, ego.y, cos, sin, size / 2, size - view.behind / view.pixel)

        nearby = shapes.by_cell[worlds.nearby[world, 0] : worlds.nearby[world, 1]]
        frenet = worlds.frenet[world]
        num_lines = _list_route_lines(route_lines, worlds.route, frenet) if view.only_route_lights else 0
        _draw_town(bits, camera, ego, nearby, shapes, worlds.lights[world], route_lines[:num_lines], view)
        _draw_bodies(bits, camera, ego, worlds.bodies[world], NOW, view)
        _draw_bodies(bits, camera, ego, worlds.past_bodies[world], PAST, view)
        image = pixels[first_pixel + world * channels * size * size :]
        _move_bits_to_pixels(bits, image)
        if route_channel >= 0:
            plane = image[route_channel * size * size : (route_channel + 1) * size * size].reshape(size, size)
            first = max(frenet.index - view.points_behind, frenet.first)
            end = min(frenet.index + view.points_ahead + 1, frenet.end)
            _draw_route(plane, camera, worlds.route[first:end], deltas, extents)
    return first_pixel


@inner
def _clear(pixels: np.ndarray) -> None:
    for i in range(len(pixels)):
        pixels[i] = 0


@inner
def _project(camera: _Camera, x: float, y: float) -> Point:
    dx = x - camera.x
    dy = y - camera.y
    column = camera.column + dy * camera.cos - dx * camera.sin
    row = camera.row - dx * camera.cos - dy * camera.sin
    return column, row


@inner
def _scan_lines(a: Point, b: Point, c: Point, d: Point, size: int, per_row: int) -> tuple[int, int]:
    """The range of scan lines that cross a quad inside the image."""
    if max(a[0], b[0], c[0], d[0]) < 0 or min(a[0], b[0], c[0], d[0]) > size:
        return 0, 0
    top = min(a[1], b[1], c[1], d[1])
    bottom = max(a[1], b[1], c[1], d[1])
    first = max(math.ceil(top * per_row - 0.5), 0)
    end = min(math.ceil(bottom * per_row - 0.5), size * per_row)
    return first, end


@inner
def _edge(a: Point, b: Point) -> tuple[float, float, float, float]:
    """Its top and bottom rows, and its column as intercept and slope."""
    slope = (b[0] - a[0]) / (b[1] - a[1]) if a[1] != b[1] else 0.0
    return min(a[1], b[1]), max(a[1], b[1]), a[0] - a[1] * slope, slope


@inner
def _span(edges: Any, y: float, size: int) -> tuple[float, float]:
    """Where the scan line at `y` enters and leaves a quad, within the image."""
    left = float(size)
    right = 0.0
    for top, bottom, intercept, slope in edges:
        x = intercept + y * slope
        crosses = (top <= y) & (y < bottom)  # without branches, which would be mispredicted
        left = x if crosses & (x < left) else left
        right = x if crosses & (x > right) else right
    left = left if left > 0 else 0.0
    right = right if right < size else float(size)
    return left, right


@inner
def _fill_quad(plane: np.ndarray, a: Point, b: Point, c: Point, d: Point) -> None:
    """`plane` is one channel's bits."""
    size = plane.shape[1] - ROW_BLOCK
    first, end = _scan_lines(a, b, c, d, size, 1)
    if first >= end:
        return
    edges = _edge(a, b), _edge(b, c), _edge(c, d), _edge(d, a)
    for word in range(len(plane)):
        for row in range(first, end, ROW_BLOCK):
            _fill_rows(plane[word], row, edges, float(size), WORD_BITS * word)


@intrinsic
def _fill_rows(typing_context: Any, words: Any, first_row: Any, edges: Any, size: Any, first_column: Any) -> Any:
    """Sets the bits of ROW_BLOCK rows that lie between a quad's `edges`. It is `_span` for all of them at once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats = ir.VectorType(ir.DoubleType(), ROW_BLOCK)
        integers = ir.VectorType(ir.IntType(WORD_BITS), ROW_BLOCK)

        def repeated(value: Any) -> Any:
            vector = ir.Constant(ir.VectorType(value.type, ROW_BLOCK), None)
            vector = builder.insert_element(vector, value, ir.IntType(32)(0))
            return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), ROW_BLOCK)(0))

        def bits_below(edge: Any) -> Any:
            """The pixels of this word whose centres lie left of `edge`."""
            column = builder.fsub(
                builder.fadd(edge, floats(0.5)), repeated(builder.sitofp(arguments[4], floats.element))
            )
            column = builder.select(builder.fcmp_ordered(">", column, floats(0)), column, floats(0))
            count = builder.zext(builder.fptosi(column, ir.VectorType(ir.IntType(32), ROW_BLOCK)), integers)
            some = builder.not_(builder.shl(integers(-1), count))
            return builder.select(builder.icmp_unsigned("<", count, integers(WORD_BITS)), some, integers(-1))

        centres = floats([row + 0.5 for row in range(ROW_BLOCK)])
        y = builder.fadd(repeated(builder.sitofp(arguments[1], floats.element)), centres)
        width = repeated(arguments[3])
        left = width
        right = floats(0)
        for edge in range(4):
            top, bottom, intercept, slope = (repeated(builder.extract_value(arguments[2], [edge, i])) for i in range(4))
            x = builder.fadd(intercept, builder.fmul(y, slope))
            crosses = builder.and_(builder.fcmp_ordered("<=", top, y), builder.fcmp_ordered("<", y, bottom))
            left = builder.select(builder.and_(crosses, builder.fcmp_ordered("<", x, left)), x, left)
            right = builder.select(builder.and_(crosses, builder.fcmp_ordered(">", x, right)), x, right)
        right = builder.select(builder.fcmp_ordered("<", right, width), right, width)
        inside = builder.and_(bits_below(right), builder.not_(bits_below(left)))

        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), integers.as_pointer())
        builder.store(builder.or_(builder.load(pointer, align=8), inside), pointer, align=8)

    return types.void(words, types.intp, edges, types.float64, types.intp), generate


@intrinsic
def _store_as_pixels(typing_context: Any, pixels: Any, start: Any, word: Any) -> Any:
    """Writes WORD_BITS pixels from `start` on: 255 for each bit that is set, and else 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bits = builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), WORD_BITS))
        values = builder.sext(bits, ir.VectorType(ir.IntType(8), WORD_BITS))
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), values.type.as_pointer())
        builder.store(values, pointer, align=1)

    return types.void(pixels, types.intp, types.uint64), generate


@inner
def _move_bits_to_pixels(bits: np.ndarray, pixels: np.ndarray) -> None:
    """Leaves `bits` zero. A row's last word may run on into the next row, or past the image."""
    size = bits.shape[2] - ROW_BLOCK
    for channel in range(len(bits)):
        for word in range(bits.shape[1] - 1, -1, -1):  # so that the first word of a row overwrites that overrun
            rows = bits[channel, word]
            for row in range(size):
                _store_as_pixels(pixels, (channel * size + row) * size + WORD_BITS * word, rows[row])
    _clear(bits.reshape(-1))


@inner
def _is_on_level(ego: Any, row: float, z: float, camera: _Camera, pixel: float, level_gap: float) -> bool:
    rise = ego.slope * (camera.row - row) * pixel  # the slope may hold or level off
    return min(rise, 0.0) - level_gap < z - ego.z < max(rise, 0.0) + level_gap


@inner
def _draw_town(
    image: np.ndarray,
    camera: _Camera,
    ego: Any,
    nearby: np.ndarray,
    shapes: _Shapes,
    lights: np.ndarray,
    route_lines: np.ndarray,
    view: _View,
) -> None:
    half = camera.column
    for shape in nearby:
        quad = shapes.corners[shape]
        a = _project(camera, quad[0, 0], quad[0, 1])
        reach = half + shapes.radii[shape]
        if abs(a[0] - half) > reach or abs(a[1] - half) > reach:
            continue
        channel = shapes.channels[shape]
        if channel < 0:
            line = -1 - channel
            if view.only_route_lights and not _contains(route_lines, line):
                continue
            channel = view.palette[LIGHTS, lights[line]]
        if channel >= 0 and _is_on_level(ego, a[1], shapes.heights[shape], camera, view.pixel, view.level_gap):
            b = _project(camera, quad[1, 0], quad[1, 1])
            c = _project(camera, quad[2, 0], quad[2, 1])
            d = _project(camera, quad[3, 0], quad[3, 1])
            _fill_quad(image[channel], a, b, c, d)


@inner
def _draw_bodies(image: np.ndarray, camera: _Camera, ego: Any, bodies: np.ndarray, when: int, view: _View) -> None:
    """`when` is NOW or PAST."""
    half = camera.column
    channels = view.palette[when]
    for body in bodies[1:]:
        channel = channels[body.kind]
        second_channel = view.palette[ALSO_NOW, body.kind] if when == NOW else -1
        if channel < 0 and second_channel < 0:  # as for an empty slot
            continue
        x, y = _project(camera, body.x, body.y)
        half_length = max(body.half_length / view.pixel, MIN_HALF_EXTENT)
        half_width = max(body.half_width / view.pixel, MIN_HALF_EXTENT)
        if max(abs(x - half), abs(y - half)) > half + half_length + half_width:
            continue
        if not _is_on_level(ego, y, body.z, camera, view.pixel, view.level_gap):
            continue
        cos = math.cos(body.yaw - ego.yaw)
        sin = math.sin(body.yaw - ego.yaw)
        ahead_x = half_length * sin
        ahead_y = -half_length * cos
        right_x = half_width * cos
        right_y = half_width * sin
        front_left = x + ahead_x - right_x, y + ahead_y - right_y
        front_right = x + ahead_x + right_x, y + ahead_y + right_y
        rear_right = x - ahead_x + right_x, y - ahead_y + right_y
        rear_left = x - ahead_x - right_x, y - ahead_y - right_y
        if channel >= 0:
            _fill_quad(image[channel], front_left, front_right, rear_right, rear_left)
        if second_channel >= 0:
            _fill_quad(image[second_channel], front_left, front_right, rear_right, rear_left)


@inner
def _route_edges(camera: _Camera, point: Any) -> tuple[Point, Point]:
    dx = -ROUTE_WIDTH / 2 * math.sin(point.yaw)
    dy = ROUTE_WIDTH / 2 * math.cos(point.yaw)
    return _project(camera, point.x - dx, point.y - dy), _project(camera, point.x + dx, point.y + dy)


@inner
def _draw_route(plane: np.ndarray, camera: _Camera, route: np.ndarray, deltas: np.ndarray, extents: np.ndarray) -> None:
    """Coverage is gathered as its `deltas` from column to column, within each row's `extents`. Both are left zero."""
    size = len(plane)
    i = 0
    a, b = _route_edges(camera, route[0])
    while i < len(route) - 1:
        j = i + 1  # where the route is nearly straight, one quad serves for many points
        while j < min(len(route) - 1, i + 32) and abs(route[j + 1].yaw - route[i].yaw) < 0.01:
            j += 1
        d, c = _route_edges(camera, route[j])
        line, end = _scan_lines(a, b, c, d, size, SUBROWS)
        edges = _edge(a, b), _edge(b, c), _edge(c, d), _edge(d, a)
        upright = max(abs(edges[1][3]), abs(edges[3][3])) < UPRIGHT_SLOPE
        inner_top = min(max(a[1], b[1]), max(c[1], d[1]))
        inner_bottom = max(min(a[1], b[1]), min(c[1], d[1]))
        while line < end:
            # Between its ends, one line serves for a whole row of a band that runs up the image.
            whole_row = upright and line % SUBROWS == 0 and inner_top <= line / SUBROWS <= inner_bottom - 1
            count = SUBROWS if whole_row else 1
            left, right = _span(edges, (line + count / 2) / SUBROWS, size)
            if left < right:
                _add_coverage(deltas[line // SUBROWS], extents[line // SUBROWS], left, right, count)
            line += count
        i = j
        a = d
        b = c
    _integrate_coverage(plane, deltas, extents)


@inner
def _add_coverage(deltas: np.ndarray, extent: np.ndarray, left: float, right: float, weight: int) -> None:
    """`extent` holds how far from the right side the covered columns begin, and where they end."""
    for edge, change in ((left, weight), (right, -weight)):
        column = np.uint64(edge)
        deltas[column] += change * (1 - (edge - column))
        deltas[column + np.uint64(1)] += change * (edge - column)
    extent[0] = max(extent[0], len(deltas) - 2 - int(left))
    extent[1] = max(extent[1], int(right) + 2)


@inner
def _integrate_coverage(plane: np.ndarray, deltas: np.ndarray, extents: np.ndarray) -> None:
    size = len(plane)
    levels = (1 << ROUTE_BITS) - 1
    for row in range(size):
        coverage = 0.0
        for index in range(size - extents[row, 0], extents[row, 1]):
            column = np.uint64(index)
            coverage += deltas[row, column]
            deltas[row, column] = 0
            if index < size:
                level = min(int(coverage * (levels / SUBROWS) + 0.5), levels)
                plane[row, column] = level * (255 // levels)
        extents[row, 0] = 0
        extents[row, 1] = 0
