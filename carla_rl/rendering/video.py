"""Encodes videos that play in a browser, without a display."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import av
import cv2
import numpy as np

from carla_rl.files import atomic
from carla_rl.sim.scene import STEP

CODEC = "libx264"
RATE = round(1 / STEP)
BT601, LIMITED_RANGE = 6, 1  # what OpenCV's conversion gives; untagged, players assume BT.709 at this size


def encode(
    path: Path, images: Iterable[np.ndarray], heartbeat: Callable[[], None] = lambda: None, rate: int = RATE
) -> None:
    """Writes RGB images of one size as MP4 with its index first, so that it plays while loading."""
    images = iter(images)
    first = next(images)
    with atomic(path) as partial, av.open(str(partial.absolute()), "w", "mp4", {"movflags": "faststart"}) as container:
        stream = container.add_stream(CODEC, rate, {"preset": "veryfast", "crf": "21", "g": "20"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = *first.shape[:2], "yuv420p"
        stream.codec_context.colorspace = BT601
        stream.codec_context.color_range = LIMITED_RANGE
        stream.codec_context.thread_count = 1  # the learner needs the other cores
        for image in itertools.chain([first], images):
            heartbeat()
            planes = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420).astype(np.uint8, copy=False)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
