"""Rectangles for drawing, each as four corners: arrays of shape (n, 4, 2)."""

from __future__ import annotations

import numpy as np


def boxes(
    x: np.ndarray, y: np.ndarray, yaw: np.ndarray, half_length: np.ndarray | float, half_width: np.ndarray | float
) -> np.ndarray:
    ahead = np.multiply.outer(np.broadcast_to(half_length, x.shape), [1, 1, -1, -1])
    right = np.multiply.outer(np.broadcast_to(half_width, x.shape), [-1, 1, 1, -1])
    cos = np.cos(yaw)[:, None]
    sin = np.sin(yaw)[:, None]
    return np.stack([x[:, None] + ahead * cos - right * sin, y[:, None] + ahead * sin + right * cos], 2)


def marking_outlines(markings: np.ndarray, width: float, shift: float = 0.0) -> np.ndarray:
    """Each MARKING as a strip of this width, moved `shift` metres to its right."""
    dx = markings["x1"] - markings["x0"]
    dy = markings["y1"] - markings["y0"]
    yaw = np.arctan2(dy, dx)
    x = markings["x0"] + dx / 2 - shift * np.sin(yaw)
    y = markings["y0"] + dy / 2 + shift * np.cos(yaw)
    return boxes(x, y, yaw, np.hypot(dx, dy) / 2 + 0.02, width / 2)


def stop_line_outlines(stop_lines: np.ndarray, depth: float) -> np.ndarray:
    return boxes(stop_lines["x"], stop_lines["y"], stop_lines["yaw"], depth / 2, stop_lines["width"] / 2)
