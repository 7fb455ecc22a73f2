"""What a policy was given from a server's lidar, semantic camera or depth camera, kept without loss for videos."""

from __future__ import annotations

import numpy as np


def compress(planes: np.ndarray) -> bytes:
    """Encodes uint8 (planes, height, width) as a grey PNG, with the planes below one another."""
    import cv2

    _, encoded = cv2.imencode(".png", planes.reshape(-1, planes.shape[-1]))
    return encoded.tobytes()


def decompress(data: bytes) -> np.ndarray | None:
    """Decodes to uint8 (planes * height, width), or to None if it is damaged."""
    import cv2

    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE) if data else None
