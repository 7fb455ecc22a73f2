"""Text, charts and gauges for video frames. Images are uint8 RGB arrays, and boxes are (x, y, width, height)."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from carla_rl.rendering.town import Colour, dot, stroke

Box = tuple[int, int, int, int]

PANEL = (15, 20, 28)
WELL = (25, 32, 43)
RULE = (58, 68, 84)
TEXT = (236, 240, 245)
MUTED = (142, 154, 172)
GOOD = (74, 222, 128)
BAD = (248, 113, 113)


@functools.lru_cache(maxsize=2048)
def _lettering(words: str, size: int) -> np.ndarray:
    """Coverage, (height, width, 1). Pillow's own font needs no files, and has no accents."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", words) if not unicodedata.combining(c))
    font = ImageFont.load_default(size)
    mask = Image.new("L", (int(font.getlength(plain)) + 2, int(size * 1.3)))
    ImageDraw.Draw(mask).text((0, 0), plain, 255, font)
    return np.asarray(mask, np.float32)[:, :, None] / 255


def text(image: np.ndarray, x: int, y: int, words: str, size: int, colour: Colour = TEXT, align: float = 0.0) -> int:
    """Writes with the top at `y`; `align` 0 starts at `x`, 0.5 centres on it and 1 ends there. Returns the end."""
    mask = _lettering(words, size)
    x = max(x - round(align * mask.shape[1]), 0)
    area = image[y : y + mask.shape[0], x : x + mask.shape[1]]
    area[:] = area + mask[: area.shape[0], : area.shape[1]] * (np.array(colour, np.float32) - area)
    return x + mask.shape[1]


def block(image: np.ndarray, box: Box, colour: Colour, opacity: float = 1.0) -> None:
    x, y, width, height = box
    area = image[y : y + height, x : x + width]
    if area.size:
        paint = cv2.rectangle(np.empty_like(area), (0, 0), (width, height), colour, -1)
        area[:] = cv2.addWeighted(paint, opacity, area, 1 - opacity, 0)


def gauge(image: np.ndarray, box: Box, value: float, colour: Colour) -> None:
    """A bar that grows from its middle, for a value from -1 to 1."""
    x, y, width, height = box
    middle = x + width // 2
    length = round(abs(value) * (width // 2))
    block(image, box, WELL)
    block(image, (middle if value > 0 else middle - length, y, length, height), colour)
    block(image, (middle, y - 2, 1, height + 4), MUTED)


@dataclasses.dataclass(frozen=True)
class Chart:
    """A series that is drawn up to the present moment, over a reference that is shown whole."""

    box: Box
    title: str
    values: np.ndarray
    reference: np.ndarray
    limits: tuple[float, float]
    colour: Colour

    def _line(self, values: np.ndarray) -> np.ndarray:
        x, y, width, height = self.box
        share = np.clip((values - self.limits[0]) / (self.limits[1] - self.limits[0]), 0, 1)
        return np.stack([np.linspace(x + 40, x + width - 8, len(values)), y + height - 8 - share * (height - 16)], 1)

    def draw_frame(self, image: np.ndarray) -> None:
        x, y, _, height = self.box
        block(image, self.box, WELL)
        text(image, x, y - 21, self.title, 14, MUTED)
        text(image, x + 32, y + 2, f"{self.limits[1]:g}", 12, MUTED, align=1)
        text(image, x + 32, y + height - 17, f"{self.limits[0]:g}", 12, MUTED, align=1)
        stroke(image, self._line(self.reference)[None], (104, 116, 136), 1)

    def draw(self, image: np.ndarray, moment: int, reading: str) -> None:
        line = self._line(self.values)[: moment + 1]
        stroke(image, line[None], self.colour, 2)
        dot(image, line[-1], 4, self.colour)
        text(image, self.box[0] + self.box[2], self.box[1] - 21, reading, 14, align=1)
