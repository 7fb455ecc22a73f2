"""The images of a server's cameras, kept as JPEG for an episode's video."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

QUALITY = 85
_LENGTH = struct.Struct("<I")


def compress(picture: np.ndarray) -> bytes:
    import cv2

    return cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1].tobytes()


def expand(data: bytes) -> np.ndarray | None:
    """RGB; None if it is damaged."""
    import cv2

    picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) if data else None
    return None if picture is None else picture[..., ::-1]


def join(images: Sequence[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(image)) + image for image in images)


def split(data: bytes) -> list[bytes]:
    images = []
    offset = 0
    while offset + _LENGTH.size <= len(data):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(data, offset)[0]
        images.append(data[start:offset])
    return images
