"""Text, charts and gauges for video frames. Images are uint8 RGB arrays, and boxes are (x, y, width, height)."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from carla_rl.rendering.town import Colour, draw_polylines, fill_circle

Box = tuple[int, int, int, int]

PANEL = (15, 20, 28)  # the background
CHART_BACKGROUND = (25, 32, 43)  # the background of a chart or gauge
DIVIDER = (58, 68, 84)  # dividing lines
TEXT = (236, 240, 245)
MUTED = (142, 154, 172)
GOOD = (74, 222, 128)
BAD = (248, 113, 113)
REFERENCE_LINE = (104, 116, 136)

_LINE_HEIGHT = 1.3  # in font sizes

# A chart's layout, in pixels
_AXIS_WIDTH = 40
_PADDING = 8
_TITLE_HEIGHT = 21
_TITLE_FONT_SIZE = 14
_TICK_FONT_SIZE = 12


@functools.lru_cache(maxsize=2048)
def _text_mask(string: str, size: int) -> np.ndarray:
    """Alpha from 0 to 1, (height, width, 1). Pillow's own font needs no files, but has no accents."""
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", string) if not unicodedata.combining(char))
    font = ImageFont.load_default(size)
    width = int(font.getlength(unaccented)) + 2
    height = int(size * _LINE_HEIGHT)
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).text((0, 0), unaccented, 255, font)
    return np.asarray(mask, np.float32)[:, :, None] / 255


def text_width(string: str, size: int) -> int:
    return _text_mask(string, size).shape[1]


def draw_text(
    image: np.ndarray, x: int, y: int, string: str, size: int, colour: Colour = TEXT, align: float = 0.0
) -> int:
    """Draws text with its top at `y`, and returns the column at which it ends.

    With `align` 0 it starts at `x`, with 0.5 it is centred on it, and with 1 it ends there.
    """
    mask = _text_mask(string, size)
    height, width, _ = mask.shape
    left = max(x - round(align * width), 0)
    area = image[y : y + height, left : left + width]
    alpha = mask[: area.shape[0], : area.shape[1]]  # clipped at the image's edge
    area[:] = area + alpha * (np.array(colour, np.float32) - area)
    return left + width


def fill_rect(image: np.ndarray, box: Box, colour: Colour, opacity: float = 1.0) -> None:
    """Fills a rectangle."""
    x, y, width, height = box
    area = image[y : y + height, x : x + width]
    if area.size:
        overlay = cv2.rectangle(np.empty_like(area), (0, 0), (width, height), colour, cv2.FILLED)
        area[:] = cv2.addWeighted(overlay, opacity, area, 1 - opacity, 0)


def draw_gauge(image: np.ndarray, box: Box, value: float, colour: Colour) -> None:
    """Draws a bar that grows from the box's centre, for a value from -1 to 1."""
    x, y, width, height = box
    centre = x + width // 2
    length = round(abs(value) * (width // 2))
    left = centre if value > 0 else centre - length
    fill_rect(image, box, CHART_BACKGROUND)
    fill_rect(image, (left, y, length, height), colour)
    fill_rect(image, (centre, y - 2, 1, height + 4), MUTED)  # the zero mark


@dataclasses.dataclass(frozen=True)
class Chart:
    """A time series that is drawn up to the current time step, over a reference that is shown whole."""

    box: Box
    title: str
    values: np.ndarray
    reference: np.ndarray
    limits: tuple[float, float]  # of the vertical axis
    colour: Colour

    def _polyline(self, values: np.ndarray) -> np.ndarray:
        """(len(values), 2) in pixels."""
        x, y, width, height = self.box
        low, high = self.limits
        fraction = np.clip((values - low) / (high - low), 0, 1)
        columns = np.linspace(x + _AXIS_WIDTH, x + width - _PADDING, len(values))
        rows = y + height - _PADDING - fraction * (height - 2 * _PADDING)
        return np.stack([columns, rows], 1)

    def draw_background(self, image: np.ndarray) -> None:
        """Draws what is the same at every time step: the background, title, axis limits and reference."""
        x, y, _, height = self.box
        low, high = self.limits
        tick_right = x + _AXIS_WIDTH - _PADDING
        fill_rect(image, self.box, CHART_BACKGROUND)
        draw_text(image, x, y - _TITLE_HEIGHT, self.title, _TITLE_FONT_SIZE, MUTED)
        draw_text(image, tick_right, y + 2, f"{high:g}", _TICK_FONT_SIZE, MUTED, align=1)
        draw_text(image, tick_right, y + height - 17, f"{low:g}", _TICK_FONT_SIZE, MUTED, align=1)
        draw_polylines(image, self._polyline(self.reference)[None], REFERENCE_LINE, 1)

    def draw(self, image: np.ndarray, time_step: int, label: str) -> None:
        """Draws the series so far, with `label` above the chart's right corner."""
        x, y, width, _ = self.box
        line = self._polyline(self.values)[: time_step + 1]
        draw_polylines(image, line[None], self.colour, 2)
        fill_circle(image, line[-1], 4, self.colour)
        draw_text(image, x + width, y - _TITLE_HEIGHT, label, _TITLE_FONT_SIZE, align=1)
