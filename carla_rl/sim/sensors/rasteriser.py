"""Draws quads as pinhole cameras see them, with a depth test."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner, kernel
from carla_rl.sim.sensors.quads import FAR, Quads

NEAR = 0.05  # the clipping distance, m


class Buffers(NamedTuple):
    """Both are (cameras, height, width)."""

    labels: np.ndarray  # uint8: that of the nearest quad
    inverse_depths: np.ndarray  # float32: 1 / depth, which is linear over the image of a flat shape; 0 for nothing


def focal_length(width: int, fov: float) -> float:
    """In pixels, for a horizontal field of view in degrees."""
    return width / 2 / math.tan(math.radians(fov) / 2)


def rasterise(
    poses: np.ndarray, layers: Sequence[Quads], size: tuple[int, int], fov: float, background: int = 0
) -> Buffers:
    """`poses` is (cameras, 4, 4), and `size` the width and height."""
    width, height = size
    shape = len(poses), height, width
    buffers = Buffers(np.full(shape, background, np.uint8), np.zeros(shape, np.float32))
    for layer in layers:
        far = math.inf if layer.is_backdrop else FAR
        _rasterise_batch(*buffers, poses, (focal_length(width, fov), far), tuple(layer))
    return buffers


@kernel
def _rasterise_batch(
    labels: np.ndarray, inverse_depths: np.ndarray, poses: np.ndarray, lens: Fields, layer: Fields
) -> None:
    quads, quad_labels, items, slices, is_backdrop = layer
    for camera, pose in enumerate(poses):
        selected = items[slices[camera, 0] : slices[camera, 1]]
        _rasterise(labels[camera], inverse_depths[camera], pose, lens, quads, quad_labels, selected, is_backdrop)


@kernel
def _rasterise(
    label_buffer: np.ndarray,
    depth_buffer: np.ndarray,
    pose: np.ndarray,
    lens: Fields,
    quads: np.ndarray,
    labels: np.ndarray,
    selected: np.ndarray,
    is_backdrop: bool,
) -> None:
    """Draws the `selected` quads wherever they are the nearest so far. `lens` is the focal length and the range."""
    focal, _ = lens
    height, width = label_buffer.shape
    corners = np.empty((4, 3))
    outline = np.empty((8, 2))
    for quad in selected:
        num_vertices = _project(quads, quad, pose, lens, width, height, corners, outline)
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
                so_far = depth_buffer[row, column]
                if inverse_depth > so_far and (not is_backdrop or so_far == 0):
                    depth_buffer[row, column] = inverse_depth
                    label_buffer[row, column] = labels[quad]


@inner
def _first_pixel(position: float, size: int) -> int:
    """The first row or column at or after a position, clipped to the range from 0 to `size`."""
    return math.ceil(min(max(position, 0.0), size))


@inner
def _project(
    quads: np.ndarray,
    quad: int,
    pose: np.ndarray,
    lens: Fields,
    width: int,
    height: int,
    corners: np.ndarray,
    outline: np.ndarray,
) -> int:
    """Projects one quad, and returns the number of vertices of the part that is in front of the camera.

    Fills `corners` with its corners in the camera's frame, and `outline` with the column and row of each such vertex.
    """
    focal, far = lens
    for corner in range(4):
        x = quads[quad, corner, 0] - pose[0, 3]
        y = quads[quad, corner, 1] - pose[1, 3]
        if corner == 0 and x * x + y * y > far * far:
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
