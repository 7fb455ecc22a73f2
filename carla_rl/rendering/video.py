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
FRAME_RATE = round(1 / STEP)  # one frame for each environment step
PIXEL_FORMAT = "yuv420p"
ENCODER_THREADS = 2  # the learner needs the other cores

# FFmpeg's codes for what OpenCV's conversion gives. Without these tags, players assume BT.709 at this size.
COLORSPACE_BT601 = 6
COLOR_RANGE_LIMITED = 1


def encode(
    path: Path, images: Iterable[np.ndarray], heartbeat: Callable[[], None] = lambda: None, rate: int = FRAME_RATE
) -> None:
    """Writes RGB images of one size as MP4 with its index first, so that it plays while loading."""
    images = iter(images)
    first = next(images)
    height, width = first.shape[:2]
    with atomic(path) as partial, av.open(str(partial.absolute()), "w", "mp4", {"movflags": "faststart"}) as container:
        stream = container.add_stream(CODEC, rate, {"preset": "veryfast", "crf": "21", "g": "20"})
        assert isinstance(stream, av.VideoStream)
        stream.height = height
        stream.width = width
        stream.pix_fmt = PIXEL_FORMAT
        stream.codec_context.colorspace = COLORSPACE_BT601
        stream.codec_context.color_range = COLOR_RANGE_LIMITED
        stream.codec_context.thread_type = "FRAME"  # so that the next image is drawn meanwhile
        stream.codec_context.thread_count = ENCODER_THREADS
        for image in itertools.chain([first], images):
            heartbeat()
            planes = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420).astype(np.uint8, copy=False)
            frame = av.VideoFrame.from_ndarray(planes, PIXEL_FORMAT)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())  # flushes the encoder
