"""Shapes for drawing, each as four corners: arrays of shape (n, 4, 2)."""

from __future__ import annotations

import numpy as np

from carla_rl.roads.town import Signal

MARKING_OVERLAP = 0.02  # metres added at each end of a marking, so that consecutive ones leave no gap
STRIPE_SPACING = 1.0  # of a crosswalk, m; half of it is paint
TEETH = 4  # in a yield line
TOOTH_LENGTH = 0.8


def boxes(
    x: np.ndarray, y: np.ndarray, yaw: np.ndarray, half_length: np.ndarray | float, half_width: np.ndarray | float
) -> np.ndarray:
    """Rectangles centred on (x, y). Their corners are front left, front right, rear right and rear left."""
    ahead = np.multiply.outer(np.broadcast_to(half_length, x.shape), [1, 1, -1, -1])
    right = np.multiply.outer(np.broadcast_to(half_width, x.shape), [-1, 1, 1, -1])
    cos = np.cos(yaw)[:, None]
    sin = np.sin(yaw)[:, None]
    corner_x = x[:, None] + ahead * cos - right * sin
    corner_y = y[:, None] + ahead * sin + right * cos
    return np.stack([corner_x, corner_y], 2)


def marking_outlines(markings: np.ndarray, width: float, shift: float = 0.0) -> np.ndarray:
    """Each MARKING as a strip of this width, moved `shift` metres to its right."""
    dx = markings["x1"] - markings["x0"]
    dy = markings["y1"] - markings["y0"]
    yaw = np.arctan2(dy, dx)
    x = markings["x0"] + dx / 2 - shift * np.sin(yaw)
    y = markings["y0"] + dy / 2 + shift * np.cos(yaw)
    return boxes(x, y, yaw, np.hypot(dx, dy) / 2 + MARKING_OVERLAP, width / 2)


def stop_line_outlines(stop_lines: np.ndarray, depth: float) -> np.ndarray:
    """Each STOP_LINE as a bar across its lane, `depth` metres from front to back."""
    return boxes(stop_lines["x"], stop_lines["y"], stop_lines["yaw"], depth / 2, stop_lines["width"] / 2)


def crosswalk_stripes(crosswalks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stripes of every CROSSWALK, side by side along its longer side, and their heights."""
    corners = crosswalks["corners"]
    sides = np.linalg.norm(corners[:, 1:3] - corners[:, :2], axis=2)
    corners = np.where((sides[:, 0] < sides[:, 1])[:, None, None], np.roll(corners, -1, 1), corners)
    counts = np.maximum(np.rint(sides.max(1) / STRIPE_SPACING), 1).astype(int)
    crosswalk = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(crosswalk)) - (counts.cumsum() - counts)[crosswalk]
    fractions = (place[:, None] + [0.25, 0.75, 0.75, 0.25]) / counts[crosswalk, None]
    starts = corners[crosswalk][:, [0, 0, 3, 3]]
    ends = corners[crosswalk][:, [1, 1, 2, 2]]
    return starts + fractions[..., None] * (ends - starts), crosswalks["z"][crosswalk]


def yield_teeth(sign_lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Across the lane at each yield sign's SIGN_LINE, triangles that point at the driver; and their heights."""
    lines = np.repeat(sign_lines[sign_lines["kind"] == Signal.YIELD_SIGN], TEETH)
    spacing = lines["width"] / TEETH
    right = (np.arange(len(lines)) % TEETH - (TEETH - 1) / 2) * spacing
    x = lines["x"] - right * np.sin(lines["yaw"])
    y = lines["y"] + right * np.cos(lines["yaw"])
    teeth = boxes(x, y, lines["yaw"], TOOTH_LENGTH / 2, 0.35 * spacing)
    teeth[:, 2:] = teeth[:, 2:].mean(1, keepdims=True)
    return teeth, lines["z"]
