"""Rectangles for drawing, each as four corners: arrays of shape (n, 4, 2)."""

from __future__ import annotations

import numpy as np

MARKING_OVERLAP = 0.02  # metres added at each end of a marking, so that consecutive ones leave no gap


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
