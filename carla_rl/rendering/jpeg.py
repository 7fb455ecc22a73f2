"""The images of a server's cameras, kept as JPEG for an episode's video."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

QUALITY = 85
_LENGTH_PREFIX = struct.Struct("<I")


def compress(image: np.ndarray) -> bytes:
    """Encodes a uint8 RGB image, (height, width, 3)."""
    import cv2

    bgr = image[..., ::-1]
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, QUALITY])
    return encoded.tobytes()


def decompress(data: bytes) -> np.ndarray | None:
    """Decodes a JPEG to RGB, or to None if it is damaged."""
    import cv2

    if not data:
        return None
    bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    return None if bgr is None else bgr[..., ::-1]


def join(images: Sequence[bytes]) -> bytes:
    """Concatenates encoded images, each after its length."""
    return b"".join(_LENGTH_PREFIX.pack(len(image)) + image for image in images)


def split(data: bytes) -> list[bytes]:
    """The reverse of `join`."""
    images = []
    offset = 0
    while offset + _LENGTH_PREFIX.size <= len(data):
        (length,) = _LENGTH_PREFIX.unpack_from(data, offset)
        start = offset + _LENGTH_PREFIX.size
        offset = start + length
        images.append(data[start:offset])
    return images
